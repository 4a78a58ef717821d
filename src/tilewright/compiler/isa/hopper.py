"""Hopper's asynchronous machinery: mbarriers, clusters, TMA and wgmma."""

from functools import cache, partial
from typing import Literal, TypeAlias

from tilewright.compiler.ir.nodes import Instruction
from tilewright.compiler.ir.types import F32, I32, DType, Type
from tilewright.compiler.isa.common import HINT, ptx, ptx_type, wait_group
from tilewright.compiler.layout import COLUMNS, ROWS, Digit, Layout

SWIZZLE_BYTES = 128
"""The width of a swizzled row. Its 16-byte pieces are permuted by XOR with the row number mod 8."""
SWIZZLE_ATOM_BYTES = 8 * SWIZZLE_BYTES
WGMMA_M, WGMMA_K_BYTES = 64, 32
WGMMA_K = WGMMA_K_BYTES // 2
"""For 16-bit types."""
WARP_LANES, WARPGROUP_WARPS = 32, 4
WARP_ROWS = WGMMA_M // WARPGROUP_WARPS

OperandSource: TypeAlias = Literal["k_major", "mn_major", "registers"]
"""Where a wgmma finds an operand. Only A can be in registers."""

# ---- Warps, clusters and grids

ELECT = ptx(
    "elect(out i32 elected)",
    "1 in one lane of the warp, always the same one, and 0 in the rest.",
    "{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.s32 $elected, 1, 0, p;\n}",
    scope="warp",
)
SHUFFLE_FROM_LANE_0 = ptx(
    "shuffle_from_lane_0(out i32 uniform, i32 value)",
    "Lane 0's value, which the compiler then knows to be warp-uniform.",
    "shfl.sync.idx.b32 $uniform, $value, 0, 31, 0xffffffff;",
    scope="warp",
)
WARP_SYNC = ptx("warp_sync()", "Synchronises the lanes of a warp.", "bar.warp.sync 0xffffffff;", scope="warp")
NAMED_SYNC, NAMED_ARRIVE = (
    ptx(f"named_{op}(i32 id, i32 threads)", summary, f"bar.{op} $id, $threads;", "warp", ("named_barrier", op))
    for op, summary in (("sync", "Waits at a named barrier."), ("arrive", "Arrives at a named barrier, and goes on."))
)
CLUSTER_ARRIVE = ptx(
    "cluster_arrive()",
    "Arrives at the cluster's barrier. It publishes only mbarriers that have been fenced, which saves a memory fence.",
    "barrier.cluster.arrive.relaxed.aligned;",
    scope="cluster",
)
CLUSTER_WAIT = ptx(
    "cluster_wait()", "Waits until every thread of the cluster has arrived.", "barrier.cluster.wait;", scope="cluster"
)
PDL_WAIT = ptx("pdl_wait()", "Waits for the stream's previous kernel, and its writes.", "griddepcontrol.wait;")
PDL_LAUNCH_DEPENDENTS = ptx(
    "pdl_launch_dependents()", "Lets the stream's next kernel start.", "griddepcontrol.launch_dependents;", effect=HINT
)
SCHEDULING_FENCE = ptx(
    "scheduling_fence()",
    "Signals an event that only profilers count. ptxas moves no instruction across it, not even arithmetic.",
    "pmevent 0;",
    effect=HINT,
)
PIN = ptx(
    "pin(i32 row, i32 column)",
    "No instruction. It keeps the compiler from putting off their computation until they are used.",
    "",
    effect=HINT,
)

# ---- mbarriers

MBARRIER_INIT = ptx(
    "mbarrier_init(shared mbarrier, i32 arrivals)",
    "Sets how many arrivals complete each phase.",
    "mbarrier.init.shared::cta.b64 [$mbarrier], $arrivals;",
)
FENCE_MBARRIER_INIT = ptx(
    "fence_mbarrier_init()",
    "Makes new mbarriers visible to the cluster and to TMA.",
    "fence.mbarrier_init.release.cluster;\nfence.proxy.async.shared::cta;",
)
MBARRIER_WAIT = ptx(
    "mbarrier_wait(shared mbarrier, u32 parity)",
    "Waits until the phase of this parity is complete.",
    "{\n.reg .pred done;\nretry:\nmbarrier.try_wait.parity.shared::cta.b64 done, [$mbarrier], $parity;\n"
    "@!done bra retry;\n}",
)
MBARRIER_EXPECT = ptx(
    "mbarrier_expect_tx(shared mbarrier, i32 bytes)",
    "Arrives, and holds the phase open until this many bytes have been copied.",
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$mbarrier], $bytes;",
    effect=("mbarrier_arrive",),
)
MBARRIER_ARRIVE = ptx(
    "mbarrier_arrive(shared mbarrier)", "Counts one arrival.", "mbarrier.arrive.shared::cta.b64 _, [$mbarrier];"
)
MBARRIER_ARRIVE_AFTER_COPIES = ptx(
    "mbarrier_arrive_after_copies(shared mbarrier)",
    "Counts one arrival, once all the cp.async copies that this thread has started are complete.",
    "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$mbarrier];",
)
"""wgmma then reads those copies with no proxy fence between, as in CUTLASS's main loops on cp.async."""
MBARRIER_ARRIVE_REMOTE = ptx(
    "mbarrier_arrive_remote(shared mbarrier, i32 rank)",
    "Counts one arrival at the same mbarrier in block `rank` of the cluster.",
    "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, $mbarrier, $rank;\n"
    "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}",
)


