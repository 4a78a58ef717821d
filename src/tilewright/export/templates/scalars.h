
// The numbers in the formula. To change some, copy the defaults.
typedef struct {
@members@
} @name@_scalars;
static const @name@_scalars @name@_default_scalars = {@values@};
