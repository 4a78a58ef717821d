"""The kernels that an Arm host would choose, compiled for it and run by QEMU."""

import mmap
import subprocess
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from exports import CODES, STRICT, Export, find, tool
from quantised import random_packed
from support import BF16, F16, F32, F64, I8, I32, U8, check_product, launches, normal, operand_pair, product

import tilewright as tw
from tilewright.compiler.printers.llvm import print_llvm
from tilewright.compiler.program import Slot
from tilewright.export.cpu import _object_file
from tilewright.export.processors import Processor, processor_for
from tilewright.export.targets import named_target
from tilewright.runtimes.base import Allocation, Device, in_sequence
from tilewright.runtimes.cpu.device import CpuDevice
from tilewright.runtimes.cpu.pool import pool_source

TRIPLE = "aarch64-unknown-linux-gnu"
BASE, MEMORY_BYTES, JOB_BYTES = 1 << 32, 1 << 28, 4096
OLDEST, NEWEST = "cortex-a53", "max"
"""QEMU's processors, without and with dot products."""


def compile_freestanding(name, *options, cwd):
    alone = ("-ffreestanding", "-nostdlibinc", "-mno-outline-atomics")
    tool(
        "clang-19",
        f"--target={TRIPLE}",
        "-O1",
        *alone,
        *STRICT,
        *options,
        "-c",
        Path(__file__).with_name(name),
        cwd=cwd,
    )


class Arm(Device):
    """Its memory is a file, which each launch maps in a process of its own."""

    def __init__(self, folder, baseline, processor):
        self.name, self.description, self.target = f"{baseline} on {processor}", "QEMU", named_target(baseline)
        self._qemu, self._folder = [find("qemu-aarch64"), "-cpu", processor], folder
        self._executable, self._used = cache(self._link), JOB_BYTES
        with (folder / "memory").open("w+b") as file:
            file.truncate(MEMORY_BYTES)
            self._memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
        compile_freestanding("arm_runner.c", f"-DBASE={BASE}", f"-DMEMORY_BYTES={MEMORY_BYTES}", cwd=folder)

    def source(self, kernel):
        return print_llvm(kernel)

    def _link(self, kernel):
        """With no library, so a call that LLVM makes into one is an error."""
        processor = processor_for(self.target, [kernel])._replace(triple=TRIPLE)
        (self._folder / "kernel.o").write_bytes(_object_file([self.source(kernel)], processor))
        path = self._folder / f"{kernel.name}_{id(kernel)}"
        tool("ld.lld-19", "arm_runner.o", "kernel.o", f"--defsym=kernel={kernel.name}", "-o", path, cwd=self._folder)
        return path

    def load(self, program):
        return in_sequence([partial(self._bind, program, launch) for launch in program.launches])

    def _bind(self, program, launch, words, stream, size=0):
        launch = launch.at(size)
        job = [launch.blocks, self.allocate(launch.kernel.shared_bytes, stream).address]
        for argument in (launch.arguments[each.name] for each in launch.kernel.parameters):
            job.append(words[program.position(argument)] + argument.offset if type(argument) is Slot else argument)
        return partial(self._launch, self._executable(launch.kernel), np.array([word % 2**64 for word in job], "<u8"))

    def _launch(self, executable, job):
        self.upload(BASE, job, 0)
        with (self._folder / "memory").open("r+b") as file:
            subprocess.run([*self._qemu, executable], stdin=file, cwd=self._folder, timeout=60, check=True)

    def allocate(self, size, stream):
        start, self._used = self._used, self._used + -(-size // 64) * 64
        assert self._used <= MEMORY_BYTES
        return Allocation(BASE + start, None)

    def upload(self, address, source, stream):
        self._memory[address - BASE :][: source.nbytes] = source.reshape(-1).view(np.uint8)

    def download(self, target, address, stream):
        target.reshape(-1).view(np.uint8)[:] = self._memory[address - BASE :][: target.nbytes]

    def time(self, work):
        raise NotImplementedError

    def order(self, earlier, later):
        """Every launch has finished when it returns."""


@pytest.fixture
def arm(tmp_path):
    return Arm(tmp_path, "cpu:aarch64", OLDEST)


@pytest.fixture
def arm_with_dots(tmp_path):
    return Arm(tmp_path, "cpu:aarch64+dotprod", NEWEST)


# Each is ragged, and the first has several blocks of K.
SHAPES = {"packed": [(77, 83, 1100), (131, 70, 37)], "skinny": [(3, 70, 131), (4, 133, 18)]}
BY_ROWS, B_BY_COLUMNS = ("padded", "padded", "padded"), ("offset", "padded columns", "offset")


def any_bytes(shape, dtype, seed):
    """The whole range, so that signs matter."""
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8).view(dtype)


def check_family(device, family, a_type, b_type, layouts):
    for m, n, k in SHAPES[family]:
        if a_type.kind in "iu":
            a, b, dtype = any_bytes((m, k), a_type, 1), any_bytes((k, n), b_type, 2), I32
        else:
            a, b, dtype = *operand_pair(m, n, k, a_type), a_type
        check_product(a, b, device, layouts, dtype, schedule=family)


@pytest.mark.parametrize(
    ("family", "layouts"),
    [("packed", BY_ROWS), ("skinny", BY_ROWS), ("skinny", B_BY_COLUMNS)],
    ids=["packed", "skinny by rows", "skinny by columns"],
)
class TestEachMainLoop:
    @pytest.mark.parametrize("dtype", [F64, F32, F16, BF16, I8], ids=str)
    def test_without_extensions(self, family, layouts, dtype, arm):
        check_family(arm, family, dtype, dtype, layouts)

    def test_with_dot_products(self, family, layouts, arm_with_dots):
        check_family(arm_with_dots, family, I8, I8, layouts)


