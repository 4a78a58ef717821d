"""The CPU's thread pool: its size, several callers at once, Ctrl-C and signal handlers."""

import platform
from concurrent.futures import ThreadPoolExecutor

import pytest
from kernels import with_threads
from support import assert_equal, libgomp, linux_only, operand_pair, output_of, posix_only, product, start_python

import tilewright as tw
from tilewright.runtimes.cpu import threads as thread_limits


@pytest.fixture(params=[1, 3, pytest.param("OpenMP", marks=linux_only)])
def team(request):
    """The environment for one thread, for three of our own, and for three of OpenMP's."""
    if request.param == "OpenMP":
        return {"TILEWRIGHT_THREADS": 3, "OMP_NUM_THREADS": 3, "LD_PRELOAD": libgomp()}
    return {"TILEWRIGHT_THREADS": request.param}


def test_a_count_that_is_no_count_is_refused(monkeypatch):
    for text in ("0", "-1", "many"):
        monkeypatch.setenv("TILEWRIGHT_THREADS", text)
        with pytest.raises(ValueError, match=f"TILEWRIGHT_THREADS .*'{text}'"):
            thread_limits._Limits().allowed()
    for count, error in [(0, ValueError), (1025, ValueError), (2.0, TypeError), ("2", TypeError), (True, TypeError)]:
        with pytest.raises(error, match=f"threads must be .*{count}"):
            tw.set_num_threads(count)


def test_eight_python_threads_each_get_their_own_answer():
    device = with_threads(3)

    def work(seed):
        for m in (1, 13, 130) * 5:
            a, b = operand_pair(m, 150, 140 + seed % 2, seed=seed)
            assert_equal(tw.matmul(a, b, alpha=seed + 2, device=device), (seed + 2) * product(a, b))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@posix_only
def test_ctrl_c_ends_a_long_product_and_the_next_is_right(team):
    script = """
        import os, signal, threading, time
        import numpy as np, tilewright as tw
        def small():
            return (tw.matmul(np.ones((300, 200), "f4"), np.ones((200, 400), "f4")) == 200).all()
        def handler(*_):
            print(small())  # The threads are busy with the product that this interrupts.
            raise KeyboardInterrupt
        def press():
            while not out[0, 0]:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)
        ones = np.lib.stride_tricks.sliding_window_view(np.ones(100_000, "f4"), 4000)
        out = np.zeros((len(ones), 4000), "f4")
        signal.signal(signal.SIGINT, handler)
        threading.Thread(target=press).start()
        try:
            tw.matmul(ones, ones[:4000], out=out)
        except KeyboardInterrupt:
            print(out[0, 0], out[-1, -1], small())
    """
    assert output_of(start_python(script, **team)).split() == ["True", "4000.0", "0.0", "True"]


@pytest.mark.parametrize("m", [2, 512])
def test_ctrl_c_ends_a_single_tile_that_would_take_hours(m, team):
    script = f"""
        import signal
        import numpy as np
        import tilewright as tw
        x = np.broadcast_to(np.ones({m}), (2**46 // {m}, {m}))
        plan = tw.plan(x.T, x)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        try:
            plan(x.T, x)
        except KeyboardInterrupt:
            print(tw.matmul(x[:5000].T, x[:5000]).min())
    """
    assert output_of(start_python(script, **team)) == "5000.0"


@pytest.mark.slow
@posix_only
def test_a_signal_handler_forks_and_waits_for_another_threads_product(team):
    """The job's first block raises SIGINT, and its blocks sleep for long enough that the handler runs among them."""
    if team["TILEWRIGHT_THREADS"] == 1:
        pytest.skip("one thread can finish its product in both processes")
    kernel = """
        declare i32 @raise(i32)
        declare i32 @usleep(i32)
        define void @doze(ptr %arguments, ptr %scratch, i32 %block, i32 %blocks) {
          %is.first = icmp eq i32 %block, 0
          %signal = select i1 %is.first, i32 2, i32 0
          call i32 @raise(i32 %signal)
          call i32 @usleep(i32 50000)
          ret void
        }
    """
    script = f"""
        import os, signal, threading
        import tilewright as tw
        from support import check_product, operand_pair
        from tilewright.runtimes.cpu import jit, pool

        def multiply():
            check_product(*operand_pair(200, 300, 100), "cpu")
            os.write(1, b"right ")

        def handler(*_):
            child = os.fork()
            signal.alarm(60)
            if child:
                (other := threading.Thread(target=multiply)).start()
                other.join()
                assert os.waitpid(child, 0)[1] == 0

        multiply()
        library, pool._STANDSTILL_SECONDS = jit.Library({kernel!r}), 0.05
        signal.signal(signal.SIGINT, handler)
        try:
            fields = pool.job_fields(library.address("doze"), 46, [], {{}})
            pool.pool().run(pool.Job(fields, 0, 2, lambda: 3, library), (), 0)
        except tw.UnavailableError as error:
            assert "forked" in str(error)
            os.write(1, b"unfinished ")
        multiply()
    """
    assert sorted(output_of(start_python(script, **team)).split()) == ["right"] * 4 + ["unfinished"]


@linux_only
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it has x86's number for rounding upwards")
def test_every_thread_rounds_as_the_caller_does(team):
    script = """
        import ctypes
        import numpy as np, tilewright as tw
        from support import in_openmp_region
        libm, (a, b) = ctypes.CDLL("libm.so.6"), np.ones((2, 1500, 64), "f4")
        b[:, 1:] = 2.0**-40
        plan = tw.plan(a, b.T)
        for mode in (0, 0x800, 0x800, 0x800):
            libm.fesetround(mode)
            above_one = plan(a, b.T) > 1
            libm.fesetround(0)
            assert above_one.all() if mode else not above_one.any()
        in_openmp_region(lambda: print(libm.fegetround(), end=""), 3)
    """
    assert output_of(start_python(script, **team)) == "000"
