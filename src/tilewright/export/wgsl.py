"""WebGPU: each kernel's source, an ES module that holds a copy, its types, and a page that checks and times it."""

from tilewright.compiler.printers.wgsl import print_wgsl
from tilewright.compiler.sizes import round_up
from tilewright.compiler.target import GpuTarget
from tilewright.export.manifest import Contents, Json, Written
from tilewright.export.piecewise import value_at
from tilewright.export.self_check import write_reference
from tilewright.export.text import as_json, banner, describe_array, describe_rows, fill

_DEFAULT_BUFFER_BYTES = 256 << 20


def _template_literal(text: str) -> str:
    return "`" + text.replace("\\", "\\\\").replace("`", "\\`").replace("${", "\\${") + "`"


def _declarations(manifest: Json) -> str:
    scalars = [
        f"  /** {each['dtype']}; by default {each['value']} */\n  {each['name']}?: number;\n"
        for each in manifest["scalars"]
    ]
    arrays = [
        f"  /** {describe_array(each)} */\n  {each['name']}{'?' * (each['access'] == 'none')}: DeviceArray;"
        for each in manifest["arrays"]
    ]
    return fill(
        "module.d.ts",
        manifest["name"],
        **manifest["shape"],
        banner=banner(manifest),
        rows=describe_rows(manifest),
        scalars=f"{{\n{''.join(scalars)}}}" if scalars else "Record<string, never>",
        arrays="\n".join(arrays),
    )


def write_wgsl(contents: Contents, target: GpuTarget) -> Written:
    name, manifest = contents.name, contents.manifest
    sources = {f"{kernel.name}.wgsl": print_wgsl(kernel) for kernel in contents.kernels}
    # Bindings stay within the default limit however large an array is, but its buffer cannot.
    sizes = [value_at(array["bytes"], manifest["shape"]["m"]) for array in manifest["arrays"]]
    largest = round_up(max(*sizes, manifest["workspace"]["bytes"]), 16)
    needs = {"limits": {"maxBufferSize": largest} if largest > _DEFAULT_BUFFER_BYTES else {}}
    module = fill(
        "module.js",
        name,
        banner=banner(manifest),
        manifest=as_json(manifest | {"needs": needs}),
        sources=",\n\n".join(map(_template_literal, sources.values())),
    )
    files = {
        **sources,
        f"{name}.js": module,
        f"{name}.d.ts": _declarations(manifest),
        f"{name}_reference.js": write_reference(contents),
        "index.html": fill("page.html", name),
    }
    shape = [f"{axis}: {manifest['shape'][axis]}" for axis in "mnk"]
    arrays = [each["name"] for each in manifest["arrays"] if each["access"] != "none"]
    shipped = [f"{name}.js", *(each["weights"]["file"] for each in manifest["arrays"] if "weights" in each)]
    usage = fill("wgsl.md", name, shipped=" and ".join(f"`{x}`" for x in shipped), arguments=", ".join(shape + arrays))
    return Written(files, list(sources), needs, usage)
