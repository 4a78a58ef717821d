"""WebGPU: each kernel's source, an ES module that holds a copy, its types, and a page that checks and times it."""

from tilewright.compiler.printers.wgsl import print_wgsl
from tilewright.compiler.sizes import round_up
from tilewright.compiler.target import GpuTarget
from tilewright.export.manifest import Contents, Json, Written, is_written, shown_name
from tilewright.export.piecewise import value_at
from tilewright.export.self_check import write_reference
from tilewright.export.text import (
    as_json,
    banner,
    describe_array,
    describe_grid,
    describe_rows,
    describe_scalar,
    fill,
    summary,
)

_DEFAULT_BUFFER_BYTES = 256 << 20


def _template_literal(text: str) -> str:
    return "`" + text.replace("\\", "\\\\").replace("`", "\\`").replace("${", "\\${") + "`"


def _arguments(own: Json, title: str) -> str:
    """An entry's types, whose names start with `title`."""
    is_product, scalars = not is_written(own), ""
    for each in own["scalars"]:
        scalars += f"  /** {describe_scalar(each)} */\n  {each['name']}{'?' * is_product}: number;\n"
    arrays, aliased = [], []
    for array in own["arrays"]:
        optional, comment = "?" * (array["access"] == "none"), f"  /** {describe_array(array, own)} */"
        member = f"{comment}\n  {shown_name(array)}{optional}: DeviceArray;"
        if "alias" in array:
            by_number = f"{{ {array['name']}{optional}: DeviceArray; {array['alias']}?: never }}"
            aliased.append(f" & ({{\n{member}\n  {array['name']}?: never;\n}} | {by_number})")
        else:
            arrays.append(member)
    if not is_product:
        return fill("user_kernel.d.ts", "", Entry=title, grid=describe_grid(own), members=scalars + "\n".join(arrays))
    return fill(
        "product.d.ts",
        "",
        **own["shape"],
        Entry=title,
        summary=summary(own),
        rows=describe_rows(own),
        scalars=f"{{\n{scalars}}}" if scalars else "Record<string, never>",
        arrays="\n".join(arrays),
        aliased="".join(aliased),
    )


def _declarations(contents: Contents) -> str:
    name, is_bundle, entries = contents.name, contents.is_bundle, []
    for _, _, own in contents.entries:
        title = own["name"][0].upper() + own["name"][1:] if is_bundle else ""
        entries.append({"entry": own["name"], "Entry": title, "arguments": _arguments(own, title)})
    kinds = ", ".join(
        "WrittenManifest" if is_written(each.manifest) else "ProductManifest" for each in contents.entries
    )
    return fill(
        "module.d.ts",
        name,
        entries,
        banner=banner(contents.manifest),
        created=fill("bundle.d.ts" if is_bundle else "kernel.d.ts", name, entries),
        Created="Bundle" if is_bundle else "Kernel",
        Manifest=f"{{ readonly name: string; readonly entries: [{kinds}] }}" if is_bundle else kinds,
    )


def _usage(contents: Contents) -> str:
    """With a call to the first entry."""
    first = contents.entries[0].manifest
    if is_written(first):
        arguments = ["blocks", *(each["name"] for each in first["scalars"])]
    else:
        arguments = [f"{axis}: {first['shape'][axis]}" for axis in "mnk"]
    arguments += [shown_name(each) for each in first["arrays"] if each["access"] != "none"]
    has_product = any(not is_written(each.manifest) for each in contents.entries)
    return fill(
        "wgsl.md",
        contents.name,
        shipped=" and ".join(f"`{file}`" for file in (f"{contents.name}.js", *contents.weights)),
        callee=f"kernel.{first['name']}" if contents.is_bundle else "kernel",
        arguments=", ".join(arguments),
        products=fill("wgsl_products.md", contents.name) if has_product else "",
    )


def write_wgsl(contents: Contents, target: GpuTarget) -> Written:
    name, manifest = contents.name, contents.manifest
    sources = {f"{kernel.name}.wgsl": print_wgsl(kernel) for kernel in contents.kernels}
    # Bindings stay within the default limit however large an array is, but its buffer cannot.
    products = [each.manifest for each in contents.entries if not is_written(each.manifest)]
    sizes = [value_at(array["bytes"], own["shape"]["m"]) for own in products for array in own["arrays"]]
    largest = round_up(max([*sizes, manifest["workspace"]["bytes"]]), 16)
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
        f"{name}.d.ts": _declarations(contents),
        f"{name}_reference.js": write_reference(contents),
        "index.html": fill("page.html", name),
    }
    return Written(files, list(sources), needs, _usage(contents))
