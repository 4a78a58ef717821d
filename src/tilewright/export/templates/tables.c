
// Numbers that depend on m. A row holds the last m that it serves, a base, and what each m adds to that.
@tables@

static inline int64_t @name@_look_up(const int64_t (*row)[3], int64_t m) {
  while ((*row)[0] < m) ++row;
  return (*row)[1] + (*row)[2] * m;
}
