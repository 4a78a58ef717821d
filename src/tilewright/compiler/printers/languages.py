"""Each printer, by its language's name. It is imported when it is first used."""

import importlib

from tilewright.compiler.ir.nodes import Kernel

LANGUAGES = ("cuda", "hip", "llvm", "opencl", "wgsl")


def print_in(language: str, kernel: Kernel) -> str:
    source: str = getattr(importlib.import_module(f"{__package__}.{language}"), f"print_{language}")(kernel)
    return source
