"""netlib's testers of level-3 BLAS, from Debian's libblas-test, on exported CPU kernels."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from exports import STRICT, tool
from typer.testing import CliRunner
from witness import without_the_last_step

from tilewright.cli import app
from tilewright.compiler.program import ProgramBuilder

SHIM = Path(__file__).with_name("gemm_shim.c")
TYPES = {"s": ("f32", "float"), "d": ("f64", "double")}
LARGEST = 64
MORE_SIZES = [17, 45]
"""Their own stop at 9, which is less than one microkernel."""


def installed(name):
    path = next(Path("/usr/lib").glob(f"*/blas/{name}"), None)
    return path or (pytest.fail if os.environ.get("CI") else pytest.skip)("libblas-test is not installed")


def export(folder, layout, dtype, schedule):
    """For one core and the largest size, so that a single block covers any smaller product."""
    options = f"export --target cpu --cores 1 --shape {LARGEST}x{LARGEST}x{LARGEST} --json --name {layout} "
    options += f"--layout {layout} --dtype {dtype} --schedule {schedule} --epilogue alpha*acc+beta*c "
    options += "--operand alpha=2.0 --operand beta=3.0 --operand c=matrix --output"
    result = CliRunner().invoke(app, [*options.split(), str(folder / layout)], catch_exceptions=False)
    return json.loads(result.stdout)


def launch_macro(manifest):
    """The shim supplies sizes, strides, arrays and scalars. The schedule's tasks keep their exported shape."""
    (kernel,), ((launch,),) = manifest["kernels"], manifest["programs"]
    assert launch["blocks"] == 1
    arguments, words = launch["arguments"], []
    if "tasks" in arguments:
        arguments["tasks"] = "((m - 1) / {task_rows} + 1) * ((n - 1) / {task_columns} + 1)".format(**arguments)
    for name in (each["name"] for each in kernel["parameters"]):
        argument = arguments[name]
        if name == "k_as_given":  # What a wrong kernel calls it.
            name = "k"
        words.append(name if type(argument) is dict or re.fullmatch(r"[mnk]|\w+_stride", name) else str(argument))
    call = f"{kernel['name']}((const int64_t[]){{{', '.join(words)}}}, scratch, 0, 1)"
    declaration = f"void {kernel['name']}(const int64_t*, void*, int32_t, int32_t);"
    return f"{declaration}\n#define LAUNCH_{manifest['name'].upper()} {call}"


def build_shim(folder, letter, schedule):
    dtype, real = TYPES[letter]
    manifests = [export(folder, layout, dtype, schedule) for layout in ("nn", "nt", "tn", "tt")]
    scratch = max(each["workspace"]["bytes_per_thread"] for each in manifests)
    settings = {"REAL": real, "GEMM": f"{letter}gemm_", "ROUTINE": f'"{letter.upper()}GEMM "', "SCRATCH_BYTES": scratch}
    lines = [*(f"#define {name} {value}" for name, value in settings.items()), *map(launch_macro, manifests)]
    (folder / "exports.h").write_text("\n".join(lines) + "\n")
    objects = [f"{each['name']}/{each['name']}.o" for each in manifests]
    tool("cc", *STRICT, "-shared", "-fPIC", "-I.", SHIM, *objects, "-o", "shim.so", cwd=folder)
    return folder / "shim.so"


def settings_for(letter):
    """Their own, with more sizes and GEMM alone: the other routines are not ours. Also gives the sizes."""
    text = installed(f"{letter}blat3.in").read_text()
    found = re.search(r"^\d+ +NUMBER OF VALUES OF N\n([\d ]+)VALUES OF N$", text, re.MULTILINE)
    sizes = [*map(int, found[1].split()), *MORE_SIZES]
    text = text.replace(found[0], f"{len(sizes)}\n{' '.join(map(str, sizes))}")
    return re.sub(r"^(?!.GEMM )(\w+ +)T PUT F", r"\1F PUT F", text, flags=re.MULTILINE), sizes


def run_tester(folder, letter, schedule):
    """Its report, how many kernels were launched, and the sizes. It exits with 0 whatever it finds."""
    tester, (settings, sizes) = installed(f"xblat3{letter}"), settings_for(letter)
    preloaded = os.environ | {"LD_PRELOAD": str(build_shim(folder, letter, schedule))}
    done = subprocess.run(
        tester, input=settings, cwd=folder, env=preloaded, capture_output=True, text=True, timeout=120, check=True
    )
    return (folder / f"{letter}blat3.out").read_text(), int(re.search(r"(\d+) launches", done.stdout)[1]), sizes


@pytest.mark.parametrize("schedule", ["packed", "skinny"])
@pytest.mark.parametrize("letter", TYPES)
def test_gemm(letter, schedule, tmp_path):
    report, launches, sizes = run_tester(tmp_path, letter, schedule)
    calls_a_shape = 3**4  # N, T or C for each operand; three alphas; three betas.
    calls = re.search(r"GEMM +PASSED THE COMPUTATIONAL TESTS \( *(\d+) CALLS\)", report)
    assert calls and re.search("GEMM +PASSED THE TESTS OF ERROR-EXITS", report), report
    assert int(calls[1]) == calls_a_shape * len(sizes) ** 3
    assert launches == calls_a_shape * (len(sizes) - 1) ** 2 * len(sizes)  # All but those with an empty result.


@pytest.mark.parametrize("letter", TYPES)
def test_a_wrong_kernel_fails(letter, tmp_path, monkeypatch):
    right = ProgramBuilder.finish
    monkeypatch.setattr(ProgramBuilder, "finish", lambda builder: without_the_last_step(right(builder)))
    report, launches, _ = run_tester(tmp_path, letter, "skinny")
    assert launches and "LESS THAN HALF ACCURATE" in report and "PASSED THE COMPUTATIONAL TESTS" not in report
