"""What CUDA and HIP share: C++ that needs no header, with vectors as plain arrays."""

from dataclasses import replace

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import BF16, F32, DType, Type
from tilewright.compiler.printers.c import MATH_FUNCTIONS, CPrinter
from tilewright.compiler.printers.cstyle import Lane, Text, progression

_PRELUDE = """\
using i8 = signed char;   using i16 = short;          using i32 = int;      using i64 = long long;
using u8 = unsigned char; using u16 = unsigned short; using u32 = unsigned; using u64 = unsigned long long;
using f32 = float;        using f64 = double;
using f16 = u16;          using bf16 = u16;           using e4m3 = u8;      using e5m2 = u8;  // as raw bits

#define INLINE static __device__ __forceinline__
#define EACH_LANE(n) _Pragma("unroll") for (int l = 0; l < n; ++l)

template <class T, int N> struct Vec { T at[N]; };"""
BITCAST = """\
template <class To, class From> INLINE To bitcast(From from) {
  union { From from; To to; } both = {from};
  return both.to;
}"""
_VECTOR_ACCESS = """\
// A vector moves as one aligned word.
template <int Bytes> struct alignas(Bytes) Word { u32 part[Bytes / 4]; };
template <> struct Word<2> { u16 part; };
template <class V> INLINE V load(const void* from, bool inside = true) {
  Word<sizeof(V)> word = {};
  if (inside) word = *static_cast<const Word<sizeof(V)>*>(from);
  return bitcast<V>(word);
}
template <class V> INLINE void store(void* to, V value) {
  *static_cast<Word<sizeof(V)>*>(to) = bitcast<Word<sizeof(V)>>(value);
}"""
_TENSOR_MAP = "struct alignas(64) TensorMap { u64 opaque[16]; };  // a CUtensorMap"


def _is_regular(expr: ir.Expr) -> bool:
    """Whether one text, with the lane as a variable, fits all lanes."""
    if isinstance(expr, ir.Pick):
        steps = progression(expr)
        return steps is not None and (steps[1] == 0 or _is_regular(expr.sources[0]))
    return not isinstance(expr, ir.Op) or all(map(_is_regular, expr.args))


