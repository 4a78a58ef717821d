"""A private kernel cache, and the `device` fixture that runs a test on each device present."""

import functools
import os
import tempfile

import pytest

import tilewright as tw

pytest.register_assert_rewrite("support")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def pytest_configure(config):
    os.environ.pop("TILEWRIGHT_DEVICE", None)
    if not hasattr(config, "workerinput"):  # The workers of pytest-xdist inherit the folder.
        folder = tempfile.TemporaryDirectory(prefix="tilewright-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["TILEWRIGHT_CACHE"] = folder.name


@functools.cache
def _runtimes():
    return {each.name.partition(":")[0] for each in tw.devices()}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and "cuda" not in _runtimes():
        pytest.skip("there is no CUDA GPU")


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param != "cpu" and request.param not in _runtimes():
        pytest.skip(f"there is no {request.param} device")
    return request.param
