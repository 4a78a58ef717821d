"""Describes an export as plain data. docs/export.md gives the format; the wrappers are made from it."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import U32, DType
from tilewright.compiler.program import Launch, LaunchArgument, Program, Slot, TensorShape
from tilewright.compiler.sizes import any_size, evaluate
from tilewright.compiler.target import GpuTarget
from tilewright.export.names import is_usable
from tilewright.export.piecewise import fit_tree
from tilewright.export.product import Product
from tilewright.gemm.operand import VECTOR_BYTES
from tilewright.gemm.problem import accumulator_type

FORMAT, VERSION = "tilewright-export", 1
VERSION_WITH_WEIGHTS = 2
"""A reader of version 1 would take packed words for a strided matrix, so it must refuse these."""
VERSION_WITH_REDUCTIONS = 3
"""An earlier reader would take a reduced result for a whole matrix."""

Json: TypeAlias = dict[str, Any]


class Contents(NamedTuple):
    """What each language's writer starts from."""

    name: str
    product: Product
    manifest: Json
    kernels: list[ir.Kernel]
    """As in the manifest, and renamed so that no two exports share a symbol."""


class Written(NamedTuple):
    """What it adds."""

    files: Mapping[str, str | bytes]
    sources: list[str]
    """The file that holds each kernel."""
    needs: Json
    usage: str
    """For the README."""


def shown_name(array: Json) -> str:
    """The user's own name for it, if that can be used."""
    return str(array.get("alias", array["name"]))


def describe(product: Product, name: str, min_m: int | None, aliases: Mapping[str, str]) -> Contents:
    problem, programs = product.problem, product.programs(min_m)
    launches = [launch for program in reversed(programs.values()) for launch in program.launches]
    numbers = {kernel: number for number, kernel in enumerate(dict.fromkeys(each.kernel for each in launches))}
    kernels = [replace(kernel, name=f"{name}_{number}_{kernel.name}") for kernel, number in numbers.items()]
    on_cpu = product.api == "cpu"
    ms = range(next(iter(programs)).start, problem.m + 1)
    # Only a target with f16 arithmetic may take up the permission to accumulate in f16.
    has_f16 = isinstance(product.target, GpuTarget) and product.target.has_f16
    workspace_bytes = max(evaluate(program.workspace_bytes, m) for own, program in programs.items() for m in own)
    arrays = _arrays(product, name, ms, aliases)
    shown = {each["name"]: shown_name(each) for each in arrays}
    manifest = {
        "format": FORMAT,
        "version": VERSION_WITH_REDUCTIONS if problem.reduced else VERSION_WITH_WEIGHTS if product.weights else VERSION,
        "name": name,
        "target": product.api,
        "computes": [re.sub(r"\w+", lambda word: shown.get(word[0], word[0]), each) for each in problem.formulas()],
        "sums": (problem.acc if has_f16 else accumulator_type(problem.acc)).name,
        "precision": problem.precision,
        "shape": {"batch": [*problem.batch], "min_m": ms.start, "m": problem.m, "n": problem.n, "k": problem.k},
        "arrays": arrays,
        "scalars": [_scalar(number, problem.epilogue.scalars[number], x) for number, x in product.scalars.items()],
        "workspace": {"bytes": workspace_bytes, "alignment": 1 if on_cpu else VECTOR_BYTES},
        "kernels": [_kernel(kernel) for kernel in kernels],
        **_programs(programs, numbers, on_cpu),
    }
    return Contents(name, product, manifest, kernels)


