"""Standard WGSL. Narrow types live in 32-bit registers, unless the kernel does arithmetic in f16."""

import math
from dataclasses import replace

import numpy as np

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.ops import COMPARISONS
from tilewright.compiler.ir.types import BOOL, F16, F32, I32, U32, DType, Type
from tilewright.compiler.printers.cstyle import ADDITIVE, ATOM, INFIX, UNARY, CStylePrinter, Lane, Text
from tilewright.compiler.printers.wgsl_storage import Storage, f16_to_f32
from tilewright.compiler.sizes import ceil_div
from tilewright.errors import KernelError

ENTRY_POINT = "main"
_BUILTINS = (
    "@builtin(local_invocation_index) thread: u32",
    "@builtin(workgroup_id) block: vec3<u32>",
    "@builtin(num_workgroups) blocks: vec3<u32>",
)
_FROM_BITS = """\
// A constant expression may not be infinite or NaN.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }"""


def print_wgsl(kernel: ir.Kernel) -> str:
    return _WgslPrinter(kernel).translate()


def _is_plain_number(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Const) and not math.isnan(expr.value)


class _WgslPrinter(CStylePrinter):
    language = "WGSL"
    launch_values = ("i32(thread)", "i32(block.{letter})", "i32(blocks.{letter})")
    reserved = frozenset(("active", "args", "block", "blocks", "from", "patch", "shared", "target", "thread", "type"))

    def __init__(self, kernel: ir.Kernel) -> None:
        super().__init__(kernel)
        statements = list(ir.walk(kernel.body))
        assigned = (each.value for each in statements if isinstance(each, ir.Assign))
        self.has_f16 = any(isinstance(x, ir.Op) and x.name == "fma" and x.type.dtype is F16 for x in assigned)
        self.scalars = {each.name for each in kernel.parameters if isinstance(each, ir.Var)}
        self.still_packed: dict[str, list[str]] = {}
        """The lanes of loads that are unpacked where they are used. Doing it at once would wait for the load."""
        buffers = [each for each in kernel.parameters + kernel.shared if isinstance(each, ir.Buffer)]
        buffers += kernel.register_arrays
        self.storage = {each: Storage(each, statements, self.type_name(Type(each.dtype))) for each in buffers}

    def translate(self) -> str:
        if self.has_f16:
            self.need("enable f16;")
        with self.braces("struct Arguments"):
            for each in self.kernel.parameters:
                field = each if isinstance(each, ir.Var) else ir.Var(Type(I32), f"{each.name}_base")
                self.line(f"{field.name}: {self.type_name(field.type)},")
        self.line("@group(0) @binding(0) var<uniform> args: Arguments;")
        for binding, (buffer, storage) in enumerate(self.storage.items(), 1):
            if buffer.space == "global":
                variable = f"var<storage, {'read_write' if buffer.writable else 'read'}> {buffer.name}"
                self.line(f"@group(0) @binding({binding}) {variable}: array<{storage.unit_type}>;  // {buffer.dtype}")
            elif buffer.space == "shared":
                row = f"array<{storage.unit_type}, {ceil_div(buffer.pitch or buffer.length, storage.lanes)}>"
                whole = f"array<{row}, {buffer.length // buffer.pitch}>" if buffer.pitch else row
                self.line(f"var<workgroup> {buffer.name}: {whole};")
        self.entry_point(f"\n@compute @workgroup_size({self.kernel.threads})\nfn {ENTRY_POINT}", _BUILTINS)
        return self.source(
            f"Dispatch a workgroup for each block, {self.along}. Binding 0 has a 32-bit word for each parameter: a "
            "scalar, or the offset of a buffer's first element. The buffers follow. Offsets and strides are in "
            "elements."
        )

    def type_name(self, type_: Type) -> str:
        dtype = type_.dtype
        if dtype.size == 8 or type_.lanes > 4:
            raise KernelError(f"WGSL has no type for {type_}")
        scalar = "i32" if dtype.kind == "int" else "u32"
        if dtype in (BOOL, F32) or (dtype is F16 and self.has_f16):
            scalar = dtype.name
        return scalar if type_.lanes == 1 else f"vec{type_.lanes}<{scalar}>"

    def variable(self, var: ir.Var, lane: Lane = None) -> str:
        if lanes := self.still_packed.get(var.name):
            return self.vector(var.type, lanes) if lane is None else lanes[int(lane)]
        return f"args.{var.name}" if var.name in self.scalars else super().variable(var, lane)

    def declaration(self, var: ir.Var) -> str:
        return f"var {self.name(var.name)}: {self.type_name(var.type)}" if var.mutable else f"let {self.name(var.name)}"

    def register_array(self, array: ir.Buffer) -> str:
        return f"var {array.name}: array<{self.type_name(Type(array.dtype))}, {array.length}>;"

    def unroll_hint(self, factor: int) -> None:
        """WGSL has none."""

    def barrier(self) -> str:
        return "storageBarrier(); workgroupBarrier();" if self.kernel.rereads_outputs else "workgroupBarrier();"

    def is_native(self, expr: ir.Const | ir.Op | ir.Pick) -> bool:
        unpacks = isinstance(expr, ir.Op) and expr.name == "cast" and expr.args[0].type.dtype is F16
        return self.has_f16 or not unpacks

    def vector(self, type_: Type, lanes: list[str]) -> str:
        return f"{self.type_name(type_)}({', '.join(lanes)})"

    def float_from_bits(self, bits: int, dtype: DType) -> str:
        if dtype is F32:
            self.need(_FROM_BITS)
            return f"from_bits({bits:#x}u)"
        return f"{np.uint16(bits).view(np.float16)}h" if dtype is F16 and self.has_f16 else f"{bits}u"

    def operation(self, op: ir.Op, lane: Lane) -> Text:
        lanes = op.type.lanes if lane is None else 1
        if op.name == "select":
            condition, then, otherwise = (self.operand(arg, lane) for arg in op.args)
            return f"select({otherwise}, {then}, {condition})", ATOM
        if op.name in ("shl", "shr"):
            value, count = (self.operand(arg, lane, UNARY) for arg in op.args)
            count = count if op.type.dtype.kind == "uint" else f"{self.type_name(Type(U32, lanes))}({count})"
            text = f"{value} {INFIX[op.name][0]} {count}"
            return (self.wrapped(text, op.type), ATOM) if op.type.dtype.is_narrow_integer else (text, 0)
        if op.name in COMPARISONS and op.args[0].type.dtype is F32:
            return self._float_comparison(op, lane, lanes)
        if op.name == "xor" and op.type.dtype is BOOL:
            return f"({self.operand(op.args[0], lane, ATOM)} != {self.operand(op.args[1], lane, ATOM)})", ATOM
        text, binding = super().operation(op, lane)
        # Without parentheses, `a < b, c > d` would read as a template.
        return (f"({text})", ATOM) if op.name in COMPARISONS else (text, binding)

    def _float_comparison(self, op: ir.Op, lane: Lane, lanes: int) -> Text:
        """Shader compilers assume that there is no NaN: they fold x != x, and turn a selection into a minimum."""
        if op.name == "ne":
            return f"!{self.operand(replace(op, name='eq'), lane)}", UNARY
        test = "is_number" + (str(lanes) if lanes > 1 else "")
        given, words, verdict = (self.type_name(Type(dtype, lanes)) for dtype in (F32, U32, BOOL))
        body = f"return (bitcast<{words}>(x) & {words}(0x7fffffffu)) <= {words}(0x7f800000u);"
        self.need(f"fn {test}(x: {given}) -> {verdict} {{ {body} }}")
        terms = [f"{test}({self.operand(arg, lane)})" for arg in dict.fromkeys(op.args) if not _is_plain_number(arg)]
        if not (terms and op.name == "eq" and op.args[0] is op.args[1]):
            terms.insert(0, f"({super().operation(op, lane)[0]})")
        return f"({' & '.join(terms)})", ATOM

    def wrapped(self, text: str, type_: Type) -> str:
        return f"extractBits({text}, 0u, {type_.dtype.bits}u)"

    def function(self, op: ir.Op, args: list[str], result: Type) -> str:
        source, dtype = op.args[0].type.dtype, result.dtype
        if op.name == "rem":
            return f"(({args[0]}) % ({args[1]}))"
        if op.name not in ("cast", "bitcast"):
            return f"{op.name}({', '.join(args)})"
        if op.name == "cast" and source is F16 and not self.has_f16:
            return f16_to_f32(args[0])
        if op.name == "bitcast" and self.has_f16 and dtype is F16:
            lanes = [args[0]] if result.lanes == 1 else [f"({args[0]})[{lane}]" for lane in range(result.lanes)]
            return self.vector(result, [f"f16(unpack2x16float({lane}).x)" for lane in lanes])
        name = self.type_name(result)
        if self.type_name(Type(source, result.lanes)) == name:
            text = f"({args[0]})"
        else:
            text = f"{name}({args[0]})" if op.name == "cast" else f"bitcast<{name}>({args[0]})"
        fits = dtype.limits[0] <= source.limits[0] and source.limits[1] <= dtype.limits[1]
        return self.wrapped(text, result) if source.is_integer and dtype.is_narrow_integer and not fits else text

    def _array(self, element: ir.Element) -> str:
        return element.buffer.name if element.row is None else f"{element.buffer.name}[{self.whole(element.row)}]"

    def _indices(self, element: ir.Element, lanes: int) -> list[str]:
        buffer, index = element.buffer, element.index
        base = f"args.{buffer.name}_base + " if buffer.space == "global" else ""
        first = f"u32({base}{self.operand(index, 0, ADDITIVE)})"
        if isinstance(index, ir.Const) and buffer.length:
            # One that is outside must be masked off, but WGSL refuses even that.
            first = f"{index.value if 0 <= index.value < buffer.length else 0}u"
        elif isinstance(index, ir.Const) and not index.value:
            first = f"u32(args.{buffer.name}_base)"
        return [first] + [f"({first} + {lane}u)" for lane in range(1, lanes)]

    def load(self, load: ir.Load) -> None:
        name, type_, storage = self.name(load.var.name), load.var.type, self.storage[load.source.buffer]
        array, indices = self._array(load.source), self._indices(load.source, type_.lanes)
        if type_.lanes == storage.lanes and not storage.atomic:
            text, held = storage.unit(array, indices[0]), storage.unit_type
            if storage.packed:
                self.still_packed[load.var.name] = storage.unpack(name)
        else:
            lanes = [storage.element(array, index) for index in indices]
            text = lanes[0] if type_.lanes == 1 else self.vector(type_, lanes)
            held = self.type_name(type_)
        if load.mask is None:
            self.line(f"let {name} = {text};")
        else:
            # Inside a loop, wgpu does not clear a variable again unless it is given a value.
            self.line(f"var {name} = {held}();")
            with self.braces(f"if ({self.whole(load.mask)})"):
                self.line(f"{name} = {text};")

    def store(self, store: ir.Store) -> str:
        storage, count = self.storage[store.target.buffer], store.value.type.lanes
        array, indices = self._array(store.target), self._indices(store.target, count)
        if count == storage.lanes and not storage.packed:
            return f"{storage.unit(array, indices[0])} = {self.whole(store.value)};"
        lanes = [self.operand(store.value, lane) for lane in range(count)]
        if storage.atomic:
            self.need(storage.atomic_store_function())
            return " ".join(f"store_{array}({index}, {lane});" for index, lane in zip(indices, lanes, strict=True))
        units = {indices[at]: lanes[at : at + storage.lanes] for at in range(0, count, storage.lanes)}
        return " ".join(f"{storage.unit(array, index)} = {storage.pack(unit)};" for index, unit in units.items())
