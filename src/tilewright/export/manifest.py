"""Describes an export as plain data. docs/export.md gives the format; the wrappers are made from it."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import U32, DType
from tilewright.compiler.printers.languages import print_in
from tilewright.compiler.program import Launch, LaunchArgument, Program, Slot, TensorShape
from tilewright.compiler.sizes import any_size, evaluate
from tilewright.compiler.target import CpuTarget, GpuTarget, Target
from tilewright.export.names import is_usable, parameter_name
from tilewright.export.piecewise import fit_tree
from tilewright.export.product import Product
from tilewright.export.user_kernel import FLAT_GRID, UserKernel
from tilewright.gemm.operand import VECTOR_BYTES, Role
from tilewright.gemm.problem import accumulator_type

FORMAT, VERSION = "tilewright-export", 1
VERSION_WITH_WEIGHTS = 2
"""A reader of version 1 would take packed words for a strided matrix, so it must refuse these."""
VERSION_WITH_REDUCTIONS = 3
"""An earlier reader would take a reduced result for a whole matrix."""
VERSION_OF_USER_KERNELS, VERSION_OF_BUNDLES = 4, 5
VERSION_WITH_GROUPS = 6
"""An earlier reader would take the groups for a batch, alone or in a bundle."""

Json: TypeAlias = dict[str, Any]
Source: TypeAlias = Product | UserKernel


class Entry(NamedTuple):
    """One thing that an export's user can call."""

    prefix: str
    """Of its own symbols and files."""
    source: Source
    manifest: Json
    """Its part. Outside a bundle, that is the whole."""


class Contents(NamedTuple):
    """What each language's writer starts from."""

    name: str
    target: Target
    manifest: Json
    entries: list[Entry]
    kernels: list[ir.Kernel]
    """As in the manifest, and renamed so that no two exports share a symbol."""
    weights: dict[str, bytes]
    """By file."""

    @property
    def is_bundle(self) -> bool:
        return "entries" in self.manifest


class Written(NamedTuple):
    """What it adds."""

    files: Mapping[str, str | bytes]
    sources: list[str]
    """The file that holds each kernel."""
    needs: Json
    usage: str
    """For the README."""


def is_written(manifest: Json) -> bool:
    """Whether an entry is a written kernel, and not a product."""
    return "max_blocks" in manifest


def shown_name(array: Json) -> str:
    """The user's own name for it, if that can be used."""
    return str(array.get("alias", array["name"]))


def describe(sources: Mapping[str, Source] | Source, name: str) -> Contents:
    named = sources if isinstance(sources, Mapping) else {name: sources}
    is_bundle = named is sources
    # The entries' targets differ at most in whether they use an OpenCL device's matrix cores.
    target = max((each.target for each in named.values()), key=lambda each: getattr(each, "matrix_cores", ""))
    api = "cpu" if isinstance(target, CpuTarget) else target.api
    store, entries = _Store(name, {"cpu": "llvm", "webgpu": "wgsl"}.get(api, api)), []
    for own, source in named.items():
        prefix = f"{name}_{own}" if is_bundle else name
        part = _product(source, prefix, store) if isinstance(source, Product) else _user_kernel(source, store)
        entries.append(Entry(prefix, source, {"name": own} | part))
    version = VERSION_OF_BUNDLES if is_bundle else _version(entries[0].source)
    version = VERSION_WITH_GROUPS if any("groups_cut" in each.manifest for each in entries) else version
    manifest = {
        "format": FORMAT,
        "version": version,
        "name": name,
        "target": api,
        **({"entries": [each.manifest for each in entries]} if is_bundle else entries[0].manifest),
        "workspace": {"bytes": store.workspace_bytes, "alignment": 1 if api == "cpu" else VECTOR_BYTES},
        "kernels": [_kernel(kernel) for kernel in store.kernels],
    }
    if not is_bundle:
        entries = [entries[0]._replace(manifest=manifest)]
    return Contents(name, target, manifest, entries, store.kernels, {file: x for x, file in store.files.items()})


class _Store:
    """What an export's entries share. Each distinct kernel, and each distinct matrix of weights, is kept once."""

    def __init__(self, name: str, language: str) -> None:
        self.name, self.workspace_bytes = name, 0
        self.kernels: list[ir.Kernel] = []
        self.files: dict[bytes, str] = {}
        self._originals: list[ir.Kernel] = []
        self._text = cache(lambda kernel: print_in(language, kernel))

    def number(self, kernel: ir.Kernel) -> int:
        for number, other in enumerate(self._originals):
            if kernel is other or (_kernel(kernel) == _kernel(other) and self._text(kernel) == self._text(other)):
                return number
        self._originals.append(kernel)
        self.kernels.append(replace(kernel, name=f"{self.name}_{len(self.kernels)}_{kernel.name}"))
        return len(self.kernels) - 1


