"""tilewright layout."""

import re
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tilewright.cli.display import print_json, print_table
from tilewright.cli.files import require_extension
from tilewright.cli.layout_charts import Chart, chart, print_charts, registers_of
from tilewright.cli.layout_svg import draw_svg
from tilewright.cli.options import AsJson
from tilewright.compiler.isa.matrix import MatrixInstruction, fragment_name
from tilewright.compiler.isa.table import ARCHITECTURES, architecture, instruction, instructions, nearest

_SHAPE = re.compile(r"m\d+n\d+k\d+|\d+x\d+x\d+")
_MAX_SHAPES_LISTED = 4


def layout(
    name: Annotated[str | None, Argument(help="Such as v_mfma_f32_16x16x4_f32. Without it, lists families.")] = None,
    arch: Annotated[str | None, Option("--arch", help=f"{', '.join(ARCHITECTURES)}.")] = None,
    operand: Annotated[str | None, Option("--operand", metavar="a|b|d", help="Only this one.")] = None,
    svg: Annotated[Path | None, Option("--svg", "-o", metavar="FILE.svg", help="Draw it in this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Draw which lane and register holds each element of a matrix instruction."""
    require_extension(svg, "--svg (-o)", ".svg")
    archs = ARCHITECTURES if arch is None else (architecture(arch, "--arch"),)
    if name is None:
        if svg or operand:
            raise ValueError(f"{'--svg' if svg else '--operand'} needs the NAME of an instruction")
        if as_json:
            print_json([_describe(each) for one in archs for each in instructions(one).values()])
        else:
            _list_families(archs)
        return
    found = _find(name, archs)
    if operand is not None and operand.lower() not in ("a", "b", "c", "d"):
        raise ValueError(f"--operand: expected a, b or d, but got {operand!r}")
    charts = [chart(found, each) for each in (fragment_name(operand.lower()) if operand else found.fragments)]
    if svg:
        svg.write_text(draw_svg(found, charts), encoding="utf-8")
    if as_json:
        print_json(_describe(found) | {"operands": {each.operand: _describe_operand(found, each) for each in charts}})
    elif svg:
        print(f"Wrote {svg}")
    else:
        print_charts(found, charts)


def _find(name: str, archs: tuple[str, ...]) -> MatrixInstruction:
    for arch in archs:
        try:
            return instruction(name, arch)
        except ValueError:
            if len(archs) == 1:
                raise
    raise ValueError(f"name: no architecture has an instruction {name!r}; the nearest are {nearest(name, archs)}")


def _describe(each: MatrixInstruction) -> dict[str, Any]:
    sizes = {"m": each.m, "n": each.n, "k": each.k, "lanes": each.lanes}
    return {"name": each.name, "arch": each.arch, **sizes, "dtype": each.dtype.name, "acc_dtype": each.acc_dtype.name}


def _describe_operand(found: MatrixInstruction, drawn: Chart) -> dict[str, Any]:
    fragment = found.fragments[drawn.operand]
    slots = [registers_of(fragment, slot)._asdict() for slot in range(fragment.size)]
    return {"shape": drawn.shape, "slots": slots, "layout": fragment.places.tolist()}


def _list_families(archs: tuple[str, ...]) -> None:
    """A family's instructions differ only in shape. Architectures that have the same ones share a row."""
    rows: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for arch in archs:
        families: dict[str, list[MatrixInstruction]] = defaultdict(list)
        for each in instructions(arch).values():
            families[_SHAPE.sub("SHAPE", each.name)].append(each)
        for family, members in families.items():
            rows[family, _shapes(members), str(members[0].lanes)].append(arch)
    cells = ((", ".join(owners), *row) for row, owners in rows.items())
    print_table(("arch", "family", "SHAPE", "lanes"), cells, numeric=("lanes",))
    print("A name gives the type of C and D, and then that of A and B. To draw one:")
    print(f"  tilewright layout {next(iter(instructions(archs[0])))} --arch {archs[0]}")


def _shapes(members: list[MatrixInstruction]) -> str:
    """Only wgmma has too many to list, and they differ in N."""
    members = sorted(members, key=lambda each: (each.m, each.n, each.k))
    if len(members) <= _MAX_SHAPES_LISTED:
        return ", ".join(_SHAPE.findall(each.name)[0] for each in members)
    widths = [each.n for each in members]
    step = widths[-1] - widths[-2]
    first = widths[: [later - width for width, later in pairwise(widths)].index(step) + 2]  # Until the step shows.
    return f"m{members[0].m}nNk{members[0].k}, N = {', '.join(map(str, first))} … {widths[-1]}"
