"""tilewright layout."""

import json
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import tilewright as tw
from tilewright.cli import main

SAMPLES = [
    ("v_mfma_f32_32x32x8_f16", "gfx942"),
    ("v_mfma_f64_16x16x4_f64", "gfx90a"),
    ("v_wmma_f32_16x16x16_bf16", "gfx1100"),
    ("mma.m16n8k32.s32.s8", "sm_80"),
]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("COLUMNS", "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["tilewright", "layout", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        output, errors = capsys.readouterr()
        assert stop.value.code == status, errors
        return errors if status else output

    return run


def cells_of(text):
    """By row and column, as a reader would find them."""
    cells, columns = {}, []
    for words in map(str.split, text.splitlines()):
        if words and all(word.isdigit() for word in words):
            columns = list(map(int, words))
        elif words and words[0].isdigit():
            cells |= {(int(words[0]), column): cell for column, cell in zip(columns, words[1:], strict=True)}
    return cells


@pytest.mark.parametrize("width", [80, 120])
@pytest.mark.parametrize(("name", "arch"), SAMPLES)
def test_every_element_is_drawn_within_the_width(run, monkeypatch, name, arch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    for operand in "abd":
        text = run(f"{name} --arch {arch} --operand {operand}")
        assert max(map(len, text.splitlines())) <= width and "\x1b" not in text
        drawn = {
            (int(lane), *place) for place, cell in cells_of(text).items() for lane in cell.split(":")[0].split(",")
        }
        places = tw.instruction(name, arch).layout(operand).tolist()
        assert drawn == {(lane, *place) for lane, slots in enumerate(places) for place in slots}


@pytest.mark.parametrize(
    ("line", "place", "cell"),
    [
        ("v_mfma_f32_16x16x4_f32 --operand d", (6, 3), "19:2"),
        ("v_mfma_f64_16x16x4_f64 --operand c", (6, 3), "35:2-3"),
        ("mma.m16n8k16.f32.f16 --operand a", (9, 11), "5:3.1"),
        ("mma.m16n8k32.s32.s8 --operand b", (23, 2), "9:1.3"),
        ("v_wmma_f32_16x16x16_f16 --arch rdna3 --operand a", (3, 5), "3,19:2.1"),
    ],
)
def test_registers_and_their_parts(run, line, place, cell):
    assert cells_of(run(line))[place] == cell


def test_a_terminal_gets_a_colour_for_each_lane(run, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    pairs = set(re.findall(r"48;2;([\d;]+)m +(\d+):", run("v_mfma_f32_16x16x4_f32")))
    assert len(pairs) == len({colour for colour, _ in pairs}) == len({lane for _, lane in pairs}) == 64


def test_the_default_architecture_is_the_first_that_has_the_name(run):
    assert run("v_mfma_i32_16x16x32_i8").startswith("v_mfma_i32_16x16x32_i8 on gfx942\n")
    assert run("v_mfma_f32_16x16x4f32").startswith("v_mfma_f32_16x16x4_f32 on gfx90a\n")
    assert run("__builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12").startswith("v_wmma_f32_16x16x16_f16 on gfx1200\n")
    text = run("wgmma.m64n8k16.f32.f16")
    assert "on sm_90" in text and "B is read from shared memory" in text and "\nB:" not in text


def test_without_a_name_it_lists_the_families_and_json_lists_every_instruction(run):
    rows = [" ".join(line.split()) for line in run("").splitlines()]
    assert len(rows) < 35 and {
        "gfx90a, gfx942 v_mfma_f32_SHAPE_f16 16x16x16, 32x32x8 64",
        "sm_80, sm_86, sm_89, sm_100, sm_120 mma.SHAPE.f64.f64 m8n8k4 32",
        "sm_90 wgmma.SHAPE.f32.bf16 m64nNk16, N = 8, 16 … 256 128",
        "sm_90 wgmma.SHAPE.s32.s8 m64nNk32, N = 8, 16, 24, 32, 48 … 256 128",
    } <= set(rows)
    example = run("--arch gfx1200").rpartition("tilewright layout")[2]
    assert run(example).startswith("v_wmma_f32_16x16x16_f16 on gfx1200\n")
    assert {each["arch"] for each in json.loads(run("--arch gfx1200 --json"))} == {"gfx1200"}
    assert len({each["arch"] for each in json.loads(run("--json"))}) == 10


def test_json_gives_the_layouts_and_slots(run):
    found, each = json.loads(run("mma.m16n8k16.f32.f16 --json")), tw.instruction("mma.m16n8k16.f32.f16", "sm_80")
    assert (found["m"], found["n"], found["k"], found["lanes"]) == (16, 8, 16, 32)
    assert all(np.array_equal(found["operands"][operand]["layout"], each.layout(operand)) for operand in "abd")
    assert found["operands"]["a"]["slots"][5] == {"register": 2, "first_bit": 16, "bits": 16}


@pytest.mark.parametrize(("options", "elements"), [("--svg out.svg", 384), ("-o out.svg --operand b", 64)])
def test_svg_draws_each_element_within_the_page(run, options, elements):
    run(f"v_mfma_f32_16x16x4_f32 {options}")
    page, *cells = ElementTree.parse("out.svg").findall("{*}rect")
    assert len({(cell.get("x"), cell.get("y")) for cell in cells}) == elements
    for start, size in (("x", "width"), ("y", "height")):
        assert max(int(cell.get(start)) + int(cell.get(size)) for cell in cells) <= int(page.get(size))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("v_mfma_f32_16x16x4", "the nearest are v_mfma_f32_16x16x4_f32"),
        ("v_mfma_f32_16x16x4_f32 --arch sm_90", "exists on gfx90a and gfx942"),
        ("--arch sm_70", "--arch: the architecture must be one of"),
        ("v_mfma_f32_16x16x4_f32 --operand ab", "--operand: expected"),
        ("wgmma.m64n8k16.f32.f16 --operand b", "shared memory"),
        ("--svg out.svg", "needs the NAME"),
        ("v_mfma_f32_16x16x4_f32 -o missing/out.svg", "out.svg"),
    ],
)
def test_refusals_are_one_line(run, line, message):
    errors = run(line, status=2)
    assert message in errors and errors.count("\n") == 1
