"""HIP that needs no header and no ROCm: clang's own builtins do everything."""

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import F16, DType, Type
from tilewright.compiler.printers.cpp import BITCAST, CppPrinter

_KEYWORDS = """\
#ifndef __global__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __forceinline__ inline __attribute__((always_inline))
#endif

// The source says where a multiply and an add are fused, so the compiler must not.
#pragma clang fp contract(off)"""
_BARRIER = """\
INLINE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}"""
_HALF_TO_FLOAT = "INLINE f32 f16_to_f32(f16 x) { return bitcast<_Float16>(x); }"
_FLOAT_TO_HALF = "INLINE f16 f32_to_f16(f32 x) { return bitcast<f16>(_Float16(x)); }"


def print_hip(kernel: ir.Kernel) -> str:
    attributes = f"__attribute__((amdgpu_flat_work_group_size({kernel.threads}, {kernel.threads})))"
    return _HipPrinter(kernel, _KEYWORDS).translate(attributes)


class _HipPrinter(CppPrinter):
    language, assembly, math_prefix = "HIP", "amdgcn", "__builtin_"
    launch_values = (
        "i32(__builtin_amdgcn_workitem_id_x())",
        "i32(__builtin_amdgcn_workgroup_id_{letter}())",
        "i32(__builtin_amdgcn_grid_size_{letter}() / __builtin_amdgcn_workgroup_size_{letter}())",
    )

    def barrier(self) -> str:
        self.need(_BARRIER)
        return "barrier();"

    def callee(self, name: str, source: DType, result: Type) -> str:
        if name == "cast" and F16 in (source, result.dtype):
            self.need(BITCAST, _HALF_TO_FLOAT if source is F16 else _FLOAT_TO_HALF)
            return f"{source}_to_{result}"
        if name in ("min", "max") and source.is_integer:
            function, wins = ("minimum", "<") if name == "min" else ("maximum", ">")
            self.need(f"template <class T> INLINE T {function}(T x, T y) {{ return x {wins} y ? x : y; }}")
            return f"{function}<{result}>"
        return super().callee(name, source, result)
