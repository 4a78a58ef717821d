// BLAS's GEMM on four exported kernels. exports.h, which the test writes from their manifests, has REAL, GEMM,
// ROUTINE, SCRATCH_BYTES, and a macro that launches each kernel with the variables named as its parameters.
//
// An export's wrapper fixes N, K and the strides, but its kernel takes them as arguments. So this calls the kernel,
// which then meets the caller's own edges and leading dimensions: nothing is copied or padded on the way.

#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "exports.h"

void xerbla_(const char* routine, const int* argument, size_t routine_length);

static _Alignas(64) char scratch[SCRATCH_BYTES];
static long launches;

__attribute__((destructor)) static void report(void) { printf("%ld launches\n", launches); }

static int64_t bits(REAL number) {
  int64_t word = 0;
  memcpy(&word, &number, sizeof number);
  return word;
}

static int is_too_short(int pitch, int rows) { return pitch < 1 || pitch < rows; }

void GEMM(const char* trans_x, const char* trans_y, const int* rows, const int* columns, const int* depth,
          const REAL* alpha, const REAL* x, const int* x_pitch, const REAL* y, const int* y_pitch, const REAL* beta,
          REAL* c, const int* c_pitch) {
  const int x_is_turned = *trans_x != 'N', y_is_turned = *trans_y != 'N';
  const int bad_argument = !memchr("NTC", *trans_x, 3) ? 1
                           : !memchr("NTC", *trans_y, 3) ? 2
                           : *rows < 0 ? 3
                           : *columns < 0 ? 4
                           : *depth < 0 ? 5
                           : is_too_short(*x_pitch, x_is_turned ? *depth : *rows) ? 8
                           : is_too_short(*y_pitch, y_is_turned ? *columns : *depth) ? 10
                           : is_too_short(*c_pitch, *rows) ? 13
                           : 0;
  if (bad_argument) {
    xerbla_(ROUTINE, &bad_argument, strlen(ROUTINE));
    return;
  }
  if (!*rows || !*columns) return;

  // BLAS stores by columns, so by rows this is the transpose: y times x.
  const int64_t m = *columns, n = *rows, k = *depth, scalar0 = bits(*alpha), scalar1 = bits(*beta);
  const int64_t a = (intptr_t)y, a_row_stride = *y_pitch, a_column_stride = *y_pitch;
  const int64_t b = (intptr_t)x, b_row_stride = *x_pitch, b_column_stride = *x_pitch;
  const int64_t d = (intptr_t)c, d_row_stride = *c_pitch, operand0 = d, operand0_row_stride = d_row_stride;
  if (y_is_turned) {
    x_is_turned ? LAUNCH_TT : LAUNCH_TN;
  } else {
    x_is_turned ? LAUNCH_NT : LAUNCH_NN;
  }
  ++launches;
}
