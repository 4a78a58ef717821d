
void* @name@_driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
#else
  cudaGetDriverEntryPoint(name, &function, cudaEnableDefault);
#endif
  return function;
}

// Each list is innermost first, and in elements.
using @name@_list = std::initializer_list<int64_t>;
@name@_parameter @name@_tensor_map(
    const @name@_parameter& base, CUtensorMapDataType type, int element_bytes,
    @name@_list extents, @name@_list strides, @name@_list box) {
  static const auto encode = (decltype(&cuTensorMapEncodeTiled))@name@_driver_function("cuTensorMapEncodeTiled");
  cuuint64_t sizes[5], stride_bytes[5];
  cuuint32_t box_sizes[5], steps[5];
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    sizes[axis] = extents.begin()[axis];
    stride_bytes[axis] = strides.begin()[axis] * element_bytes;
    box_sizes[axis] = cuuint32_t(box.begin()[axis]);
    steps[axis] = 1;
  }
  @name@_parameter parameter = {};
  parameter.error = !encode ? CUDA_ERROR_NOT_SUPPORTED : encode(
      &parameter.map, type, cuuint32_t(extents.size()), (void*)base.word, sizes, stride_bytes + 1, box_sizes, steps,
      @settings@);
  return parameter;
}
