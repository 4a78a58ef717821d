
static inline @name@_place @name@_locate(const void* data, size_t bytes) {
  const @name@_place place = {data ? NULL : "is null", NULL, (uintptr_t)data, bytes, 0};
  return place;
}