def test_packing_transposed_operands(arm):
    check_family(arm, "packed", F32, F32, ("columns", "columns", "rows"))


@pytest.mark.parametrize("layouts", [BY_ROWS, B_BY_COLUMNS], ids=["by rows", "by columns"])
def test_skinny_with_many_rows(layouts, arm):
    check_product(*operand_pair(23, 70, 1100), arm, layouts, schedule="skinny")


def test_dot_products_of_mixed_signs(arm_with_dots):
    check_family(arm_with_dots, "packed", I8, U8, B_BY_COLUMNS)


@pytest.mark.parametrize(("a_type", "b_type"), [(BF16, BF16), (I8, I8), (I8, U8)], ids=str)
def test_products_of_squares(a_type, b_type, tmp_path):
    check_family(Arm(tmp_path, "cpu:aarch64+i8mm+bf16", NEWEST), "packed", a_type, b_type, B_BY_COLUMNS)


def test_bfmmla_rounds_and_flushes_within_the_bounds(tmp_path):
    arm, a, b = (
        Arm(tmp_path, "cpu:aarch64+i8mm+bf16", NEWEST),
        abs(normal((12, 600), BF16)),
        abs(normal((600, 16), BF16)),
    )
    a[0], b[:, 0] = 2.0**-130, 2.0**100
    result = tw.matmul(a, b, device=arm, schedule="packed", out_dtype="f32")
    assert result[0, 0] == 0
    report = tw.check(result, a, b, device=CpuDevice(arm.target), out_dtype="f32")
    assert report.ok, report


def test_dot_products_are_the_real_instruction(tmp_path):
    with pytest.raises(subprocess.CalledProcessError, match="SIGILL"):
        check_family(Arm(tmp_path, "cpu:aarch64+dotprod", OLDEST), "skinny", I8, I8, B_BY_COLUMNS)


def test_an_epilogue_on_a_batch(arm):
    a, b, c = normal((2, 70, 50), F16), normal((2, 50, 75), F16), normal((70, 75), BF16)
    same = {"c": c, "beta": 0.5, "epilogue": lambda x, bias: tw.gelu(x * 0.25 + bias), "operands": (normal(75),)}
    report = tw.check(tw.matmul(a, b, device=arm, **same), a, b, **same)
    assert report.ok, report


@pytest.mark.parametrize(
    ("kind", "precision"), [("Q4_K", "int8"), ("uint8", "int8"), ("IQ4_XS", "int8"), ("nf4", "full"), ("fp8", "full")]
)
def test_quantised_weights(kind, precision, arm_with_dots):
    x, w = normal((3, 300)), random_packed(kind, (40, 300))
    report = tw.check(tw.matmul(x, w.T, precision=precision, device=arm_with_dots), x, w.T, precision=precision)
    assert report.ok, report


def test_reductions(arm):
    a, b = operand_pair(21, 75, 70)

    def epilogue(acc):
        return *tw.topk(acc, 3), acc.sum(0)

    for found, wanted in zip(tw.matmul(a, b, epilogue=epilogue, device=arm), epilogue(a @ b), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_split_k(arm):
    a, b = operand_pair(2, 17, 100_003)
    assert len(launches(tw.plan(a, b, device=arm))) > 1
    check_product(a, b, arm)


@pytest.mark.parametrize(("extensions", "lacking"), [("dotprod", OLDEST), ("i8mm+bf16", "neoverse-n1")])
def test_an_export_runs_only_where_its_instructions_are(extensions, lacking, tmp_path):
    a, b = any_bytes((3, 37), I8, 1), any_bytes((21, 37), I8, 2).T
    Export(tmp_path, a, b, target=f"cpu:aarch64+{extensions}", schedule="packed")
    (tmp_path / "sys").mkdir()
    auxv = "#define AT_HWCAP 16\n#define AT_HWCAP2 26\nunsigned long getauxval(int);\n"
    headers = {"math.h": "", "string.h": "", "sys/auxv.h": auxv}
    for name, text in headers.items():  # As much of a C library as the wrapper uses.
        (tmp_path / name).write_text(text)
    arrays = {"A": a, "B": b.T, "PRODUCT": product(a, b)}
    settings = [f"-D{name}={','.join(map(str, array.flat))}" for name, array in arrays.items()]
    compile_freestanding("arm_export.c", "-I.", *settings, cwd=tmp_path)
    tool("ld.lld-19", "arm_export.o", "matmul.o", "-o", "main", cwd=tmp_path)
    statuses = [subprocess.call([find("qemu-aarch64"), "-cpu", each, tmp_path / "main"]) for each in (NEWEST, lacking)]
    assert statuses == [CODES.index("OK"), CODES.index("UNSUPPORTED_DEVICE")]


def test_the_thread_pool_compiles(tmp_path):
    (tmp_path / "pool.o").write_bytes(_object_file([pool_source("aarch64")], Processor(TRIPLE, "generic", ())))
    assert "isb" in tool("llvm-objdump-19", "-d", "pool.o", cwd=tmp_path)
    # A process need not have the compiler's helpers, such as those for atomics.
    assert " __" not in tool("llvm-nm-19", "--undefined-only", "pool.o", cwd=tmp_path)
