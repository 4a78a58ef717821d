@banner@

#include "@name@.h"

#include <stdlib.h>
#include <string.h>

#include "@name@_sources.h"

enum { @name@_count = @count@ };

static const struct { const char* name; const char** lines; cl_uint line_count; size_t threads; } @name@_sources[] = {
@rows@
};

struct @name@_kernel {
  cl_command_queue queue;
  cl_context context;
  cl_kernel kernels[@name@_count];
};
typedef @name@_kernel @name@_context;

@support@

static @name@_status @name@_outcome(const char* step, cl_int error) {
  return error ? @name@_report(@NAME@_DRIVER_ERROR, step, "failed", error) : @name@_success();
}

static @name@_status @name@_check_device(cl_device_id device) {
  static const char only_device[] = @device@;  // Set for kernels that use one vendor's matrix cores.
  const int needs_f64 = @f64@;
  const cl_ulong needed_bytes = @shared_bytes@;
  size_t threads = 0;
  cl_ulong local_bytes = 0;
  cl_device_fp_config f64 = 0;
  cl_bool little_endian = CL_FALSE;
  char name[256] = "";
  clGetDeviceInfo(device, CL_DEVICE_MAX_WORK_GROUP_SIZE, sizeof threads, &threads, NULL);
  clGetDeviceInfo(device, CL_DEVICE_LOCAL_MEM_SIZE, sizeof local_bytes, &local_bytes, NULL);
  clGetDeviceInfo(device, CL_DEVICE_DOUBLE_FP_CONFIG, sizeof f64, &f64, NULL);
  clGetDeviceInfo(device, CL_DEVICE_ENDIAN_LITTLE, sizeof little_endian, &little_endian, NULL);
  clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof name - 1, name, NULL);
  const char* unmet = NULL;
  if (threads < @threads@) unmet = "must have work-groups of @threads@";
  if (local_bytes < needed_bytes) unmet = "must have @shared_bytes@ bytes of local memory";
  if (needs_f64 && !f64) unmet = "must have cl_khr_fp64";
  if (!little_endian) unmet = "must be little-endian";
  if (!strstr(name, only_device)) unmet = "must be the model that this kernel was planned on";
  return unmet ? @name@_report(@NAME@_UNSUPPORTED_DEVICE, "device", unmet, 0) : @name@_success();
}

static @name@_status @name@_build(@name@_kernel* self, cl_device_id device, int number) {
  cl_device_fp_config f32 = 0;
  clGetDeviceInfo(device, CL_DEVICE_SINGLE_FP_CONFIG, sizeof f32, &f32, NULL);
  const char* options = f32 & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT ? "-cl-fp32-correctly-rounded-divide-sqrt" : "";
  cl_int error;
  const cl_program program = clCreateProgramWithSource(
      self->context, @name@_sources[number].line_count, @name@_sources[number].lines, NULL, &error);
  if (error) return @name@_outcome("clCreateProgramWithSource", error);
  error = clBuildProgram(program, 1, &device, options, NULL, NULL);
  if (!error) self->kernels[number] = clCreateKernel(program, @name@_sources[number].name, &error);
  clReleaseProgram(program);
  return @name@_outcome("clBuildProgram", error);
}

@name@_status @name@_create(cl_command_queue queue, @name@_kernel** kernel) {
  if (!kernel) return @name@_report(@NAME@_BAD_ARGUMENT, "kernel", "is null", 0);
  *kernel = NULL;
  cl_context context;
  cl_device_id device;
  cl_command_queue_properties properties;
  if (!queue || clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof context, &context, NULL) ||
      clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof device, &device, NULL) ||
      clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL))
    return @name@_report(@NAME@_BAD_ARGUMENT, "queue", "is not a command queue", 0);
  if (properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)
    return @name@_report(@NAME@_BAD_ARGUMENT, "queue", "runs its commands out of order", 0);
  @name@_status status = @name@_check_device(device);
  if (status.code) return status;

  @name@_kernel* self = (@name@_kernel*)calloc(1, sizeof *self);
  if (!self) return @name@_outcome("calloc", CL_OUT_OF_HOST_MEMORY);
  clRetainCommandQueue(queue);
  self->queue = queue;
  self->context = context;
  for (int number = 0; number < @name@_count && !status.code; ++number) status = @name@_build(self, device, number);
  if (status.code) @name@_destroy(self);
  else *kernel = self;
  return status;
}

