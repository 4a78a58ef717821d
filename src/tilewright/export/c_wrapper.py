"""What the wrappers in C and C++ share: the header, the checks of a call, and its list of launches."""

import textwrap
from typing import Any

from tilewright.compiler.ir.types import as_dtype
from tilewright.compiler.program import WORKSPACE
from tilewright.export.manifest import Json, shown_name
from tilewright.export.piecewise import Piecewise, as_expression
from tilewright.export.text import banner, describe_array, fill

_C_TYPES = {"f32": "float", "f64": "double", "i32": "int32_t", "i64": "int64_t", "u64": "uint64_t"}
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

    def __init__(self, manifest: Json) -> None:
        self.manifest, self.name = manifest, manifest["name"]
        self._tables: dict[str, str] = {}

    # ---- What a language may change

    def place(self, array: str, written: bool) -> str:
        return f"{self.name}_locate(x->{array}.data, x->{array}.bytes)"

    def value(self, parameter: Json, expression: str) -> str:
        return f"{self.name}_value({expression})"

    def address(self, parameter: Json, argument: Json) -> str:
        return f"{self.name}_address(x->{argument['array']}.data, {self.in_m(argument['offset'])})"

    # ---- The parts of a wrapper

    def header(self, includes: str, functions: str) -> str:
        manifest, name = self.manifest, self.name
        fields = map(self._field, manifest["arrays"])
        has_aliases = any("alias" in each for each in manifest["arrays"])
        workspace, scalars = manifest["workspace"], ""
        workspace_bytes = f" ((size_t){workspace['bytes']})"
        if "bytes_per_thread" in workspace:
            workspace_bytes = f"(threads) ({workspace['bytes']} + {workspace['bytes_per_thread']} * (size_t)(threads))"
        if manifest["scalars"]:
            members = (f"  {_C_TYPES[each['dtype']]} {each['name']};" for each in manifest["scalars"])
            values = ", ".join(map(_literal, manifest["scalars"]))
            scalars = fill("scalars.h", name, members="\n".join(members), values=values)
        return fill(
            "interface.h",
            name,
            **manifest["shape"],
            banner=banner(manifest),
            includes=includes,
            workspace_bytes=workspace_bytes,
            input_fields=self.input_fields,
            output_fields=self.output_fields,
            scalars=scalars,
            aliases=fill("aliases.h", name) if has_aliases else "",
            fields=textwrap.indent("\n".join(fields), "  "),
            workspace_alignment=workspace["alignment"],
            scalars_field=f"  const {name}_scalars* scalars;  // NULL for the defaults" if scalars else "",
            functions=functions,
        )

    def support(self) -> str:
        """What comes before a language's own code."""
        return fill("checks.c", self.name) + fill("pointers.c", self.name)

    def calls(self) -> str:
        """What comes after it."""
        manifest, name = self.manifest, self.name
        workspace = {"name": WORKSPACE, "access": "write", **manifest["workspace"]}
        uses = [self._use(array) for array in (*manifest["arrays"], workspace)]
        bodies = ("".join(map(self._launch, launches)) + "break;" for launches in manifest["programs"])
        programs = [f"case {number}:\n{textwrap.indent(body, '  ')}" for number, body in enumerate(bodies)]
        program = self.in_m(manifest["program"])
        tables = "\n".join(f"static const int64_t {table}[][3] = {{\n{rows}}};" for rows, table in self._tables.items())
        scalars = f"  const {name}_scalars* s = x->scalars ? x->scalars : &{name}_default_scalars;"
        return fill(
            "calls.c",
            name,
            tables=fill("tables.c", name, tables=tables) + "\n" if tables else "",
            bits=fill("bits.c", name) + "\n" if manifest["scalars"] else "",
            uses=textwrap.indent("\n".join(uses), "      "),
            scalars=scalars if manifest["scalars"] else "",
            program=program,
            programs=textwrap.indent("\n".join(programs), "    "),
        )

    def example_fields(self) -> str:
        names = [shown_name(each) for each in self.manifest["arrays"] if each["access"] != "none"] + [WORKSPACE]
        return "\n".join(f"    .{each} = {self.example_array.format(each)}," for each in names)

    def in_m(self, function: Piecewise) -> str:
        """As an expression in `m`."""
        if isinstance(function, int) or as_expression(function):
            return str(as_expression(function))
        pieces = " ".join(f"{{{last},{base},{per_m}}}," for last, base, per_m in function["pieces"])
        rows = textwrap.fill(pieces, 110, initial_indent="    ", subsequent_indent="    ")
        table = self._tables.setdefault(rows, f"{self.name}_table{len(self._tables)}")
        return f"{self.name}_look_up({table}, m)"

    def _field(self, array: Json) -> str:
        kind = f"{self.name}_{'output' if array['access'] == 'write' else 'input'}"
        field = f"{kind} {array['name']};"
        if "alias" in array:
            field = f"{self.name.upper()}_EITHER {{ {kind} {array['alias']}, {array['name']}; }};"
        return f"{field}  // {describe_array(array, self.manifest)}"

    def _use(self, array: Json) -> str:
        name, written = array["name"], array["access"] == "write"
        needed = f"(size_t)({self.in_m(array['bytes'])})"
        if "bytes_per_thread" in array:
            needed = f"{self.name.upper()}_WORKSPACE_BYTES(context->threads.count)"
        # Results of one layout may be the same operands, so they and those operands form a group.
        groups = [each["may_be"] for each in self.manifest["arrays"] if each.get("may_be")]
        group = next((at for at, names in enumerate(groups, 1) if name in names or array.get("may_be") == names), 0)
        place = self.place(name, written)
        return f'{{"{shown_name(array)}", {place}, {needed}, {array["alignment"]}, {int(written)}, {group}}},'

    def _launch(self, launch: Json) -> str:
        kernel = self.manifest["kernels"][launch["kernel"]]
        arguments = (
            f"      {self._argument(each, launch['arguments'][each['name']])},  // {each['name']}"
            for each in kernel["parameters"]
        )
        return fill(
            "launch.c",
            self.name,
            title=kernel["name"],
            arguments="\n".join(arguments),
            count=len(kernel["parameters"]),
            kernel=launch["kernel"],
            blocks=self.in_m(launch["blocks"]),
            spread=self.in_m(launch["workers" if "workers" in launch else "layers"]),
        )

    def _argument(self, parameter: Json, argument: Any) -> str:
        if parameter["kind"] != "value":
            return self.address(parameter, argument)
        if isinstance(argument, dict) and "scalar" in argument:
            return self.value(parameter, f"{self.name}_bits(&s->{argument['scalar']}, {element_bytes(parameter)})")
        return self.value(parameter, self.in_m(argument))
