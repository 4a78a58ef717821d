#ifdef __linux__
  // arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA). Linux then demands larger signal stacks of this process.
  long result = 158;
  __asm__ volatile("syscall" : "+a"(result) : "D"(0x1023L), "S"(18L) : "rcx", "r11", "memory");
  if (result) return "the operating system's permission to use AMX";
#endif
