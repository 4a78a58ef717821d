@banner@

#ifndef @NAME@_H
#define @NAME@_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
@includes@

#ifdef __cplusplus
extern "C" {
#endif

#define @NAME@_WORKSPACE_BYTES@workspace_bytes@

// After any code from 1 to 6, nothing has been launched or written.
typedef enum {
  @NAME@_OK = 0,
  @NAME@_BAD_ARGUMENT = 1,
  @NAME@_WRONG_SHAPE = 2,
  @NAME@_MISALIGNED = 3,
  @NAME@_TOO_SMALL = 4,
  @NAME@_OVERLAP = 5,
  @NAME@_UNSUPPORTED_DEVICE = 6,
  @NAME@_DRIVER_ERROR = 7
} @name@_code;

// Both strings are static, and never NULL.
typedef struct {
  @name@_code code;
  const char* subject;  // the argument, feature or step that failed
  const char* message;
  int driver_error;  // the driver's own code, or 0
} @name@_status;

typedef struct { @input_fields@ } @name@_input;
typedef struct { @output_fields@ } @name@_output;
@aliases@
@each@
@title@

@arguments@
@end@

@functions@

#ifdef __cplusplus
}
#endif
#endif