class CppPrinter(CPrinter):
    inline, reference = "INLINE", ""
    math_prefix = ""
    assembly: str
    """Which of an instruction's spellings it takes."""

    def translate(self, attributes: str, launch_notes: str = "") -> str:
        kernel = self.kernel
        self.need(_PRELUDE)
        prologue = ["extern __shared__ __align__(1024) u8 shared[];"] if kernel.shared else []
        for buffer in kernel.shared:
            start = f"reinterpret_cast<{buffer.dtype}*>(&shared[{buffer.byte_offset}])"
            prologue.append(f"{buffer.dtype}* const {buffer.name} = {start};  // {buffer.length} elements")
        opening = f'extern "C" __global__ {attributes}\nvoid {kernel.name}'
        self.entry_point(opening, map(self._parameter, kernel.parameters), prologue)
        return self.source(
            f"Launch blocks of {kernel.threads} threads {self.along}, with {kernel.shared_bytes} bytes of dynamic "
            f"shared memory. Strides are in elements.{launch_notes}"
        )

    def _parameter(self, parameter: ir.Parameter) -> str:
        match parameter:
            case ir.TensorMap(name, dtype, box, rounds_to_tf32):
                self.need(_TENSOR_MAP)
                kind = "tf32" if rounds_to_tf32 else dtype
                shape = "x".join(map(str, box))
                return f"const __grid_constant__ TensorMap {name} /* {kind}, box {shape}, 128-byte swizzle */"
            case ir.Buffer(name, dtype, _, writable):
                return f"{'' if writable else 'const '}{dtype}* {name}"
            case ir.Var(type_, name):
                return f"const {type_} {name}"

    def type_name(self, type_: Type) -> str:
        return type_.dtype.name if type_.lanes == 1 else f"Vec<{type_.dtype}, {type_.lanes}>"

    def component(self, vector: str, lane: int | str) -> str:
        # An operator[] would be prettier, but inlining thousands of calls to it slows the compiler.
        return f"{vector}.at[{lane}]"

    def vector(self, type_: Type, lanes: list[str]) -> str:
        if type_.dtype.size < 4 and not type_.dtype.is_float:  # C++ has widened them, and braces may not narrow.
            lanes = [f"{type_.dtype}({lane})" for lane in lanes]
        return f"{self.type_name(type_)}{{{', '.join(lanes)}}}"

    def statement(self, statement: ir.Statement) -> None:
        """A long vector is best written as a loop."""
        if not isinstance(statement, (ir.Let, ir.Assign)) or statement.var.type.lanes <= 2:
            return super().statement(statement)
        var, value = statement.var, statement.value
        if value is None or isinstance(value, ir.Var) or self.is_native(value) or not _is_regular(value):
            return super().statement(statement)
        if isinstance(statement, ir.Let):
            self.line(f"{self.type_name(var.type)} {var.name};")
        return self.line(f"EACH_LANE({var.type.lanes}) {var.name}.at[l] = {self.operand(value, 'l')};")

    def operation(self, op: ir.Op, lane: Lane) -> Text:
        of_variables = op.name == "select" and all(isinstance(arg, ir.Var | ir.Pick) for arg in op.args[1:])
        if of_variables and not op.type.dtype.is_narrow_float:
            # Between two variables C++ would choose an address, which forces both out of their registers.
            condition, then, otherwise = op.args
            op = replace(op, args=(condition, ir.Op(op.type, "cast", (then,)), otherwise))
        return super().operation(op, lane)

    def float_from_bits(self, bits: int, dtype: DType) -> str:
        self.need(BITCAST)
        return f"bitcast<{dtype}>(u{dtype.bits}({bits:#x}))"

    def function(self, op: ir.Op, args: list[str], result: Type) -> str:
        return f"{self.callee(op.name, op.args[0].type.dtype, result)}({', '.join(args)})"

    def callee(self, name: str, source: DType, result: Type) -> str:
        """The function for an operation."""
        dtype = result.dtype
        if name == "bitcast":
            self.need(BITCAST)
            return f"bitcast<{dtype}>"
        if name == "cast" and source is BF16:
            self.need(BITCAST, "INLINE f32 bf16_to_f32(bf16 x) { return bitcast<f32>(u32(x) << 16); }")
            return "bf16_to_f32"
        if name == "cast":
            return dtype.name
        return self.math_prefix + MATH_FUNCTIONS.get(name, name) + ("f" if dtype is F32 else "")

    def load(self, load: ir.Load) -> None:
        text = self.place(load.source)
        mask = None if load.mask is None else self.whole(load.mask)
        if load.var.type.lanes > 1:
            self.need(BITCAST, _VECTOR_ACCESS)
            text = f"load<{self.type_name(load.var.type)}>(&{text}{'' if mask is None else f', {mask}'})"
        elif mask is not None:
            text = f"({mask}) ? {text} : {load.var.type}(0)"
        self.line(f"{self.declaration(load.var)} = {text};")

    def store(self, store: ir.Store) -> str:
        if store.value.type.lanes == 1:
            return f"{self.place(store.target)} = {self.whole(store.value)};"
        self.need(BITCAST, _VECTOR_ACCESS)
        return f"store(&{self.place(store.target)}, {self.whole(store.value)});"

    def can_spell(self, instruction: ir.Instruction) -> bool:
        return self.assembly in instruction.spellings

    def formal(self, formal: ir.Formal) -> str:
        if isinstance(formal.kind, Type):
            return f"{'const ' if formal.mode == 'in' else ''}{self.type_name(formal.kind)}& {formal.name}"
        return f"const {'TensorMap&' if formal.kind == 'tensor_map' else 'void*'} {formal.name}"

    def register(self, formal: ir.Formal, lane: int) -> str:
        if isinstance(formal.kind, Type):
            return self.variable(ir.Var(formal.kind, formal.name), lane)
        if formal.kind == "shared":
            self.need("INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }")
            return f"shared_address({formal.name})"
        return f"&{formal.name}" if formal.kind == "tensor_map" else formal.name
