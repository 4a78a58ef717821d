
// A scalar travels in the low bytes of a word.
static inline int64_t @name@_bits(const void* scalar, size_t bytes) {
  int64_t word = 0;
  memcpy(&word, scalar, bytes);
  return word;
}
