#include <string.h>
@features@
#if __has_include(<pthread.h>)
#include <pthread.h>
#define @NAME@_HAS_PTHREADS
#endif
