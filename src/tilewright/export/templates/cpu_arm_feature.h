#if defined(@macro@)  // The whole program already counts on it.
#elif defined(__linux__)
  if (!(getauxval(@word@) >> @bit@ & 1)) return "@feature@";
#else
#error "There is no way to ask for @feature@ here. If it is certain, compile with -march=armv8.2-a+@feature@"
#endif
