"""The families that each kind of GPU has. A process that uses only the CPU never imports them."""

from typing import Any

from tilewright.compiler.target import GpuTarget
from tilewright.gemm.problem import Problem
from tilewright.schedules.base import Schedule
from tilewright.schedules.batched.schedule import Batched
from tilewright.schedules.hopper import costs as hopper
from tilewright.schedules.hopper.quantised import QuantisedHopper
from tilewright.schedules.hopper.schedule import Hopper
from tilewright.schedules.mma import schedule as mma
from tilewright.schedules.mma.quantised.schedule import QuantisedMma
from tilewright.schedules.mma.schedule import Mma
from tilewright.schedules.portable import costs
from tilewright.schedules.portable.direct import Direct
from tilewright.schedules.portable.simt import LOCAL64, Simt
from tilewright.schedules.portable.skinny import Skinny

PRESETS: dict[str, Schedule[Any]] = {"local64": LOCAL64}


def families(target: GpuTarget) -> tuple[type[Schedule[Any]], ...]:
    portable = (Simt, Skinny, Batched, Direct)
    return {"cuda": (Hopper, Mma, *portable), "webgpu": portable}.get(target.api, (Mma, *portable))


def quantised_families(target: GpuTarget) -> tuple[type[Schedule[Any]], ...]:
    portable = (Simt, Skinny)
    return (QuantisedHopper, QuantisedMma, *portable) if target.api == "cuda" else portable


def peaks(problem: Problem, target: GpuTarget) -> tuple[float, float]:
    """Nominal multiply-adds a second for a dense problem, and bytes a second."""
    return max(units.peak_rate(problem, target) for units in (hopper, mma, costs)), costs.bandwidth(target)
