// Times the networks that exported_threads.py exports, on one thread and on as many as its argument says.

#include <time.h>
#include <unistd.h>

#include "block.h"
#include "mlp.h"

enum { CALLS = 63, TURNS = 9, WARMING_MICROSECONDS = 4000, REST_MICROSECONDS = 2500 };

static float x[MAX_BATCH * MLP_L1_K], h1[MAX_BATCH * MLP_L1_N], h2[MAX_BATCH * MLP_L2_N], y[MAX_BATCH * WIDTH];
static float w1[MLP_L1_N * MLP_L1_K], w2[MLP_L2_N * MLP_L2_K], w3[MLP_L3_N * MLP_L3_K], biases[MLP_L1_N];
static mlp_output workspace;
static block ffn;

#define ARRAY(each) {each, sizeof each}
#define LAYER(name, NAME, in, weights, out)                                                                          \
  name##_run(&(name##_arguments){m, NAME##_N, NAME##_K, ARRAY(in), ARRAY(weights), .bias = ARRAY(biases),            \
                                 ARRAY(out), workspace},                                                             \
             &(mlp_threads){.count = threads}).code

// Each gives whether it failed.
typedef int network(int m, int threads);

static int perceptron(int m, int threads) {
  return LAYER(mlp_l1, MLP_L1, x, w1, h1) || LAYER(mlp_l2, MLP_L2, h1, w2, h2) || LAYER(mlp_l3, MLP_L3, h2, w3, y);
}

static int feed_forward(int m, int threads) {
  ffn.threads.count = threads;
  return forward(&ffn, m, (ffn_input)ARRAY(x), (ffn_output)ARRAY(y)).code;
}

static double microseconds(network* run, int m, int threads) {
  struct timespec start, end;
  clock_gettime(CLOCK_MONOTONIC, &start);
  if (run(m, threads)) exit(1);
  clock_gettime(CLOCK_MONOTONIC, &end);
  return (end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3;
}

static int compare(const void* a, const void* b) { return (*(double*)a > *(double*)b) - (*(double*)a < *(double*)b); }

static double median(double* values) {
  qsort(values, CALLS, sizeof *values, compare);
  return values[CALLS / 2];
}

// The two sides take turns. A rested call makes a turn by itself, and otherwise a turn starts by warming up.
static void print_medians(network* run, int m, int threads, int rests) {
  double times[2][CALLS], ratios[CALLS];
  for (int first = 0, calls = rests ? 1 : CALLS / TURNS; first < CALLS; first += calls)
    for (int side = 0; side < 2; ++side) {
      const int count = side ? threads : 1;
      usleep(REST_MICROSECONDS);  // The threads fall asleep, so none spins beside the other side.
      for (double spent = 0; !rests && spent < WARMING_MICROSECONDS;) spent += microseconds(run, m, count);
      for (int call = first; call < first + calls; ++call) times[side][call] = microseconds(run, m, count);
    }
  for (int call = 0; call < CALLS; ++call) ratios[call] = times[0][call] / times[1][call];
  printf("  %10.1f %10.1f %6.2f", median(times[0]), median(times[1]), median(ratios));
}

static void print_table(const char* title, network* run, int threads) {
  printf("%s, in microseconds\n       %-30s%s\nbatch", title, "back to back", "after 2.5 ms of rest");
  for (int rests = 0; rests < 2; ++rests) printf("    1 thread %2d threads  ratio", threads);
  for (int m = 1; m <= MAX_BATCH; m *= 2) {
    printf("\n%5d", m);
    for (int rests = 0; rests < 2; ++rests) print_medians(run, m, threads, rests);
  }
  printf("\n\n");
}

static void fill(float* values, size_t bytes) {
  for (size_t at = 0; at < bytes / sizeof *values; ++at) values[at] = rand() / (float)RAND_MAX - 0.5f;
}

int main(int count, char** words) {
  if (count != 2) return 2;
  const int threads = atoi(words[1]);
  fill(x, sizeof x), fill(w1, sizeof w1), fill(w2, sizeof w2), fill(w3, sizeof w3);
  ffn = load_block(threads);
  workspace = (mlp_output){malloc(MLP_WORKSPACE_BYTES(threads)), MLP_WORKSPACE_BYTES(threads)};
  print_table("The feed-forward block", feed_forward, threads);
  print_table("The 784-256-256-10 perceptron", perceptron, threads);
  return 0;
}
