"""CUDA C++ that needs no header. Each instruction becomes a small function around inline PTX."""

import re
import textwrap
from string import Template

from tilewright.errors import KernelError
from tilewright.ir import nodes as ir
from tilewright.ir.types import BF16, F16, F32, F64, DType, Type
from tilewright.printers.cstyle import CStylePrinter, progression
from tilewright.printers.header import header

_PRELUDE = """\
using i8 = signed char;   using i16 = short;          using i32 = int;      using i64 = long long;
using u8 = unsigned char; using u16 = unsigned short; using u32 = unsigned; using u64 = unsigned long long;
using f32 = float;        using f64 = double;
using f16 = u16;          using bf16 = u16;           using e4m3 = u8;      using e5m2 = u8;  // as raw bits

#define INLINE static __device__ __forceinline__
#define EACH_LANE(n) _Pragma("unroll") for (int l = 0; l < n; ++l)

template <class T, int N> struct Vec { T at[N]; };
"""
_BITCAST = """\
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
_FMA_F16 = """\
INLINE f16 fma_f16(f16 x, f16 y, f16 z) {
  asm("fma.rn.f16 %0, %1, %2, %0;" : "+h"(z) : "h"(x), "h"(y));
  return z;
}"""
_ROUND_PAIRS = Template("""\
template <int N> INLINE Vec<$dtype, N> round_to_$dtype(const Vec<f32, N>& x) {
  Vec<$dtype, N> y;
  EACH_LANE(N / 2) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.${dtype}x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x.at[2 * l + 1]), "f"(x.at[2 * l]));
    y.at[2 * l] = pair, y.at[2 * l + 1] = pair >> 16;
#else
    asm("cvt.rn.$dtype.f32 %0, %1;" : "=h"(y.at[2 * l]) : "f"(x.at[2 * l]));
    asm("cvt.rn.$dtype.f32 %0, %1;" : "=h"(y.at[2 * l + 1]) : "f"(x.at[2 * l + 1]));
#endif
  }
  return y;
}""")
_TENSOR_MAP = "struct alignas(64) TensorMap { u64 opaque[16]; };  // a CUtensorMap"
_SHARED_ADDRESS = "INLINE u32 shared_address(const void* place) { return __cvta_generic_to_shared(place); }"

_LAUNCH_VALUES = {
    "thread_id": "i32(threadIdx.x)",
    "block_id": "i32(blockIdx.x)",
    "block_count": "i32(gridDim.x)",
    "layer_id": "i32(blockIdx.z)",
}
_LIBRARY = {
    "fma": "fma",
    "abs": "fabs",
    "sqrt": "sqrt",
    "round": "rint",
    "floor": "floor",
    "rem": "fmod",
    "min": "fmin",
    "max": "fmax",
}
_FAST = {"fast_exp2": "ex2.approx.ftz.f32", "fast_reciprocal": "rcp.approx.ftz.f32"}


def print_cuda(kernel: ir.Kernel) -> str:
    return _CudaPrinter().source(kernel)


def _constraint(dtype: DType) -> str:
    return {F32: "f", F64: "d"}.get(dtype) or {2: "h", 4: "r", 8: "l"}[dtype.size]


def _rounds_pairs(expr: ir.Expr) -> bool:
    """Two at a time is faster. Also, rounding a wgmma's sums one by one makes ptxas serialise it."""
    is_cast = isinstance(expr, ir.Op) and expr.name == "cast"
    return is_cast and expr.type.dtype.is_narrow_float and expr.type.lanes % 2 == 0


def _loops(value: ir.Expr) -> bool:
    """Whether a long vector is best written as a loop: one text, with the lane as a variable, fits all lanes."""

    def is_regular(expr: ir.Expr) -> bool:
        if isinstance(expr, ir.Pick):
            steps = progression(expr)
            return steps is not None and (steps[1] == 0 or is_regular(expr.sources[0]))
        return not isinstance(expr, ir.Op) or all(map(is_regular, expr.args))

    return value.type.lanes > 2 and not isinstance(value, ir.Var) and is_regular(value)


