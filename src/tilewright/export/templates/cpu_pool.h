// Threads that wait between calls. Every export in a program or shared library uses the same ones, so that one layer's
// threads never spin while the next layer's want the cores. A release that changes this code changes the 1 in its names.
#ifndef TILEWRIGHT_POOL1
#define TILEWRIGHT_POOL1

enum { TILEWRIGHT_POOL1_IDLE, TILEWRIGHT_POOL1_OFFERED, TILEWRIGHT_POOL1_WORKING, TILEWRIGHT_POOL1_ENDED };
enum { TILEWRIGHT_POOL1_SPINS = 20000 };  // before a thread sleeps: about a millisecond
enum { TILEWRIGHT_POOL1_SHORT_OFFERS = 32 };

typedef struct tilewright_pool1_thread {
  int state, is_asleep, worker;
  unsigned short_offers;
  void (*work)(void* job, int worker);
  void* job;
  uint64_t float_mode;
  struct tilewright_pool1_thread* next;
  pthread_t handle;
  pthread_mutex_t lock;
  pthread_cond_t wake;
  char padding[64];  // so that no two states share a cache line
} tilewright_pool1_thread;

// A launch takes threads from `spare` and puts them back, so concurrent calls each have their own.
typedef struct {
  pthread_once_t once;
  pthread_mutex_t lock;
  tilewright_pool1_thread* spare;
} tilewright_pool1_list;
#ifdef _WIN32
__attribute__((selectany))
#else
__attribute__((weak, visibility("hidden")))
#endif
tilewright_pool1_list tilewright_pool1 = {PTHREAD_ONCE_INIT, PTHREAD_MUTEX_INITIALIZER, NULL};

// Rounding and flushing to zero are settings of each thread, and the caller's must apply to the whole result.
#ifdef __aarch64__
#define TILEWRIGHT_POOL1_PAUSE() __asm__ volatile("isb")
#define TILEWRIGHT_POOL1_GET_MODE(mode) __asm__ volatile("mrs %0, fpcr" : "=r"(mode))
#define TILEWRIGHT_POOL1_SET_MODE(mode) __asm__ volatile("msr fpcr, %0" : : "r"(mode))
#else
#define TILEWRIGHT_POOL1_PAUSE() __builtin_ia32_pause()
#define TILEWRIGHT_POOL1_GET_MODE(mode) ((mode) = __builtin_ia32_stmxcsr())
#define TILEWRIGHT_POOL1_SET_MODE(mode) __builtin_ia32_ldmxcsr((unsigned)(mode))
#endif

static inline int tilewright_pool1_state(tilewright_pool1_thread* thread) {
  return __atomic_load_n(&thread->state, __ATOMIC_SEQ_CST);
}

