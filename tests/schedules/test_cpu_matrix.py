"""The CPUs' matrix instructions. Those that the host lacks run spelt out, and are compiled as they are."""

import re
from dataclasses import replace

import llvmlite.binding as llvm
import numpy as np
import pytest
from support import (
    BF16,
    F32,
    I8,
    I32,
    U8,
    assert_equal,
    check_product,
    every_value,
    integers,
    normal,
    operand_pair,
    output_of,
    product,
    start_python,
)

import tilewright as tw
from tilewright.export.processors import BASELINES
from tilewright.runtimes.cpu import device as cpu
from tilewright.runtimes.cpu.host import host_target
from tilewright.runtimes.cpu.jit import optimise, target_machine
from tilewright.schedules.cpu.amx import Amx
from tilewright.schedules.cpu.packed import Packed
from tilewright.schedules.cpu.skinny import Skinny

AMX, DOTS, ARM = (
    cpu.CpuDevice(replace(BASELINES[name], threads=2))
    for name in ("x86-64-v4+amx", "x86-64-v4+bf16", "aarch64+i8mm+bf16")
)
SMALL = Packed(4, 2, 16)
"""Quick to compile, and with several blocks in a short K."""
SWAPPED, IN_PLACE = Amx(swapped=True, copies_b=True, block_k=32), Amx(swapped=True, copies_b=False, block_k=32)
UNSWAPPED, ON_PANELS = Amx(swapped=False, copies_b=True, block_k=32), Amx(swapped=False, copies_b=False, block_k=32)
RAGGED = [(2, 5, 3), (17, 37, 67), (70, 101, 201), (64, 64, 128)]


def operands(m, n, k, a_type, b_type):
    """Bytes take their whole range, so that signs matter."""
    if a_type == BF16:
        return integers((m, k), BF16, 1), integers((k, n), b_type, 2)
    random = np.random.default_rng(k)
    return random.integers(0, 256, (m, k), U8).view(a_type), random.integers(0, 256, (k, n), U8).view(b_type)


def names(each):
    return each.target.name if isinstance(each, cpu.CpuDevice) else str(each)


@pytest.mark.parametrize(
    ("device", "schedule", "a_type", "b_type", "layouts"),
    [
        (AMX, SWAPPED, BF16, BF16, ("rows", "columns")),
        (AMX, SWAPPED, U8, I8, ("columns", "columns")),
        (AMX, SWAPPED, BF16, I8, ("rows", "columns")),
        (AMX, UNSWAPPED, BF16, BF16, ("columns", "rows")),
        (AMX, replace(UNSWAPPED, prefetches_tiles=False), U8, I8, ("rows", "rows")),
        (AMX, ON_PANELS, U8, U8, ("rows", "rows")),
        (DOTS, SMALL, BF16, BF16, ("rows", "rows")),
        (DOTS, Skinny(1), BF16, BF16, ("rows", "columns")),
        (ARM, SMALL, BF16, BF16, ("rows", "columns")),
        (ARM, SMALL, I8, U8, ("rows", "rows")),
        (ARM, replace(SMALL, b_in_place=True), U8, I8, ("rows", "rows")),
    ],
    ids=names,
)
def test_both_sides_of_every_edge(device, schedule, a_type, b_type, layouts):
    for sizes in RAGGED:
        dtype = BF16 if a_type == BF16 else I32
        check_product(*operands(*sizes, a_type, b_type), device, (*layouts, "rows"), dtype, schedule=schedule)


@pytest.mark.parametrize("dtype", [BF16, I8], ids=str)
def test_weights_are_read_in_place_only_as_whole_tiles(dtype):
    options = {"layouts": ("rows", "columns", "rows"), "dtype": F32 if dtype == BF16 else I32, "schedule": IN_PLACE}
    for sizes in [(3, 16, 64), (49, 112, 320)]:
        check_product(*operands(*sizes, dtype, dtype), AMX, **options)
    for sizes in [(3, 17, 64), (3, 16, 65)]:
        with pytest.raises(ValueError, match="only whole tiles"):
            check_product(*operands(*sizes, dtype, dtype), AMX, **options)


@pytest.mark.parametrize("prepare", [np.asarray, tw.pack], ids=["in place", "packed"])
def test_a_gated_batch_with_an_epilogue(prepare):
    x, gate, up = normal((2, 37, 96), BF16), *(prepare(normal((2, 80, 96), BF16, seed)) for seed in (1, 2))
    gate, up = (each.T if isinstance(each, tw.Packed) else each.mT for each in (gate, up))
    same = {"c": normal((37, 80)), "device": AMX}
    result = tw.gated_matmul(x, gate, up, tw.silu, schedule="amx", **same)
    report = tw.check(result, x, gate, up=up, activation=tw.silu, **same)
    assert report.ok, report


