"""The commands `devices`, `matmul` and `check`, and what all commands share."""

import io
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer.main
from commands import Run, assert_refused
from support import BF16, E5M2, F16, F32, I8, assert_equal, integers, operand_pair, product

import tilewright as tw
from tilewright.cli import app

A, B = operand_pair()


def test_devices_lists_every_device(run):
    names = [each.name for each in tw.devices()]
    status, output, _ = run("devices")
    assert status == 0 and all(name in output for name in names)
    assert [each["name"] for each in json.loads(run("devices --json").output)] == names


def test_an_error_in_a_real_process_is_one_line(run):
    command = [sys.executable, "-m", "tilewright", "matmul", "a.npy", "a.npy", "-o", "d.npy"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert_refused(Run(process.returncode, process.stdout, process.stderr), "K is 19 in one and 13 in the other")


def test_matmul_writes_the_product(run, device):
    status, output, _ = run(f"matmul a.npy b.npy -o d.npy --device {device} --json")
    assert status == 0
    assert json.loads(output) == {
        "kernel": tw.plan(A, B, device=device).name,
        "results": [{"file": "d.npy", "shape": [13, 37], "dtype": "float32"}],
    }
    assert_equal(np.load("d.npy"), product(A, B), F32)


def test_fortran_order_swapped_bytes_and_an_output_that_replaces_an_input(run):
    np.save("a.npy", np.asfortranarray(A).astype(">f4"))
    assert "Wrote a.npy: (13, 37) float16" in run("matmul a.npy b.npy -o a.npy --out-dtype f16").output
    assert_equal(np.load("a.npy"), product(A, B), F16)
    assert sorted(each.name for each in Path().iterdir()) == ["a.npy", "b.npy"]


def test_two_vectors(run):
    np.save("x.npy", A[0])
    assert run("matmul x.npy x.npy -o d.npy").status == run("check x.npy x.npy d.npy").status == 0
    assert_equal(np.load("d.npy"), product(A[0], A[0]))


def test_bf16_files_hold_raw_bytes(run):
    np.save("raw.npy", A.astype(BF16))
    assert_refused(run("matmul raw.npy b.npy -o d.npy"), "--dtype bf16")
    assert_refused(run("matmul raw.npy b.npy -o d.npy --dtype e4m3"), "raw 2-byte")
    assert run("matmul raw.npy b.npy -o d.npy --dtype bf16").status == 0
    assert_equal(np.load("d.npy").view(BF16), product(A, B).astype(BF16))
    assert run("check raw.npy b.npy d.npy --dtype bf16").status == 0


@pytest.mark.parametrize("order", "CF")
def test_e5m2_files_as_numpy_saves_them(run, order):
    np.save("a.npy", A.astype(E5M2, order=order))
    np.save("result.npy", product(A, B).astype(E5M2))
    for options in ("", "--dtype e5m2", "--dtype e4m3"):  # The last converts it, and does not reinterpret its bytes.
        assert run(f"matmul a.npy b.npy -o d.npy --out-dtype f32 {options}").status == 0
        assert_equal(np.load("d.npy"), product(A, B), F32)
    assert run("check a.npy b.npy result.npy --out-dtype e5m2").status == 0


@pytest.mark.parametrize("options", ["--out-dtype bf16", "--dtype e4m3 --out-dtype e5m2", "--epilogue cast(acc,bf16)"])
def test_check_reads_raw_results_as_matmul_wrote_them(run, options):
    assert run(f"matmul a.npy b.npy -o d.npy {options}").status == 0
    assert run(f"check a.npy b.npy d.npy {options}").status == 0


@pytest.mark.skipif(os.name != "posix", reason="it needs pipes with names")
def test_files_may_be_pipes(run):
    (source, writer), (reader, sink) = os.pipe(), os.pipe()
    with os.fdopen(writer, "wb") as file:
        file.write(Path("a.npy").read_bytes())
    with os.fdopen(source), os.fdopen(sink, "wb"):
        assert run(f"matmul /dev/fd/{source} b.npy -o /dev/fd/{sink}").status == 0
    with os.fdopen(reader, "rb") as file:
        assert_equal(np.load(io.BytesIO(file.read())), product(A, B), F32)


def test_an_epilogue_with_operands_and_two_results(run):
    np.save("bias.npy", bias := integers(37))
    fusion = "--operand bias=bias.npy --operand scale=0.5 --epilogue", "relu(acc + bias) * scale, cast(acc, i8)"
    assert run(f"matmul a.npy b.npy -o d.npy -o e.npy {fusion[0]}", fusion[1]).status == 0
    assert_equal(np.load("d.npy"), np.maximum(product(A, B) + bias, 0) / 2)
    assert_equal(np.load("e.npy"), product(A, B).clip(-128, 127), I8)
    assert run(f"check a.npy b.npy d.npy e.npy {fusion[0]}", fusion[1]).status == 0
    assert run(f"check a.npy b.npy e.npy d.npy {fusion[0]}", fusion[1]).status == 1


def test_an_epilogue_that_reduces(run):
    text, files = "topk(acc, 3, largest=False), acc.sum()", "d.npy e.npy f.npy"
    assert run("matmul a.npy b.npy -o d.npy -o e.npy -o f.npy --epilogue", text).status == 0
    assert np.array_equal(np.load("e.npy"), product(A, B).argsort(kind="stable")[:, :3])
    assert np.load("f.npy") == product(A, B).sum()
    assert run(f"check a.npy b.npy {files} --epilogue", text).status == 0
    np.save("e.npy", np.load("e.npy")[::-1])
    assert run(f"check a.npy b.npy {files} --epilogue", text).status == 1
    assert run("check --device cpu --shape 30x40x8 --layout nt --dtype f32 --epilogue", text).status == 0


def test_check_with_files(run):
    result = product(A, B).astype(F32)
    np.save("right.npy", result)
    result[7, 21] += 1
    np.save("wrong.npy", result)
    np.save("nan.npy", result * np.nan)
    assert run("check a.npy b.npy right.npy").status == 0
    status, output, _ = run("check a.npy b.npy wrong.npy")
    assert status == 1 and "[7, 21]" in output
    for name in ("wrong", "nan", "a"):
        status, output, _ = run(f"check a.npy b.npy {name}.npy --json")
        assert status == 1 and json.loads(output, parse_constant=pytest.fail)["ok"] is False


def test_an_all_nan_result_does_not_report_an_error_of_zero(run):
    np.save("nan.npy", np.full((13, 37), np.nan, F32))
    assert json.loads(run("check a.npy b.npy nan.npy --json").output)["error"] is None


def test_check_with_random_data(run, device):
    status, output, _ = run(f"check --device {device} --shape 13x37x19 --shape 5x7x0 --dtype f32 --layout nt --json")
    report = json.loads(output)
    assert status == 0 and report["ok"] and report["device"].startswith(device)
    cases = [(each["m"], each["n"], each["k"], each["layout"], each["ok"]) for each in report["results"]]
    assert cases == [(13, 37, 19, "nt", True), (5, 7, 0, "nt", True)]


def test_check_with_random_data_gated_and_fused(run):
    line = "check --device cpu --shape 13x37x19 --dtype bf16 --layout nn --gated silu --operand skip=matrix:f32"
    status, output, _ = run(line, "--epilogue", "gelu(acc + bias) + skip")
    assert status == 0 and "_gated" in output and "1 of 1 cases are right" in output


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "bad.npy"),
        (lambda path: path.mkdir(), "bad.npy"),
        (lambda path: path.write_bytes(b""), "bad.npy is not a .npy file"),
        (lambda path: path.write_text("1, 2, 3"), "bad.npy is not a .npy file"),
        (lambda path: path.write_bytes(Path("a.npy").read_bytes()[:20]), "bad.npy cannot be read"),
        (lambda path: path.write_bytes(Path("a.npy").read_bytes()[:-4]), "bad.npy cannot be read"),
        (lambda path: path.write_bytes(Path("a.npy").read_bytes().replace(b"}", b"(", 1)), "bad.npy cannot be read"),
        (lambda path: np.save(path, A.astype(object)), "bad.npy cannot be read"),
        (lambda path: np.save(path, A.astype(complex)), "complex128"),
        (lambda path: np.save(path, A.astype(str)), "bad.npy"),
        (lambda path: np.save(path, np.zeros(3, "f4,f4")), "bad.npy"),
    ],
    ids=[
        "missing",
        "folder",
        "empty",
        "text",
        "cut header",
        "cut data",
        "damaged",
        "pickled",
        "complex",
        "str",
        "fields",
    ],
)
def test_a_bad_file_is_refused(run, write, message):
    write(Path("bad.npy"))
    assert_refused(run("matmul bad.npy b.npy -o d.npy"), message)
    assert_refused(run("check a.npy b.npy bad.npy"), message)


