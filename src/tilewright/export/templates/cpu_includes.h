#include <string.h>
@features@
#if __has_include(<pthread.h>)
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#define @NAME@_HAS_PTHREADS
#endif
