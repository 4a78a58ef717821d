// Threads that wait between calls. Every export in a program or shared library uses the same ones, so that one layer's
// threads never spin while the next layer's want the cores. A release that changes this code changes the 2 in its names.
#ifndef TILEWRIGHT_POOL2
#define TILEWRIGHT_POOL2

enum { TILEWRIGHT_POOL2_IDLE, TILEWRIGHT_POOL2_OFFERED, TILEWRIGHT_POOL2_WORKING, TILEWRIGHT_POOL2_ENDED };
enum { TILEWRIGHT_POOL2_SPINS = 20000 };  // before a thread sleeps: about a millisecond
enum { TILEWRIGHT_POOL2_BURST = 32, TILEWRIGHT_POOL2_PAUSE_NS = 500000 };  // Launches with no such pause are a burst.

// A cache line may take 200 ns to change cores. So an offer is one line, which holds nothing else that callers write.
typedef struct tilewright_pool2_thread {
  int state, worker, wakes_team;
  void (*work)(void* job, int worker);
  void* job;
  uint64_t float_mode;
  __attribute__((aligned(64))) struct tilewright_pool2_thread* next;
  int is_asleep;
  pthread_t handle;
  pthread_mutex_t lock;
  pthread_cond_t wake;
  void* allocation;
} tilewright_pool2_thread;

// A launch takes threads from `spare` and puts them back, so concurrent calls each have their own.
typedef struct {
  pthread_once_t once;
  pthread_mutex_t lock;
  tilewright_pool2_thread* spare;
  int awake;
  uint64_t launches_in_burst, last_launch_ns;
} tilewright_pool2_list;
#ifdef _WIN32
__attribute__((selectany))
#else
__attribute__((weak, visibility("hidden")))
#endif
tilewright_pool2_list tilewright_pool2 = {PTHREAD_ONCE_INIT, PTHREAD_MUTEX_INITIALIZER, NULL, 0, 0, 0};

// Rounding and flushing to zero are settings of each thread, and the caller's must apply to the whole result.
#ifdef __aarch64__
#define TILEWRIGHT_POOL2_PAUSE() __asm__ volatile("isb")
#define TILEWRIGHT_POOL2_GET_MODE(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode))
#define TILEWRIGHT_POOL2_SET_MODE(mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode))
#else
#define TILEWRIGHT_POOL2_PAUSE() __builtin_ia32_pause()
#define TILEWRIGHT_POOL2_GET_MODE(mode) ((mode) = __builtin_ia32_stmxcsr())
#define TILEWRIGHT_POOL2_SET_MODE(mode) __builtin_ia32_ldmxcsr((unsigned)(mode))
#endif

static inline int tilewright_pool2_state(tilewright_pool2_thread* thread) {
  return __atomic_load_n(&thread->state, __ATOMIC_SEQ_CST);
}