class Pickled:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_nothing_is_unpickled(run):
    np.save("bad.npy", np.array([Pickled()]))
    Path("bare.npy").write_bytes(pickle.dumps(Pickled()))
    for name in ("bad.npy", "bare.npy"):
        assert_refused(run(f"matmul a.npy {name} -o d.npy"), name)
        assert_refused(run(f"matmul a.npy b.npy -o d.npy --epilogue acc+x --operand x={name}"), name)
        assert_refused(run(f"check a.npy b.npy {name}"), name)
    assert not Path("unpickled").exists()
    np.load("bad.npy", allow_pickle=True)
    assert Path("unpickled").exists()


def test_no_output_is_replaced_unless_all_can_be(run):
    assert_refused(run("matmul a.npy b.npy -o a.npy -o nowhere/e.npy --epilogue acc,-acc"), "tilewright: nowhere")
    assert_equal(np.load("a.npy"), A)
    assert sorted(path.name for path in Path().iterdir()) == ["a.npy", "b.npy"]


@pytest.mark.skipif(sys.platform == "win32", reason="it needs modes and links")
def test_an_output_keeps_its_mode_and_its_links(run):
    Path("private.npy").touch(0o600)
    Path("d.npy").symlink_to("private.npy")
    assert run("matmul a.npy b.npy -o d.npy").status == 0
    assert_equal(np.load("private.npy"), product(A, B))
    assert Path("d.npy").is_symlink() and Path("private.npy").stat().st_mode & 0o777 == 0o600


