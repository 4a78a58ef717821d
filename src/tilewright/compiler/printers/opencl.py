"""OpenCL C 1.2. Each buffer is followed by the offset of its first element.

Only matrix-core kernels go beyond the standard: they have inline PTX, or AMD's builtins.
"""

from dataclasses import replace
from math import gcd

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import BOOL, F16, F32, F64, I32, UNSIGNED, DType, Type
from tilewright.compiler.printers.c import MATH_FUNCTIONS, CPrinter

_FLOATS = {F32: "float", F64: "double"}
_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_SPACES = {"global": "__global", "shared": "__local"}
_NO_CONTRACTION = """\
// The source says where a multiply and an add are fused, so the compiler must not.
#pragma OPENCL FP_CONTRACT OFF"""
_HALF_TO_FLOAT = "float f16_to_f32(ushort bits) { return vload_half(0, (const half*)&bits); }"
_FLOAT_TO_HALF = "ushort f32_to_f16(float x) { ushort bits; vstore_half_rte(x, 0, (half*)&bits); return bits; }"


def print_opencl(kernel: ir.Kernel) -> str:
    return _OpenclPrinter(kernel, _NO_CONTRACTION).translate()


def _closed(branch: ir.Block) -> ir.Block:
    """A branch with a barrier gets one at its end too. Without it, PoCL sends every thread the way that thread 0
    goes at a last inner `if`, so that all of them store."""
    if not any(isinstance(each, ir.Barrier) for each in ir.walk(branch)) or isinstance(branch[-1], ir.Barrier):
        return branch
    return (*branch, ir.Barrier())