def _version(source: Source) -> int:
    if isinstance(source, UserKernel):
        return VERSION_OF_USER_KERNELS
    return VERSION_WITH_REDUCTIONS if source.problem.reduced else VERSION_WITH_WEIGHTS if source.weights else VERSION


def _product(product: Product, prefix: str, store: _Store) -> Json:
    problem, programs = product.problem, product.programs
    kernels = dict.fromkeys(launch.kernel for program in reversed(programs.values()) for launch in program.launches)
    numbers = {kernel: store.number(kernel) for kernel in kernels}
    ms = range(next(iter(programs)).start, problem.m + 1)
    # Only a target with f16 arithmetic may take up the permission to accumulate in f16.
    has_f16 = isinstance(product.target, GpuTarget) and product.target.has_f16
    workspace_bytes = max(evaluate(program.workspace_bytes, m) for own, program in programs.items() for m in own)
    store.workspace_bytes = max(store.workspace_bytes, workspace_bytes)
    arrays = _arrays(product, prefix, ms, store)
    shown = {each["name"]: shown_name(each) for each in arrays}
    return {
        "computes": [re.sub(r"\w+", lambda word: shown.get(word[0], word[0]), each) for each in problem.formulas()],
        "sums": (problem.acc if has_f16 else accumulator_type(problem.acc)).name,
        "precision": problem.precision,
        "shape": {"batch": [*problem.batch], "min_m": ms.start, "m": problem.m, "n": problem.n, "k": problem.k},
        **({"groups_cut": problem.grouped_axis} if problem.groups else {}),
        "arrays": arrays,
        "scalars": [_scalar(number, problem.epilogue.scalars[number], x) for number, x in product.scalars.items()],
        **_programs(programs, numbers, product.api == "cpu"),
    }


def _user_kernel(source: UserKernel, store: _Store) -> Json:
    used = [each.name for each in source.kernel.parameters]
    arguments: Json = {name: {"blocks": axis} for axis, name in enumerate(FLAT_GRID)}
    arrays, scalars = [], []
    for place, (own, parameter) in enumerate(source.parameters.items()):
        name = parameter_name(own, place, store.name)
        if isinstance(parameter, ir.Var):
            needs = {"multiple_of": source.multiples.get(own, 1), "minimum": source.minimums.get(own)}
            scalars.append({"name": name, "dtype": parameter.type.dtype.name} | needs)
            arguments[parameter.name] = {"scalar": name}
        else:
            access = "none" if parameter.name not in used else "write" if parameter.writable else "read"
            alignment = parameter.dtype.size if source.target.masks_lanes else source.widest_accesses[own]
            arrays.append({"name": name, "dtype": parameter.dtype.name, "access": access, "alignment": alignment})
            arguments[parameter.name] = {"array": name, "offset": 0}
    launch = {"kernel": store.number(source.kernel), "arguments": {name: arguments[name] for name in used}}
    return {"max_blocks": source.max_blocks, "arrays": arrays, "scalars": scalars, "program": 0, "programs": [[launch]]}


def _arrays(product: Product, prefix: str, ms: range, store: _Store) -> list[Json]:
    problem = product.problem
    read = [problem.epilogue_operands[number] for number in problem.epilogue.formula.leaves("array").values()]
    origins = dict(zip(problem.epilogue_operands, product.origins, strict=True))
    for_any_m = problem.with_rows(any_size(2, problem.m + 2)) if len(ms) > 1 else problem
    on_cpu, in_place = product.api == "cpu", product.api != "webgpu"

    arrays = []
    for operand, varying in zip(problem.supplied, for_any_m.supplied, strict=True):
        is_output = operand.role.is_result
        used = problem.k > 0 if operand.role.is_multiplied else operand.role is not Role.EPILOGUE or operand in read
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
            file = store.files.setdefault(weights.words.tobytes(), f"{prefix}_{operand.name}.bin")
            array |= {"dtype": U32.name, "bytes": weights.words.nbytes, "weights": weights.describe(file)}
        if operand.gather:
            array["gathered_from"] = operand.gather.extent
        if operand in origins:
            array["origin"] = origins[operand]
            alias = product.aliases.get(origins[operand], "")
            if is_usable(alias, store.name, [each.name for each in problem.arrays]):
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