// The thread and its caller race for an offer: one to accept it, and the other to withdraw it.
static inline int tilewright_pool1_settle(tilewright_pool1_thread* thread, int state) {
  int offered = TILEWRIGHT_POOL1_OFFERED;
  return __atomic_compare_exchange_n(&thread->state, &offered, state, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

static inline void tilewright_pool1_wake(tilewright_pool1_thread* thread) {
  if (!__atomic_load_n(&thread->is_asleep, __ATOMIC_SEQ_CST)) return;
  pthread_mutex_lock(&thread->lock);
  const int was_asleep = __atomic_exchange_n(&thread->is_asleep, 0, __ATOMIC_SEQ_CST);
  pthread_mutex_unlock(&thread->lock);
  if (was_asleep) pthread_cond_signal(&thread->wake);
}

// With more threads than cores, the one that is waited for may need this core.
static inline void tilewright_pool1_relax(unsigned spins) {
  if (spins % 64 == 63) sched_yield();
  TILEWRIGHT_POOL1_PAUSE();
}

// Once woken it spins again, even if the offer has gone: another is likely to follow.
static inline void tilewright_pool1_sleep(tilewright_pool1_thread* self) {
  pthread_mutex_lock(&self->lock);
  __atomic_store_n(&self->is_asleep, 1, __ATOMIC_SEQ_CST);
  if (tilewright_pool1_state(self) == TILEWRIGHT_POOL1_IDLE) pthread_cond_wait(&self->wake, &self->lock);
  __atomic_store_n(&self->is_asleep, 0, __ATOMIC_SEQ_CST);
  pthread_mutex_unlock(&self->lock);
}

static inline void* tilewright_pool1_serve(void* given) {
  tilewright_pool1_thread* self = (tilewright_pool1_thread*)given;
  unsigned spins = 0;
  for (int state; (state = tilewright_pool1_state(self)) != TILEWRIGHT_POOL1_ENDED;) {
    if (state == TILEWRIGHT_POOL1_OFFERED && tilewright_pool1_settle(self, TILEWRIGHT_POOL1_WORKING)) {
      TILEWRIGHT_POOL1_SET_MODE(self->float_mode);
      self->work(self->job, self->worker);
      __atomic_store_n(&self->state, TILEWRIGHT_POOL1_IDLE, __ATOMIC_SEQ_CST);
      spins = 0;
    } else if (spins < TILEWRIGHT_POOL1_SPINS) {
      tilewright_pool1_relax(spins++);
    } else {
      tilewright_pool1_sleep(self);
      spins = 0;
    }
  }
  return NULL;
}

static inline void tilewright_pool1_free(tilewright_pool1_thread* thread) {
  pthread_cond_destroy(&thread->wake);
  pthread_mutex_destroy(&thread->lock);
  free(thread);
}

// NULL if the system has no more to give.
static inline tilewright_pool1_thread* tilewright_pool1_start(void) {
  tilewright_pool1_thread* thread = (tilewright_pool1_thread*)calloc(1, sizeof *thread);
  if (!thread) return NULL;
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
  const int error = pthread_create(&thread->handle, NULL, tilewright_pool1_serve, thread);
#if defined(SIG_SETMASK) && !defined(_WIN32)
  pthread_sigmask(SIG_SETMASK, &before, NULL);
#endif
  if (!error) return thread;
  tilewright_pool1_free(thread);
  return NULL;
}

static inline void tilewright_pool1_lock(void) { pthread_mutex_lock(&tilewright_pool1.lock); }
static inline void tilewright_pool1_unlock(void) { pthread_mutex_unlock(&tilewright_pool1.lock); }

// A forked child has none of the threads, and starts its own.
static inline void tilewright_pool1_forget(void) {
  for (tilewright_pool1_thread* thread; (thread = tilewright_pool1.spare); free(thread)) tilewright_pool1.spare = thread->next;
  tilewright_pool1_unlock();
}

static inline void tilewright_pool1_watch_forks(void) {
#ifndef _WIN32
  pthread_atfork(tilewright_pool1_lock, tilewright_pool1_unlock, tilewright_pool1_forget);
#endif
}

static inline tilewright_pool1_thread* tilewright_pool1_take_spare(void) {
  pthread_once(&tilewright_pool1.once, tilewright_pool1_watch_forks);
  tilewright_pool1_lock();
  tilewright_pool1_thread* thread = tilewright_pool1.spare;
  if (thread) tilewright_pool1.spare = thread->next;
  tilewright_pool1_unlock();
  return thread;
}

// The caller is worker 0. It never waits for a thread to wake: one that is late finds its offer withdrawn.
static inline void tilewright_pool1_run(int workers, int is_long, void (*work)(void* job, int worker), void* job) {
  uint64_t float_mode;
  TILEWRIGHT_POOL1_GET_MODE(float_mode);
  tilewright_pool1_thread *team = NULL, *thread;
  for (int worker = 1; worker < workers; ++worker) {
    if (!(thread = tilewright_pool1_take_spare()) && !(thread = tilewright_pool1_start())) break;
    thread->work = work, thread->job = job, thread->worker = worker, thread->float_mode = float_mode;
    thread->next = team, team = thread;
    __atomic_store_n(&thread->state, TILEWRIGHT_POOL1_OFFERED, __ATOMIC_SEQ_CST);
    // Waking costs more than a short call gains, so those do it only now and then, in case many follow.
    if (is_long || ++thread->short_offers % TILEWRIGHT_POOL1_SHORT_OFFERS == 0) tilewright_pool1_wake(thread);
  }
  work(job, 0);
  for (thread = team; thread; thread = thread->next) tilewright_pool1_settle(thread, TILEWRIGHT_POOL1_IDLE);
  while ((thread = team)) {
    for (unsigned spins = 0; tilewright_pool1_state(thread) != TILEWRIGHT_POOL1_IDLE;) tilewright_pool1_relax(spins++);
    team = thread->next;
    tilewright_pool1_lock();
    thread->next = tilewright_pool1.spare, tilewright_pool1.spare = thread;
    tilewright_pool1_unlock();
  }
}

static inline void tilewright_pool1_end(void) {
  for (tilewright_pool1_thread* thread; (thread = tilewright_pool1_take_spare()); tilewright_pool1_free(thread)) {
    __atomic_store_n(&thread->state, TILEWRIGHT_POOL1_ENDED, __ATOMIC_SEQ_CST);
    tilewright_pool1_wake(thread);
    pthread_join(thread->handle, NULL);
  }
}

#ifndef _WIN32
// The threads must not outlive their code, which dlclose unmaps.
__attribute__((destructor)) static void tilewright_pool1_unload(void) {
  if (__atomic_load_n(&tilewright_pool1.spare, __ATOMIC_RELAXED)) tilewright_pool1_end();
}
#endif
#endif
