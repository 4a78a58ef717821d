"""The folder of compiled kernels. Whatever happens to it, the answer is right."""

import pytest
from support import output_of, start_python


def start(folder, device):
    script = f"""
        import numpy as np
        import tilewright as tw
        print(tw.matmul(np.float32([[1, 2, 3]]), np.float32([[4, 5], [6, 7], [8, 9]]), device={device!r}))
    """
    return start_python(script, TILEWRIGHT_CACHE=folder)


def finish(process):
    assert output_of(process) == "[[40. 46.]]"


def entries(folder):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def device(device):
    if device not in ("cpu", "cuda"):
        pytest.skip("its driver keeps the compiled code")
    return device


def test_eight_processes_fill_a_cold_cache_and_the_next_compiles_nothing(device, tmp_path):
    for process in [start(tmp_path, device) for _ in range(8)]:
        finish(process)
    before = entries(tmp_path)
    assert before
    assert not any(path.suffix == ".draft" for path in before)
    finish(start(tmp_path, device))
    assert entries(tmp_path) == before


def test_damaged_entries_are_replaced(device, tmp_path):
    finish(start(tmp_path, device))
    for damage in (lambda code: code[: len(code) // 2], lambda _: b"", lambda code: code[:99] + code[:98:-1]):
        damaged = {path: damage(path.read_bytes()) for path in entries(tmp_path)}
        for path, content in damaged.items():
            path.write_bytes(content)
        finish(start(tmp_path, device))
        assert damaged
        assert all(path.read_bytes() != content for path, content in damaged.items())


def test_a_read_only_folder(device, tmp_path):
    tmp_path.chmod(0o500)
    try:
        finish(start(tmp_path, device))
    finally:
        tmp_path.chmod(0o700)


def test_a_folder_that_cannot_be_made(device, tmp_path):
    (tmp_path / "file").write_text("mine")
    finish(start(tmp_path / "file" / "cache", device))
    assert (tmp_path / "file").read_text() == "mine"
