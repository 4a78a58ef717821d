"""From planned products and written kernels to a folder."""

from collections.abc import Mapping
from pathlib import Path

from tilewright.compiler.target import CpuTarget
from tilewright.export.cpu import write_cpu
from tilewright.export.cuda import write_cuda, write_hip
from tilewright.export.folder import write_files
from tilewright.export.manifest import Json, Source, describe
from tilewright.export.names import check_names
from tilewright.export.opencl import write_opencl
from tilewright.export.text import as_json, readme
from tilewright.export.wgsl import write_wgsl

_WRITERS = {"cuda": write_cuda, "hip": write_hip, "opencl": write_opencl, "webgpu": write_wgsl}


def export(sources: Mapping[str, Source] | Source, folder: Path, name: str, force: bool) -> Json:
    """Writes a bundle of named entries, or one that takes the export's own name. Gives the manifest."""
    check_names(name, list(sources) if isinstance(sources, Mapping) else [])
    contents = describe(sources, name)
    target = contents.target
    written = write_cpu(contents, target) if isinstance(target, CpuTarget) else _WRITERS[target.api](contents, target)
    files = [*written.files, *contents.weights, "README.md", "manifest.json"]
    manifest: Json = contents.manifest | {"needs": written.needs, "files": files}
    for kernel, file in zip(manifest["kernels"], written.sources, strict=True):
        kernel["file"] = file
    described = {"README.md": readme(contents, written.usage), "manifest.json": as_json(manifest) + "\n"}
    write_files(folder, {**written.files, **contents.weights, **described}, force)
    return manifest
