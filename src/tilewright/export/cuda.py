"""CUDA and HIP: one source file that holds the kernels and a C entry point, and its header."""

from tilewright.export.c_wrapper import CWrapper, element_bytes
from tilewright.export.manifest import Contents, Json, Written
from tilewright.export.text import banner, fill
from tilewright.printers.languages import PRINTERS
from tilewright.target import GpuTarget

_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "INT64"}


class _CudaWrapper(CWrapper):
    def address(self, parameter: Json, argument: Json) -> str:
        address = super().address(parameter, argument)
        if parameter["kind"] != "tensor_map":
            return address
        size = element_bytes(parameter)
        kind = "TFLOAT32" if parameter["dtype"] == "tf32" else _MAP_TYPES[size]
        lists = (argument["extents"], argument["strides"], parameter["box"])
        extents, strides, box = (f"{{{', '.join(map(self.figure, each))}}}" for each in lists)
        return (
            f"{self.name}_tensor_map({address}, CU_TENSOR_MAP_DATA_TYPE_{kind}, {size},\n"
            f"          {extents}, {strides}, {box})"
        )


def _common_parts(contents: Contents, wrapper: CWrapper, api: str) -> dict[str, object]:
    """Each kernel brings its own helper functions, so each gets a namespace."""
    spaces = [f"{contents.name}_kernel{number}" for number in range(len(contents.kernels))]
    pairs = list(zip(spaces, contents.kernels, strict=True))
    rows = (
        f"    {{(const void*){space}::{each.name}, {each.threads}, {each.shared_bytes}"
        f"{f', {str(each.starts_early).lower()}' * (api == 'cuda')}}},"
        for space, each in pairs
    )
    return {
        "banner": banner(contents.manifest),
        "kernels": "\n".join(f"namespace {space} {{\n{PRINTERS[api](each)}}}  // {space}\n" for space, each in pairs),
        "support": wrapper.support(),
        "rows": "\n".join(rows),
        "most_parameters": max(len(each.parameters) for each in contents.kernels),
        "calls": wrapper.calls(),
    }


def write_cuda(contents: Contents, target: GpuTarget) -> Written:
    name, wrapper, capability = contents.name, _CudaWrapper(contents.manifest), target.capability
    # Code for an architecture whose name ends in "a" runs on no other.
    is_exact, virtual = target.name.endswith("a"), target.name.replace("sm_", "compute_")
    option = f"-gencode arch={virtual},code={target.name}" if is_exact else f"-arch={target.name}"
    cards = f"compute capability {capability // 10}.{capability % 10}{'' if is_exact else ' or later'}"
    has_maps = any(
        each["kind"] == "tensor_map" for kernel in contents.manifest["kernels"] for each in kernel["parameters"]
    )
    source = fill(
        "cuda.cu",
        name,
        **_common_parts(contents, wrapper, "cuda"),
        wrong_architecture=f"!defined(__CUDA_ARCH_FEAT_SM{capability}_ALL)"
        if is_exact
        else f"__CUDA_ARCH__ < {capability}0",
        option=option,
        cards=cards,
        wrong_capability=f"{'!=' if is_exact else '<'} {capability}",
        tensor_maps=fill("cuda_tensor_map.cu", name) if has_maps else "",
    )
    header = wrapper.header("", fill("stream.h", name, stream="CUstream_st", alias="cudaStream_t"))
    usage = fill(
        "cuda.md", name, option=option, cards=cards, call=fill("stream.md", name, fields=wrapper.example_fields())
    )
    needs = {"architecture": target.name, "shared_bytes": max(each.shared_bytes for each in contents.kernels)}
    return Written({f"{name}.cu": source, f"{name}.h": header}, [f"{name}.cu"] * len(contents.kernels), needs, usage)


def write_hip(contents: Contents, target: GpuTarget) -> Written:
    name, wrapper = contents.name, CWrapper(contents.manifest)
    source = fill("hip.hip", name, **_common_parts(contents, wrapper, "hip"), architecture=target.name)
    header = wrapper.header("", fill("stream.h", name, stream="ihipStream_t", alias="hipStream_t"))
    usage = fill(
        "hip.md", name, architecture=target.name, call=fill("stream.md", name, fields=wrapper.example_fields())
    )
    needs = {"architecture": target.name, "shared_bytes": max(each.shared_bytes for each in contents.kernels)}
    return Written({f"{name}.hip": source, f"{name}.h": header}, [f"{name}.hip"] * len(contents.kernels), needs, usage)