class _CudaPrinter(CStylePrinter):
    language = "CUDA"

    def __init__(self) -> None:
        super().__init__()
        self._instructions: set[ir.Instruction] = set()

    def source(self, kernel: ir.Kernel) -> str:
        cluster = f" __cluster_dims__({kernel.cluster}, 1, 1)" if kernel.cluster > 1 else ""
        self.line(f'extern "C" __global__ __launch_bounds__({kernel.threads}, 1){cluster}')
        parameters = ",".join(f"\n    {self._parameter(each)}" for each in kernel.parameters)
        with self.braces(f"void {kernel.name}({parameters})"):
            if kernel.shared:
                self.line("extern __shared__ __align__(1024) u8 shared[];")
            for buffer in kernel.shared:
                start = f"reinterpret_cast<{buffer.dtype}*>(shared + {buffer.byte_offset})"
                self.line(f"{buffer.dtype}* const {buffer.name} = {start};  // {buffer.length} elements")
            self.block(kernel.body)
        launch = (
            f"Launch blocks of {kernel.threads} threads along x, with {kernel.shared_bytes} "
            "bytes of dynamic shared memory. Strides are in elements."
        )
        helpers = [f"{helper}\n" for helper in self.helpers]
        return "\n".join([*header(kernel, launch, "//"), "", _PRELUDE, *helpers, *self.lines, ""])

    def _parameter(self, parameter: ir.Parameter) -> str:
        match parameter:
            case ir.TensorMap(name, dtype, box):
                self.need(_TENSOR_MAP)
                shape = "x".join(map(str, box))
                return f"const __grid_constant__ TensorMap {name} /* {dtype}, box {shape}, 128-byte swizzle */"
            case ir.Buffer(name, dtype, _, writable):
                return f"{'' if writable else 'const '}{dtype}* {name}"
            case ir.Var(type_, name):
                return f"const {type_} {name}"

    def type_name(self, type_: Type) -> str:
        return type_.dtype.name if type_.lanes == 1 else f"Vec<{type_.dtype}, {type_.lanes}>"

    def is_native(self, expr: ir.Const | ir.Op | ir.Pick) -> bool:
        return _rounds_pairs(expr)

    def component(self, vector: str, lane: int | str) -> str:
        # An operator[] would be prettier, but inlining thousands of calls to it slows the compiler.
        return f"{vector}.at[{lane}]"

    def vector(self, type_: Type, lanes: list[str]) -> str:
        return f"{self.type_name(type_)}{{{', '.join(lanes)}}}"

    def statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Let(var, value) | ir.Assign(var, value) if (
                value is not None and _loops(value) and not _rounds_pairs(value)
            ):
                if isinstance(statement, ir.Let):
                    self.line(f"{self.type_name(var.type)} {var.name};")
                self.line(f"EACH_LANE({var.type.lanes}) {var.name}.at[l] = {self.operand(value, 'l')};")
            case _:
                super().statement(statement)

    def barrier(self) -> str:
        return "__syncthreads();"

    def float_from_bits(self, bits: int, dtype: DType) -> str:
        self.need(_BITCAST)
        return f"bitcast<{dtype}>(u{dtype.bits}({bits:#x}))"

    def function(self, op: ir.Op, args: list[str], result: Type) -> str:
        if op.name in _LAUNCH_VALUES:
            return _LAUNCH_VALUES[op.name]
        dtype, source = op.type.dtype, op.args[0].type.dtype
        if op.name == "bitcast":
            self.need(_BITCAST)
            name = f"bitcast<{dtype}>"
        elif op.name == "cast" and source is BF16:
            name = "bf16_to_f32"
            self.need(f"INLINE f32 {name}(bf16 x) {{ return __uint_as_float(u32(x) << 16); }}")
        elif result.lanes > 1:
            name = f"round_to_{dtype}"
            self.need(_ROUND_PAIRS.substitute(dtype=dtype))
        elif op.name == "cast" and (source is F16 or dtype.is_narrow_float):
            opcode = "cvt.f32.f16" if source is F16 else f"cvt.rn.{dtype}.f32"
            name = self._unary_ptx(f"{source}_to_{dtype}", opcode, source, dtype)
        elif op.name == "cast":
            name = dtype.name
        elif op.name in _FAST:
            name = self._unary_ptx(op.name, _FAST[op.name], source, dtype)
        elif dtype is F16:
            name = "fma_f16"
            self.need(_FMA_F16)
        elif dtype.is_float:
            name = _LIBRARY[op.name] + ("f" if dtype is F32 else "")
        else:
            name = op.name if dtype.size >= 4 else f"({dtype}){op.name}"
        return f"{name}({', '.join(args)})"

    def _unary_ptx(self, name: str, opcode: str, source: DType, result: DType) -> str:
        asm = f'asm("{opcode} %0, %1;" : "={_constraint(result)}"(y) : "{_constraint(source)}"(x));'
        self.need(f"INLINE {result} {name}({source} x) {{ {result} y; {asm} return y; }}")
        return name

    def _place(self, element: ir.Element) -> str:
        return f"{element.buffer.name}[{self.whole(element.flat)}]"

    def load(self, load: ir.Load) -> None:
        text, mask = self._place(load.source), None if load.mask is None else self.whole(load.mask)
        if load.var.type.lanes > 1:
            self.need(_BITCAST, _VECTOR_ACCESS)
            text = f"load<{self.type_name(load.var.type)}>(&{text}{'' if mask is None else f', {mask}'})"
        elif mask is not None:
            text = f"({mask}) ? {text} : {load.var.type}(0)"
        self.line(f"{self.declaration(load.var)} = {text};")

    def store(self, store: ir.Store) -> str:
        if store.value.type.lanes == 1:
            return f"{self._place(store.target)} = {self.whole(store.value)};"
        self.need(_BITCAST, _VECTOR_ACCESS)
        return f"store(&{self._place(store.target)}, {self.whole(store.value)});"

    def special(self, statement: ir.Call | ir.Roles) -> None:
        match statement:
            case ir.Call(instruction, args):
                if instruction not in self._instructions:
                    self._instructions.add(instruction)
                    self.need(self._wrapper(instruction))
                self.line(f"{instruction.name}({', '.join(map(self._argument, args))});")
            case ir.Roles(warpgroup, roles):
                self._roles(self.whole(warpgroup), roles)

    def _argument(self, arg: ir.Argument) -> str:
        if isinstance(arg, ir.Element):
            return f"&{self._place(arg)}"
        return arg.name if isinstance(arg, ir.TensorMap) else self.whole(arg)

    def _roles(self, warpgroup: str, roles: tuple[ir.Role, ...]) -> None:
        total = sum(role.warpgroups for role in roles)
        at_launch = min(255, 65536 // ir.WARPGROUP_THREADS // total)
        covered = 0
        for role in roles:
            opening = "else " if covered else ""
            covered += role.warpgroups
            with self.braces(f"{opening}if ({warpgroup} < {covered})" if covered < total else "else"):
                self.line(f"// ---- {role.name}")
                if total > 2:  # Two warpgroups already have all the registers that a thread can name.
                    change = "inc" if role.registers > at_launch else "dec"
                    self.line(f'asm volatile("setmaxnreg.{change}.sync.aligned.u32 {role.registers};");')
                self.block(role.body)

    def _wrapper(self, instruction: ir.Instruction) -> str:
        if "ptx" not in instruction.spellings:
            raise KernelError(f"the instruction {instruction.name} does not exist in CUDA")
        parameters = []
        # Each register of the assembly: its name in the spelling, its constraint and its C++ value.
        outputs: list[tuple[str, str, str]] = []
        inputs: list[tuple[str, str, str]] = []
        for operand in instruction.operands:
            name, kind, is_read = operand.name, operand.kind, operand.access == "read"
            if isinstance(kind, Type):
                parameters.append(f"{'const ' * is_read}{self.type_name(kind)}& {name}")
                prefix = {"read": "", "write": "=", "update": "+"}[operand.access] + _constraint(kind.dtype)
                for lane in range(kind.lanes):
                    register = name if kind.lanes == 1 else f"{name}[{lane}]"
                    value = name if kind.lanes == 1 else self.component(name, lane)
                    (inputs if is_read else outputs).append((register, prefix, value))
            elif kind == "tensor_map":
                parameters.append(f"const TensorMap& {name}")
                inputs.append((name, "l", f"&{name}"))
            else:
                parameters.append(f"const void* {name}")
                self.need(*[_SHARED_ADDRESS] * (kind == "shared"))
                inputs.append((name, "r", f"shared_address({name})") if kind == "shared" else (name, "l", name))
        numbers: dict[str, list[str]] = {}
        for number, (register, _, _) in enumerate(outputs + inputs):
            for key in {register, register.partition("[")[0]}:
                numbers.setdefault(key, []).append(f"%{number}")
        text = re.sub(r"\$(\w+(?:\[\d+\])?)", lambda found: ", ".join(numbers[found[1]]), instruction.spellings["ptx"])
        lines = [f'"{part}\\n"' for line in text.split("\n") for part in textwrap.wrap(line, 96)] or ['""']
        for group in (outputs, inputs):
            bindings = ", ".join(f'"{constraint}"({value})' for _, constraint, value in group)
            lines += textwrap.wrap(f": {bindings}", 100, subsequent_indent="  ")
        body = "".join(f"\n    {line}" for line in [*lines, ': "memory"'])
        if len(body) < 110:
            body = body.replace("\n    ", " ").strip()
        signature = f"INLINE void {instruction.name}({', '.join(parameters)})"
        return f"// {instruction.summary}\n{signature} {{\n  asm volatile({body});\n}}"
