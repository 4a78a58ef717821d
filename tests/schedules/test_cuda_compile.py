"""Every CUDA schedule that the planner can choose compiles cleanly. This needs NVRTC, but no GPU."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from kernels import problem, program_for
from ptxas import SILU, ptxas_warnings
from support import BF16, E4M3, F16, F32, F64, I8

import tilewright as tw
from tilewright.compiler.ir.types import as_dtype
from tilewright.compiler.printers.cuda import print_cuda
from tilewright.compiler.program import Slot
from tilewright.compiler.target import FLAGSHIPS, H100, cuda_target
from tilewright.gemm.operand import Operand, Role
from tilewright.planner.choose import choose
from tilewright.runtimes.cuda.nvrtc import compile_cuda
from tilewright.schedules.exact import exact_program
from tilewright.schedules.hopper import configs
from tilewright.schedules.hopper.prepared import prepare
from tilewright.schedules.hopper.schedule import Hopper

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="there is no NVRTC for macOS")

A100, T4 = cuda_target(80, 108, 163 << 10, 2e12), cuda_target(75, 40, 64 << 10, 3e11)


def assert_clean(work, family, target=H100, thorough=False, among=lambda _: True):
    schedules = [each for each in choose(work, target, family, thorough).costs if among(each)]
    kernels = {launch.kernel for each in schedules for launch in program_for(work, target, each).launches}
    assert kernels
    assert all(kernel.shared_bytes <= target.shared_bytes for kernel in kernels)
    with ThreadPoolExecutor(2) as threads:
        found = dict(zip(kernels, threads.map(lambda kernel: ptxas_warnings(kernel, target), kernels), strict=True))
    assert not {kernel.name: each for kernel, each in found.items() if each}


GELU = {"epilogue": lambda x, bias: tw.gelu(x + bias, "tanh"), "operands": ["row"]}
HOPPER = {
    "i8": lambda: problem(I8, "nn"),
    "fp8": lambda: problem(E4M3, out_dtype=BF16),
    "tf32": lambda: problem(F32, precision="tf32"),
    "split": lambda: problem(F32, "nn", precision="split"),
    "f16, transposed, batched": lambda: problem(F16, "tn", batch=(3,)),
    "repacked, with a ragged output": lambda: problem(BF16, "nn", ragged=3),
    "bias and GELU": lambda: problem(BF16, **GELU),
    "bias, SiLU and a matrix": lambda: problem(BF16, **SILU),
    "two results": lambda: problem(BF16, epilogue=lambda x: (x, tw.cast(tw.relu(x), I8))),
    "gated": lambda: problem(BF16, gated=True),
}
MMA = {
    "f16": lambda: problem(F16),
    "bf16, transposed, ragged and batched": lambda: problem(BF16, "tn", ragged=3, batch=(2,)),
    "f64": lambda: problem(F64, "nn"),
    "i8": lambda: problem(I8),
    "bias, SiLU and a matrix": lambda: problem(BF16, **SILU),
    "gated": lambda: problem(F16, gated=True),
}
PORTABLE = {
    "f32": lambda: problem(F32),
    "f32, ragged and batched": lambda: problem(F32, "nn", ragged=3, batch=(2,)),
    "f64": lambda: problem(F64, "tn"),
    "i8": lambda: problem(I8),
    "fp8, gated": lambda: problem(E4M3, "nn", gated=True),
    "bias and GELU": lambda: problem(F32, "tt", **GELU),
}


REDUCTIONS = {
    "argmin": {"epilogue": lambda x, norms: tw.argmin(norms - 2 * x, -1), "operands": ["row"]},
    "top-k": {"epilogue": lambda x: tw.topk(x, 32)},
    "loss": {"epilogue": lambda x: (tw.logsumexp(x, -1), tw.sum(tw.where(tw.column_index(x) == 7, x, 0), -1))},
    "a result and its columns' sums": {"epilogue": lambda x: (x, tw.sum(x, 0))},
}


@pytest.mark.parametrize(
    ("target", "dtype", "name"),
    [*((H100, BF16, name) for name in REDUCTIONS), (A100, BF16, "argmin"), (H100, F32, "top-k")],
    ids=lambda each: getattr(each, "name", each),
)
def test_a_large_reduction_compiles_cleanly(target, dtype, name):
    launches = program_for(problem(dtype, m=8192, n=16384, **REDUCTIONS[name]), target).launches
    assert not [each for kernel in {launch.kernel for launch in launches} for each in ptxas_warnings(kernel, target)]


def test_four_results_of_two_matrices_compile_cleanly():
    """As in the backward pass of a gated layer."""

    def epilogue(x, gate, up):
        activated = gate * (sigmoid := tw.sigmoid(gate))
        return x * up * (sigmoid + activated * (1 - sigmoid)), x * activated, activated * up, activated * up * x

    work = problem(BF16, epilogue=epilogue, operands=["matrix", "matrix"])
    assert not ptxas_warnings(Hopper(128, 128, pingpong=True).program(work, H100).launches[0].kernel, H100)


@pytest.mark.slow
def test_every_hopper_tiling_compiles_cleanly():
    assert_clean(problem(BF16), "hopper", thorough=True, among=lambda each: each.family == "hopper")
    for m, gated in [(8, False), (16, False), (32, False), (48, False), (32, True)]:
        assert_clean(problem(BF16, m=m, gated=gated), "hopper", among=lambda each: getattr(each, "swapped", False))


@pytest.mark.parametrize(("m", "tile_m"), [(256, 192), (448, 128)])
def test_the_widest_fitted_tilings_compile_cleanly(m, tile_m):
    work = problem(BF16, m=m, n=65536, **SILU)
    assert_clean(work, "hopper", among=lambda each: getattr(each, "swapped", False) and each.tile_m == tile_m)


@pytest.mark.slow
def test_swapped_tilings_have_room_for_a_bias_and_gelu():
    work = problem(BF16, m=4096, n=4096, **GELU)
    most_registers = configs._registers_to_fit(prepare(work, True))
    widest = [each for each in configs._SWAPPED_FITTED if each.accumulator_registers <= most_registers]
    tight = [each for each in widest if each.accumulator_registers * each.consumers > 280]
    assert len(tight) == 2
    for each in tight:
        assert_clean(work, Hopper(**vars(each), swapped=True))


@pytest.mark.slow
def test_the_tilings_for_split_sectors_compile_cleanly():
    work = problem(BF16, "nn", ragged=8)
    tilings = configs.for_split_sectors(prepare(work, False))
    assert tilings and not configs.for_split_sectors(prepare(problem(BF16, "nn", ragged=16), False))
    for each in tilings:
        assert_clean(work, Hopper(**vars(each)))


@pytest.mark.slow
@pytest.mark.parametrize("m", [32, 48])
def test_the_tilings_for_a_fixed_order_compile_cleanly(m):
    work = replace(problem(BF16, m=m), batch_invariant=True)
    [tiling] = configs.for_a_fixed_order(prepare(work, True), H100)
    assert_clean(work, Hopper(**vars(tiling), swapped=True))


def test_a_wgmma_must_fit_the_registers_that_a_thread_starts_with():
    assert not ptxas_warnings(Hopper(192, 200, 3).program(problem(BF16), H100).launches[0].kernel, H100)
    assert "starts with" in Hopper(192, 208, 3).why_invalid(problem(BF16), H100)


@pytest.mark.slow
@pytest.mark.parametrize("case", HOPPER)
def test_hopper_does_not_spill_where_registers_are_short(case):
    def is_tight(each):
        return each.family == "hopper" and (each.accumulator_registers * each.consumers >= 224 or each.cluster_k == 4)

    assert_clean(HOPPER[case](), "hopper", among=is_tight)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["simt", "skinny", "direct"])
@pytest.mark.parametrize("case", PORTABLE)
def test_portable_kernels_compile_cleanly(case, family):
    assert_clean(PORTABLE[case](), family)


@pytest.mark.slow
@pytest.mark.parametrize("case", MMA)
def test_mma_kernels_compile_cleanly(case):
    assert_clean(MMA[case](), "mma")


@pytest.mark.slow
@pytest.mark.parametrize(("target", "family"), [(A100, "mma"), (T4, "simt")], ids=["sm_80", "sm_75"])
def test_earlier_cards_get_kernels_that_compile_cleanly(target, family):
    work = problem(BF16)
    assert "compute capability 9.0" in choose(work, target).refusals["hopper"]
    assert program_for(work, target).launches[0].kernel.name.startswith(family)
    assert_clean(work, family, target)


def test_local64_compiles_cleanly():
    assert_clean(problem(F32, "nn"), "local64")


def test_the_reference_kernel_compiles_cleanly():
    a, b = (
        Operand(name, Role[name.upper()], as_dtype(BF16, name), (64, 64), (64, 1), (0,), Slot(name)) for name in "ab"
    )
    assert not ptxas_warnings(exact_program(a, b, 1, as_dtype(F64, "acc"), H100).launches[0].kernel, H100)


def test_a_serialised_wgmma_would_be_noticed():
    source = print_cuda(Hopper(128, 128).program(problem(BF16), H100).launches[0].kernel)
    # Touching the accumulators while their products are in flight forces ptxas to wait after each one.
    log = compile_cuda(source.replace("wgmma_commit();", "acc.at[0] += 1.0f; wgmma_commit();"), H100.name).log
    assert re.search(r"C75\d\d", log)


def test_ptxas_wants_a_fence_before_every_group_as_the_emulator_does():
    source = print_cuda(Hopper(128, 128).program(problem(BF16), H100).launches[0].kernel)
    without = "".join(source.rsplit("wgmma_fence();", 1))
    assert without != source
    assert compile_cuda(without, H100.name).cubin == compile_cuda(source, H100.name).cubin  # It puts the fence back.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "dtype", "precision"),
    [("sm_86", F32, "tf32"), ("sm_89", E4M3, "full"), ("sm_100", F32, "split"), ("sm_120", E4M3, "full")],
    ids=str,
)
def test_later_cards_largest_mma_tilings_compile_cleanly(arch, dtype, precision):
    work = problem(dtype, "nn", precision=precision)
    assert_clean(work, "mma", FLAGSHIPS[arch], among=lambda each: each.family == "mma" and each.tile_m > 64)
