
// Nothing says what a written kernel's block costs, so each launch times one for the next. These are nanoseconds: the
// least work that repays a step, a thread that is spinning, and one that is asleep.
enum { @NAME@_STEP_NS = 2000, @NAME@_WORKER_NS = 8000, @NAME@_WAKING_NS = 60000 };

typedef struct {
  @name@_job job;
  int64_t block_ns;
} @name@_timed_job;

static inline void @name@_timed_step(@name@_timed_job* timed, int32_t step) {
  const double start = @name@_now();
  const int done = @name@_step(&timed->job, 0, step);
  const double ns = done ? (@name@_now() - start) / done : (double)timed->block_ns;
  timed->block_ns = ns < 1 ? 1 : ns < 1e9 ? (int64_t)ns : 1000000000;
}

static inline void @name@_timed_work(void* shared, int worker) {
  @name@_timed_job* timed = (@name@_timed_job*)shared;
  if (!worker) @name@_timed_step(timed, timed->job.step);
  @name@_work(&timed->job, worker);
}

static inline @name@_status @name@_launch_timed(
    const @name@_context* context, int number, int64_t blocks, @name@_parameter* parameters, int count) {
  static int64_t last_block_ns[@count@];
  (void)count;
  @name@_timed_job timed = {@name@_new_job(context, number, blocks, parameters), 0};
  timed.block_ns = __atomic_load_n(&last_block_ns[number], __ATOMIC_RELAXED);
  // Other scalars may have made its blocks longer, so a launch that seems short tries one first.
  if (timed.block_ns * blocks < @NAME@_WAKING_NS) @name@_timed_step(&timed, 1), --blocks;
  const int64_t ns = timed.block_ns * blocks, useful = ns / @NAME@_WORKER_NS;
  timed.job.step = (int32_t)(1 + @NAME@_STEP_NS / timed.block_ns);
  @name@_share(&context->threads, useful < blocks ? useful : blocks, ns >= @NAME@_WAKING_NS, @name@_timed_work, &timed);
  __atomic_store_n(&last_block_ns[number], timed.block_ns, __ATOMIC_RELAXED);
  return @name@_success();
}
