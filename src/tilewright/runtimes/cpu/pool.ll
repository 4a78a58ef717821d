; The native half of the thread pool; pool.py has the other.
;
; A caller publishes a job, invites some workers, and starts on the blocks itself. Each thread has a
; first block of its own, so it starts without contention, on data that its cache may still hold.
; The rest are claimed from one counter, and a worker that wakes too late loses even its first. Idle
; workers spin briefly, then sleep on a CPython lock, which every platform has and which needs no GIL.
; Or the workers are the members of an OpenMP parallel region, and how they idle is their runtime's affair.

; the kernel, the number of blocks, and then the kernel's arguments
%Job = type { ptr, i64 }
; one word of a job: a value, and the position of the call's word that is added to it, or -1
%Field = type { i64, i64 }
; GOMP_parallel_start, GOMP_parallel_end, omp_get_thread_num and omp_in_parallel, or nulls
%OpenMp = type { ptr, ptr, ptr, ptr }
; the job, the workers, how many are invited, a lock that is always held, OpenMP, the caller's floating-point mode,
; and on a line of its own the next block
%Pool = type { ptr, ptr, i64, ptr, %OpenMp, i64, [7 x i64], i64 }
; state (0 idle, 1 asleep, 2 invited, 3 working), its lock, its scratch, the pool, its first block
%Worker = type { i64, ptr, ptr, ptr, i64, [11 x i64] }
; the calling thread's Python state, and the tick in which it last looked for signals
%Caller = type { ptr, i64 }
; just before each thread's scratch: the job's next block, which is negative once it is abandoned, and the caller or null
%Listener = type { ptr, ptr }

declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()
declare ptr @PyErr_Occurred()
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyBytes_AsString(ptr)
declare i64 @PyBytes_Size(ptr)
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i32 @tilewright_yield()
declare i32 @tilewright_timespec_get(ptr, i32)

; One turn of a wait. Now and then it offers the core, which the thread that it waits for may be queueing for.
define private void @relax(i64 %spins) alwaysinline {
entry:
  $relax
  %phase = and i64 %spins, 255
  %due = icmp eq i64 %phase, 255
  br i1 %due, label %offer, label %done
offer:
  call i32 @tilewright_yield()
  br label %done
done:
  ret void
}

; The floating-point mode: how results are rounded, and whether subnormals are flushed.
define private i64 @float_mode() alwaysinline {
  $read_mode
  ret i64 %mode
}

define private void @set_float_mode(i64 %mode) alwaysinline {
  $write_mode
  ret void
}

; The time, in ticks of about a quarter of a second.
define private i64 @tick() {
  %time = alloca { i64, i64 }
  call i32 @tilewright_timespec_get(ptr %time, i32 1)
  %fields = load { i64, i32 }, ptr %time
  %seconds = extractvalue { i64, i32 } %fields, 0
  %nanoseconds = extractvalue { i64, i32 } %fields, 1
  %quarter.32 = lshr i32 %nanoseconds, 28
  %quarter = zext i32 %quarter.32 to i64
  %whole = shl i64 %seconds, 2
  %tick = or i64 %whole, %quarter
  ret i64 %tick
}

define private void @release_interpreter(ptr %caller) {
  %thread = call ptr @PyEval_SaveThread()
  %now = call i64 @tick()
  %tick.field = getelementptr %Caller, ptr %caller, i32 0, i32 1
  store ptr %thread, ptr %caller
  store i64 %now, ptr %tick.field
  ret void
}

define private void @resume_interpreter(ptr %caller) {
  %thread = load ptr, ptr %caller
  call void @PyEval_RestoreThread(ptr %thread)
  ret void
}

