"""What the tests of kernels share: emulated devices of their own, and ways to run and to alter IR."""

import functools
from dataclasses import replace

import numpy as np

import tilewright as tw
from tilewright.api.call import Call
from tilewright.api.lowering import lower
from tilewright.api.request import make_request
from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.program import Launch, Program, Slot
from tilewright.compiler.target import FLAGSHIPS
from tilewright.gemm.operand import Role
from tilewright.planner.choose import choose
from tilewright.planner.pieces import Programs
from tilewright.runtimes.cpu.device import CpuDevice
from tilewright.runtimes.cpu.host import host_target
from tilewright.runtimes.emulated import EmulatedDevice
from tilewright.runtimes.registry import get_device
from tilewright.schedules.hopper.schedule import Hopper

HOPPER_KINDS = {
    "deferred, multicast": Hopper(128, 192, cluster_m=2, deferred=True),
    "odd width": Hopper(128, 200, cluster_n=2, deferred=True),
    "pingpong": Hopper(128, 160, pingpong=True),
    "three consumers": Hopper(192, 128, 3, store_slots=1),
    "one consumer": Hopper(64, 96, 1, prefetch_steps=4),
    "multicast both ways": Hopper(64, 72, 1, cluster_m=2, cluster_n=2, swapped=True, stages_columns=True),
    "cluster split-K": Hopper(128, 64, cluster_k=2),
    "split-K in the ring's memory, multicast": Hopper(128, 96, cluster_n=2, cluster_k=2),
    "stored by columns": Hopper(128, 88, pingpong=True, swapped=True, stages_columns=True),
    "swapped": Hopper(64, 24, 1, cluster_k=2, blocks_per_sm=2, swapped=True, prefetch_steps=4),
}
"""Between them, every piece of the Hopper kernel."""


def opencl_target(arch):
    """That card, as its OpenCL driver describes it."""
    card = FLAGSHIPS[arch]
    shared = min(card.shared_bytes, 48 << 10 if card.api == "cuda" else 64 << 10)
    changes = {"capability": 0, "has_f16": False, "native_floats": card.native_floats[:1], "reach_bytes": 2**31}
    return replace(card, api="opencl", shared_bytes=shared, **changes)


class Altered(EmulatedDevice):
    """An emulator that passes each kernel through `alter` before it runs it."""

    def __init__(self, target, alter=lambda kernel: kernel):
        super().__init__(target, "emulator:altered")
        self.alter = alter

    def command(self, compiled, launch, arguments):
        return super().command(self.alter(compiled), launch, arguments)


@functools.cache
def tiny_hopper():
    """With two SMs, each persistent block gets several tiles of a small product."""
    return Altered(replace(FLAGSHIPS["sm_90"], num_sms=2))


def rewritten(kernel, change):
    """`change` gives each statement's replacement, or None to delete it."""

    def block(statements):
        return tuple(nested(new) for each in statements if (new := change(each)) is not None)

    def nested(statement):
        if isinstance(statement, ir.For):
            return replace(statement, body=block(statement.body))
        if isinstance(statement, ir.If):
            return replace(statement, then=block(statement.then), otherwise=block(statement.otherwise))
        if isinstance(statement, ir.Roles):
            return replace(statement, roles=tuple(replace(role, body=block(role.body)) for role in statement.roles))
        return statement

    return replace(kernel, body=block(kernel.body))


def run(w, blocks=1, device="emulator:sm_90", **arrays):
    """Launches what the writer holds, and gives the arrays as they are afterwards."""
    device = get_device(device)
    there = {name: tw.to_device(array, device) for name, array in arrays.items()}
    slots = {name: Slot(name, reach=(0, array.nbytes)) for name, array in arrays.items()}
    program = Program(tuple(there), (Launch(w.finish("kernel", "A test."), blocks, slots),))
    device.load(program)(tuple(each._memory.address for each in there.values()), 0)()
    return {name: each.numpy() for name, each in there.items()}


def candidates(family, a, b, device, **same):
    costs = tw.plan(a, b, device=device, schedule=family, **same)._plan.planned.choice.costs
    return [schedule for schedule in costs if schedule.family == family]


def program_for(work, target, wanted=None):
    return Programs(choose(work, target, wanted).schedule, work.oriented, target, work.m, work.m).at(work.m)


def problem(dtype, layout="nt", ragged=0, batch=(), operands=(), gated=False, m=256, n=512, **same):
    """A product with no data, for compiling its kernels."""
    m, n, k = m + ragged, n + ragged, 512 + ragged

    def operand(shape, order):
        return np.empty(batch + shape, dtype) if order == "n" else np.empty(batch + shape[::-1], dtype).mT

    a, b = operand((m, k), layout[0]), operand((k, n), layout[1])
    shapes = {"row": (n,), "column": (m, 1), "matrix": (m, n)}
    same |= {"up": b, "activation": tw.silu} if gated else {}
    request = make_request(a, b, operands=[np.empty(shapes[each], dtype) for each in operands], **same)
    call = Call(request, None)
    return lower(
        call.resolved,
        request.roles + (Role.OUTPUT,) * len(call.resolved.dtypes),
        call.staged(),
        [16] * len(call.staged()),
    )


def copier(dtype="f32", threads=8, lanes=1):
    w = tw.KernelWriter("copy", threads)
    x, y, index = w.input("x", dtype), w.output("y", dtype), (w.block_id * threads + w.thread_id) * lanes
    w.store(y, index, w.load(x, index, lanes) * w.scalar("scale", dtype))
    return w.finish()


def with_threads(threads):
    return CpuDevice(replace(host_target(), threads=threads))
