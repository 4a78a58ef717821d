@banner@
//
// Compile with: hipcc -O3 -std=c++17 --offload-arch=@architecture@

#if defined(__HIP_DEVICE_COMPILE__) && !defined(__@architecture@__)
#error "Compile this file with --offload-arch=@architecture@, and for no other architecture"
#endif

#include <hip/hip_runtime_api.h>
#ifndef __align__
#define __align__(bytes) __attribute__((aligned(bytes)))
#endif

@kernels@

// ---- The host's side

#include <string.h>

#include "@name@.h"

namespace {

@support@

struct @name@_context { hipStream_t stream; };

struct @name@_kernel { const void* function; unsigned threads, shared_bytes; };

using @name@_parameter = int64_t;
inline @name@_parameter @name@_value(int64_t word) { return word; }
inline @name@_parameter @name@_address(const void* data, int64_t offset) { return int64_t(data) + offset; }

// The error is handed to the caller, so it must not also wait for their next hipGetLastError.
@name@_status @name@_failure(@name@_code code, const char* subject, hipError_t error) {
  (void)hipGetLastError();
  return @name@_report(code, subject, hipGetErrorString(error), error);
}

@name@_status @name@_check_device() {
  thread_local int checked = -1;
  int device = 0;
  hipError_t error = hipGetDevice(&device);
  if (!error && device == checked) return @name@_success();
  hipDeviceProp_t properties;
  if (!error) error = hipGetDeviceProperties(&properties, device);
  if (error) return @name@_failure(@NAME@_UNSUPPORTED_DEVICE, "device", error);
  // Features may follow the name, as in gfx942:xnack-.
  properties.gcnArchName[strcspn(properties.gcnArchName, ":")] = 0;
  if (strcmp(properties.gcnArchName, "@architecture@"))
    return @name@_report(@NAME@_UNSUPPORTED_DEVICE, "device", "must be a @architecture@", 0);
  checked = device;
  return @name@_success();
}

@name@_status @name@_launch(
    const @name@_context* context, int number, int64_t blocks, int64_t height, int64_t layers,
    @name@_parameter* parameters, int count) {
  const @name@_kernel kernels[] = {
@rows@
  };
  const @name@_kernel& kernel = kernels[number];
  void* pointers[@max_parameters@];
  for (int place = 0; place < count; ++place) pointers[place] = &parameters[place];
  const dim3 grid{uint32_t(blocks), uint32_t(height), uint32_t(layers)}, block{kernel.threads};
  const hipError_t error = hipLaunchKernel(kernel.function, grid, block, pointers, kernel.shared_bytes, context->stream);
  return error ? @name@_failure(@NAME@_DRIVER_ERROR, "launch", error) : @name@_success();
}
@calls@

}  // namespace
@each@

@name@_status @entry@_run(const @entry@_arguments* arguments, hipStream_t stream) {
  const @name@_context context = {stream};
  @name@_status status = @entry@_check(&context, arguments);
  if (!status.code) status = @name@_check_device();
  return status.code ? status : @entry@_launch_all(&context, arguments);
}
@end@
