static inline const char* @name@_missing_feature(void) {
#if defined(__ARM_FEATURE_DOTPROD)  // The whole program already counts on it.
  return NULL;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) >> 20 & 1 ? NULL : "dotprod";  // HWCAP_ASIMDDP
#else
#error "There is no way to ask for dotprod here. If it is certain, compile with -march=armv8.2-a+dotprod"
#endif
}
