"""Draws a whole case from a seed, an index and what the device supports.

Compiling takes far longer than running. So a few consecutive cases draw all that a kernel is specialised on from one
`shared` stream, and from their `own` the sizes, strides and scalars.
"""

import contextlib
from math import isqrt, prod
from typing import Any, NamedTuple

import numpy as np

from tilewright.checking.answer import stage
from tilewright.checking.fuzz.case import Arithmetic, Budget, Case, Placed, Quantised, Sizes
from tilewright.checking.fuzz.groups import draw_grouping, in_groups
from tilewright.checking.fuzz.reductions import with_reductions
from tilewright.checking.fuzz.rng import Rng
from tilewright.checking.fuzz.weights import draw_quantised
from tilewright.compiler.ir.types import BF16, BOOL, DTYPES, E4M3, E5M2, F16, F32, I8, I32, I64, U8, U32, U64, DType
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.epilogue.expression import PRODUCT, parse
from tilewright.gemm.epilogue.operations import OPERATIONS
from tilewright.gemm.formats import compute_types
from tilewright.gemm.operand import VECTOR_BYTES
from tilewright.runtimes.base import Device

_CASES_ALIKE = 5
_CUTS = {"": 16, "m": 3, "k": 1}
"""The side that groups cut, if there are any."""
_VARIES_ALONG = {"row": "n", "column": "m", "single": "", "matrix": "mn", "mask": "mn"}


