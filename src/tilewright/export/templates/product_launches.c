  const int64_t m = x->m;
  (void)m;
@scalars@
  switch (@program@) {
@programs@
  }
