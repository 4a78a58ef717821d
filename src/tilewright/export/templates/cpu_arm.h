static inline const char* @name@_missing_feature(void) {
@checks@
  return NULL;
}
