"""A private kernel cache, the option --quick, and the fixtures that run a test on each device present."""

import compileall
import functools
import gc
import os
import sys
import tempfile

import numpy as np
import pytest

pytest.register_assert_rewrite("commands", "support")  # Before they are imported.

# ruff: noqa: E402
from commands import Run
from kernels import tiny_hopper
from support import operand_pair
from threadpoolctl import threadpool_limits

import tilewright as tw
from tilewright.cli import main
from tilewright.runtimes.machine import usable_cores
from tilewright.runtimes.registry import get_device

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu), "opencl", "webgpu"]


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="run only the first case of each test, and none marked slow or gpu"
    )


def pytest_configure(config):
    os.environ.pop("TILEWRIGHT_DEVICE", None)
    # After each call, the oracles' idle threads would spin on the cores that other tests need.
    threadpool_limits(1, "blas")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TILEWRIGHT_THREADS", str(usable_cores()))  # Or ours would follow those limits.
    if not hasattr(config, "workerinput"):  # The workers of pytest-xdist inherit the folder.
        compileall.compile_dir(tw.__path__[0], quiet=2)  # Or each process that a test starts might compile it.
        folder = tempfile.TemporaryDirectory(prefix="tilewright-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["TILEWRIGHT_CACHE"] = folder.name
        os.environ.setdefault("XDG_RUNTIME_DIR", folder.name)  # Mesa complains without one.


@pytest.hookimpl(trylast=True)  # After -k and -m, so that a first case is the first that they match.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("quick"):
        return
    first_cases = {}
    for item in items:
        if not (item.get_closest_marker("slow") or item.get_closest_marker("gpu")):
            first_cases.setdefault(item.function, item)
    kept = set(first_cases.values())
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = first_cases.values()


def pytest_collection_finish():
    gc.freeze()  # Collections need not walk all that PyTorch and Dask have imported.


@functools.cache
def _runtimes():
    return {each.name.partition(":")[0] for each in tw.devices()}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and "cuda" not in _runtimes():
        pytest.skip("there is no CUDA GPU")


def _present(name):
    if name != "cpu" and name not in _runtimes():
        # A software device can be had anywhere, so CI may not go without.
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"there is no {name} device")
    return name


@pytest.fixture(params=DEVICES)
def device(request):
    return _present(request.param)


@pytest.fixture(params=DEVICES[1:][::-1])  # WebGPU first, as `portable` gives --quick its OpenCL cases.
def gpu(request):
    """Each GPU interface, which may be served by a software device."""
    return _present(request.param)


@pytest.fixture(params=DEVICES[2:])
def portable(request):
    """The interfaces that have buffers rather than pointers."""
    return _present(request.param)


@pytest.fixture(params=[*DEVICES, "emulator"])
def anywhere(request):
    """Each device, and an emulated Hopper so that the matrix cores' kernels are tested without a card."""
    return tiny_hopper() if request.param == "emulator" else get_device(_present(request.param))


@pytest.fixture
def opencl():
    return _present("opencl")


@pytest.fixture
def webgpu():
    return _present("webgpu")


@pytest.fixture
def torch():
    """A PyTorch that has CUDA."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    yield torch
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request):
    """A Hopper card, emulated and real."""
    if request.param == "emulated":
        return tiny_hopper()
    if get_device("cuda").target.capability != 90:
        pytest.skip("needs a Hopper GPU")
    return get_device("cuda")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds a.npy and b.npy. The line is split at spaces, and the rest is not."""
    monkeypatch.chdir(tmp_path)
    for name, values in zip(("a.npy", "b.npy"), operand_pair(), strict=True):
        np.save(name, values)

    def run(line, *rest):
        monkeypatch.setattr(sys, "argv", ["tilewright", *line.split(), *rest])
        with pytest.raises(SystemExit) as stop:
            main()
        return Run(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(params=DEVICES[:2])
def place(request):
    """Each device that a PyTorch tensor can be on."""
    return request.param
