// The threads that a call may use. Their number does not change the result.
typedef struct {
  int count;  // at least 1
  // Your own pool, if you have one. It must call work(job, worker) once for each worker from 0 to workers - 1, in
  // any order and on any threads, and return when all have. If this is NULL, threads are started at first need, and kept.
  void (*run)(void* pool, int workers, void (*work)(void* job, int worker), void* job);
  void* pool;
} @name@_threads;

// Does the work, and returns when it is done. With NULL for `threads` it uses only the calling thread.
// Any thread may call it.
@each@
static inline @name@_status @entry@_run(const @entry@_arguments* arguments, const @name@_threads* threads);
@end@

// Ends the threads that are kept, except those that a call is using now. Exports that are linked together share them,
// and a later call starts new ones. Exiting, or unloading a shared library, also ends them.
static inline void @name@_end_threads(void);

// ---- The rest of this file is private. The kernels are in @name@.o.

typedef int64_t @name@_parameter;
typedef void @name@_kernel(const @name@_parameter* parameters, void* scratch, int32_t block, int32_t blocks);
@declarations@

@support@

@feature_check@

typedef struct {
  @name@_threads threads;
  char* scratch;
  int is_long;  // enough to repay waking a thread
} @name@_context;

static inline @name@_parameter @name@_value(int64_t word) { return word; }
static inline @name@_parameter @name@_address(const void* data, int64_t offset) { return (intptr_t)data + offset; }

typedef struct {
  @name@_kernel* kernel;
  const @name@_parameter* parameters;
  char* scratch;
  int32_t blocks, step;  // A worker takes `step` blocks at a time.
  __attribute__((aligned(64))) int64_t next_block;  // It changes cores at every step, so it has a cache line to itself.
} @name@_job;

// Runs the next few blocks, and gives how many.
static inline int @name@_step(@name@_job* job, int worker, int32_t step) {
  const int64_t first = __atomic_fetch_add(&job->next_block, step, __ATOMIC_RELAXED);
  int64_t block = first;
  for (; block < first + step && block < job->blocks; ++block)
    job->kernel(job->parameters, job->scratch + (size_t)worker * @scratch_bytes@, (int32_t)block, job->blocks);
  return (int)(block - first);
}

// Workers take blocks until none is left, so one that starts late, or never, does no harm.
static inline void @name@_work(void* shared, int worker) {
  @name@_job* job = (@name@_job*)shared;
  __builtin_prefetch(job->parameters);
  while (@name@_step(job, worker, job->step)) continue;
}

// In nanoseconds, roughly. Strict C has no clock that is as cheap.
static inline double @name@_now(void) {
#ifdef __aarch64__
  uint64_t ticks, per_second;
  __asm__ volatile("mrs %0, cntvct_el0\n\tmrs %1, cntfrq_el0" : "=r"(ticks), "=r"(per_second));
  return (double)ticks * 1e9 / (double)per_second;
#else
  return (double)__builtin_ia32_rdtsc() / 3;
#endif
}

#ifdef @NAME@_HAS_PTHREADS
@pool@

static inline void @name@_end_threads(void) { tilewright_pool2_end(); }
#else
static inline void @name@_end_threads(void) {}
#endif

static inline @name@_job @name@_new_job(
    const @name@_context* context, int number, int64_t blocks, const @name@_parameter* parameters) {
  static @name@_kernel* const kernels[] = {
@kernels@
  };
  const @name@_job job = {kernels[number], parameters, context->scratch, (int32_t)blocks, 1, 0};
  return job;
}

// Runs a job on as many threads as are `useful`, if the caller allows so many.
static inline void @name@_share(
    const @name@_threads* threads, int64_t useful, int is_long, void (*work)(void* job, int worker), void* job) {
  const int workers = useful < threads->count ? (int)useful : threads->count;
  if (workers <= 1) {
    work(job, 0);
  } else if (threads->run) {
    threads->run(threads->pool, workers, work, job);
  } else {
#ifdef @NAME@_HAS_PTHREADS
    tilewright_pool2_run(workers, is_long, (uint64_t)@name@_now(), work, job);
#else
    (void)is_long;
    work(job, 0);
#endif
  }
}

static inline @name@_status @name@_launch(
    const @name@_context* context, int number, int64_t blocks, int64_t useful, @name@_parameter* parameters, int count) {
  (void)count;
  @name@_job job = @name@_new_job(context, number, blocks, parameters);
  @name@_share(&context->threads, useful, context->is_long, @name@_work, &job);
  return @name@_success();
}
@timed@
@calls@
@each@

static inline @name@_status @entry@_run(const @entry@_arguments* arguments, const @name@_threads* threads) {
  @name@_context context = {{1, NULL, NULL}, NULL, 0};
  if (threads) context.threads = *threads;
  if (context.threads.count < 1) return @name@_report(@NAME@_BAD_ARGUMENT, "threads", "must count at least 1", 0);
  const @name@_status status = @entry@_check(&context, arguments);
  if (status.code) return status;
  const char* missing = @name@_missing_feature();
  if (missing) return @name@_report(@NAME@_UNSUPPORTED_DEVICE, missing, "is needed, and this processor lacks it", 0);

  // The kernels' own workspace starts on a cache line, and each worker's scratch follows it.
  @entry@_arguments aligned = *arguments;
  char* const start = (char*)aligned.workspace.data + (0 - (uintptr_t)aligned.workspace.data) % 64;
  aligned.workspace.data = start;
  context.scratch = start + @own_bytes@;
  context.is_long = @is_long@;
  return @entry@_launch_all(&context, &aligned);
}
@end@
