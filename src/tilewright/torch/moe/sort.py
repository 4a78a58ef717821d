"""A stable counting sort of the choices by expert. It has no atomics, so every run gives the same slots.

On a GPU each block takes a run of choices. One launch ranks each choice among its block's for the same expert. A second
adds up all blocks' counts, and places the choices. A lone block does both in one launch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.compiler.ir.nodes import Buffer, Kernel
from tilewright.compiler.ir.types import I32, DType
from tilewright.compiler.program import Program, ProgramBuilder, Slot
from tilewright.compiler.sizes import any_size, ceil_div, derive, round_up
from tilewright.compiler.target import CpuTarget, GpuTarget, Target
from tilewright.compiler.writer.convert import convert
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.shuffle import WARP, shuffle, shuffle_xor
from tilewright.compiler.writer.values import Value, constant, minimum, select
from tilewright.schedules.gemm import begin_with_pdl

MAX_CHOICES = 1 << 30
_SHARED_WORDS = 12 << 10
"""48 KiB, which any CUDA card gives a block."""
MAX_EXPERTS = _SHARED_WORDS // 3 - 1
"""A block has two tables of buckets, and one more for each warp."""
_MAX_BLOCKS = 128
"""Every block reads every block's counts, so more than a wave would only add work."""
_THREADS_PER_BUCKET = 8
"""They read a sector of its counts at a time."""
_BITS = range(WARP.bit_length() - 1)


class Sort(NamedTuple):
    """What its kernels are specialised on. Its programs' size is the number of choices."""

    experts: int
    ids: DType
    weights: DType
    scales: DType
    """The type of the weights once they are sorted."""
    is_short: bool
    """Whether the choices are no more than a block's threads."""

    @staticmethod
    def of(choices: int, experts: int, ids: DType, weights: DType, scales: DType) -> "Sort":
        return Sort(experts, ids, weights, scales, choices <= _threads(experts))

    def program(self, top: int, target: Target) -> Program:
        threads = _threads(self.experts)
        choices = any_size(1, threads if self.is_short else MAX_CHOICES)
        types = {"ids": self.ids, "weights": self.weights, "tokens": I32, "slots": I32, "scales": self.scales}
        sizes = {name: choices * dtype.size for name, dtype in types.items()} | {"offsets": self.experts * I32.size}
        builder = ProgramBuilder(tuple(sizes))
        arguments = {name: Slot(name, reach=(0, size)) for name, size in sizes.items()} | {
            "choices": choices,
            "top": top,
        }
        if isinstance(target, CpuTarget):
            builder.launch(_serial_kernel(self, target), 1, arguments)
        elif self.is_short:
            builder.launch(_Block(self, target).sort_kernel(), 1, arguments)
        else:
            arguments["counts"] = builder.temporary(_buckets(self.experts) * _MAX_BLOCKS * I32.size)
            blocks = derive(min, ceil_div(choices, threads), _MAX_BLOCKS)
            builder.launch(_Block(self, target).rank_kernel(), blocks, arguments)
            builder.launch(_Block(self, target).place_kernel(), blocks, arguments)
        return builder.finish()


def _buckets(experts: int) -> int:
    """One for each expert, one for the skipped choices, and empty ones up to whole warps."""
    return round_up(experts + 1, WARP)