def _arrays(product: Product, name: str, ms: range, aliases: Mapping[str, str]) -> list[Json]:
    problem = product.problem
    read = [problem.epilogue_operands[number] for number in problem.epilogue.formula.leaves("array").values()]
    origins = dict(zip(problem.epilogue_operands, product.origins, strict=True))
    for_any_m = problem.with_rows(any_size(2, problem.m + 2)) if len(ms) > 1 else problem
    on_cpu, in_place = product.api == "cpu", product.api != "webgpu"

    arrays = []
    for operand, varying in zip(problem.supplied, for_any_m.supplied, strict=True):
        is_output = operand.role.is_result
        used = problem.k > 0 if operand.role.is_multiplied else is_output or operand in read
        size = varying.reach(problem.batch)[1] if used else 0
        access = "read" if used else "none"
        array = {
            "name": operand.name,
            "dtype": operand.dtype.name,
            "access": "write" if is_output else access,
            "axes": [*operand.role.axes],
            "strides": [*operand.batch_strides, *operand.strides],
            "alignment": operand.dtype.size if on_cpu else max(operand.alignment, operand.dtype.size),
            "bytes": fit_tree({ms: size}),
        }
        if weights := product.weights.get(operand.name):
            del array["strides"]
            file = f"{name}_{operand.name}.bin"
            array |= {"dtype": U32.name, "bytes": weights.words.nbytes, "weights": weights.describe(file)}
        if operand in origins:
            array["origin"] = origins[operand]
            if is_usable(alias := aliases.get(origins[operand], ""), name, [each.name for each in problem.arrays]):
                array["alias"] = alias
        if reduced := operand.reduced:
            covered = {"batch": reduced.batch and bool(problem.batch), "m": reduced.rows, "n": reduced.columns}
            array |= {"reduces": [axis for axis in covered if covered[axis]], "ranks": reduced.ranks, "may_be": []}
        elif is_output:
            # Each element is read by the thread that then writes it.
            array["may_be"] = [each.name for each in read if in_place and each.layout == operand.layout]
        arrays.append(array)
    return arrays


def _scalar(number: int, dtype: DType, value: Any) -> Json:
    text = str(value)  # The fewest digits that give the same number of this type.
    plain = int(text) if dtype.is_integer else float(text)
    return {"name": f"scalar{number}", "dtype": dtype.name, "value": plain if math.isfinite(plain) else text}


def _kernel(kernel: ir.Kernel) -> Json:
    return {
        "name": kernel.name,
        "threads": kernel.threads,
        "cluster": kernel.cluster,
        "shared_bytes": kernel.shared_bytes,
        "starts_early": kernel.uses_pdl,
        "parameters": [{"name": each.name} | _parameter(each) for each in kernel.parameters],
    }


def _parameter(parameter: ir.Parameter) -> Json:
    match parameter:
        case ir.Var():
            return {"kind": "value", "dtype": parameter.type.dtype.name}
        case ir.Buffer():
            return {"kind": "array", "dtype": parameter.dtype.name, "written": parameter.writable}
        case ir.TensorMap():
            dtype = "tf32" if parameter.rounds_to_tf32 else parameter.dtype.name
            return {"kind": "tensor_map", "dtype": dtype, "box": [*parameter.box]}


def _programs(programs: Mapping[range, Program], numbers: Mapping[ir.Kernel, int], on_cpu: bool) -> Json:
    """Those that launch the same kernels on the same arrays become one, with functions of M for what differs."""
    alike: dict[tuple[Any, ...], dict[range, list[Json]]] = {}
    chosen = {}
    for ms, program in programs.items():
        launches = [_launch(each, numbers[each.kernel], on_cpu) for each in program.launches]
        key = tuple(
            (each["kernel"], *(given.get("array") for given in each["arguments"].values() if isinstance(given, dict)))
            for each in launches
        )
        alike.setdefault(key, {})[ms] = launches
        chosen[ms] = list(alike).index(key)
    return {"program": fit_tree(chosen), "programs": [fit_tree(each) for each in alike.values()]}


def _launch(launch: Launch, kernel: int, on_cpu: bool) -> Json:
    arguments = {each.name: _argument(each, launch.arguments[each.name]) for each in launch.kernel.parameters}
    spread = {"workers": launch.workers} if on_cpu else {"layers": launch.layers}
    return {"kernel": kernel, "blocks": launch.blocks, **spread, "arguments": arguments}


def _argument(parameter: ir.Parameter, argument: LaunchArgument) -> int | Json:
    match argument:
        case TensorShape(base, extents, strides):
            return _address(base) | {"extents": [*extents], "strides": [*strides]}
        case Slot():
            return {"scalar": argument.name} if isinstance(parameter, ir.Var) else _address(argument)
    return argument


def _address(slot: Slot) -> Json:
    return {"array": slot.name, "offset": slot.offset, "reach": [*slot.reach]}