; Whether the job is abandoned. On the calling thread this runs Python's signal handlers, once a tick since the GIL
; may be busy. If one raises, its exception stays set, and every thread stops at its next look. Kernels call it too.
define i1 @tilewright_is_abandoned(ptr %scratch) {
entry:
  %listener = getelementptr %Listener, ptr %scratch, i32 -1
  %fields = load %Listener, ptr %listener
  %counter = extractvalue %Listener %fields, 0
  %caller = extractvalue %Listener %fields, 1
  %next = load atomic i64, ptr %counter monotonic, align 8
  %abandoned = icmp slt i64 %next, 0
  %is.worker = icmp eq ptr %caller, null
  %settled = or i1 %abandoned, %is.worker
  br i1 %settled, label %done, label %consult
consult:
  %tick.field = getelementptr %Caller, ptr %caller, i32 0, i32 1
  %then = load i64, ptr %tick.field
  %now = call i64 @tick()
  %recent = icmp eq i64 %now, %then
  br i1 %recent, label %done, label %look
look:
  call void @resume_interpreter(ptr %caller)
  %status = call i32 @PyErr_CheckSignals()
  call void @release_interpreter(ptr %caller)
  %raised = icmp ne i32 %status, 0
  br i1 %raised, label %abandon, label %done
abandon:
  store atomic i64 u0x8000000000000000, ptr %counter monotonic, align 8
  ret i1 true
done:
  ret i1 %abandoned
}

define private void @work(ptr %job, i64 %first, ptr %counter, ptr %scratch, ptr %caller) {
entry:
  %fields = load %Job, ptr %job
  %kernel = extractvalue %Job %fields, 0
  %blocks = extractvalue %Job %fields, 1
  %arguments = getelementptr %Job, ptr %job, i32 1
  %blocks.32 = trunc i64 %blocks to i32
  %counter.field = getelementptr %Listener, ptr %scratch, i32 -1, i32 0
  %caller.field = getelementptr %Listener, ptr %scratch, i32 -1, i32 1
  store ptr %counter, ptr %counter.field
  store ptr %caller, ptr %caller.field
  br label %check
check:
  %block = phi i64 [%first, %entry], [%claimed, %claim]
  %remains = icmp ult i64 %block, %blocks
  br i1 %remains, label %run, label %done
run:
  %block.32 = trunc i64 %block to i32
  call void %kernel(ptr %arguments, ptr %scratch, i32 %block.32, i32 %blocks.32)
  %next = load atomic i64, ptr %counter monotonic, align 8  ; Looking is cheaper than claiming in vain.
  %more = icmp ult i64 %next, %blocks
  br i1 %more, label %listen, label %done
listen:
  %abandoned = call i1 @tilewright_is_abandoned(ptr %scratch)
  br i1 %abandoned, label %done, label %claim
claim:
  %claimed = atomicrmw add ptr %counter, i64 1 monotonic
  br label %check
done:
  ret void
}

; One thread's share. It ends by withdrawing each invitation that was not taken up, and running its block.
define private void @take_part(ptr %pool, i64 %first, ptr %scratch, ptr %caller) {
entry:
  %fields = load { ptr, ptr, i64 }, ptr %pool
  %job = extractvalue { ptr, ptr, i64 } %fields, 0
  %workers = extractvalue { ptr, ptr, i64 } %fields, 1
  %helpers = extractvalue { ptr, ptr, i64 } %fields, 2
  %counter = getelementptr %Pool, ptr %pool, i32 0, i32 7
  call void @work(ptr %job, i64 %first, ptr %counter, ptr %scratch, ptr %caller)
  br label %review
review:
  %helper = phi i64 [0, %entry], [%its.block, %reviewed]
  %its.block = add i64 %helper, 1
  %state = getelementptr %Worker, ptr %workers, i64 %helper
  %now = load atomic i64, ptr %state monotonic, align 8
  %unanswered = icmp eq i64 %now, 2
  br i1 %unanswered, label %withdraw, label %reviewed
withdraw:
  %withdrawing = cmpxchg ptr %state, i64 2, i64 0 seq_cst seq_cst
  %withdrawn = extractvalue { i64, i1 } %withdrawing, 1
  br i1 %withdrawn, label %stand.in, label %reviewed
stand.in:
  call void @work(ptr %job, i64 %its.block, ptr %counter, ptr %scratch, ptr %caller)
  br label %reviewed
reviewed:
  %more = icmp ult i64 %its.block, %helpers
  br i1 %more, label %review, label %done
done:
  ret void
}

