"""What the wrappers in C and C++ share: the header, the checks of a call, and its list of launches."""

import textwrap
from typing import Any

from tilewright.compiler.ir.types import as_dtype
from tilewright.compiler.program import WORKSPACE
from tilewright.export.manifest import Contents, Entry, Json, is_written, shown_name
from tilewright.export.piecewise import Piecewise, as_expression
from tilewright.export.text import banner, comment, describe_array, describe_grid, describe_scalar, fill, summary

_C_TYPES = {"f32": "float", "f64": "double", "i32": "int32_t", "u32": "uint32_t", "i64": "int64_t", "u64": "uint64_t"}
_NOT_FINITE = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}


def element_bytes(parameter: Json) -> int:
    return as_dtype(parameter["dtype"].replace("tf32", "f32"), "dtype").size


def _literal(scalar: Json) -> str:
    value, dtype = scalar["value"], scalar["dtype"]
    if isinstance(value, str):
        return _NOT_FINITE[value]
    suffix = {"f32": "f", "u64": "u"}.get(dtype, "")
    return "INT64_MIN" if value == -(2**63) else f"{value}{suffix}"


class CWrapper:
    """For arrays that are pointers. Each language's template supplies a `context`, a `parameter` and `launch`."""

    input_fields, output_fields = "const void* data; size_t bytes;", "void* data; size_t bytes;"
    example_array = "{{{0}, {0}_bytes}}"

    def __init__(self, contents: Contents) -> None:
        self.contents, self.manifest, self.name = contents, contents.manifest, contents.name
        self._tables: dict[str, str] = {}

    # ---- What a language may change

    def place(self, array: str, written: bool) -> str:
        return f"{self.name}_locate(x->{array}.data, x->{array}.bytes)"

    def value(self, parameter: Json, expression: str) -> str:
        return f"{self.name}_value({expression})"

    def address(self, parameter: Json, argument: Json) -> str:
        return f"{self.name}_address(x->{argument['array']}.data, {self.in_m(argument['offset'])})"

    def extent(self, array: Json) -> str:
        """The bytes of a written kernel's array. It may touch all that it is given, and needs one access's worth."""
        given, least = f"x->{array['name']}.bytes", array["alignment"]
        return f"{given} > {least} ? {given} : {least}"

    def grid(self, launch: Json, axes: list[str]) -> tuple[str, list[str]]:
        """The function that launches, and its arguments for the grid. Only a written kernel has `axes`."""
        if axes:
            return "launch", [*axes, "1", "1"][:3]
        return "launch", [self.in_m(launch["blocks"]), "1", self.in_m(launch["layers"])]

    # ---- The parts of a wrapper

    def fill(self, template: str, /, **parts: object) -> str:
        """For a template that has a section for each entry."""
        return fill(template, self.name, [_prefixes(each) for each in self.contents.entries], **parts)

    def header(self, includes: str, functions: str) -> str:
        entries, workspace = self.contents.entries, self.manifest["workspace"]
        has_aliases = any("alias" in array for entry in entries for array in entry.manifest["arrays"])
        workspace_bytes = f" ((size_t){workspace['bytes']})"
        if "bytes_per_thread" in workspace:
            workspace_bytes = f"(threads) ({workspace['bytes']} + {workspace['bytes_per_thread']} * (size_t)(threads))"
        return fill(
            "interface.h",
            self.name,
            [{"arguments": self._arguments(each), "title": self._title(each)} for each in entries],
            banner=banner(self.manifest),
            includes=includes,
            workspace_bytes=workspace_bytes,
            input_fields=self.input_fields,
            output_fields=self.output_fields,
            aliases=fill("aliases.h", self.name) if has_aliases else "",
            functions=functions,
        )

    def support(self) -> str:
        """What comes before a language's own code."""
        return fill("checks.c", self.name) + fill("pointers.c", self.name)

    def calls(self) -> str:
        """What comes after it."""
        name, entries = self.name, [self._call(each) for each in self.contents.entries]
        tables = "\n".join(f"static const int64_t {table}[][3] = {{\n{rows}}};" for rows, table in self._tables.items())
        has_scalars = any(each.manifest["scalars"] for each in self.contents.entries)
        return fill(
            "calls.c",
            name,
            entries,
            tables=fill("tables.c", name, tables=tables) if tables else "",
            bits=fill("bits.c", name) if has_scalars else "",
        )

    def example(self) -> dict[str, str]:
        """The parts of a README's call, which is to the first entry."""
        entry = self.contents.entries[0]
        own, macro = entry.manifest, entry.prefix.upper()
        if is_written(own):
            sizes = [f".blocks = {{{', '.join(_axes(own, 'blocks'))}}}"]
            sizes += [f".{each['name']} = {each['name']}" for each in own["scalars"]]
        else:
            sizes = [f".m = {macro}_M, .n = {macro}_N, .k = {macro}_K"]
        names = [shown_name(each) for each in own["arrays"] if each["access"] != "none"] + [WORKSPACE]
        fields = [*sizes, *(f".{each} = {self.example_array.format(each)}" for each in names)]
        return _prefixes(entry) | {"fields": "\n".join(f"    {each}," for each in fields)}

    def in_m(self, function: Piecewise) -> str:
        """As an expression in `m`."""
        if isinstance(function, int) or as_expression(function):
            return str(as_expression(function))
        pieces = " ".join(f"{{{last},{base},{per_m}}}," for last, base, per_m in function["pieces"])
        rows = textwrap.fill(pieces, 110, initial_indent="    ", subsequent_indent="    ")
        table = self._tables.setdefault(rows, f"{self.name}_table{len(self._tables)}")
        return f"{self.name}_look_up({table}, m)"

    def _title(self, entry: Entry) -> str:
        title = comment(f"---- {entry.manifest['name']}. {summary(entry.manifest)}")
        return f"\n{title}" if self.contents.is_bundle else ""

    def _arguments(self, entry: Entry) -> str:
        """Their structure, and what goes with it."""
        own, prefix = entry.manifest, entry.prefix
        members = [
            f"  {_C_TYPES[each['dtype']]} {each['name']};  // {describe_scalar(each)}" for each in own["scalars"]
        ]
        workspace = (
            f"  {self.name}_output workspace;  // {self.name.upper()}_WORKSPACE_BYTES, aligned to "
            f"{self.manifest['workspace']['alignment']}, and this call's alone until it ends"
        )
        if not self._has_workspace(own):
            workspace = f"  {self.name}_output workspace;  // never used, and may be left out"
        fields = [*(f"  {self._field(each, own)}" for each in own["arrays"]), workspace]
        if is_written(own):
            parts = {"axes": len(own["max_blocks"]), "grid": describe_grid(own), "fields": "\n".join(members + fields)}
            return fill("user_kernel.h", self.name, **_prefixes(entry), **parts)
        scalars = ""
        if members:
            values = ", ".join(map(_literal, own["scalars"]))
            scalars = fill("scalars.h", prefix, members="\n".join(members), values=values)
            fields.append(f"  const {prefix}_scalars* scalars;  // NULL for the defaults")
        return fill("product.h", prefix, **own["shape"], scalars=scalars, fields="\n".join(fields))

    def _has_workspace(self, own: Json) -> bool:
        return not is_written(own) or "bytes_per_thread" in self.manifest["workspace"]

    def _field(self, array: Json, own: Json) -> str:
        kind = f"{self.name}_{'output' if array['access'] == 'write' else 'input'}"
        field = f"{kind} {array['name']};"
        if "alias" in array:
            field = f"{self.name.upper()}_EITHER {{ {kind} {array['alias']}, {array['name']}; }};"
        return f"{field}  // {describe_array(array, own)}"

    def _call(self, entry: Entry) -> dict[str, str]:
        own, prefix = entry.manifest, entry.prefix
        workspace = {"name": WORKSPACE, "access": "write", **self.manifest["workspace"]}
        uses = [self._use(array, own) for array in own["arrays"] + [workspace] * self._has_workspace(own)]
        programs = ["".join(self._launch(launch, own) for launch in launches) for launches in own["programs"]]
        if is_written(own):
            checks, launches = self._grid_and_scalar_checks(own), textwrap.indent(programs[0], "  ")
        else:
            cases = (f"case {at}:\n{textwrap.indent(f'{body}break;', '  ')}" for at, body in enumerate(programs))
            scalars = f"  const {prefix}_scalars* s = x->scalars ? x->scalars : &{prefix}_default_scalars;"
            checks = fill("product_checks.c", self.name, **_prefixes(entry))
            launches = fill(
                "product_launches.c",
                self.name,
                scalars=scalars if own["scalars"] else "",
                program=self.in_m(own["program"]),
                programs=textwrap.indent("\n".join(cases), "    "),
            )
        return _prefixes(entry) | {
            "checks": checks,
            "uses": textwrap.indent("\n".join(uses), "      "),
            "launches": launches,
        }

    def _grid_and_scalar_checks(self, own: Json) -> str:
        axes, limits = _axes(own), own["max_blocks"]
        refusals = [
            (f"{axis} < 1 || {axis} > {most}", "blocks", f"must be from 1 to {most} along {letter}")
            for axis, most, letter in zip(axes, limits, "xyz", strict=False)
        ]
        if self.manifest["target"] == "cpu" and len(axes) > 1:  # There the axes are flattened into one.
            too_many = f"{axes[0]} > {' / '.join([str(limits[0]), *axes[1:]])}"
            refusals.append((too_many, "blocks", f"must be at most {limits[0]} in all"))
        for each in own["scalars"]:
            scalar, multiple, minimum = each["name"], each["multiple_of"], each["minimum"]
            if multiple > 1:
                refusals.append((f"x->{scalar} % {multiple}", scalar, f"must be a multiple of {multiple}"))
            if minimum is not None:
                refusals.append((f"x->{scalar} < {minimum}", scalar, f"must be at least {minimum}"))
        report = f"{self.name}_report({self.name.upper()}_WRONG_SHAPE"
        return "\n".join(
            f'  if ({test})\n    return {report}, "{subject}", "{why}", 0);' for test, subject, why in refusals
        )

    def _use(self, array: Json, own: Json) -> str:
        name, written = array["name"], array["access"] == "write"
        if "bytes_per_thread" in array:
            needed = f"{self.name.upper()}_WORKSPACE_BYTES(context->threads.count)"
        elif "bytes" in array:
            needed = f"(size_t)({self.in_m(array['bytes'])})"
        else:
            needed = "0" if array["access"] == "none" else self.extent(array)
        # Results of one layout may be the same operands, so they and those operands form a group.
        groups = [each["may_be"] for each in own["arrays"] if each.get("may_be")]
        group = next((at for at, names in enumerate(groups, 1) if name in names or array.get("may_be") == names), 0)
        place = self.place(name, written)
        return f'{{"{shown_name(array)}", {place}, {needed}, {array["alignment"]}, {int(written)}, {group}}},'

    def _launch(self, launch: Json, own: Json) -> str:
        kernel, axes = self.manifest["kernels"][launch["kernel"]], _axes(own)
        arguments = (
            f"      {self._argument(each, launch['arguments'][each['name']], axes)},  // {each['name']}"
            for each in kernel["parameters"]
        )
        function, grid = self.grid(launch, axes)
        return fill(
            "launch.c",
            self.name,
            title=kernel["name"],
            arguments="\n".join(arguments),
            count=len(kernel["parameters"]),
            function=function,
            kernel=launch["kernel"],
            grid=", ".join(grid),
        )

    def _argument(self, parameter: Json, argument: Any, axes: list[str]) -> str:
        if parameter["kind"] != "value":
            return self.address(parameter, argument)
        match argument:
            case {"scalar": scalar}:
                holder = "x" if axes else "s"
                return self.value(parameter, f"{self.name}_bits(&{holder}->{scalar}, {element_bytes(parameter)})")
            case {"blocks": axis}:
                return self.value(parameter, [*axes, "1"][axis])
        return self.value(parameter, self.in_m(argument))


def _prefixes(entry: Entry) -> dict[str, str]:
    return {"entry": entry.prefix, "ENTRY": entry.prefix.upper()}


def _axes(own: Json, array: str = "x->blocks") -> list[str]:
    """Those of a written kernel's grid, as expressions."""
    return [f"{array}[{axis}]" for axis in range(len(own.get("max_blocks", ())))]
