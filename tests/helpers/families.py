"""The schedules to try on a product, so that a test covers every family of kernels."""

from kernels import tiny_hopper

from tilewright.api.call import Call
from tilewright.api.request import make_request
from tilewright.cli.options import is_software
from tilewright.planner import choose
from tilewright.runtimes.registry import get_device
from tilewright.schedules import Simt
from tilewright.schedules.batched.schedule import Batched
from tilewright.schedules.cpu.packed import Packed
from tilewright.schedules.cpu.tiny import Tiny
from tilewright.schedules.cpu.vecdot import Vecdot
from tilewright.schedules.split_k import SplitK

UNEVEN_SIMT = Simt(tile_m=12, tile_n=40, tile_k=8, thread_m=3, thread_n=4, buffering="double", unroll=2)


def ranking(a, b, device):
    call = Call(make_request(a, b, device=device), None)
    template, m = call.template(call.staged())
    return list(template.planner.range_of(m).choice.costs)


def families(a, b, device):
    """Each that can run this product; on the emulator, only those of the matrix cores if there are any."""
    names = sorted({schedule.innermost.family for schedule in ranking(a, b, device)})
    if device is tiny_hopper():
        names = [name for name in names if name in ("hopper", "mma")] or [None]
    if "map" in names:  # With an empty K the planner takes none of them, but the general ones can be asked for.
        general = (each for each in choose.families(get_device(device).target) if each not in (Tiny, Vecdot, Batched))
        names = [None, *(family.family for family in general)]
    for name in names:
        print(name)  # So that a failure shows which it was.
        yield name


def affordable(a, b, device):
    """The planner's choice, and on real hardware each family too."""
    return [None] if is_software(get_device(device)) else [None, *families(a, b, device)]


def split_k(device):
    return SplitK(Packed(6, 2, 256), 4) if device == "cpu" else SplitK(UNEVEN_SIMT, 16)