void @name@_destroy(@name@_kernel* kernel) {
  if (!kernel) return;
  for (int number = 0; number < @name@_count; ++number)
    if (kernel->kernels[number]) clReleaseKernel(kernel->kernels[number]);
  clReleaseCommandQueue(kernel->queue);
  free(kernel);
}

// So that overlaps are seen, a sub-buffer is placed in its parent, and a buffer over the host's memory in that.
static @name@_place @name@_locate(const @name@_context* self, cl_mem buffer, size_t offset, cl_mem_flags unfit) {
  @name@_place place = {NULL, NULL, 0, 0, offset};
  cl_context context = NULL;
  cl_mem parent = NULL;
  cl_mem_flags flags = 0;
  void* host = NULL;
  size_t origin = 0, size = 0;
  if (buffer) {
    clGetMemObjectInfo(buffer, CL_MEM_CONTEXT, sizeof context, &context, NULL);
    clGetMemObjectInfo(buffer, CL_MEM_ASSOCIATED_MEMOBJECT, sizeof parent, &parent, NULL);
    clGetMemObjectInfo(buffer, CL_MEM_FLAGS, sizeof flags, &flags, NULL);
    clGetMemObjectInfo(buffer, CL_MEM_HOST_PTR, sizeof host, &host, NULL);
    clGetMemObjectInfo(buffer, CL_MEM_OFFSET, sizeof origin, &origin, NULL);
    clGetMemObjectInfo(buffer, CL_MEM_SIZE, sizeof size, &size, NULL);
  }
  if (flags & unfit) place.why_unusable = flags & CL_MEM_READ_ONLY ? "is read-only" : "is write-only";
  if (context != self->context) place.why_unusable = buffer ? "belongs to another context" : "is null";
  place.memory = host ? NULL : parent ? parent : buffer;
  place.start = (host ? (uintptr_t)host : origin) + offset;
  place.bytes = offset < size ? size - offset : 0;
  return place;
}

// A number of `bytes` bytes; or, if that is 0, a buffer and the index of its first element.
typedef struct {
  cl_mem buffer;
  cl_long word;
  size_t bytes;
} @name@_parameter;

static @name@_status @name@_launch(
    const @name@_context* self, int number, int64_t blocks, int64_t height, int64_t layers,
    @name@_parameter* parameters, int count) {
  const cl_kernel kernel = self->kernels[number];
  cl_uint place = 0;
  cl_int error = CL_SUCCESS;
  for (const @name@_parameter* each = parameters; each < parameters + count && !error; ++each) {
    if (!each->bytes) error = clSetKernelArg(kernel, place++, sizeof each->buffer, &each->buffer);
    if (!error) error = clSetKernelArg(kernel, place++, each->bytes ? each->bytes : sizeof each->word, &each->word);
  }
  if (error) return @name@_outcome("clSetKernelArg", error);
  const size_t threads = @name@_sources[number].threads;
  const size_t grid[] = {(size_t)blocks * threads, (size_t)height, (size_t)layers}, group[] = {threads, 1, 1};
  error = clEnqueueNDRangeKernel(self->queue, kernel, 3, NULL, grid, group, 0, NULL, NULL);
  return @name@_outcome("clEnqueueNDRangeKernel", error);
}
@calls@
@each@

@name@_status @entry@_run(@name@_kernel* kernel, const @entry@_arguments* arguments) {
  if (!kernel) return @name@_report(@NAME@_BAD_ARGUMENT, "kernel", "is null", 0);
  const @name@_status status = @entry@_check(kernel, arguments);
  return status.code ? status : @entry@_launch_all(kernel, arguments);
}
@end@
