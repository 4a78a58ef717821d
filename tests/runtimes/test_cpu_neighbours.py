"""Sharing a process with other libraries: their limits on threads, and their OpenMP runtime."""

import textwrap

import pytest
from support import linux_only, output_of, start_python

from tilewright.runtimes import machine
from tilewright.runtimes.cpu import threads

pytestmark = [linux_only, pytest.mark.skipif(machine.usable_cores() < 2, reason="no limit is lower than one core")]

PRELUDE = """
import ctypes, os, signal, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
signal.alarm(100)
import numpy as np
from support import in_openmp_region, libgomp

def running():
    return set(os.listdir("/proc/self/task"))

def started_by(work):
    before = running()
    work()
    return running() - before

a, b = np.random.default_rng(0).integers(-3, 4, (2, 320, 300)).astype("f4")
expected = np.einsum("mk,nk", a, b)

def multiply(matmul=None, rows=320):
    import tilewright as tw
    assert ((matmul or tw.matmul)(a[:rows], b.T) == expected[:rows]).all()

def in_a_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def run(script, **environment):
    """In a process that has two cores, and no limits but those given."""
    unset = {"TILEWRIGHT_THREADS": "", "OPENBLAS_NUM_THREADS": "", "OMP_NUM_THREADS": 2}
    output = output_of(start_python(f"{PRELUDE}{textwrap.dedent(script)}print('done')", **unset | environment))
    assert output == "done"


def test_cached_plans_follow_the_limits_both_ways():
    run("""
        import tilewright as tw
        from threadpoolctl import threadpool_limits
        with threadpool_limits(1, "blas"):
            assert tw.get_num_threads() == 1 and not started_by(multiply)
            tw.set_num_threads(np.int64(3))
            plan = tw.plan(a, b.T)
            assert "on 3 threads" in plan.explain()
            tw.set_num_threads(None)
            assert not started_by(lambda: multiply(plan))
        assert tw.get_num_threads() == 2 and len(started_by(multiply)) == 1
        tw.set_num_threads(3)
        assert len(started_by(multiply)) == 1 and "3 threads" in tw.devices()[0].description
    """)


def test_the_environment_and_a_quota_are_read_again_and_each_setting_has_its_rank(tmp_path, monkeypatch):
    def allowed(**environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        limits = threads._Limits()
        limits.allowed()
        limits._blas = limits._openmp_threads = None  # The suite's own limits.
        return limits

    (tmp_path / "self").mkdir()
    (tmp_path / "self/cgroup").write_text("0::/")
    for name in ("_PROC", "_CGROUPS"):
        monkeypatch.setattr(machine, name, tmp_path)
    monkeypatch.setattr(threads, "_RECOUNT_SECONDS", -1)
    limits = allowed(TILEWRIGHT_THREADS="", OMP_NUM_THREADS="1,4")
    assert limits.allowed() == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "nonsense")
    assert limits.allowed() == machine.usable_cores()
    (tmp_path / "cpu.max").write_text("5000 10000")
    assert limits.allowed() == 1
    limits = allowed(TILEWRIGHT_THREADS="5")
    assert limits.allowed() == 5
    limits.requested = 7
    assert limits.allowed() == 7


def test_products_use_a_runtime_that_is_loaded_late_and_keep_its_team_as_it_is():
    run(
        """
        import tilewright as tw
        tw.matmul(a[:2, :2], b[:2, :2])
        openmp = ctypes.CDLL(libgomp())
        import colorsys  # A runtime comes with an import.
        tw.set_num_threads(4)
        team = started_by(lambda: in_openmp_region(lambda: None, 4))
        assert len(team) == 3
        assert not started_by(lambda: [multiply(rows=rows) for rows in (320, 6, 320, 2)]) and team <= running()

        failures = []
        sys.unraisablehook = failures.append
        assert not started_by(lambda: in_openmp_region(multiply, 4)) and not failures

        def on_threads_of_our_own():
            assert len(started_by(multiply)) == 3
            in_openmp_region(lambda: None, 4)  # Nor have we left other libraries a team that is not there.

        in_a_child(on_threads_of_our_own)
        multiply()
        tw.set_num_threads(None)
        openmp.omp_set_num_threads(1)
        assert tw.get_num_threads() == 1
        """,
        OMP_NUM_THREADS=4,
    )


def test_a_child_that_imports_tilewright_uses_only_a_runtime_of_its_own():
    run("""
        def with_its_own():
            in_openmp_region(lambda: None, 2)
            assert not started_by(multiply)

        in_a_child(with_its_own)
        in_openmp_region(lambda: None, 2)
        in_a_child(multiply)
    """)


def test_a_pinned_main_thread_does_not_mean_one_core():
    run(
        """
        cores = os.sched_getaffinity(0)
        in_openmp_region(lambda: None, 2)
        import tilewright as tw
        assert len(os.sched_getaffinity(0)) == 1 and tw.get_num_threads() == 2
        tw.set_num_threads(3)
        assert [os.sched_getaffinity(int(each)) for each in started_by(multiply)] == [cores] * 2
        assert len(os.sched_getaffinity(0)) == 1
        """,
        OMP_PROC_BIND="true",
    )


@pytest.mark.slow
def test_any_thread_that_multiplies_tensors_uses_pytorchs_team_and_limit():
    pytest.importorskip("torch")
    run("""
        from concurrent.futures import ThreadPoolExecutor
        import torch
        import tilewright as tw

        def as_tensors(a, b):
            return tw.matmul(torch.from_numpy(a), torch.from_numpy(b)).numpy()

        def beside_pytorch():
            torch.ones(1 << 20).exp()
            assert not started_by(lambda: multiply(as_tensors))

        beside_pytorch()
        with ThreadPoolExecutor(1) as other:
            other.submit(beside_pytorch).result()
        with ThreadPoolExecutor(4) as others:
            list(others.map(multiply, [as_tensors, None] * 20))
        torch.set_num_threads(1)
        with ThreadPoolExecutor(1) as other:
            assert tw.get_num_threads() == other.submit(tw.get_num_threads).result() == 1
    """)