@cache
def st_async(dtype: DType) -> Instruction:
    return ptx(
        f"st_async_{dtype}(shared target, shared mbarrier, i32 rank, {dtype}x4 values)",
        "Stores four values in block `rank` of the cluster, and counts their bytes at that block's mbarrier.",
        "{\n.reg .b32 place, barrier;\nmapa.shared::cluster.u32 place, $target, $rank;\n"
        "mapa.shared::cluster.u32 barrier, $mbarrier, $rank;\n"
        f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.{ptx_type(dtype, is_accumulator=True)}\n"
        "[place], {$values}, [barrier];\n}",
        effect=("st_async",),
    )


# ---- TMA

PREFETCH_TENSOR_MAP = ptx(
    "prefetch_tensor_map(tensor_map map)", "Fetches a tensor map early.", "prefetch.tensormap [$map];", effect=HINT
)
BULK_PREFETCH = ptx(
    "bulk_prefetch(global source, i32 bytes)",
    "Prefetches a run of whole, aligned 16-byte pieces into L2.",
    "cp.async.bulk.prefetch.L2.global [$source], $bytes;",
)
FENCE_PROXY_ASYNC = ptx(
    "fence_proxy_async()", "Makes this thread's shared-memory stores visible to TMA.", "fence.proxy.async.shared::cta;"
)
L2_POLICY = ptx(
    "l2_policy(out u64 policy, i32 is_streamed)",
    "A policy for loads. What is streamed leaves L2 first, and so pushes nothing else out.",
    "{\n.reg .pred p;\n.reg .b64 first, usual;\nsetp.ne.s32 p, $is_streamed, 0;\n"
    "createpolicy.fractional.L2::evict_first.b64 first;\ncreatepolicy.fractional.L2::evict_unchanged.b64 usual;\n"
    "selp.b64 $policy, first, usual, p;\n}",
)
TMA_STORE_COMMIT = ptx("tma_store_commit()", "Commits this thread's stores as a group.", "cp.async.bulk.commit_group;")
tma_store_wait = partial(
    wait_group, "tma_store_wait", "cp.async.bulk.wait_group.read", "TMA store groups still read shared memory"
)


def _box(rank: int) -> tuple[str, str]:
    """The parameters that locate a box, and their spelling."""
    formals = ", ".join(f"i32 x{axis}" for axis in range(rank))
    return f"tensor_map map, {formals}", "[$map, {" + formals.replace("i32 ", "$") + "}]"


@cache
def tma_load(rank: int, multicast: bool) -> Instruction:
    formals, box = _box(rank)
    opcode = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    signature = f"tma_load_{rank}d(shared target, shared mbarrier, u64 policy, {formals})"
    summary = "Starts to copy a box, zero past the edges, into shared memory. The mbarrier counts its bytes."
    text = f"{opcode}.L2::cache_hint\n[$target], {box}, [$mbarrier], $policy;"
    if multicast:
        signature = f"tma_multicast_{rank}d(shared target, shared mbarrier, u64 policy, {formals}, u16 blocks)"
        summary = "Starts to copy a box, zero past the edges, to each block of the cluster whose bit is set."
        text = f"{opcode}.multicast::cluster.L2::cache_hint\n[$target], {box}, [$mbarrier], $blocks, $policy;"
    return ptx(signature, summary, text, effect=("tma_load",))


@cache
def tma_prefetch(rank: int) -> Instruction:
    formals, box = _box(rank)
    text = f"cp.async.bulk.prefetch.tensor.{rank}d.L2.global {box};"
    return ptx(f"tma_prefetch_{rank}d({formals})", "Prefetches a box into L2.", text, effect=HINT)


@cache
def tma_store(rank: int) -> Instruction:
    formals, box = _box(rank)
    summary = "Starts to copy a box out of shared memory, clipped at the edges."
    text = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group {box}, [$source];"
    return ptx(f"tma_store_{rank}d(shared source, {formals})", summary, text, effect=("tma_store",))


