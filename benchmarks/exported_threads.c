// Times the three layers that exported_threads.py exports, with and without threads. Arguments: threads, and the
// microseconds of rest before each call.

#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "l1.h"
#include "l2.h"
#include "l3.h"

enum { TURNS = 7, CALLS = 41, WORKSPACE_BYTES = 64 << 20 };

static float x[L1_M * L1_K], h1[L1_M * L1_N], h2[L2_M * L2_N], y[L3_M * L3_N];
static float w1[L1_N * L1_K], w2[L2_N * L2_K], w3[L3_N * L3_K], bias[L1_N];
static char workspace[WORKSPACE_BYTES];

#define ARRAY(each) {each, sizeof each}
#define LAYER(name, NAME, in, weights, out)                                                                          \
  name##_run(&(name##_arguments){m, NAME##_N, NAME##_K, ARRAY(in), ARRAY(weights), .operand0 = ARRAY(bias),          \
                                 ARRAY(out), ARRAY(workspace)},                                                      \
             &(name##_threads){.count = threads}).code

static double microseconds(int m, int threads, int rest) {
  struct timespec start, end;
  if (rest) usleep(rest);
  clock_gettime(CLOCK_MONOTONIC, &start);
  if (LAYER(l1, L1, x, w1, h1) || LAYER(l2, L2, h1, w2, h2) || LAYER(l3, L3, h2, w3, y)) exit(1);
  clock_gettime(CLOCK_MONOTONIC, &end);
  return (end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3;
}

static int compare(const void* a, const void* b) { return (*(double*)a > *(double*)b) - (*(double*)a < *(double*)b); }

static void fill(float* values, size_t bytes) {
  for (size_t at = 0; at < bytes / sizeof *values; ++at) values[at] = rand() / (float)RAND_MAX - 0.5f;
}

int main(int count, char** words) {
  if (count != 3) return 2;
  const int threads[] = {1, atoi(words[1])}, rest = atoi(words[2]);
  fill(x, sizeof x), fill(w1, sizeof w1), fill(w2, sizeof w2), fill(w3, sizeof w3);
  printf("batch  1 thread  %d threads  (median, in microseconds)\n", threads[1]);
  for (int m = 1; m <= L1_M; m *= 2) {
    double times[2][TURNS * CALLS];
    for (int turn = 0; turn < TURNS; ++turn)
      for (int side = 0; side < 2; ++side) {
        l1_end_threads();  // One that still spins could slow the other side.
        for (int call = 0; call < CALLS; ++call) times[side][turn * CALLS + call] = microseconds(m, threads[side], rest);
      }
    for (int side = 0; side < 2; ++side) qsort(times[side], TURNS * CALLS, sizeof(double), compare);
    printf("%5d  %8.1f  %9.1f\n", m, times[0][TURNS * CALLS / 2], times[1][TURNS * CALLS / 2]);
  }
  return 0;
}