; A worker's share, unless its invitation has been withdrawn.
define private void @answer(ptr %state) {
entry:
  %accepting = cmpxchg ptr %state, i64 2, i64 3 seq_cst seq_cst
  %accepted = extractvalue { i64, i1 } %accepting, 1
  br i1 %accepted, label %help, label %done
help:
  %scratch.field = getelementptr %Worker, ptr %state, i32 0, i32 2
  %pool.field = getelementptr %Worker, ptr %state, i32 0, i32 3
  %first.field = getelementptr %Worker, ptr %state, i32 0, i32 4
  %scratch = load ptr, ptr %scratch.field
  %pool = load ptr, ptr %pool.field
  %first = load i64, ptr %first.field
  %mode.field = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %callers.mode = load i64, ptr %mode.field
  %own.mode = call i64 @float_mode()
  call void @set_float_mode(i64 %callers.mode)
  call void @take_part(ptr %pool, i64 %first, ptr %scratch, ptr null)
  call void @set_float_mode(i64 %own.mode)
  store atomic i64 0, ptr %state release, align 8
  br label %done
done:
  ret void
}

; The parallel region, for every member but the caller. Those who were not invited return at once.
define private void @attend(ptr %pool) {
entry:
  %fields = load { ptr, ptr, i64, ptr, %OpenMp }, ptr %pool
  %workers = extractvalue { ptr, ptr, i64, ptr, %OpenMp } %fields, 1
  %helpers = extractvalue { ptr, ptr, i64, ptr, %OpenMp } %fields, 2
  %omp_get_thread_num = extractvalue { ptr, ptr, i64, ptr, %OpenMp } %fields, 4, 2
  %member.32 = call i32 %omp_get_thread_num()
  %member = zext i32 %member.32 to i64
  %helper = sub i64 %member, 1
  %invited = icmp ult i64 %helper, %helpers
  br i1 %invited, label %accept, label %done
accept:
  %state = getelementptr %Worker, ptr %workers, i64 %helper
  call void @answer(ptr %state)
  br label %done
done:
  ret void
}

; Starts OpenMP's whole team, if the pool is OpenMP's and no enclosing region has the cores. Says whether it did.
define private i1 @open_region(ptr %pool) {
entry:
  %openmp.field = getelementptr %Pool, ptr %pool, i32 0, i32 4
  %openmp = load %OpenMp, ptr %openmp.field
  %GOMP_parallel_start = extractvalue %OpenMp %openmp, 0
  %omp_in_parallel = extractvalue %OpenMp %openmp, 3
  %has.own.threads = icmp eq ptr %GOMP_parallel_start, null
  br i1 %has.own.threads, label %decline, label %look
look:
  %in.parallel = call i32 %omp_in_parallel()
  %is.nested = icmp ne i32 %in.parallel, 0
  br i1 %is.nested, label %decline, label %open
open:
  call void %GOMP_parallel_start(ptr @attend, ptr %pool, i32 0)
  ret i1 true
decline:
  ret i1 false
}

; Runs every block on the calling thread.
define private void @run_alone(ptr %job, ptr %scratch) {
  %caller = alloca %Caller
  %counter = alloca i64
  call void @release_interpreter(ptr %caller)
  store i64 1, ptr %counter
  call void @work(ptr %job, i64 0, ptr %counter, ptr %scratch, ptr %caller)
  call void @resume_interpreter(ptr %caller)
  ret void
}

