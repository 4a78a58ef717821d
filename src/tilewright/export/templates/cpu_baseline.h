// The kernels use only what every processor of this architecture has.
static inline const char* @name@_missing_feature(void) { return NULL; }