@pytest.mark.parametrize(("device", "schedule"), [(AMX, SWAPPED), (DOTS, Skinny(1)), (ARM, SMALL)], ids=names)
def test_subnormals_are_flushed_and_only_those_devices_may(device, schedule):
    a = np.array([[2.0**-130, 0], [2.0**-70, 2.0**-70]], BF16)
    b = np.array([[2.0**100, 1], [2.0**-60, 2.0**-60], [np.inf, 1]], BF16).T
    result = tw.matmul(a, b, device=device, schedule=schedule)
    assert_equal(result, np.array([[0, 0, np.nan], [2.0**30, 0, np.inf]], BF16))
    assert tw.check(result, a, b, device=device).ok
    without = cpu.CpuDevice(replace(device.target, extensions=frozenset()))
    assert not tw.check(result, a, b, device=without).ok
    result[0, 0] = 2.0**-28
    assert not tw.check(result, a, b, device=device).ok


def test_rounding_to_bf16_keeps_subnormals():
    every = every_value(BF16).view(np.uint16).astype(np.uint32)[:, None] << 16
    values = (every + np.array([0, 0x7FFF, 0x8000, 0x8001], np.uint32)).view(F32).reshape(-1, 64)
    zeros = np.zeros((len(values), 1), F32), np.zeros((1, 64), F32)
    options = {"epilogue": lambda acc, x: x, "operands": (values,), "out_dtype": "bf16", "schedule": SMALL}
    assert "is_flushed" in tw.plan(*zeros, device=DOTS, **options).source
    with np.errstate(all="ignore"):
        assert_equal(tw.matmul(*zeros, device=DOTS, **options), values.astype(BF16))


def test_a_process_that_is_refused_amx_uses_its_vectors(monkeypatch):
    device = cpu.CpuDevice(replace(host_target(), extensions=AMX.target.extensions - {"avx512bf16"}))
    monkeypatch.setattr(device, "_variants", (cpu.POOLED_LLVM,))  # As if the host had the tiles.
    monkeypatch.setattr(cpu, "request_amx", lambda: False)
    a, b = operand_pair(128, 128, 256, BF16)
    plan = tw.plan(a, b, device=device)
    assert "does not let this process use AMX" in plan.explain()
    assert_equal(plan(a, b), product(a, b).astype(BF16))
    with pytest.raises(tw.UnavailableError, match="does not let this process use AMX"):
        tw.matmul(a, b, device=device, schedule="amx")


@pytest.mark.skipif("amx-bf16" not in host_target().extensions, reason="needs AMX")
def test_linux_refuses_amx_to_a_process_with_a_small_signal_stack():
    script = """
        import ctypes, tilewright as tw
        from support import BF16, operand_pair
        stack = ctypes.create_string_buffer(4096)
        assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, 4096), None) == 0
        a, b = operand_pair(128, 128, 256, BF16)
        assert tw.check(tw.matmul(a, b), a, b).ok
        print(tw.plan(a, b).explain())
    """
    assert "does not let this process use AMX" in output_of(start_python(script))


@pytest.mark.parametrize(
    ("device", "processor", "schedule", "dtype", "instruction", "count"),
    [
        (AMX, "x86_64 sapphirerapids", IN_PLACE, BF16, "tdpbf16ps", 4),
        (AMX, "x86_64 sapphirerapids", ON_PANELS, I8, "tdpbssd", 4),
        (DOTS, "x86_64 znver4", "packed", BF16, "vdpbf16ps", 24),
        (ARM, "aarch64 neoverse-v1", "packed", BF16, "bfmmla", 24),
        (ARM, "aarch64 neoverse-v1", "packed", I8, "smmla", 24),
    ],
    ids=names,
)
def test_the_main_loop_has_the_instruction_and_no_spill(
    device, processor, schedule, dtype, instruction, count, monkeypatch
):
    programs, device = [], cpu.CpuDevice(device.target)
    monkeypatch.setattr(device, "load", programs.append)
    tw.plan(integers((96, 256), dtype), integers((96, 256), dtype).T, device=device, schedule=schedule)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    architecture, model = processor.split()
    machine = target_machine(f"{architecture}-unknown-linux-gnu", model, "")
    code = machine.emit_assembly(optimise(cpu.print_llvm(programs[0].launches[-1].kernel), machine))
    main = max(re.split(r"^\.LBB\w+:", code, flags=re.MULTILINE), key=lambda block: block.split().count(instruction))
    assert main.split().count(instruction) >= count
    assert not re.search(r"[xyzt]mm.*\(%rsp|\(%rsp.*[xyzt]mm|\bq\d+, \[(sp|x29)", main)
