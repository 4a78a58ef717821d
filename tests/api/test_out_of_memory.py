"""When the host or a device lacks the memory, the error says how much was needed, and the process goes on."""

import numpy as np
import pytest
from support import F32, assert_equal, linux_only, operand_pair, output_of, product, require_software, start_python

import tilewright as tw
from tilewright.runtimes import machine


def broadcast(*shape):
    return np.broadcast_to(F32.type(1), shape)


@pytest.mark.parametrize(
    ("a", "b", "size"),
    [
        (broadcast(1_600_000, 2), broadcast(2, 1_600_000), "10,240,000,000,000 bytes, and this process can have"),
        (broadcast(2**31, 2), broadcast(2, 2**31), f"{2**64:,} bytes"),
        (broadcast(2**40, 1, 1, 1), broadcast(2**40, 1, 1), f"{2**82:,} bytes"),
    ],
    ids=["10 TB", "2^64 bytes", "2^80 batches"],
)
def test_a_result_too_large_to_allocate_raises_memory_error(device, a, b, size):
    for _ in range(2):
        with pytest.raises(MemoryError, match=f"^the result.* needs {size}"):
            tw.matmul(a, b, device=device)
    with pytest.raises(MemoryError, match="bytes"):
        tw.matmul(tw.to_device(a, "cpu"), tw.to_device(b, "cpu"))


def test_tensors_tuning_and_the_reference_raise_memory_error_too():
    torch = pytest.importorskip("torch")
    tall = torch.ones(1, 2).expand(1_600_000, 2)
    for function in (tw.matmul, tw.tune):
        with pytest.raises(MemoryError, match="10,240,000,000,000 bytes"):
            function(tall, tall.T)
    with pytest.raises(MemoryError, match="the reference needs 20,480,000,000,000 bytes"):
        tw.reference(tall, tall.T)


CONTAINERS = {
    "version 2": ("0::/job/step", {"job/memory.max": 65 << 20, "job/step/memory.max": "max", "cpu.max": "5000 10000"}),
    "version 1": (
        "4:memory:/outside/view\n3:cpu,cpuacct:/\n0::/",
        {"memory/memory.limit_in_bytes": 65 << 20, "cpu/cpu.cfs_quota_us": 5000, "cpu/cpu.cfs_period_us": 10000},
    ),
}


@pytest.mark.parametrize("version", CONTAINERS)
def test_a_containers_limits_are_respected(version, tmp_path, monkeypatch):
    """The system would grant this result, and kill the process as it was filled."""
    membership, limits = CONTAINERS[version]
    for name, content in {"self/cgroup": membership, "meminfo": "SwapTotal:   1024 kB", **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_PROC", tmp_path)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    assert machine.usable_cores() == 1
    with pytest.raises(MemoryError, match=f"of f32 and f32, needs {128 << 20:,} bytes.* at most {66 << 20:,}"):
        tw.matmul(broadcast(4096, 1), broadcast(1, 4096), epilogue=lambda x: (x, -x))
    out = np.memmap(tmp_path / "result", F32, "w+", shape=(4096, 4352))
    assert tw.matmul(broadcast(4096, 1), broadcast(1, 4352), out=out)[-1, -1] == 1


@pytest.mark.slow
@linux_only
def test_each_failed_host_allocation_raises_and_leaves_out_untouched():
    """The limit rises until each call succeeds, so that its allocations fail one after another."""
    script = """
        import resource
        from pathlib import Path
        import numpy as np
        import tilewright as tw
        from tilewright.schedules.cpu.packed import Packed
        from tilewright.schedules.split_k import SplitK

        usual = resource.getrlimit(resource.RLIMIT_AS)

        def short_of_memory(call, out, expected):
            before, refusals = None if out is None else out.copy(), []
            for headroom in (1 << power for power in range(19, 30)):
                used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + headroom, usual[1]))
                try:
                    result = call()
                except MemoryError as error:
                    refusals.append(str(error))
                else:
                    break
                finally:
                    resource.setrlimit(resource.RLIMIT_AS, usual)
                assert out is None or (out == before).all()
            assert (result == expected).all()
            print(refusals)

        a, b, out = np.ones((1024, 128), "f4"), np.ones((128, 1024), "f4"), np.zeros((1024, 1024), "f4")
        tw.plan(a, b), tw.plan(out[:, :128], b)
        short_of_memory(lambda: tw.matmul(a, b, out=out), out, 128)
        short_of_memory(lambda: tw.matmul(a, b), None, 128)
        short_of_memory(lambda: tw.matmul(a, b, alpha=2, out=out), out, 256)
        short_of_memory(lambda: tw.matmul(out[:, :128], b, out=out), out, 256 * 128)
        swapped = out.astype(">f4")
        short_of_memory(lambda: tw.matmul(a, b, out=swapped), swapped, 128)
        split = tw.plan(a, b, out=out, schedule=SplitK(Packed(6, 2, 64), 2))
        short_of_memory(lambda: split(a, b, out=out), out, 128)
    """
    # Or the C library would keep freed memory, and serve the next request from that.
    process = start_python(script, TILEWRIGHT_THREADS=2, MALLOC_MMAP_THRESHOLD_=1 << 17)
    scratch, result, compiler, temporary, copy, workspace = output_of(process).splitlines()
    assert all("iB for an array" in each for each in (scratch, temporary, copy))
    assert "the result, (1024, 1024) of f32, needs 4,194,304 bytes" in result
    assert "the compiler needs" in compiler and "the workspace needs 8," in workspace


@pytest.mark.slow
@linux_only
def test_a_device_keeps_working_after_it_runs_out_of_memory(portable):
    require_software(portable)
    script = f"""
        import resource
        import numpy as np
        import tilewright as tw
        column = tw.to_device(np.ones((2**14, 1), "f4"), "{portable}")
        (column.T @ column).numpy()
        large = np.ones(256 << 20, "u1")
        with open("/proc/self/statm") as statm:
            used = int(statm.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (280 << 20), resource.RLIM_INFINITY))
        try:
            tw.to_device(large, "{portable}")  # It fits, but not with a copy on the way.
        except MemoryError:
            pass
        try:
            column @ column.T
        except MemoryError as error:
            print(error, (column.T @ column).numpy().item())
    """
    assert output_of(start_python(script)).endswith("is out of memory 16384.0")


def test_a_result_larger_than_the_device_raises_memory_error(gpu):
    column, (a, b) = tw.to_device(np.broadcast_to(F32.type(1), (2**21, 1)), gpu), operand_pair()
    with pytest.raises(MemoryError, match=f"{2**44:,}"):
        column @ column.T
    assert_equal(tw.matmul(a, b, device=gpu), product(a, b))
