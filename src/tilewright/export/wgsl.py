"""WebGPU: each kernel's source, an ES module that holds a copy, its types, and a page that checks and times it."""

from tilewright.compiler.printers.wgsl import print_wgsl
from tilewright.compiler.sizes import round_up
from tilewright.compiler.target import GpuTarget
from tilewright.export.manifest import Contents, Json, Written, shown_name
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
    arrays, aliased = [], []
    for array in manifest["arrays"]:
        optional, comment = "?" * (array["access"] == "none"), f"  /** {describe_array(array, manifest)} */"
        member = f"{comment}\n  {shown_name(array)}{optional}: DeviceArray;"
        if "alias" in array:
            by_number = f"{{ {array['name']}{optional}: DeviceArray; {array['alias']}?: never }}"
            aliased.append(f" & ({{\n{member}\n  {array['name']}?: never;\n}} | {by_number})")
        else:
            arrays.append(member)
    return fill(
        "module.d.ts",
        manifest["name"],
        **manifest["shape"],
        banner=banner(manifest),
        rows=describe_rows(manifest),
        scalars=f"{{\n{''.join(scalars)}}}" if scalars else "Record<string, never>",
        arrays="\n".join(arrays),
        aliased="".join(aliased),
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
    arrays = [shown_name(each) for each in manifest["arrays"] if each["access"] != "none"]
    shipped = [f"{name}.js", *(each["weights"]["file"] for each in manifest["arrays"] if "weights" in each)]
    usage = fill("wgsl.md", name, shipped=" and ".join(f"`{x}`" for x in shipped), arguments=", ".join(shape + arrays))
    return Written(files, list(sources), needs, usage)
