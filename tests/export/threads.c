// The life of an export's threads. `matmul` and `other` are the same product.

#include <dirent.h>
#include <fenv.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "matmul.h"
#include "other/other.h"

#define REQUIRE(claim) ((claim) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #claim), _exit(1)))
#define ARGUMENTS \
  {.m = M, .n = N, .k = K, .a = {a, sizeof a}, .b = {b, sizeof b}, .d = {d, sizeof d}, \
   .workspace = {workspace, MATMUL_WORKSPACE_BYTES(THREADS)}}

enum { M = MATMUL_M, N = MATMUL_N, K = MATMUL_K, THREADS = 3, CALLERS = 3 };

static float a[M * K], b[K * N], expected[M * N];
void end_from_elsewhere(void);

// A thread that has been joined may still be listed for a moment.
static int has_threads(int wanted) {
  for (int tries = 0; tries < 5000; ++tries, usleep(1000)) {
    DIR* tasks = opendir("/proc/self/task");
    int count = -2;
    while (readdir(tasks)) ++count;
    closedir(tasks);
    if (count == wanted) return 1;
  }
  return 0;
}

// With one thread, it sets what is expected.
static void multiply(int threads, int is_other) {
  float d[M * N] = {0};
  void* workspace = malloc(MATMUL_WORKSPACE_BYTES(THREADS));
  if (is_other) {
    REQUIRE(!other_run(&(other_arguments)ARGUMENTS, &(other_threads){.count = threads}).code);
  } else {
    REQUIRE(!matmul_run(&(matmul_arguments)ARGUMENTS, &(matmul_threads){.count = threads}).code);
  }
  free(workspace);
  if (threads == 1) memcpy(expected, d, sizeof d);
  REQUIRE(!memcmp(expected, d, sizeof d));
}

static void* multiply_often(void* unused) {
  for (int call = 0; call < 60; ++call) multiply(THREADS, call % 2);
  return unused;
}

static void multiply_in_a_child(void) {
  int status;
  const pid_t child = fork();
  if (!child) {
    alarm(60);
    multiply(THREADS, 0);
    REQUIRE(has_threads(THREADS));
    exit(0);
  }
  REQUIRE(waitpid(child, &status, 0) == child && status == 0);
}

int main(void) {
  alarm(120);
  for (int at = 0; at < M * K; ++at) a[at] = 1.0f / (1 + at % 97);
  for (int at = 0; at < K * N; ++at) b[at] = 1.0f / (1 + at % 89);
  multiply(1, 0);
  REQUIRE(has_threads(1));
  multiply_often(NULL);
  REQUIRE(has_threads(THREADS));

  usleep(20000);  // They fall asleep.
  fesetround(FE_UPWARD);
  multiply(1, 0);
  multiply_often(NULL);
  multiply_in_a_child();

  pthread_t callers[CALLERS];
  for (int each = 0; each < CALLERS; ++each) REQUIRE(!pthread_create(callers + each, NULL, multiply_often, NULL));
  for (int turn = 0; turn < 5; ++turn) multiply_in_a_child(), matmul_end_threads();
  for (int each = 0; each < CALLERS; ++each) pthread_join(callers[each], NULL);

  multiply(THREADS, 0);
  end_from_elsewhere();
  REQUIRE(has_threads(1));
  multiply(THREADS, 1);
  REQUIRE(has_threads(THREADS));
  puts("ok");
  return 0;
}