// The thread and its caller race for an offer: one to accept it, and the other to withdraw it.
static inline int tilewright_pool2_settle(tilewright_pool2_thread* thread, int state) {
  int offered = TILEWRIGHT_POOL2_OFFERED;
  return __atomic_compare_exchange_n(&thread->state, &offered, state, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static inline void tilewright_pool2_wake(tilewright_pool2_thread* thread) {
  if (!__atomic_load_n(&thread->is_asleep, __ATOMIC_SEQ_CST)) return;
  pthread_mutex_lock(&thread->lock);
  const int was_asleep = __atomic_exchange_n(&thread->is_asleep, 0, __ATOMIC_SEQ_CST);
  pthread_mutex_unlock(&thread->lock);
  if (was_asleep) pthread_cond_signal(&thread->wake);
}

// With more threads than cores, the one that is waited for may need this core.
static inline void tilewright_pool2_relax(unsigned spins) {
  if (spins % 64 == 63) sched_yield();
  TILEWRIGHT_POOL2_PAUSE();
}

// Once woken it spins again, even if the offer has gone: another is likely to follow.
static inline void tilewright_pool2_sleep(tilewright_pool2_thread* self) {
  __atomic_fetch_sub(&tilewright_pool2.awake, 1, __ATOMIC_RELAXED);
  pthread_mutex_lock(&self->lock);
  __atomic_store_n(&self->is_asleep, 1, __ATOMIC_SEQ_CST);
  if (tilewright_pool2_state(self) == TILEWRIGHT_POOL2_IDLE) pthread_cond_wait(&self->wake, &self->lock);
  __atomic_store_n(&self->is_asleep, 0, __ATOMIC_SEQ_CST);
  pthread_mutex_unlock(&self->lock);
  __atomic_fetch_add(&tilewright_pool2.awake, 1, __ATOMIC_RELAXED);
}

// For a team's first thread, while it works: its caller holds the others until then. It stops once the work has run out.
static inline void tilewright_pool2_wake_team(tilewright_pool2_thread* self) {
  for (tilewright_pool2_thread* other = self->next; other; other = other->next)
    if (tilewright_pool2_state(other) == TILEWRIGHT_POOL2_OFFERED) tilewright_pool2_wake(other);
}

static inline void* tilewright_pool2_serve(void* given) {
  tilewright_pool2_thread* self = (tilewright_pool2_thread*)given;
  unsigned spins = 0;
  __atomic_fetch_add(&tilewright_pool2.awake, 1, __ATOMIC_RELAXED);
  for (int state; (state = tilewright_pool2_state(self)) != TILEWRIGHT_POOL2_ENDED;) {
    if (state == TILEWRIGHT_POOL2_OFFERED && tilewright_pool2_settle(self, TILEWRIGHT_POOL2_WORKING)) {
      if (self->wakes_team) tilewright_pool2_wake_team(self);
      TILEWRIGHT_POOL2_SET_MODE(self->float_mode);
      self->work(self->job, self->worker);
      __atomic_store_n(&self->state, TILEWRIGHT_POOL2_IDLE, __ATOMIC_SEQ_CST);
      spins = 0;
    } else if (spins < TILEWRIGHT_POOL2_SPINS) {
      tilewright_pool2_relax(spins++);
    } else {
      tilewright_pool2_sleep(self);
      spins = 0;
    }
  }
  __atomic_fetch_sub(&tilewright_pool2.awake, 1, __ATOMIC_RELAXED);
  return NULL;
}

static inline void tilewright_pool2_free(tilewright_pool2_thread* thread) {
  pthread_cond_destroy(&thread->wake);
  pthread_mutex_destroy(&thread->lock);
  free(thread->allocation);
}

// NULL if the system has no more to give.
static inline tilewright_pool2_thread* tilewright_pool2_start(void) {
  char* allocation = (char*)calloc(1, sizeof(tilewright_pool2_thread) + 64);
  if (!allocation) return NULL;
  tilewright_pool2_thread* thread = (tilewright_pool2_thread*)(void*)(allocation + (0 - (uintptr_t)allocation) % 64);
  thread->allocation = allocation;
  pthread_mutex_init(&thread->lock, NULL);
  pthread_cond_init(&thread->wake, NULL);
#if defined(SIG_SETMASK) && !defined(_WIN32)
  // The application's signals are for its own threads. A fault is for the thread that caused it.
  const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
  sigset_t blocked, before;
  sigfillset(&blocked);
  for (size_t each = 0; each < sizeof faults / sizeof *faults; ++each) sigdelset(&blocked, faults[each]);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
#endif
  const int error = pthread_create(&thread->handle, NULL, tilewright_pool2_serve, thread);
#if defined(SIG_SETMASK) && !defined(_WIN32)
  pthread_sigmask(SIG_SETMASK, &before, NULL);
#endif
  if (!error) return thread;
  tilewright_pool2_free(thread);
  return NULL;
}

static inline void tilewright_pool2_lock(void) { pthread_mutex_lock(&tilewright_pool2.lock); }
static inline void tilewright_pool2_unlock(void) { pthread_mutex_unlock(&tilewright_pool2.lock); }

// A forked child has none of the threads, and starts its own.
static inline void tilewright_pool2_forget(void) {
  for (tilewright_pool2_thread* thread; (thread = tilewright_pool2.spare); free(thread->allocation))
    tilewright_pool2.spare = thread->next;
  tilewright_pool2.awake = 0;
  tilewright_pool2_unlock();
}

static inline void tilewright_pool2_watch_forks(void) {
#ifndef _WIN32
  pthread_atfork(tilewright_pool2_lock, tilewright_pool2_unlock, tilewright_pool2_forget);
#endif
}

static inline tilewright_pool2_thread* tilewright_pool2_take_spare(void) {
  pthread_once(&tilewright_pool2.once, tilewright_pool2_watch_forks);
  tilewright_pool2_lock();
  tilewright_pool2_thread* thread = tilewright_pool2.spare;
  if (thread) tilewright_pool2.spare = thread->next;
  tilewright_pool2_unlock();
  return thread;
}

static inline int tilewright_pool2_is_in_burst(uint64_t now_ns) {
  const uint64_t pause_ns = now_ns - __atomic_load_n(&tilewright_pool2.last_launch_ns, __ATOMIC_RELAXED);
  const uint64_t before = __atomic_load_n(&tilewright_pool2.launches_in_burst, __ATOMIC_RELAXED);
  const uint64_t launches = pause_ns < TILEWRIGHT_POOL2_PAUSE_NS ? before + 1 : 1;
  __atomic_store_n(&tilewright_pool2.last_launch_ns, now_ns, __ATOMIC_RELAXED);
  __atomic_store_n(&tilewright_pool2.launches_in_burst, launches, __ATOMIC_RELAXED);
  return launches >= TILEWRIGHT_POOL2_BURST;
}

// The caller is worker 0. It never waits for a thread to wake: one that is late finds its offer withdrawn.
static inline void tilewright_pool2_run(
    int workers, int is_long, uint64_t now_ns, void (*work)(void* job, int worker), void* job) {
  // Waking costs more than a short launch gains, unless many follow. It makes do with the threads that are awake.
  const int wakes = tilewright_pool2_is_in_burst(now_ns) || is_long;
  const int awake = __atomic_load_n(&tilewright_pool2.awake, __ATOMIC_RELAXED);
  if (!wakes && workers > 1 + awake) workers = 1 + awake;

  tilewright_pool2_thread *team = NULL, *thread;
  int size = 0, has_sleeper = 0;
  for (; size < workers - 1; ++size) {
    if (!(thread = tilewright_pool2_take_spare()) && !(wakes && (thread = tilewright_pool2_start()))) break;
    has_sleeper |= __atomic_load_n(&thread->is_asleep, __ATOMIC_RELAXED);
    thread->next = team, team = thread;
  }
  uint64_t float_mode;
  TILEWRIGHT_POOL2_GET_MODE(float_mode);
  // Each waking is a system call, so the caller wakes one thread, and that one wakes the rest. Its offer comes last.
  for (thread = team; size; --size) {
    thread = thread->next ? thread->next : team;
    thread->work = work, thread->job = job, thread->worker = size, thread->float_mode = float_mode;
    thread->wakes_team = thread == team && wakes && has_sleeper;
    __atomic_store_n(&thread->state, TILEWRIGHT_POOL2_OFFERED, __ATOMIC_RELEASE);
  }
  // One that falls asleep at this very moment misses its offer, and is woken by the next.
  if (team && wakes) tilewright_pool2_wake(team);

  work(job, 0);
  for (thread = team; thread; thread = thread->next)
    if (tilewright_pool2_state(thread) == TILEWRIGHT_POOL2_OFFERED) tilewright_pool2_settle(thread, TILEWRIGHT_POOL2_IDLE);
  while ((thread = team)) {
    for (unsigned spins = 0; tilewright_pool2_state(thread) != TILEWRIGHT_POOL2_IDLE;) tilewright_pool2_relax(spins++);
    team = thread->next;
    tilewright_pool2_lock();
    thread->next = tilewright_pool2.spare, tilewright_pool2.spare = thread;
    tilewright_pool2_unlock();
  }
}

static inline void tilewright_pool2_end(void) {
  for (tilewright_pool2_thread* thread; (thread = tilewright_pool2_take_spare()); tilewright_pool2_free(thread)) {
    __atomic_store_n(&thread->state, TILEWRIGHT_POOL2_ENDED, __ATOMIC_SEQ_CST);
    tilewright_pool2_wake(thread);
    pthread_join(thread->handle, NULL);
  }
}

#ifndef _WIN32
// The threads must not outlive their code, which dlclose unmaps.
__attribute__((destructor)) static void tilewright_pool2_unload(void) {
  if (__atomic_load_n(&tilewright_pool2.spare, __ATOMIC_RELAXED)) tilewright_pool2_end();
}
#endif
#endif
