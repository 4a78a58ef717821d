"""Batches of small matrices on GPUs."""

import numpy as np
import pytest
from kernels import candidates
from support import BF16, E4M3, F16, F32, F64, I8, I32, Guarded, assert_equal, check_product, integers, product, put

import tilewright as tw
from tilewright.schedules.batched.schedule import Batched

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
ROWS = ("rows", "rows", "rows")
CASES = {
    "aligned": ((40, 48, 72), BF16, ROWS),
    "transposed": ((24, 40, 20), F16, ("columns", "columns", "padded")),
    "odd": ((19, 35, 17), BF16, ("offset", "reversed", "stepped")),
    "bytes": ((18, 12, 36), I8, ("padded", "padded columns", "columns")),
    "matrix-vector": ((6, 1, 72), F32, ROWS),
    "f64": ((10, 6, 14), F64, ("columns", "rows", "rows")),
    "fp8": ((16, 24, 40), E4M3, ROWS),
}


def stacks(m, n, k, dtype=F32, batch=(5,)):
    return integers((*batch, m, k), dtype, 1), integers((*batch, k, n), dtype, 2)


def tilings(a, b, device, **same):
    """The cheapest of each kind of team."""
    ranked = candidates("batched", a, b, device, **same)
    return {(each.instruction, each.threads_k > 1): each for each in reversed(ranked)}.values()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("device", ["emulator:sm_90", "emulator:gfx942", "emulator:gfx1100", CUDA])
def test_each_kind_of_team(device, case):
    sizes, dtype, layouts = CASES[case]
    (a, b), result = stacks(*sizes, dtype), {I8: I32, E4M3: F32}.get(dtype, dtype)
    for schedule in tilings(put(a, device, layouts[0]), put(b, device, layouts[1]), device):
        check_product(a, b, device, layouts, result, schedule=schedule)


@pytest.mark.parametrize("device", ["opencl", "webgpu"])
def test_the_portable_teams(device):
    schedule = Batched(tile_m=3, tile_n=4, tile_k=8, threads_k=2, threads=32)
    check_product(*stacks(7, 6, 20, F16, (9,)), device, schedule=schedule)


@pytest.mark.parametrize("device", ["emulator:sm_80", CUDA])
def test_a_gate_in_place_over_two_batch_axes(device):
    (a, gate), c = stacks(20, 24, 16, F16, (2, 3)), integers((2, 3, 20, 24), F16)
    up = integers(gate.shape, F16, 3)
    a = a[:, :1]  # Broadcast, so that the axes cannot merge.
    for schedule in tilings(a, gate, device, up=up, activation=tw.relu):
        out = Guarded(c, device, "padded")
        same = {"epilogue": lambda x, y: x + y, "operands": (out.array,), "out": out.array, "schedule": schedule}
        tw.gated_matmul(*(put(each, device) for each in (a, gate, up)), tw.relu, **same)
        assert_equal(out.numpy(), (np.maximum(product(a, gate), 0) * product(a, up) + c).astype(F16))


@pytest.mark.parametrize("device", ["emulator:sm_80", "emulator:gfx942", CUDA])
def test_reductions(device):
    def epilogue(acc):
        return tw.sum(acc * tw.row_index(acc), -2), tw.argmax(acc, -1), *tw.topk(acc, 2)

    a, b = stacks(36, 40, 24, BF16, (3,))
    for schedule in [*tilings(a, b, device, epilogue=epilogue), Batched(tile_m=2, tile_n=4, tile_k=8, threads_k=4)]:
        assert tw.check(tw.matmul(a, b, epilogue=epilogue, device=device, schedule=schedule), a, b, epilogue=epilogue)


def test_a_stack_times_one_matrix():
    check_product(integers((1400, 3, 3)), integers((3, 3)), "emulator:sm_86", schedule="batched")


def test_a_lone_matrix_is_refused():
    with pytest.raises(ValueError, match="batched: it needs a batch or 4,096 rows"):
        tw.plan(*stacks(8, 8, 8, batch=()), device="emulator:sm_90", schedule="batched")
