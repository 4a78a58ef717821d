"""OpenCL: each kernel's source, and a C wrapper that holds a copy and builds it."""

import json

from tilewright.compiler.printers.opencl import print_opencl
from tilewright.compiler.program import WORKSPACE
from tilewright.compiler.target import GpuTarget
from tilewright.export.c_wrapper import CWrapper, element_bytes
from tilewright.export.manifest import Contents, Json, Written
from tilewright.export.text import banner, fill


class _OpenclWrapper(CWrapper):
    input_fields = output_fields = "cl_mem buffer; size_t offset; /* in bytes */"
    example_array = "{{{0}, 0}}"

    def support(self) -> str:
        return fill("checks.c", self.name)

    def place(self, array: str, written: bool) -> str:
        unfit = "CL_MEM_READ_ONLY" if written else "CL_MEM_WRITE_ONLY"
        if array == WORKSPACE:
            unfit = "CL_MEM_READ_ONLY | CL_MEM_WRITE_ONLY"
        return f"{self.name}_locate(context, x->{array}.buffer, x->{array}.offset, {unfit})"

    def extent(self, array: Json) -> str:
        """A call does not say where an array ends, so only its start is checked."""
        return str(array["alignment"])

    def value(self, parameter: Json, expression: str) -> str:
        return f"{{NULL, {expression}, {element_bytes(parameter)}}}"

    def address(self, parameter: Json, argument: Json) -> str:
        if argument.get("reach") == [0, 0]:  # An empty matrix, which may have no memory at all.
            return "{NULL, 0, 0}"
        array, offset = f"x->{argument['array']}", self.in_m(argument["offset"])
        return f"{{{array}.buffer, ((cl_long){array}.offset + {offset}) / {element_bytes(parameter)}, 0}}"


def _string(text: str) -> str:
    """A C literal. Escaping question marks rules out trigraphs."""
    return json.dumps(text).replace("??", "?\\?")


def write_opencl(contents: Contents, target: GpuTarget) -> Written:
    name, kernels, wrapper = contents.name, contents.kernels, _OpenclWrapper(contents)
    sources = {f"{kernel.name}.cl": print_opencl(kernel) for kernel in kernels}
    needs = {
        "threads": max(kernel.threads for kernel in kernels),
        "shared_bytes": max(kernel.shared_bytes for kernel in kernels),
        "f64": any("cl_khr_fp64" in source for source in sources.values()),
        # Matrix cores lie outside the standard, so such kernels are only trusted where they have proved themselves.
        "device": target.name if target.matrix_cores else None,
    }
    copies, rows = [f"// Copies of the .cl files, for {name}.c."], []
    for number, (kernel, source) in enumerate(zip(kernels, sources.values(), strict=True)):
        lines = [f"    {_string(line)}," for line in source.splitlines(keepends=True)]
        copies += ["", f"static const char* {name}_source{number}[] = {{", *lines, "};"]
        rows.append(f'    {{"{kernel.name}", {name}_source{number}, {len(lines)}, {kernel.threads}}},')
    code = wrapper.fill(
        "opencl.c",
        banner=banner(contents.manifest),
        support=wrapper.support(),
        count=len(kernels),
        rows="\n".join(rows),
        threads=needs["threads"],
        shared_bytes=needs["shared_bytes"],
        f64=int(bool(needs["f64"])),
        device=_string(str(needs["device"] or "")),
        calls=wrapper.calls(),
    )
    files = {
        **sources,
        f"{name}_sources.h": "\n".join([*copies, ""]),
        f"{name}.c": code,
        f"{name}.h": wrapper.header(fill("opencl_includes.h", name), wrapper.fill("opencl.h")),
    }
    return Written(files, list(sources), needs, fill("opencl.md", name, **wrapper.example()))