MATMUL = "matmul a.npy b.npy -o d.npy"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{MATMUL} --device tpu", "'tpu'"),
        (f"{MATMUL} --device opencl:99", "device"),
        (f"{MATMUL} --dtype f24", "--dtype"),
        (f"{MATMUL} --out-dtype f24", "f24"),
        (f"{MATMUL} --dtype f16,i8", "got 'f16,i8'"),
        (f"{MATMUL} --out-dtype f16,(", "got 'f16,('"),
        ("check --dtype f16,i8 --device cpu", "got 'f16,i8'"),
        ("check --out-dtype 3i8 --device cpu", "got '3i8'"),
        ("check a.npy b.npy a.npy --out-dtype f16,i8", "got 'f16,i8'"),
        ("check --epilogue acc+x --operand x=row:f16,i8 --device cpu", "got 'f16,i8'"),
        ("bench --overheads --dtype f32 --dtype f64", "one --dtype"),
        (f"{MATMUL} --schedule fastest", "'fastest'"),
        (f"{MATMUL} -o e.npy", "--output"),
        (f"{MATMUL} -o ./d.npy --epilogue acc,-acc", "--output"),
        (f"{MATMUL} --epilogue acc+bias", "give bias a value"),
        (f"{MATMUL} --epilogue acc+bias --operand bias", "NAME=VALUE"),
        (f"{MATMUL} --epilogue acc+bias --operand bias=a.npy", "(13, 19)"),
        (f"{MATMUL} --operand bias=1", "no epilogue"),
        (f"{MATMUL} --epilogue acc.T", "'acc.T' is not allowed"),
        (f"{MATMUL} --epilogue acc&1", "do not take floats"),
        (f"{MATMUL} --epilogue acc+1/0", "epilogue"),
        (f"{MATMUL} --epilogue acc+(-1)**0.5", "epilogue"),
        (f"{MATMUL} --epilogue acc+(1.5&1)", "epilogue"),
        (f"{MATMUL} --epilogue ()", "epilogue"),
        ("matmul a.npy b.npy -o nowhere/d.npy", "nowhere/d.npy cannot be written"),
        ("check a.npy b.npy", "give A, B and the result"),
        ("check a.npy b.npy a.npy --shape 1x1x1", "no options for random data"),
        ("check --shape 3x4", "MxNxK"),
        ("check --layout xy", "--layout"),
        ("check --dtype bool --device cpu", "bool"),
        ("check --epilogue acc+x", "give x a shape"),
        ("check --gated acc*x", "--gated"),
    ],
)
def test_bad_usage_is_refused(run, line, message):
    assert_refused(run(line), message)


COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "devices"])
def test_an_option_that_takes_one_value_refuses_two(run, name):
    options = [each for each in COMMANDS[name].params if each.param_type_name == "option"]
    singles = [each.opts for each in options if not each.multiple and not each.is_flag]
    assert singles
    for spellings in singles:
        outcome = run(f"{name} {spellings[0]}=1 {spellings[-1]} 2")
        assert_refused(outcome, f"{spellings[0]} takes one value, but got '1' and '2'")


def test_saying_the_same_twice_is_harmless(run):
    assert run(f"{MATMUL} --device cpu --json --device=cpu --json").status == 0


@pytest.mark.parametrize(
    "line",
    [
        "layout v_mfma_f32_16x16x4_f32 -o x.png",
        "layout v_mfma_f32_16x16x4_f32 --svg x.PDF",
        "matmul a.npy b.npy -o x.csv",
        "matmul a.npy b.npy -o d.npy -o x.npz --epilogue acc,-acc",
        "tune --export x.yaml",
        "bench --trace x.json.gz",
        "ladder --trace x.svg",
        "ladder --plot x.html",
    ],
)
def test_no_file_is_written_under_the_extension_of_another_format(run, line):
    (name,) = (word for word in line.split() if word.startswith("x."))
    assert_refused(run(line), name)
    assert not Path(name).exists()


@pytest.mark.parametrize("name", ["d", "d.out", "D.NPY"])
def test_an_extension_that_promises_no_other_format_will_do(run, name):
    assert run(f"matmul a.npy b.npy -o {name}").status == 0
    assert_equal(np.load(name), product(A, B))


def test_version_and_help(run):
    assert run("--version") == (0, f"tilewright {tw.__version__}\n", "")
    for name in ("", *COMMANDS):
        short = run(f"{name} -h")
        assert short == run(f"{name} --help") and short.status == 0 and f"Usage: tilewright {name}" in short.output


@pytest.mark.parametrize("line", ["frobnicate", "matmul a.npy b.npy", "devices --fast"])
def test_a_malformed_command_gives_no_traceback(run, line):
    status, _, errors = run(line)
    assert status == 2 and "Error" in errors and "Traceback" not in errors


@pytest.mark.parametrize("text", ["acc + 9**9**9", "acc + (2 * 5)**(99999 * 99999)", "acc + abs(9)**abs(9**9)"])
def test_a_huge_power_is_refused_and_not_computed(run, text):
    assert_refused(run(f"{MATMUL} --epilogue", text), "constants cannot be computed")


def test_text_is_never_evaluated(run):
    assert_refused(run(f"{MATMUL} --epilogue", "acc + open('d.npy', 'w').write('')"), "is not allowed")
