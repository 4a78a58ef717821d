
// One member with two names. C99 has no unnamed unions, but its compilers do.
#ifdef __GNUC__
#define @NAME@_EITHER __extension__ union
#else
#define @NAME@_EITHER union
#endif