; Runs every block, with the help of the first `helpers` workers. One caller at a time.
define private void @run_together(ptr %job, ptr %scratch, ptr %pool, i64 %helpers) {
entry:
  %caller = alloca %Caller
  call void @release_interpreter(ptr %caller)
  %helpers.field = getelementptr %Pool, ptr %pool, i32 0, i32 2
  %mode.field = getelementptr %Pool, ptr %pool, i32 0, i32 5
  %counter = getelementptr %Pool, ptr %pool, i32 0, i32 7
  %fields = load { ptr, ptr, i64, ptr }, ptr %pool
  %workers = extractvalue { ptr, ptr, i64, ptr } %fields, 1
  %held = extractvalue { ptr, ptr, i64, ptr } %fields, 3
  store ptr %job, ptr %pool
  store i64 %helpers, ptr %helpers.field
  %mode = call i64 @float_mode()
  store i64 %mode, ptr %mode.field
  %threads = add i64 %helpers, 1
  store i64 %threads, ptr %counter
  %start.field = getelementptr %Pool, ptr %pool, i32 0, i32 4, i32 0
  %GOMP_parallel_start = load ptr, ptr %start.field
  %may.sleep = icmp eq ptr %GOMP_parallel_start, null
  br label %invite
invite:
  %guest = phi i64 [0, %entry], [%next.guest, %invited]
  %guest.state = getelementptr %Worker, ptr %workers, i64 %guest
  br i1 %may.sleep, label %ask, label %post
post:  ; Exchanges wait for one line after another, where stores overlap. And OpenMP wakes its own threads.
  store atomic i64 2, ptr %guest.state release, align 8
  br label %invited
ask:
  %was = atomicrmw xchg ptr %guest.state, i64 2 seq_cst
  %asleep = icmp eq i64 %was, 1
  br i1 %asleep, label %wake, label %invited
wake:
  %lock.field = getelementptr %Worker, ptr %guest.state, i32 0, i32 1
  %lock = load ptr, ptr %lock.field
  call void @PyThread_release_lock(ptr %lock)
  br label %invited
invited:
  %next.guest = add i64 %guest, 1
  %more.guests = icmp ult i64 %next.guest, %helpers
  br i1 %more.guests, label %invite, label %gather
gather:
  %has.region = call i1 @open_region(ptr %pool)
  call void @take_part(ptr %pool, i64 0, ptr %scratch, ptr %caller)
  br label %dismiss
dismiss:
  %helper = phi i64 [0, %gather], [%next.helper, %dismissed]
  %state = getelementptr %Worker, ptr %workers, i64 %helper
  br label %watch
watch:
  %spins = phi i64 [0, %dismiss], [%next.spins, %wait], [%next.spins, %doze]
  %now = load atomic i64, ptr %state acquire, align 8
  %working = icmp eq i64 %now, 3
  br i1 %working, label %wait, label %dismissed
wait:
  call void @relax(i64 %spins)
  %next.spins = add i64 %spins, 1
  %patient = icmp ult i64 %spins, $spins
  br i1 %patient, label %watch, label %doze
doze:
  call i32 @PyThread_acquire_lock_timed(ptr %held, i64 20, i32 0)
  call i1 @tilewright_is_abandoned(ptr %scratch)
  br label %watch
dismissed:
  %next.helper = add i64 %helper, 1
  %more.helpers = icmp ult i64 %next.helper, %helpers
  br i1 %more.helpers, label %dismiss, label %disperse
disperse:
  %end.field = getelementptr %Pool, ptr %pool, i32 0, i32 4, i32 1
  %GOMP_parallel_end = load ptr, ptr %end.field
  %has.team = icmp ne ptr %GOMP_parallel_end, null  ; Not if a signal handler has forked, and this is the child.
  %must.close = and i1 %has.region, %has.team
  br i1 %must.close, label %close.region, label %done
close.region:
  call void %GOMP_parallel_end()
  br label %done
done:
  call void @resume_interpreter(ptr %caller)
  ret void
}

