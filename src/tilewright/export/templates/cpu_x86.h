static inline const char* @name@_missing_feature(void) {
  static const struct { const char* name; unsigned leaf, subleaf, word, bit; } features[] = {
@rows@
  };
  static int checked;  // In a virtual machine, each cpuid costs as much as a small product.
  if (__atomic_load_n(&checked, __ATOMIC_RELAXED)) return NULL;
  for (size_t each = 0; each < sizeof features / sizeof *features; ++each) {
    unsigned words[4] = {0, 0, 0, 0};
    __get_cpuid_count(features[each].leaf, features[each].subleaf, words, words + 1, words + 2, words + 3);
    if (!(words[features[each].word] >> features[each].bit & 1)) return features[each].name;
  }
  const unsigned needed = @registers@;  // The registers that the operating system must save, as bits of XCR0.
  if (needed) {
    unsigned eax, ebx, ecx, edx;
    __cpuid(1, eax, ebx, ecx, edx);
    eax = 0;
    if (ecx & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    if ((eax & needed) != needed) return "the operating system's support for wide vectors";
  }
@permission@
  __atomic_store_n(&checked, 1, __ATOMIC_RELAXED);
  return NULL;
}
