  const int64_t m = x->m;
  const char* wrong = m < @ENTRY@_MIN_M || m > @ENTRY@_M ? "m" : x->n != @ENTRY@_N ? "n" : x->k != @ENTRY@_K ? "k" : NULL;
  if (wrong) return @name@_report(@NAME@_WRONG_SHAPE, wrong, "is not a size that this kernel was exported for", 0);
