#define @NAME@_MIN_M @min_m@
#define @NAME@_M @m@
#define @NAME@_N @n@
#define @NAME@_K @k@
@scalars@

// Strides are in elements.
typedef struct {
  int64_t m, n, k;
@fields@
} @name@_arguments;