; A built-in function of Python's, since ctypes and struct would take longer than a small product.
; Its arguments: a job's fields as bytes, the call's words as a tuple, the scratch, the pool, and the number of helpers.
; On Windows a stack probe would call a compiler's helper, which a process need not have.
define ptr @launch(ptr %self, ptr %arguments, i64 %argument.count) "no-stack-arg-probe" {
entry:
  %objects = load [5 x ptr], ptr %arguments
  %bytes = extractvalue [5 x ptr] %objects, 0
  %words = extractvalue [5 x ptr] %objects, 1
  %fields = call ptr @PyBytes_AsString(ptr %bytes)
  %size = call i64 @PyBytes_Size(ptr %bytes)
  %count = lshr i64 %size, 4
  %job = alloca i64, i64 %count
  br label %read
read:
  %place = phi i64 [0, %entry], [%next.place, %write]
  %field.address = getelementptr %Field, ptr %fields, i64 %place
  %field = load %Field, ptr %field.address
  %value = extractvalue %Field %field, 0
  %position = extractvalue %Field %field, 1
  %is.constant = icmp slt i64 %position, 0
  br i1 %is.constant, label %write, label %add
add:
  %word.object = call ptr @PyTuple_GetItem(ptr %words, i64 %position)
  %word = call i64 @PyLong_AsUnsignedLongLongMask(ptr %word.object)
  %sum = add i64 %value, %word
  br label %write
write:
  %filled = phi i64 [%value, %read], [%sum, %add]
  %destination = getelementptr i64, ptr %job, i64 %place
  store i64 %filled, ptr %destination
  %next.place = add i64 %place, 1
  %more = icmp ult i64 %next.place, %count
  br i1 %more, label %read, label %check
check:
  %scratch.object = extractvalue [5 x ptr] %objects, 2
  %pool.object = extractvalue [5 x ptr] %objects, 3
  %helpers.object = extractvalue [5 x ptr] %objects, 4
  %scratch = call ptr @PyLong_AsVoidPtr(ptr %scratch.object)
  %pool = call ptr @PyLong_AsVoidPtr(ptr %pool.object)
  %helpers = call i64 @PyLong_AsUnsignedLongLongMask(ptr %helpers.object)
  %refusal = call ptr @PyErr_Occurred()
  %is.valid = icmp eq ptr %refusal, null
  br i1 %is.valid, label %choose, label %raise
choose:
  %is.alone = icmp eq i64 %helpers, 0
  br i1 %is.alone, label %alone, label %together
alone:
  call void @run_alone(ptr %job, ptr %scratch)
  br label %finish
together:
  call void @run_together(ptr %job, ptr %scratch, ptr %pool, i64 %helpers)
  br label %finish
finish:
  %interruption = call ptr @PyErr_Occurred()
  %is.whole = icmp eq ptr %interruption, null
  br i1 %is.whole, label %done, label %raise
done:
  %zero = call ptr @PyLong_FromLongLong(i64 0)
  ret ptr %zero
raise:
  ret ptr null
}

; A worker thread's whole life.
define void @serve(ptr %state) {
entry:
  %lock.field = getelementptr %Worker, ptr %state, i32 0, i32 1
  %lock = load ptr, ptr %lock.field
  br label %idle
idle:
  br label %watch
watch:
  %spins = phi i64 [0, %idle], [%next.spins, %wait]
  %now = load atomic i64, ptr %state monotonic, align 8
  %invited = icmp eq i64 %now, 2
  br i1 %invited, label %accept, label %wait
wait:
  call void @relax(i64 %spins)
  %next.spins = add i64 %spins, 1
  %patient = icmp ult i64 %spins, $spins
  br i1 %patient, label %watch, label %retire
retire:
  %retiring = cmpxchg ptr %state, i64 0, i64 1 seq_cst seq_cst
  %retired = extractvalue { i64, i1 } %retiring, 1
  br i1 %retired, label %sleep, label %idle
sleep:
  call i32 @PyThread_acquire_lock_timed(ptr %lock, i64 -1, i32 0)
  br label %idle
accept:
  call void @answer(ptr %state)
  br label %idle
}
