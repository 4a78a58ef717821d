"""CUDA and HIP: one source file that holds the kernels and a C entry point, and its header."""

from tilewright.compiler.ir.nodes import TensorMap
from tilewright.compiler.printers.languages import print_in
from tilewright.compiler.target import GpuTarget
from tilewright.export.c_wrapper import CWrapper, element_bytes
from tilewright.export.manifest import Contents, Json, Written
from tilewright.export.text import banner, fill
from tilewright.runtimes.cuda import tensor_map


class _CudaWrapper(CWrapper):
    def address(self, parameter: Json, argument: Json) -> str:
        address = super().address(parameter, argument)
        if parameter["kind"] != "tensor_map":
            return address
        size = element_bytes(parameter)
        kind = tensor_map.data_type(size, parameter["dtype"] == "tf32")
        lists = (argument["extents"], argument["strides"], parameter["box"])
        extents, strides, box = (f"{{{', '.join(map(self.in_m, each))}}}" for each in lists)
        return f"{self.name}_tensor_map({address}, {kind}, {size},\n          {extents}, {strides}, {box})"


def write_cuda(contents: Contents, target: GpuTarget) -> Written:
    capability, virtual = target.capability, target.name.replace("sm_", "compute_")
    version = f"compute capability {capability // 10}.{capability % 10}"
    if target.name.endswith("a"):  # Code for such an architecture runs on no other.
        parts = {
            "option": f"-gencode arch={virtual},code={target.name}",
            "cards": version,
            "wrong_architecture": f"!defined(__CUDA_ARCH_FEAT_SM{capability}_ALL)",
            "wrong_capability": f"!= {capability}",
        }
    else:
        parts = {
            "option": f"-arch={target.name}",
            "cards": f"{version} or later",
            "wrong_architecture": f"__CUDA_ARCH__ < {capability}0",
            "wrong_capability": f"< {capability}",
        }
    has_maps = any(isinstance(each, TensorMap) for kernel in contents.kernels for each in kernel.parameters)
    encoder = fill("cuda_tensor_map.cu", contents.name, settings=",\n      ".join(tensor_map.SETTINGS.values()))
    return _write(contents, target, "cu", "CUstream_st", **parts, tensor_maps=encoder if has_maps else "")


def write_hip(contents: Contents, target: GpuTarget) -> Written:
    return _write(contents, target, "hip", "ihipStream_t", architecture=target.name)


def _write(contents: Contents, target: GpuTarget, suffix: str, stream: str, /, **parts: str) -> Written:
    """`stream` is the structure that a stream points to, and `parts` are for the language's own templates."""
    name, kernels, api = contents.name, contents.kernels, target.api
    wrapper = _CudaWrapper(contents)
    sources, rows = [], []
    for number, kernel in enumerate(kernels):
        space = f"{name}_kernel{number}"  # Each kernel brings its own helper functions.
        pdl = f", {str(kernel.uses_pdl).lower()}" if api == "cuda" else ""
        sources.append(f"namespace {space} {{\n{print_in(api, kernel)}}}  // {space}\n")
        rows.append(f"    {{(const void*){space}::{kernel.name}, {kernel.threads}, {kernel.shared_bytes}{pdl}}},")
    source = wrapper.fill(
        f"{api}.{suffix}",
        banner=banner(contents.manifest),
        kernels="\n".join(sources),
        support=wrapper.support(),
        rows="\n".join(rows),
        max_parameters=max(len(each.parameters) for each in kernels),
        calls=wrapper.calls(),
        **parts,
    )
    header = wrapper.header("", wrapper.fill("stream.h", stream=stream, alias=f"{api}Stream_t"))
    usage = fill(f"{api}.md", name, call=fill("stream.md", name, **wrapper.example()), **parts)
    needs = {"architecture": target.name, "shared_bytes": max(each.shared_bytes for each in kernels)}
    return Written({f"{name}.{suffix}": source, f"{name}.h": header}, [f"{name}.{suffix}"] * len(kernels), needs, usage)
