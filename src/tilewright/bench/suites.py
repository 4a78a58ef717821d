"""Lists of shapes to run: the built-in suites, and the rows that they and a user's file are made of."""

from typing import NamedTuple

from tilewright.bench.cases import Shape


class Row(NamedTuple):
    name: str
    shape: Shape
    batch: int = 1
    layouts: tuple[str, ...] = ("nn", "nt")
    layout_is_fixed: bool = False
    """If it is not, `--layout` replaces `layouts`."""


_TOKENS = (1, 16, 128, 1024, 8192)
_WEIGHTS = {
    "llama3_qkv": (6144, 4096),
    "llama3_attention_out": (4096, 4096),
    "llama3_gate_up": (28672, 4096),
    "llama3_down": (4096, 14336),
    "gpt2_qkv": (2304, 768),
    "gpt2_up": (3072, 768),
    "gpt2_down": (768, 3072),
    "gpt2_head": (50257, 768),
}

SUITES = {
    "models": [Row(name, Shape(m, n, k), 1, ("nt",), True) for name, (n, k) in _WEIGHTS.items() for m in _TOKENS],
    "awkward": [
        Row("odd", Shape(4095, 4097, 4093), 1, ("nt",)),
        Row("vocabulary", Shape(4096, 50257, 768), 1, ("nt",)),
        Row("thousand", Shape(1000, 1000, 1000), 1, ("nt",)),
        Row("deep", Shape(256, 256, 65536), 1, ("nt",)),
        Row("shallow", Shape(8192, 8192, 64), 1, ("nt",)),
        Row("batched", Shape(128, 128, 64), 512, ("nt",)),
    ],
}


def suite(name: str) -> list[Row]:
    if name.lower() not in SUITES:
        raise ValueError(f"--suite: expected {' or '.join(SUITES)}, but got {name!r}")
    return SUITES[name.lower()]