def draw_case(seed: int, index: int, device: Device) -> Case:
    shared, own = Rng(seed, "run", index // _CASES_ALIKE), Rng(seed, "case", index)
    arithmetic = _draw_arithmetic(shared.fork("arithmetic"), own, device)
    sizes = _draw_sizes(shared.fork("sizes"), own, arithmetic, device)
    grouping, budget = shared.fork("groups"), _budget(device)
    cut = grouping.weighted(_CUTS) if arithmetic.packed in ("", "b") else ""
    cut = "m" if cut and arithmetic.packed else cut  # Groups cannot cut a `tw.Packed`.
    gathers = bool(cut) and grouping.chance(0.4 if cut == "m" else 0.15)
    if cut:
        sizes = in_groups(own.fork("groups"), sizes, cut == "k", budget)
    is_gram = device.is_host and not cut and _may_be_gram(arithmetic) and shared.fork("gram").chance(0.3)
    if is_gram:
        sizes = sizes._replace(m=(side := min(sizes.m, sizes.n)), n=side)
    tidy, extents = shared.chance(0.45), {"m": sizes.m, "n": sizes.n, "k": sizes.k}

    # A side of 1 may be a vector's missing axis, if that operand has no batch.
    missing = "".join(side for side in "mn" if shared.chance(0.6) and extents[side] == 1)
    missing = "".join(side for side in missing if {"m": "a", "n": "b"}[side] not in arithmetic.packed)
    missing = missing[:1] if sizes.batch else missing
    owners = [shared.weighted({"ab": 2, "a": 1, "b": 1}) for _ in sizes.batch]
    owners = [{"m": "b", "n": "a"}.get(missing, owner) for owner in owners]
    if is_gram:
        missing, owners = "", ["ab"] * len(owners)
    if cut:
        missing, owners = "", ["b" * (cut == "m")]

    def array(name: str, dtype: DType, sides: str, along: list[bool], varies: str = "mnk") -> Placed:
        """`along` says which batch axes it has, and `varies` which of its `sides`. It is broadcast over the rest."""
        batch = [extent if has else 1 for extent, has in zip(sizes.batch, along, strict=True)]
        matrix = [extents[side] if side in varies else 1 for side in sides if side not in missing]
        shape = (*batch[along.index(True) :], *matrix) if any(along) else tuple(matrix)
        shape = shape[1:] if varies == "n" and not any(along) and "m" not in missing else shape
        return placed(name, dtype, shape)

    def placed(name: str, dtype: DType, shape: tuple[int, ...]) -> Placed:
        written = name.startswith("out") or (name == "c" and arithmetic.in_place)
        rng = shared.fork(name)
        return _place(rng, own, name, dtype, shape, tidy or rng.chance(0.35), written)

    def multiplicand(name: str, dtype: DType) -> Placed | Quantised:
        side = "a" if name == "a" else "b"
        dense = array(name, dtype, "mk" if side == "a" else "kn", [side in owner for owner in owners])
        if gathers and side == "a":
            dense = placed(name, dtype, (own.between(1, sizes.m + sizes.m // 2 + 1), sizes.k))
        if side not in arithmetic.packed:
            rng = shared.fork(f"packing of {side}")
            if is_gram or len(dense.shape) < (3 if cut else 2) or not rng.chance(0.12 if side == "b" else 0.03):
                return dense
            return dense._replace(packed_as="w.T" if rng.fork(name).chance(0.9) == (side == "b") else "w")
        # Usually a gate and an up have one format, and groups run along K.
        rng = shared.fork(f"format of {name if shared.chance(0.15) else side}")
        return draw_quantised(rng, name, dense.shape, is_transposed=rng.chance(0.9) == (side == "b"))

    names = ("a", "gate", "up") if arithmetic.activation else ("a", "b")
    multiplied = list(map(multiplicand, names, arithmetic.inputs))
    if is_gram and isinstance(a := multiplied[0], Placed):
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (a.shape, a.strides))
        multiplied[1] = a._replace(name="b", shape=shape, strides=strides)

    everywhere, operands = [cut != "m"] * len(owners), []
    for name, dtype in arithmetic.operands:
        if name == "c" and arithmetic.in_place:
            operands.append(array(name, dtype, "mn", everywhere))
        else:
            varies = _VARIES_ALONG[shared.weighted({"matrix": 4, "row": 1, "column": 1}) if name == "c" else name]
            is_huge = cut == "m" and varies == "mn" and prod(sizes.batch) * sizes.m * sizes.n > budget.array_bytes
            operands.append(array(name, dtype, "mn", [shared.chance(0.5) and not is_huge for _ in owners], varies))
    shape = (*sizes.batch * (cut != "m"), *(extents[side] for side in "mn" if side not in missing))
    rng = shared.fork("reductions")
    arithmetic, shapes = with_reductions(rng, arithmetic, shape, len(owners), device.target, may_reduce=not cut)
    outs = [placed(f"out{i}", dtype, shapes[i]) for i, dtype in enumerate(arithmetic.results)]
    if arithmetic.in_place:
        del outs[0]

    groups = None
    if cut:
        integer = I64 if device.target.has_i64 and grouping.chance(0.3) else I32
        lookups = placed("offsets", integer, sizes.batch), placed("rows", integer, (sizes.m,)) if gathers else None
        groups = draw_grouping(own.fork("ends"), sizes, cut == "k", *lookups, may_stray=not device.is_host)

    schedule_seed = shared.between(0, 2**32) if shared.chance(0.7) else None
    splits = own.between(2, 9) if shared.chance(0.15) else 1
    arrays = tuple(multiplied), tuple(operands), tuple(outs)
    return Case(seed, index, sizes, arithmetic, *arrays, schedule_seed, splits, is_gram, groups)


def _may_be_gram(arithmetic: Arithmetic) -> bool:
    return len(set(arithmetic.inputs)) == 1 and not (arithmetic.packed or arithmetic.activation or arithmetic.operands)


# ---- What it computes: its types, scalars and epilogue

_WEIGHTS = {"f32": 18, "bf16": 18, "f16": 12, "f64": 6, "i8": 8, "u8": 3, "e4m3": 5, "e5m2": 2, "bool": 0}
"""Any other type's is 1."""
_SIBLINGS = {I8: U8, U8: I8, E4M3: E5M2, E5M2: E4M3}
"""Matrix cores and dot instructions take these pairs mixed."""

# An operand's name gives its shape: see `_VARIES_ALONG`.
_EXACT_EPILOGUES = (
    "acc + row",
    "relu(acc + row)",
    "acc * column + row",
    "relu(acc + row) + matrix",
    "leaky_relu(acc + column, 0.25)",
    "where(mask, acc, matrix)",
    "maximum(acc, matrix) * single",
    "clip(acc - row, -90, 110) * 0.5",
    "round(acc * 0.25) - abs(column)",
    "floor(acc * 0.25) + ceil(row * 0.5) * sign(acc)",
    "where(isnan(acc), row, acc)",
    "cast(acc, bf16) + row",
    "acc, relu(acc + row)",
    "acc + matrix, acc > column",
    "minimum(acc, row), -acc, acc * single",
)
# Each {} is a call of a real function, drawn from the records.
_ROUNDED_EPILOGUES = ("{}", "{} * matrix", "{} - {}", "{}, {}", "{} / (abs(row) + 1)", "gelu(acc + row, tanh) + matrix")
_PACKED = {"": 60, "b": 15, "a": 4, "ab": 1}
_EXACT_ACTIVATIONS = ("relu(acc)", "acc", "abs(acc) - 2")


def _draw_arithmetic(shared: Rng, own: Rng, device: Device) -> Arithmetic:
    """Only the values of `alpha` and `beta` come from `own`."""
    whole, is_gated = shared.chance(0.75), shared.chance(0.125)
    packed = shared.fork("packed").weighted(_PACKED)
    inputs, acc, usual = _beside_packed(shared, packed, is_gated) if packed else _input_types(shared, is_gated, device)
    activation = epilogue = None
    if is_gated:
        activation = shared.pick(_EXACT_ACTIVATIONS) if whole else _real_call(shared, PRODUCT)
    if shared.chance(0.45):
        calls = [_real_call(shared, shared.pick(("acc", "acc + row", "acc * column"))) for _ in range(2)]
        epilogue = shared.pick(_EXACT_EPILOGUES if whole else _ROUNDED_EPILOGUES).format(*calls)
    precision = "full"
    if packed:
        precision = shared.weighted({"full": 5, "int8": 2, "fp8": 1})
    elif {*inputs, acc} == {F32}:
        precision = shared.weighted({"full": 2, "split": 1, "tf32": 1})

    alpha = _scalar(shared, own, ones=20)
    beta = _scalar(shared, own, ones=5) if shared.chance(0.35) else None
    expression = parse(epilogue or PRODUCT)

    def stored() -> DType:
        return usual if shared.chance(0.65) else shared.weighted(_present(device))

    def operand() -> DType:
        dtype = stored()
        return I32 if dtype is U32 and not device.target.has_i64 else dtype

    samples = expression(*np.ones(1 + len(expression.operands)))
    samples = samples if isinstance(samples, tuple) else (samples,)
    results = [BOOL if sample.dtype == bool else stored() for sample in samples]
    operands = [(name, BOOL if name == "mask" else operand()) for name in expression.operands]
    in_place = beta is not None and shared.chance(0.5)
    if beta is not None:
        operands.insert(0, ("c", operand()))
        results[0] = operands[0][1] if in_place else results[0]
    if acc is U64 or ("c", U64) in operands:  # A negative integer beside those is refused.
        alpha, beta = abs(alpha), beta and abs(beta)
    return Arithmetic(
        inputs, acc, precision, alpha, beta, activation, epilogue, (*operands,), (*results,), in_place, whole, packed
    )


def _real_call(rng: Rng, x: str) -> str:
    """A function of `x`, or of something made from it at which that function is always finite."""
    reals = [each for each in OPERATIONS.values() if (each.result, each.arity) == ("real", 1)]
    name = rng.pick([each.function.__name__ for each in reals if each.function])
    forms = [f"{name}({argument})" for argument in ("{}", "abs({})", "abs({}) + 2", "-abs({})", "sigmoid({})")]
    extremes = np.array([-1e9, 0, 1e9])
    return next(form for form in forms if np.isfinite(parse(form.format(PRODUCT))(extremes)).all()).format(x)


def _present(device: Device) -> dict[DType, int]:
    has_wide = {True: device.target.has_f64, False: device.target.has_i64}
    return {dtype: _WEIGHTS.get(dtype.name, 1) for dtype in DTYPES if dtype.size < 8 or has_wide[dtype.is_float]}


class _Types(NamedTuple):
    inputs: tuple[DType, ...]
    """Of A and each B."""
    acc: DType
    result: DType
    """Unless another is asked for."""


def _beside_packed(rng: Rng, packed: str, is_gated: bool) -> _Types:
    dense = F32 if packed == "ab" else rng.pick((F32, F16, BF16))
    return _Types(tuple(F32 if side in packed else dense for side in ("abb" if is_gated else "ab")), F32, dense)


def _input_types(rng: Rng, is_gated: bool, device: Device) -> _Types:
    """Draws until the interface's own rules accept the mix, with its accumulators, on this device."""
    weights = _present(device)
    while True:
        a = rng.weighted(weights)
        # These pairs are converted on the way to the matrix cores, as bf16 times i8 is.
        partners = [b for b in weights if b is not a and compute_types([a], [b], [(F16, F16), (BF16, BF16)])]
        choices = {"alike": [a, _SIBLINGS.get(a, a)], "converted": partners or [a], "any": [rng.weighted(weights)]}
        b = rng.pick(choices[rng.weighted({"alike": 12, "converted": 5, "any": 3})])
        inputs = (a, b, b if rng.chance(0.85) else rng.weighted(weights)) if is_gated else (a, b)
        acc = rng.weighted({None: 14, "f32": 4, "f16": 1, "f64": 1, "i32": 1, "i64": 1})
        left, right, *up = (np.empty((1, 1), dtype.numpy) for dtype in inputs)
        gating: dict[str, Any] = {"up": up[0], "activation": abs} if up else {}
        with contextlib.suppress(TypeError):
            resolved = stage(left, right, {"device": device, "acc_dtype": acc, **gating}).resolved
            return _Types(inputs, resolved.acc, resolved.dtypes[0])


def _scalar(shared: Rng, own: Rng, ones: int) -> float:
    """Zero, one, an integer and a float each make another kernel."""
    return own.pick(shared.weighted({(1,): ones, (0,): 1, (-3, -2, -1, 2, 3): 4, (-1.5, -0.5, 0.5, 2.0): 4}))


# ---- M, N, K and the batch: mostly small and near the edges of tiles, and now and then as large as is affordable

_EDGES = (8, 16, 32, 48, 64, 96, 128, 192, 256)
_FORMS = {"ordinary": 12, "thin": 3, "deep": 3, "large": 3, "many": 1}


def _budget(device: Device) -> Budget:
    if device.max_multiply_adds:
        return Budget(1 << 18, device.max_multiply_adds >> 5, 64)
    if device.is_host:
        return Budget(1 << 22, 1 << 29, 1)
    if isinstance(device.target, GpuTarget) and device.target.device_class == "cpu":
        return Budget(1 << 20, 1 << 26, 16)
    return Budget(1 << 25, 1 << 32, 16)  # Three waves of the largest tiles on the largest cards.


def _draw_sizes(shared: Rng, own: Rng, arithmetic: Arithmetic, device: Device) -> Sizes:
    """Whether a side is 1, or a whole number of vectors, is part of a kernel's signature, and so is `shared`."""
    array_bytes, max_work, min_side = _budget(device)
    stored = [*arithmetic.inputs, *arithmetic.results, *(dtype for _, dtype in arithmetic.operands)]
    elements = array_bytes // max(2, *(dtype.size for dtype in stored))
    # The longest K for which a sum of equal terms is sure to be exact, or within its bound.
    deepest = 1 << 12 if arithmetic.activation else 1 << 14
    if arithmetic.acc is F16:
        deepest = 2000 if arithmetic.whole else 400

    form = shared.weighted(_FORMS | {"thin": 12} if arithmetic.packed else _FORMS)
    rank = shared.between(1, 2) if form == "many" else shared.weighted({0: 24, 1: 6, 2: 3, 3: 1, 4: 1})
    batch = [own.between(2, 3) for _ in range(rank)]
    m, n, k = (_near_an_edge(own) for _ in range(3))
    if form == "thin":
        few = own.between(2, shared.pick([4, 16, 64]))
        m, n, k = few, own.between(256, 4096), own.between(16, 1024)
    elif form == "deep":
        m, n, k = own.between(2, 72), _near_an_edge(own), own.between(deepest // 32, deepest // own.between(1, 2))
    elif form == "large":
        m = own.between(isqrt(elements) // 4, isqrt(elements))
        n = own.between(elements // m // 3, elements // m)
    elif form == "many":
        m, n, k = (own.between(2, 40) for _ in range(3))
        batch[0] = own.between(30, 3000)
    m, n = (n, m) if shared.chance({"a": 0.8, "b": 0.1}.get(arithmetic.packed, 0.4)) else (m, n)

    extents = [*batch, m, n, min(k, deepest)]
    while True:
        *batch, m, n, k = extents
        work = prod(batch) * prod(max(side, min_side) for side in (m, n, k))
        if work <= max_work and prod(batch) * max(m * n, m * k, k * n) <= elements:
            break
        axes = [axis for axis in range(len(extents)) if extents[axis] > (1 if axis < rank else min_side)]
        longest = max(axes, key=lambda axis: extents[axis] / (64 if form == "deep" and axis == rank + 2 else 1))
        extents[longest] = extents[longest] * 2 // 3

    vector, aligned = VECTOR_BYTES // min(dtype.size for dtype in arithmetic.inputs), shared.chance(0.5)
    for axis in (-3, -2, -1):
        ones = 8 if (arithmetic.packed, axis) in (("b", -3), ("a", -2)) else 2  # One token, as in decoding.
        kind = shared.weighted({"one": ones, "whole vectors": 24 if aligned else 4, "ragged": 1 if aligned else 20})
        extents[axis] = _fitted(extents[axis], kind, max(vector, 8))
    if own.chance(0.04):
        extents[own.between(0, len(extents) - 1)] = 0
    *batch, m, n, k = extents
    return Sizes(tuple(batch), m, n, k)


def _near_an_edge(rng: Rng) -> int:
    if rng.chance(0.5):
        return rng.pick(_EDGES) * rng.weighted({1: 4, 2: 1}) + rng.pick([-8, -1, -1, 0, 1, 1, 8])
    return rng.between(2, rng.pick([20, 100, 300]))


def _fitted(extent: int, kind: str, vector: int) -> int:
    if kind == "whole vectors":
        return max(1, (extent + 1) // vector) * vector
    ragged = extent if extent % 4 else extent + 1
    return 1 if kind == "one" else max(2, ragged)


# ---- How an array lies in memory

_TIDY = {"dense": 1, "padded": 1}
_WRITABLE = {"dense": 3, "padded": 3, "odd pitch": 3, "offset": 3, "stepped": 2, "reversed": 3}
_READABLE = _WRITABLE | {"repeated": 2, "overlapping": 2}


def _place(shared: Rng, own: Rng, name: str, dtype: DType, shape: tuple[int, ...], tidy: bool, written: bool) -> Placed:
    """The style and the order of axes are `shared`, and the amounts are its `own`.

    A `tidy` array has aligned, contiguous lines. The elements of a `written` one never share a place.
    """
    untidy = _WRITABLE if written else _READABLE
    style = shared.weighted(_TIDY if tidy else untidy)
    # From the innermost axis outwards.
    order = list(reversed(range(len(shape))))
    if shared.chance(0.25 if written else 0.45):
        order[:2] = order[:2][::-1]
    if shared.chance(0.25):  # As with attention's heads, a batch axis may lie inside the rows.
        order[1:] = shared.shuffled(order[1:])
    # The axes that are reversed or repeated, in those styles.
    chosen = [axis for axis in order if shared.chance(0.4)] or shared.shuffled(order[:2])[:1]

    vector, strides = VECTOR_BYTES // dtype.size, [0] * len(shape)
    stride = own.between(2, 3) if style == "stepped" else 1
    for axis in order:
        strides[axis], stride = stride, stride * max(shape[axis], 1)
        if style in ("padded", "offset"):
            stride = (stride // vector + own.between(1, 3)) * vector
        elif style in ("odd pitch", "stepped"):
            stride = (stride + own.between(1, 9)) | 1
        elif style == "overlapping":
            stride = own.pick([1, vector, max(1, stride // 2)])
    for axis in chosen:
        strides[axis] *= {"reversed": -1, "repeated": 0}.get(style, 1)
    is_offset = style == "offset" or (style not in _TIDY and shared.chance(0.3))
    return Placed(name, dtype, shape, tuple(strides), own.between(1, vector - 1) if is_offset else 0)
