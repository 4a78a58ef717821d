"""CUDA C++."""

from string import Template

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import F16, DType, Type
from tilewright.compiler.printers.c import constraint
from tilewright.compiler.printers.cpp import CppPrinter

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
# The functions of one argument that are one instruction.
_OPCODES = {
    "fast_exp2": "ex2.approx.ftz.f32",
    "fast_reciprocal": "rcp.approx.ftz.f32",
    "f16_to_f32": "cvt.f32.f16",
    "f32_to_f16": "cvt.rn.f16.f32",
    "f32_to_bf16": "cvt.rn.bf16.f32",
}


def print_cuda(kernel: ir.Kernel) -> str:
    attributes = f"__launch_bounds__({kernel.threads}, {kernel.blocks_per_sm})"
    notes = " It may be launched with programmatic dependent launch (PDL)." if kernel.uses_pdl else ""
    if kernel.cluster > 1:
        attributes += f" __cluster_dims__({kernel.cluster}, 1, 1)"
        notes += f" The grid must be whole clusters of {kernel.cluster} blocks."
    return _CudaPrinter(kernel).translate(attributes, notes)


class _CudaPrinter(CppPrinter):
    language, assembly = "CUDA", "ptx"
    launch_values = ("i32(threadIdx.x)", "i32(blockIdx.{letter})", "i32(gridDim.{letter})")

    def barrier(self) -> str:
        return "__syncthreads();"

    def is_native(self, expr: ir.Const | ir.Op | ir.Pick) -> bool:
        """Rounding two at a time is faster. Rounding accumulators one by one also makes ptxas serialise a wgmma."""
        is_cast = isinstance(expr, ir.Op) and expr.name == "cast"
        return is_cast and expr.type.dtype.is_narrow_float and expr.type.lanes % 2 == 0

    def callee(self, name: str, source: DType, result: Type) -> str:
        dtype = result.dtype
        if result.lanes > 1:
            self.need(_ROUND_PAIRS.substitute(dtype=dtype))
            return f"round_to_{dtype}"
        function = f"{source}_to_{dtype}" if name == "cast" else name
        if function in _OPCODES:
            asm = f'asm("{_OPCODES[function]} %0, %1;" : "={constraint(dtype)}"(y) : "{constraint(source)}"(x));'
            self.need(f"INLINE {dtype} {function}({source} x) {{ {dtype} y; {asm} return y; }}")
            return function
        if name == "fma" and dtype is F16:
            self.need(_FMA_F16)
            return "fma_f16"
        if name in ("min", "max") and dtype.is_integer:
            return f"({dtype}){name}" if dtype.is_narrow_integer else name
        return super().callee(name, source, result)

    def special(self, statement: ir.Call | ir.Roles) -> None:
        if isinstance(statement, ir.Call):
            super().special(statement)
            return
        warpgroup, total = self.whole(statement.warpgroup), sum(role.warpgroups for role in statement.roles)
        registers_at_launch = min(255, 65536 // self.kernel.threads)
        covered = 0
        for role in statement.roles:
            opening = "else " if covered else ""
            covered += role.warpgroups
            with self.braces(f"{opening}if ({warpgroup} < {covered})" if covered < total else "else"):
                self.line(f"// ---- {role.name}")
                if total > 2:  # Two warpgroups already have all the registers that a thread can name.
                    change = "inc" if role.registers > registers_at_launch else "dec"
                    self.line(f'asm volatile("setmaxnreg.{change}.sync.aligned.u32 {role.registers};");')
                self.block(role.body)
