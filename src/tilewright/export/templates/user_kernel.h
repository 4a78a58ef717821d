typedef struct {
  int64_t blocks[@axes@];  // @grid@
@fields@
} @entry@_arguments;