class _OpenclPrinter(CPrinter):
    language = "OpenCL"
    inline, reference, long_suffix = "static inline", "&", "l"
    launch_values = ("(int)get_local_id(0)", "(int)get_group_id({number})", "(int)get_num_groups({number})")
    reserved = frozenset(("half", "local", "global", "kernel", "constant", "private", "pipe", "uniform"))

    def translate(self) -> str:
        kernel, prologue = self.kernel, []
        for buffer in kernel.shared:
            aligned = f"__attribute__((aligned({max(16, gcd(buffer.byte_offset, 128))})))"
            prologue.append(f"__local {self.type_name(Type(buffer.dtype))} {buffer.name}[{buffer.length}] {aligned};")
        prologue += [f"{each.name} += {each.name}_base;" for each in kernel.parameters if isinstance(each, ir.Buffer)]
        opening = f"__kernel __attribute__((reqd_work_group_size({kernel.threads}, 1, 1)))\nvoid {kernel.name}"
        self.entry_point(opening, map(self._parameter, kernel.parameters), prologue)
        return self.source(
            f"Launch work-groups of {kernel.threads}x1x1 {self.along}. Each buffer's `_base` is the offset of its "
            "first element. Offsets and strides are in elements."
        )

    def _parameter(self, parameter: ir.Parameter) -> str:
        if isinstance(parameter, ir.Buffer):
            element = f"{'' if parameter.writable else 'const '}{self.type_name(Type(parameter.dtype))}"
            return f"__global {element}* {parameter.name}, const long {parameter.name}_base"
        assert isinstance(parameter, ir.Var)
        return self.declaration(parameter)

    def type_name(self, type_: Type) -> str:
        dtype = UNSIGNED[type_.dtype.bits] if type_.dtype.is_narrow_float else type_.dtype
        if dtype is BOOL:  # There are no vectors of bool.
            return "bool" if type_.lanes == 1 else self.type_name(Type(I32, type_.lanes))
        if dtype is F64:
            self.need("#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
        scalar = _FLOATS[dtype] if dtype.is_float else _INTEGERS[dtype.bits]
        sign = "u" if dtype.kind == "uint" else ""
        return f"{sign}{scalar}{type_.lanes if type_.lanes > 1 else ''}"

    def is_native(self, expr: ir.Const | ir.Op | ir.Pick) -> bool:
        """Comparisons are left to single lanes, because those of vectors give masks of varying types."""
        simple = not isinstance(expr, ir.Op) or expr.name in ("add", "sub", "mul", "div", "fma", "neg", "abs", "sqrt")
        return simple and expr.type.dtype.size >= 4

    def vector(self, type_: Type, lanes: list[str]) -> str:
        if type_.dtype.size < 4:
            scalar = "int" if type_.dtype is BOOL else self.type_name(Type(type_.dtype))
            lanes = [f"({scalar})({lane})" for lane in lanes]
        return f"({self.type_name(type_)})({', '.join(lanes)})"

    def component(self, vector: str, lane: int | str) -> str:
        return f"{vector}.s{lane:x}"

    def float_from_bits(self, bits: int, dtype: DType) -> str:
        word = self.literal(bits, UNSIGNED[dtype.bits])
        return word if dtype.is_narrow_float else f"as_{self.type_name(Type(dtype))}({word})"

    def function(self, op: ir.Op, args: list[str], result: Type) -> str:
        source = op.args[0].type.dtype
        if source.size < 4 and source is not BOOL:  # C has widened the arguments, and overloads must match.
            args = [f"({self.type_name(Type(source))})({arg})" for arg in args]
        if op.name == "cast" and F16 in (source, result.dtype):
            self.need(_HALF_TO_FLOAT if source is F16 else _FLOAT_TO_HALF)
            name = f"{source}_to_{result.dtype}"
        elif op.name in ("cast", "bitcast"):
            name = f"({self.type_name(result)})" if op.name == "cast" else f"as_{self.type_name(result)}"
        else:
            name = MATH_FUNCTIONS.get(op.name, op.name) if source.is_float else op.name
        return f"{name}({', '.join(args)})"

    def _lvalue(self, element: ir.Element, moved: Type, qualifier: str) -> str:
        if moved.lanes == 1:
            return self.place(element)
        return f"*({_SPACES[element.buffer.space]} {qualifier}{self.type_name(moved)}*)&{self.place(element)}"

    def statement(self, statement: ir.Statement) -> None:
        if isinstance(statement, ir.If):
            statement = replace(statement, then=_closed(statement.then), otherwise=_closed(statement.otherwise))
        super().statement(statement)

    def load(self, load: ir.Load) -> None:
        text = self._lvalue(load.source, load.var.type, "const ")
        if load.mask is not None:
            text = f"({self.whole(load.mask)}) ? {text} : ({self.type_name(load.var.type)})0"
        self.line(f"{self.declaration(load.var)} = {text};")

    def store(self, store: ir.Store) -> str:
        return f"{self._lvalue(store.target, store.value.type, '')} = {self.whole(store.value)};"

    def barrier(self) -> str:
        fences = "CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE" if self.kernel.rereads_outputs else "CLK_LOCAL_MEM_FENCE"
        return f"barrier({fences});"

    def can_spell(self, instruction: ir.Instruction) -> bool:
        takes_tensor_map = any(formal.kind == "tensor_map" for formal in instruction.formals)
        return instruction.scope in ("thread", "warp") and not takes_tensor_map

    def formal(self, formal: ir.Formal) -> str:
        if isinstance(formal.kind, Type):
            return f"{self.type_name(formal.kind)}{'' if formal.mode == 'in' else '*'} {formal.name}"
        return f"{_SPACES[formal.kind]} const void* {formal.name}"

    def builtin(self, instruction: ir.Instruction, half: str = "half", result: str = "*d") -> str:
        self.need("#pragma OPENCL EXTENSION cl_khr_fp16 : enable")
        return super().builtin(instruction, half, result)

    def register(self, formal: ir.Formal, lane: int) -> str:
        name, kind, mode = formal
        if not isinstance(kind, Type):
            return f"({'uint' if kind == 'shared' else 'ulong'})(size_t){name}"
        return self.variable(ir.Var(kind, name), lane) if mode == "in" else f"{name}_lanes[{lane}]"

    def asm(self, instruction: ir.Instruction, keyword: str = "__asm__") -> str:
        """An `asm` cannot write a vector's component, so results pass through an array."""
        lines = [super().asm(instruction, keyword)]
        for name, kind, mode in instruction.formals:
            if isinstance(kind, Type) and mode != "in":
                given = [self.variable(ir.Var(kind, f"(*{name})"), lane) for lane in range(kind.lanes)]
                start = f" = {{{', '.join(given)}}}" if mode == "inout" else ""
                results = [f"{name}_lanes[{lane}]" for lane in range(kind.lanes)]
                lines.insert(0, f"{self.type_name(Type(kind.dtype))} {name}_lanes[{kind.lanes}]{start};")
                lines.append(f"*{name} = {self.vector(kind, results)};")
        return "\n".join(lines)
