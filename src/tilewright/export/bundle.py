"""From a planned product to a folder."""

import re
from collections.abc import Mapping
from pathlib import Path

from tilewright.compiler.target import CpuTarget
from tilewright.export.cpu import write_cpu
from tilewright.export.cuda import write_cuda, write_hip
from tilewright.export.folder import write_files
from tilewright.export.manifest import Json, describe
from tilewright.export.opencl import write_opencl
from tilewright.export.product import Product
from tilewright.export.text import as_json, readme
from tilewright.export.wgsl import write_wgsl

_WRITERS = {"cuda": write_cuda, "hip": write_hip, "opencl": write_opencl, "webgpu": write_wgsl}


def export(
    product: Product, folder: Path, name: str, min_m: int | None, force: bool, aliases: Mapping[str, str]
) -> Json:
    """Gives the manifest. `aliases` are the user's names for the epilogue's operands, by origin."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,47}", name):
        raise ValueError(f"name must be a letter and then up to 47 letters, digits and underscores, but is {name!r}")
    contents = describe(product.portable(), name, min_m, aliases)
    target = contents.product.target
    written = write_cpu(contents, target) if isinstance(target, CpuTarget) else _WRITERS[target.api](contents, target)
    weights = {
        array["weights"]["file"]: product.weights[array["name"]].words.tobytes()
        for array in contents.manifest["arrays"]
        if "weights" in array
    }
    files = [*written.files, *weights, "README.md", "manifest.json"]
    manifest: Json = contents.manifest | {"needs": written.needs, "files": files}
    for kernel, file in zip(manifest["kernels"], written.sources, strict=True):
        kernel["file"] = file
    described = {"README.md": readme(manifest, written.usage), "manifest.json": as_json(manifest) + "\n"}
    write_files(folder, {**written.files, **weights, **described}, force)
    return manifest
