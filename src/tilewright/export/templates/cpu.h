// The threads that a call may use. Their number does not change the result.
typedef struct {
  int count;  // at least 1
  // Your own pool, if you have one. It must call work(job, worker) once for each worker from 0 to workers - 1, in
  // any order and on any threads, and return when all have. If this is NULL, threads are started at first need, and kept.
  void (*run)(void* pool, int workers, void (*work)(void* job, int worker), void* job);
  void* pool;
} @name@_threads;

// Computes the product, and returns when it is done. With NULL for `threads` it uses only the calling thread.
// Any thread may call it.
static inline @name@_status @name@_run(const @name@_arguments* arguments, const @name@_threads* threads);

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
  int32_t blocks;
  int64_t next_block;
} @name@_job;

// Workers take blocks until none is left, so one that starts late, or never, does no harm.
static inline void @name@_work(void* shared, int worker) {
  @name@_job* job = (@name@_job*)shared;
  char* scratch = job->scratch + (size_t)worker * @scratch_bytes@;
  for (int64_t block; (block = __atomic_fetch_add(&job->next_block, 1, __ATOMIC_RELAXED)) < job->blocks;)
    job->kernel(job->parameters, scratch, (int32_t)block, job->blocks);
}

#ifdef @NAME@_HAS_PTHREADS
@pool@

static inline void @name@_end_threads(void) { tilewright_pool1_end(); }
#else
static inline void @name@_end_threads(void) {}
#endif

static inline @name@_status @name@_launch(
    const @name@_context* context, int number, int64_t blocks, int64_t useful, @name@_parameter* parameters, int count) {
  static @name@_kernel* const kernels[] = {
@kernels@
  };
  (void)count;
  @name@_job job = {kernels[number], parameters, context->scratch, (int32_t)blocks, 0};
  const int workers = useful < context->threads.count ? (int)useful : context->threads.count;
  if (workers <= 1) {
    @name@_work(&job, 0);
  } else if (context->threads.run) {
    context->threads.run(context->threads.pool, workers, @name@_work, &job);
  } else {
#ifdef @NAME@_HAS_PTHREADS
    tilewright_pool1_run(workers, context->is_long, @name@_work, &job);
#else
    @name@_work(&job, 0);
#endif
  }
  return @name@_success();
}

@calls@

static inline @name@_status @name@_run(const @name@_arguments* arguments, const @name@_threads* threads) {
  @name@_context context = {{1, NULL, NULL}, NULL, 0};
  if (threads) context.threads = *threads;
  if (context.threads.count < 1) return @name@_report(@NAME@_BAD_ARGUMENT, "threads", "must count at least 1", 0);
  const @name@_status status = @name@_check(&context, arguments);
  if (status.code) return status;
  const char* missing = @name@_missing_feature();
  if (missing) return @name@_report(@NAME@_UNSUPPORTED_DEVICE, missing, "is needed, and this processor lacks it", 0);

  // The kernels' own workspace starts on a cache line, and each worker's scratch follows it.
  @name@_arguments aligned = *arguments;
  char* const start = (char*)aligned.workspace.data + (0 - (uintptr_t)aligned.workspace.data) % 64;
  aligned.workspace.data = start;
  context.scratch = start + @own_bytes@;
  context.is_long = arguments->m >= @first_long_m@;
  return @name@_launch_all(&context, &aligned);
}