def _threads(experts: int) -> int:
    warps = min(max(_SHARED_WORDS // _buckets(experts) - 2, 1), 32)
    return warps * WARP


class _Choices:
    """The arrays, as every kernel here sees them."""

    def __init__(self, w: KernelWriter, sort: Sort) -> None:
        self.w, self.experts = w, sort.experts
        self.count, self.top = w.scalar("choices", I32), w.scalar("top", I32)
        self.ids, self.weights = w.buffer("ids", sort.ids), w.buffer("weights", sort.weights)
        self.offsets, self.tokens, self.slots = (w.buffer(name, I32, True) for name in ("offsets", "tokens", "slots"))
        self.scales = w.buffer("scales", sort.scales, True)

    def bucket(self, choice: Value, mask: Value | None = None) -> Value:
        expert = self.w.load(self.ids, choice, mask=mask)
        return self.w.let("bucket", select((expert >= 0) & (expert < self.experts), expert, self.experts).cast(I32))

    def place(self, choice: Value, slot: Value) -> None:
        w = self.w
        scale = convert(w, w.load(self.weights, choice), self.scales.dtype)
        w.store(self.slots, choice, slot)
        w.store(self.tokens, slot, choice // self.top)
        w.store(self.scales, slot, scale)


def _serial_kernel(sort: Sort, target: CpuTarget) -> Kernel:
    w = KernelWriter(target)
    choices, cursors = _Choices(w, sort), w.shared("cursors", I32, sort.experts + 1)
    with w.loop("bucket", 0, sort.experts + 1) as bucket:
        w.store(cursors, bucket, constant(0, I32))
    with w.loop("choice", 0, choices.count) as choice:
        bucket = choices.bucket(choice)
        w.store(cursors, bucket, w.load(cursors, bucket) + 1)
    w.comment("Each bucket's count becomes its first slot.")
    end = w.variable("end", constant(0, I32))
    with w.loop("expert", 0, sort.experts) as expert:
        count = w.load(cursors, expert)
        w.store(cursors, expert, end)
        w.assign(end, end + count)
        w.store(choices.offsets, expert, end)
    w.store(cursors, sort.experts, end)
    with w.loop("choice", 0, choices.count) as choice:
        bucket = choices.bucket(choice)
        slot = w.load(cursors, bucket)
        w.store(cursors, bucket, slot + 1)
        choices.place(choice, slot)
    return w.finish("sort_by_expert", "Sorts the tokens' choices by expert, stably.")


class _Block:
    """Writes one of the GPU's kernels. Between ranking and placing, `slots` holds the ranks."""

    def __init__(self, sort: Sort, target: GpuTarget) -> None:
        self.w = w = KernelWriter(target, _threads(sort.experts))
        self.uses_pdl = begin_with_pdl(w)
        self.choices, self.buckets = _Choices(w, sort), _buckets(sort.experts)
        self.warp, self.lane = w.let("warp", w.thread_id // WARP), w.let("lane", w.thread_id % WARP)
        run = w.let("run", round_up(ceil_div(self.choices.count, w.block_count), w.threads))
        self.first = w.let("first", w.block_id * run)
        self.end = w.let("end", minimum(self.first + run, self.choices.count))
        self.totals = w.shared("totals", I32, self.buckets)

    def sort_kernel(self) -> Kernel:
        self._rank()
        self._place(None)
        return self.w.finish("sort_by_expert", "Sorts the tokens' choices by expert, stably.", self.uses_pdl)

    def rank_kernel(self) -> Kernel:
        w, counts = self.w, self.w.buffer("counts", I32, True)
        self._rank()
        with self._each_bucket() as bucket:
            w.store(counts, bucket * _MAX_BLOCKS + w.block_id, w.load(self.totals, bucket))
        summary = "Ranks each choice among its block's for the same expert, and counts those."
        return w.finish("rank_by_expert", summary, self.uses_pdl)

    def place_kernel(self) -> Kernel:
        self._place(self._add_up(self.w.buffer("counts", I32)))
        return self.w.finish("place_by_expert", "Turns each choice's rank into its slot.", self.uses_pdl)

    @contextmanager
    def _each_bucket(self) -> Iterator[Value]:
        with self.w.loop("bucket", self.w.thread_id, self.buckets, self.w.threads) as bucket:
            yield bucket

    def _rank(self) -> None:
        """Leaves the block's own counts in `totals`."""
        w, buckets, zero = self.w, self.buckets, constant(0, I32)
        table = w.shared("by_warp", I32, w.threads // WARP * buckets)
        with self._each_bucket() as bucket:
            w.store(self.totals, bucket, zero)
        with w.loop("tile", self.first, self.end, w.threads) as tile:
            choice, row = w.let("choice", tile + w.thread_id), w.let("row", self.warp * buckets)
            inside = w.let("inside", choice < self.end)
            own = w.let("own", select(inside, self.choices.bucket(choice, inside), -1))
            with w.loop("bucket", self.lane, buckets, WARP) as bucket:
                w.store(table, row + bucket, zero)
            w.barrier()
            w.comment("Each warp counts its choices of each bucket.")
            rank = w.variable("rank", zero)
            with w.when(choice - self.lane < self.end):
                peers = self._match(own, rank)
                w.store(table, row + own, peers, inside & rank.equals(0))
            w.barrier()
            w.comment("Each count becomes that of the block's earlier choices.")
            with self._each_bucket() as bucket:
                total = w.load(self.totals, bucket)
                counts = {start: w.load(table, start + bucket) for start in range(0, table.length, buckets)}
                for start, count in counts.items():
                    w.store(table, start + bucket, total)
                    total = w.let("total", total + count)
                w.store(self.totals, bucket, total)
            w.barrier()
            w.store(self.choices.slots, choice, rank + w.load(table, row + own, mask=inside), inside)
            w.barrier()

    def _match(self, bucket: Value, rank: Value) -> Value:
        """Counts the warp's lanes that have this bucket, and adds the lower ones to `rank`."""
        w, peers = self.w, constant(1, I32)
        for bit in _BITS:
            # These lanes first differ from this one in that bit, so either all of them are lower or none is.
            others = [shuffle_xor(w, bucket, distance) for distance in range(1 << bit, 2 << bit)]
            matches = w.let("matches", sum((each.equals(bucket).cast(I32) for each in others), constant(0, I32)))
            w.assign(rank, rank + matches * (self.lane >> bit & 1))
            peers = w.let("peers", peers + matches)
        return peers

    def _add_up(self, counts: Buffer) -> Buffer:
        """Puts all blocks' counts in `totals`, and gives those of the blocks before this one."""
        w, team, zero = self.w, _THREADS_PER_BUCKET, constant(0, I32)
        earlier, member = w.shared("earlier", I32, self.buckets), w.let("member", w.thread_id % team)
        with w.loop("bucket", w.thread_id // team, self.buckets, w.threads // team) as bucket:
            blocks = [member + first for first in range(0, _MAX_BLOCKS, team)]
            loaded = [w.load(counts, bucket * _MAX_BLOCKS + block, mask=block < w.block_count) for block in blocks]
            before = [select(block < w.block_id, count, 0) for block, count in zip(blocks, loaded, strict=True)]
            for table, terms in ((self.totals, loaded), (earlier, before)):
                total = w.let("total", sum(terms, zero))
                for bit in range(team.bit_length() - 1):
                    total = w.let("total", total + shuffle_xor(w, total, 1 << bit))
                w.store(table, bucket, total, member.equals(0))
        w.barrier()
        return earlier

    def _place(self, earlier: Buffer | None) -> None:
        w, choices = self.w, self.choices
        w.comment("Each bucket's total becomes its first slot.")
        with w.when(self.warp.equals(0)):
            self._scan()
        w.barrier()
        with w.loop("choice", self.first + w.thread_id, self.end, w.threads) as choice:
            rank, bucket = w.load(choices.slots, choice), choices.bucket(choice)
            slot = w.load(self.totals, bucket) + rank + (0 if earlier is None else w.load(earlier, bucket))
            choices.place(choice, w.let("slot", slot))

    def _scan(self) -> None:
        """By one warp, each of whose lanes takes a run of buckets."""
        w, run = self.w, self.buckets // WARP
        buckets = [self.lane * run + step for step in range(run)]
        totals = [w.load(self.totals, bucket) for bucket in buckets]
        own = end = w.let("own_total", sum(totals, constant(0, I32)))
        for bit in _BITS:
            lower = shuffle(w, end, self.lane - (1 << bit))
            end = w.let("scanned", end + select(self.lane >= 1 << bit, lower, 0))
        start = w.let("start", end - own)
        for bucket, total in zip(buckets, totals, strict=True):
            w.store(self.totals, bucket, start)
            start = w.let("start", start + total)
            w.store(self.choices.offsets, bucket, start, w.block_id.equals(0) & (bucket < self.choices.experts))
