"""tw.KernelWriter. Every mistake is refused at the line that makes it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.api.user_kernels.arguments import check_vector, whole_number
from tilewright.api.user_kernels.distribution import MAX_REGISTERS, Shape
from tilewright.api.user_kernels.functions import Functions
from tilewright.api.user_kernels.kernel import Kernel
from tilewright.api.user_kernels.printing import print_instruction
from tilewright.api.user_kernels.scopes import Scopes
from tilewright.api.user_kernels.text import Names, one_line
from tilewright.api.user_kernels.tiles import Tile
from tilewright.api.user_kernels.values import Elementwise, Operand, Value, common_dtype, refuse_tile
from tilewright.api.user_kernels.views import View, is_per_block, tile_shape
from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import BOOL, DTYPES, I32, U8, UNSIGNED, DType, Type, as_dtype
from tilewright.compiler.isa.matrix import Fragment, MatrixInstruction, fragment_name
from tilewright.compiler.layout import position
from tilewright.compiler.writer import values as inner
from tilewright.compiler.writer.convert import pack_words
from tilewright.compiler.writer.draft import Draft
from tilewright.compiler.writer.shuffle import WARP, shuffle
from tilewright.errors import KernelError
from tilewright.gemm.epilogue import reductions

_MAX_THREADS = 1024
_MAX_SHARED_ELEMENTS = 1 << 24
_REDUCTIONS = reductions.sum, reductions.max, reductions.min, reductions.logsumexp, reductions.argmax, reductions.argmin


class KernelWriter:
    """Records what one thread does while ordinary Python runs. `finish` gives the kernel.

    Attributes:
        thread_id, block_id, block_count: The thread's place in its block, and the block's along x, as i32.
        block_ids, block_counts: The block's place, and the grid's size, along x, y and z.
    """

    def __init__(self, name: str, threads: int = 256) -> None:
        """`threads` is the size of a block."""
        self._names = Names()
        self._name = self._names.fresh(name)
        self._writer = writer = Draft(whole_number(threads, "threads", 1, _MAX_THREADS))
        self._scopes = Scopes(writer)
        self._functions = self._scopes.functions = Functions(self._scopes)
        self._parameters: dict[str, ir.Var | ir.Buffer] = {}
        self._buffers: list[ir.Buffer] = []
        self._instructions: list[MatrixInstruction] = []
        self.thread_id = self._scopes.everywhere(writer.thread_id)
        self.block_ids = tuple(map(self._scopes.everywhere, writer.block_ids))
        self.block_counts = tuple(map(self._scopes.everywhere, writer.block_counts))
        self.block_id, self.block_count = self.block_ids[0], self.block_counts[0]

    def finish(self) -> Kernel:
        """The kernel, to print or to run."""
        if len(self._scopes.open) > 1:
            raise KernelError("finish() cannot be called inside a `with` block of the kernel")
        scopes, parameters = self._scopes, dict(self._parameters)
        multiples, minimums = (
            {name: needs[each.name] for name, each in parameters.items() if each.name in needs}
            for needs in (scopes.size_rules.multiples, scopes.size_rules.minimums)
        )
        return Kernel(
            self._name,
            self._writer.snapshot(),
            parameters,
            {name: multiple for name, multiple in multiples.items() if multiple > 1},
            minimums,
            frozenset(scopes.dtypes),
            tuple(self._instructions),
            self._functions.signed_operations,
        )

    # ---- Parameters and memory

    def input(self, name: str, dtype: Any) -> ir.Buffer:
        """A flat array that the kernel reads."""
        return self._array(name, dtype, writable=False)

    def output(self, name: str, dtype: Any) -> ir.Buffer:
        """A flat array that the kernel writes, and may read."""
        return self._array(name, dtype, writable=True)

    def scalar(self, name: str, dtype: Any) -> Value:
        """A number of 32 or 64 bits that each run supplies."""
        if (own := as_dtype(dtype, "dtype")).size < 4:
            raise TypeError(f"dtype: a scalar has 32 or 64 bits, but {name} is {own}")
        value = self._writer.scalar(self._parameter_name(name), own)
        assert isinstance(value.expr, ir.Var)
        self._parameters[name] = value.expr
        return self._scopes.everywhere(value)

    def shared(self, name: str, dtype: Any, length: int) -> ir.Buffer:
        """A flat array for each block. It starts undefined."""
        own, length = self._stored_dtype(dtype), whole_number(length, "length", 1, _MAX_SHARED_ELEMENTS)
        self._buffers.append(self._writer.shared(self._names.fresh(name), own, length, alignment=16))
        return self._buffers[-1]

    def registers(self, name: str, dtype: Any, length: int) -> ir.Buffer:
        """A flat array for each thread, which a `loop` can index. It starts undefined."""
        own, length = self._stored_dtype(dtype), whole_number(length, "length", 1, MAX_REGISTERS)
        self._buffers.append(self._writer.register_array(self._names.fresh(name), own, length))
        return self._buffers[-1]

    def load(self, buffer: ir.Buffer, index: Operand, lanes: int = 1, mask: Operand | None = None) -> Value:
        """`lanes` elements from `index` on, which must be a multiple of `lanes`. Where `mask` is false, zeros."""
        place, lanes = self._index(buffer, index), whole_number(lanes, "lanes", 1, 4)
        _check_access(buffer, lanes, "lanes")
        return self._scopes.here(self._writer.load(buffer, place, lanes, self._mask(mask)))

    def store(self, buffer: ir.Buffer, index: Operand, value: Operand, mask: Operand | None = None) -> None:
        """Writes a number, or a vector at a multiple of its lanes, unless `mask` is false."""
        place = self._index(buffer, index)
        if not buffer.writable:
            raise TypeError("buffer: an input cannot be written; declare it with w.output")
        refuse_tile(value, "value", "a view loads and stores tiles")
        stored = self._scopes.lower(value, "value", buffer.dtype)
        _check_access(buffer, stored.lanes, "value")
        self._writer.store(buffer, place, stored, self._mask(mask))

    def barrier(self) -> None:
        """All threads of the block meet, and then see what the others have stored."""
        self._writer.barrier()

    # ---- Tiles

    def view(
        self,
        buffer: ir.Buffer,
        shape: tuple[Operand, Operand],
        strides: tuple[Operand, Operand] | None = None,
        offset: Operand = 0,
        edges: str | tuple[str, str] = "masked",
        vector: int = 1,
    ) -> View:
        """An array as a matrix, by default row-major, whose `load` and `store` move tiles.

        `edges` says what a tile does past the last row and the last column: "none", "masked", "clamped" or
        "overlapping". `vector` promises that every row and tile starts and ends at a multiple of so many elements.
        """
        self._check_buffer(buffer)
        return View.checked(self._scopes, buffer, shape, strides, offset, edges, vector)

    def tile(self, shape: Shape, value: Operand = 0.0, dtype: Any = None, per: str = "thread") -> Tile:
        """A tile that holds `value` everywhere: each thread's own, or with "block", one for all."""
        wanted = None if dtype is None else as_dtype(dtype, "dtype")
        if wanted and not wanted.is_float and isinstance(value, float) and value == 0:
            value = 0  # The default serves every type.
        number = self._scopes.scalar(value, "value", wanted)
        return Tile.filled(self._scopes, tile_shape(shape), number, is_per_block(per))

    # ---- Between threads

    def shuffle(self, value: Operand, lane: Operand) -> Value:
        """The value that thread `lane % 32` of the same 32 gives. The whole block must call it."""
        if (threads := self._writer.threads) % WARP:
            raise ValueError(f"w.shuffle needs whole warps of {WARP} threads, but a block has {threads}")
        given, source = self._scopes.scalar(value, "value"), self._scopes.integer(lane, "lane").cast(I32)
        return self._scopes.here(self._writer.later_value("shuffled", given.type, lambda w: shuffle(w, given, source)))

    def reduce(self, reduction: Callable[..., Any], value: Operand, threads: int | None = None) -> Value:
        """`tw.sum` or another reduction, over the block or each group of so many neighbouring threads.

        The whole block must call it, and each thread gets its group's result.
        """
        if not any(reduction is each for each in _REDUCTIONS):
            names = ", ".join(f"tw.{each.__name__}" for each in _REDUCTIONS)
            raise TypeError(f"reduction must be one of {names}, but is {reduction!r}")
        refuse_tile(value, "value", f"to reduce a tile, call tw.{reduction.__name__} on it")
        block = self._writer.threads
        group = block if threads is None else whole_number(threads, "threads", 1, block)
        if block % group:
            raise ValueError(f"threads must divide the block's {block}, but is {group}")
        # Each thread holds one element of this tile, and each group one row.
        reduced: Tile = reduction(self.tile((block // group, group), value, per="block"), axis=1)
        return reduced._own_element()

    # ---- Values

    def let(self, name: str, value: Operand) -> Elementwise:
        """Gives a value or a tile a name in the source. Of a variable, it is a copy."""
        if isinstance(value, Tile):
            return self._own(value)._named(self._names.fresh(name), is_variable=False)
        return self._scopes.here(self._writer.let(self._names.fresh(name), self._scopes.lower(value, "value")))

    def variable(self, name: str, start: Operand, dtype: Any = None) -> Elementwise:
        """A value or a tile that `assign` can change. A Python number is f32, i32 or bool, unless `dtype` says."""
        wanted = None if dtype is None else as_dtype(dtype, "dtype")
        if isinstance(start, Tile):
            return self._own(start, wanted)._named(self._names.fresh(name), is_variable=True)
        first = self._scopes.lower(start, "start", wanted)
        return self._scopes.here(self._writer.variable(self._names.fresh(name), first), is_variable=True)

    def assign(self, variable: Elementwise, value: Operand) -> None:
        if not isinstance(variable, Elementwise) or not variable._is_variable:
            raise TypeError(f"variable must come from w.variable, but is {variable!r}")
        self._scopes.check(variable, "variable", variable._dtype)
        variable._assign(value)

    def cast(self, value: Operand, dtype: Any) -> Elementwise:
        """Rounds once, to the nearest and ties to even. Into an integer it saturates, and NaN gives 0.

        A Python number becomes a constant of that type.
        """
        new = as_dtype(dtype, "dtype")
        if not isinstance(value, Elementwise | list | tuple):
            return self._scopes.everywhere(self._scopes.lower(value, "value", new))
        return self._functions.cast(value, new)

    def bitcast(self, value: Operand, dtype: Any) -> Elementwise:
        """The same bits, as another type of the same size."""
        old, new = common_dtype(value), as_dtype(dtype, "dtype")
        if old.size != new.size or BOOL in (old, new):
            raise TypeError(f"dtype: a bit cast is between numbers of one size, but this is from {old} to {new}")
        return self._functions.compute(
            "bitcast", lambda _, x: x.bitcast(UNSIGNED[old.bits]).bitcast(new), [value], [old], new
        )

    def where(self, condition: Operand, x: Operand, y: Operand) -> Elementwise:
        """`x` where `condition` holds, and `y` elsewhere. Both are computed."""
        return self._functions.where(condition, x, y)

    def fma(self, x: Operand, y: Operand, z: Operand) -> Elementwise:
        """x * y + z, which for floats is rounded once."""
        if common_dtype(x, y, z).is_float:
            return self._functions.apply("fma", "fma", x, y, z)
        return self._functions.apply("fma", "mul", x, y) + z

    def minimum(self, x: Operand, y: Operand) -> Elementwise:
        """Undefined if either is NaN."""
        return self._functions.apply("minimum", "min", x, y)

    def maximum(self, x: Operand, y: Operand) -> Elementwise:
        """Undefined if either is NaN."""
        return self._functions.apply("maximum", "max", x, y)

    def comment(self, text: str) -> None:
        """A comment of one line in the source."""
        self._writer.comment(one_line(text))

    def print(self, *values: object) -> None:
        """In the emulator, each thread that gets here prints a line. Other devices skip it.

        A kernel's value shows what it is in that thread, and anything else shows as in Python's `print`.
        """
        parts = [part for each in values for part in self._printed(each)]
        instruction = print_instruction([part if isinstance(part, str) else part.type for part in parts])
        self._writer.call(instruction, *(part for part in parts if not isinstance(part, str)))

    def _printed(self, value: object) -> list[str | inner.Value]:
        """A list, such as an instruction's slots, may be longer than any vector."""
        if isinstance(value, list | tuple):
            return [part for each in value for part in self._printed(each)]
        if isinstance(value, Tile):
            value._require_threads_own("w.print", "store it in an output to see it")
            rows, columns = map(range, value.shape)
            return self._printed([["[", [value[row, column] for column in columns], "]"] for row in rows])
        return [self._scopes.lower(value, "values") if isinstance(value, Value) else str(value)]

    # ---- Control flow

    @contextlib.contextmanager
    def loop(self, name: str, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Counts upward, as `range` does. A Python loop, instead, is unrolled."""
        dtype, bounds = common_dtype(start, stop, step), []
        for argument, given in (("start", start), ("stop", stop), ("step", step)):
            bound = self._scopes.integer(given, argument, dtype)
            bounds.append(self._writer.let(f"loop_{argument}", bound))  # The body may change a variable that it was.
        if isinstance(stride := bounds[2].expr, ir.Const) and stride.value <= 0:
            raise ValueError(f"step must be positive, but is {stride.value}")
        first, end, by = bounds
        with self._writer.loop(self._names.fresh(name), first, end, by) as counter, self._scopes.nested(is_loop=True):
            yield self._scopes.here(counter)

    @contextlib.contextmanager
    def when(self, condition: Operand) -> Iterator[None]:
        """The threads for which `condition` holds run the block."""
        refuse_tile(condition, "condition", "to choose between elements, use w.where")
        with self._writer.when(self._scopes.scalar(condition, "condition", BOOL)), self._scopes.nested():
            yield

    @contextlib.contextmanager
    def otherwise(self) -> Iterator[None]:
        """The block for the other threads. It directly follows that of `when`."""
        with self._writer.otherwise(), self._scopes.nested():
            yield

    # ---- Matrix cores

    def places(self, instruction: MatrixInstruction, operand: str) -> list[tuple[Value, Value]]:
        """The row and the column in "a", "b" or "d" of each of this thread's slots."""
        self._check_instruction(instruction)
        offsets = instruction.layout(operand)[0].tolist()
        lane = self._writer.thread_id % instruction.lanes
        origin = position(instruction.fragments[fragment_name(operand)].lanes, lane)
        row, column = (
            self._writer.let(f"{operand}_{axis}", inner.constant(0, I32) + part)
            for axis, part in zip(("row", "column"), origin, strict=True)
        )
        return [(self._scopes.here(row + down), self._scopes.here(column + across)) for down, across in offsets]

    def execute(self, instruction: MatrixInstruction, a: Operand, b: Operand, c: Operand) -> list[Value]:
        """This thread's slots of d = a @ b + c, from lists of its slots. Whole warps must execute it together.

        One value will do for one slot, or for all of `c`.
        """
        self._check_instruction(instruction)
        left, right = self._registers(instruction, "a", a), self._registers(instruction, "b", b)
        acc = self._writer.variable("acc", self._registers(instruction, "c", c))
        self._writer.call(instruction.in_place, acc, self._writer.let("a", left), self._writer.let("b", right))
        self._instructions.append(instruction)
        return [self._scopes.here(slot) for slot in _unpack(acc, _slot_dtype(instruction.fragments["d"]))]

    # ---- Checks

    def _parameter_name(self, name: str) -> str:
        unique = self._names.fresh(name)
        if name in self._parameters or name in ("blocks", "device"):
            owner = "the kernel" if name in self._parameters else "kernel.run"
            raise ValueError(f"name: {owner} already has a parameter {name!r}")
        return unique

    def _stored_dtype(self, dtype: Any) -> DType:
        if (own := as_dtype(dtype, "dtype")) is BOOL:
            raise TypeError("dtype: memory cannot hold bool; use u8")
        self._scopes.dtypes.add(own)
        return own

    def _array(self, name: str, dtype: Any, writable: bool) -> ir.Buffer:
        buffer = self._writer.buffer(self._parameter_name(name), self._stored_dtype(dtype), writable)
        self._parameters[name] = buffer
        self._buffers.append(buffer)
        return buffer

    def _own(self, tile: Tile, dtype: DType | None = None) -> Tile:
        self._scopes.check(tile, "value", dtype or tile._dtype)
        return tile

    def _check_buffer(self, buffer: ir.Buffer) -> None:
        if not any(buffer is each for each in self._buffers):
            raise TypeError(f"buffer must come from this writer's input, output or shared, but is {buffer!r}")

    def _index(self, buffer: ir.Buffer, index: Operand) -> inner.Value:
        self._check_buffer(buffer)
        place = self._scopes.integer(index, "index")
        return place if place.dtype.size == 8 else place.cast(I32)

    def _mask(self, mask: Operand | None) -> inner.Value | None:
        return None if mask is None else self._scopes.scalar(mask, "mask", BOOL)

    def _check_instruction(self, instruction: MatrixInstruction) -> None:
        if not isinstance(instruction, MatrixInstruction):
            raise TypeError(f"instruction must come from tw.instruction, but is {instruction!r}")
        name, lanes, threads = instruction.name, instruction.lanes, self._writer.threads
        if "b" not in instruction.fragments:
            raise ValueError(
                f"instruction: {name} is asynchronous and reads shared memory, which KernelWriter cannot express; "
                "use an mma instruction, or try it in tw.run_lanes"
            )
        if threads % lanes:
            raise ValueError(f"instruction: {name} needs whole warps of {lanes} lanes, but a block has {threads}")

    def _registers(self, instruction: MatrixInstruction, name: str, given: Operand) -> inner.Value:
        fragment = instruction.fragments[fragment_name(name)]
        repeats = fragment.size if name == "c" else 1
        slots = list(given) if isinstance(given, list | tuple) else [given] * repeats
        if len(slots) != fragment.size:
            raise ValueError(f"{name}: {instruction.name} takes {fragment.size} slots, but got {len(slots)}")
        return pack_words(inner.join([self._scopes.scalar(slot, name, _slot_dtype(fragment)) for slot in slots]))


def _check_access(buffer: ir.Buffer, lanes: int, argument: str) -> None:
    check_vector(Type(buffer.dtype, lanes), argument)
    if lanes > 1 and buffer.space == "registers":
        raise ValueError(f"{argument}: a register array is read and written one element at a time")


def _slot_dtype(fragment: Fragment) -> DType:
    """AMD's own fp8 is no type of ours, so it is given as its bits."""
    return next((dtype for dtype in DTYPES if dtype.numpy == fragment.dtype), U8)


def _unpack(registers: inner.Value, dtype: DType) -> list[inner.Value]:
    """The slots in some registers, where narrow elements share a word. The inverse of `pack_words`."""
    words = [registers[lane] for lane in range(registers.lanes)]
    if dtype.bits >= 32:
        return words
    shifts = range(0, 32, dtype.bits)
    return [(word >> shift).cast(UNSIGNED[dtype.bits]).bitcast(dtype) for word in words for shift in shifts]
