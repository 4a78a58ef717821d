@banner@
//
// Compile with: nvcc -std=c++17 --fmad=false @option@
// The kernels say where a multiply and an add are fused, so the compiler must not: never use --use_fast_math.

#if defined(__CUDA_ARCH__) && @wrong_architecture@
#error "Compile this file with @option@, and for no other architecture"
#endif

@kernels@

// ---- The host's side

#include <cuda.h>  // Only for its types: the driver is reached through the runtime, and needs no linking.
#include <cuda_runtime.h>
#include <string.h>

#include <initializer_list>

#include "@name@.h"

#pragma nv_diag_suppress 177  // Not every export uses every function below.

namespace {

@support@

struct @name@_context { cudaStream_t stream; };

const struct { const void* function; unsigned threads; int shared_bytes; bool uses_pdl; } @name@_kernels[] = {
@rows@
};

struct @name@_parameter {
  union { int64_t word; CUtensorMap map; };
  int error;
};

inline @name@_parameter @name@_value(int64_t word) { return {{word}, 0}; }
inline @name@_parameter @name@_address(const void* data, int64_t offset) { return {{int64_t(data) + offset}, 0}; }
@tensor_maps@

// The error is handed to the caller, so it must not also wait for their next cudaGetLastError.
@name@_status @name@_failure(@name@_code code, const char* subject, cudaError_t error) {
  cudaGetLastError();
  return @name@_report(code, subject, cudaGetErrorString(error), error);
}

@name@_status @name@_check_device() {
  thread_local int checked = -1;
  int device = 0, major = 0, minor = 0, shared_bytes = 0;
  cudaError_t error = cudaGetDevice(&device);
  if (!error && device == checked) return @name@_success();
  if (!error) error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  if (!error) error = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  if (!error) error = cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  if (error) return @name@_failure(@NAME@_UNSUPPORTED_DEVICE, "device", error);
  if (10 * major + minor @wrong_capability@)
    return @name@_report(@NAME@_UNSUPPORTED_DEVICE, "device", "must have @cards@", 0);
  for (const auto& kernel : @name@_kernels) {
    if (kernel.shared_bytes > shared_bytes)
      return @name@_report(@NAME@_UNSUPPORTED_DEVICE, "device", "has too little shared memory", 0);
    // This loads the kernel, and gives a new thread the context that tensor maps need.
    cudaFuncAttributes attributes;
    if ((error = cudaFuncGetAttributes(&attributes, kernel.function)))
      return @name@_failure(@NAME@_UNSUPPORTED_DEVICE, "device", error);
  }
  checked = device;
  return @name@_success();
}

@name@_status @name@_launch(
    const @name@_context* context, int number, int64_t blocks, int64_t height, int64_t layers,
    @name@_parameter* parameters, int count) {
  const auto& kernel = @name@_kernels[number];
  void* pointers[@max_parameters@];
  for (int place = 0; place < count; ++place) {
    if (const int error = parameters[place].error)
      return @name@_report(@NAME@_DRIVER_ERROR, "cuTensorMapEncodeTiled", "failed", error);
    pointers[place] = &parameters[place];
  }
  // With programmatic dependent launch, a kernel starts before the previous one ends, and waits to touch memory.
  cudaLaunchAttribute pdl = {};
  pdl.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  pdl.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(blocks), unsigned(height), unsigned(layers));
  config.blockDim = dim3(kernel.threads);
  config.dynamicSmemBytes = kernel.shared_bytes;
  config.stream = context->stream;
  config.attrs = &pdl;
  config.numAttrs = kernel.uses_pdl;
  cudaError_t error = cudaSuccess;
  if (kernel.shared_bytes > 48 * 1024)
    error = cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes);
  if (!error) error = cudaLaunchKernelExC(&config, kernel.function, pointers);
  return error ? @name@_failure(@NAME@_DRIVER_ERROR, "launch", error) : @name@_success();
}
@calls@

}  // namespace
@each@

@name@_status @entry@_run(const @entry@_arguments* arguments, cudaStream_t stream) {
  const @name@_context context = {stream};
  @name@_status status = @entry@_check(&context, arguments);
  if (!status.code) status = @name@_check_device();
  return status.code ? status : @entry@_launch_all(&context, arguments);
}
@end@