STMATRIX = ptx(
    "stmatrix(shared row, u32x4 pairs)",
    "Stores a warp's 16x16 matrix of 16-bit results. Lane i points at row i % 16, from column i / 16 * 8.",
    "stmatrix.sync.aligned.m8n8.x4.shared.b16 [$row], {$pairs};",
    scope="warp",
    effect=("stmatrix", False),
)
STMATRIX_TRANSPOSED = ptx(
    "stmatrix_transposed(shared column, u32x4 pairs)",
    "Stores that matrix by columns. Lane i points at column i % 8 + i / 16 * 8, from row i / 8 % 2 * 8.",
    "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$column], {$pairs};",
    scope="warp",
    effect=("stmatrix", True),
)


@cache
def round_pairs(dtype: DType, pairs: int) -> Instruction:
    return ptx(
        f"round_{pairs}_pairs_{dtype}(out u32x{pairs} pairs, f32x{2 * pairs} values)",
        f"Rounds values to {dtype}, two to a register.",
        "\n".join(f"cvt.rn.{dtype}x2.f32 $pairs[{i}], $values[{2 * i + 1}], $values[{2 * i}];" for i in range(pairs)),
        effect=("round_pairs", dtype),
    )


# ---- wgmma

SHARED_ADDRESS = ptx(
    "address_of(out u32 address, shared element)", "Its byte address in shared memory.", "mov.u32 $address, $element;"
)
WGMMA_FENCE = ptx("wgmma_fence()", "Orders register writes before wgmmas.", "wgmma.fence.sync.aligned;", "warpgroup")
WGMMA_COMMIT = ptx("wgmma_commit()", "Commits the wgmmas as a group.", "wgmma.commit_group.sync.aligned;", "warpgroup")
wgmma_wait = partial(
    wait_group, "wgmma_wait", "wgmma.wait_group.sync.aligned", "wgmma groups are in flight", scope="warpgroup"
)


def descriptor_fields(leading_bytes: int) -> int:
    """The low word of a matrix descriptor, less the address, which goes in its low bits in units of 16.

    `leading_bytes` separates the 64-wide slabs of an operand whose rows run along M or N.
    """
    return leading_bytes >> 4 << 16


# The high word never changes: the 128-byte swizzle, and the distance between groups of eight rows.
_DESCRIPTOR_HIGH = 1 << 30 | SWIZZLE_ATOM_BYTES >> 4


def warp_accumulator_layout(n: int) -> Layout:
    """The 16 rows of a wgmma's result that one warp holds; warp i of the four has rows 16i onward."""
    return Layout(
        threads=(Digit(COLUMNS, 4, 2), Digit(ROWS, 8, 1)),
        registers=(Digit(ROWS, 2, 8), Digit(COLUMNS, n // 8, 8)),
        run=2,
    )


@cache
def wgmma(
    n: int, a: DType, b: DType, a_source: OperandSource, b_source: OperandSource, accumulate: bool
) -> Instruction:
    shape = f"m{WGMMA_M}n{n}k{WGMMA_K_BYTES // a.size}"
    acc = I32 if a.is_integer else F32
    name = f"{shape}.{ptx_type(acc, is_accumulator=True)}.{ptx_type(a)}"
    flags = [int(accumulate)]
    if a.is_float:
        flags += [1, 1]  # Neither is negated.
    if a.size == 2:
        flags += [int(source == "mn_major") for source in (a_source, b_source) if source != "registers"]
    in_registers = a_source == "registers"
    described = "b" if in_registers else "ab"
    descriptors = "".join(f"mov.b64 {each}, {{${each}, {_DESCRIPTOR_HIGH:#x}}};\n" for each in described)
    suffix, mode, assignment = ("", "inout", "+=") if accumulate else ("_first", "out", "=")
    return ptx(
        f"wgmma_{shape}{suffix}({mode} {acc}x{n // 2} d, {'u32x4' if in_registers else 'u32'} a, u32 b)",
        f"Starts d {assignment} a @ b. Shared-memory descriptors give {' and '.join(described)}.",
        f"{{\n.reg .b64 {', '.join(described)};\n{descriptors}wgmma.mma_async.sync.aligned.{name}.{ptx_type(b)}\n"
        f"{{$d}},\n{'{$a}' if in_registers else 'a'}, b, {', '.join(map(str, flags))};\n}}",
        scope="warpgroup",
        effect=("wgmma", f"wgmma.{name}", b, (a_source, b_source), accumulate),
    )


@cache
def fence_accumulators(accumulators: Type) -> Instruction:
    summary = "No instruction. After a wgmma_wait, it keeps the compiler from reading the accumulators any earlier."
    return ptx(f"fence_accumulators(inout {accumulators} d)", summary, "")
