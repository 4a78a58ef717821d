"""What a first product imports. benchmarks/start_up.py times it."""

import numpy as np
import pytest
from support import output_of, start_python

import tilewright as tw
from tilewright.compiler.ir.types import DTYPES, E4M3
from tilewright.gemm.quantised.format import FIELD_TYPES, LEVELS

UNNEEDED = (
    "ml_dtypes",
    "threadpoolctl",
    *(f"tilewright.{name}" for name in ("bench", "checking", "cli", "export", "tuning")),
    *(f"tilewright.api.{name}" for name in ("quantize", "user_kernels", "weights")),
    *(f"tilewright.compiler.{name}" for name in ("emulator", "isa.table", "printers.cstyle")),
    *(f"tilewright.schedules.{name}" for name in ("cpu.quantised", "hopper", "mma", "portable.simt")),
    "tilewright.gemm.quantised.codes",
)


def test_an_f32_product_on_the_cpu_imports_nothing_heavy_until_it_is_used():
    script = f"""
        import sys
        import numpy as np
        import tilewright as tw

        a = np.ones((200, 200), np.float32)
        assert (tw.matmul(a, a) == 200).all() and (tw.plan(a[:2], a, epilogue=tw.relu)(a[:2], a) == 200).all()
        print([name for name in {UNNEEDED} if name in sys.modules])
        print(set(tw.__all__) <= set(dir(tw)), tw.matmul(a[:2], a, out_dtype="bf16").dtype)
    """
    assert output_of(start_python(script)).splitlines() == ["[]", "True bfloat16"]


@pytest.mark.parametrize("package", [tw, tw.schedules])
def test_every_public_name_is_found_and_no_other(package):
    assert all(getattr(package, name).__name__.endswith(name) for name in package.__all__)
    with pytest.raises(AttributeError, match="has no attribute 'chek'"):
        _ = package.chek


def test_what_is_known_without_ml_dtypes_agrees_with_it():
    for dtype in (*DTYPES, *FIELD_TYPES.values()):
        assert (dtype.numpy_name, dtype.size) == (dtype.numpy.name, dtype.numpy.itemsize)
    assert LEVELS["e4m3"].tobytes() == np.arange(256, dtype=np.uint8).view(E4M3.numpy).astype(np.float32).tobytes()
