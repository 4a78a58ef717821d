"""The lane-wise operations and their typing rules.

Integer arithmetic wraps; `div` and `rem` truncate, as in C. Float arithmetic is IEEE, and a
multiply is fused with an add only by `fma`. A `cast` out of range is undefined for float to integer
and wraps between integers. `min` and `max` are undefined on NaN. Of the narrow floats only f16
has arithmetic, and only `fma`.
"""

from functools import lru_cache

from tilewright.compiler.ir.types import BOOL, F16, Type

_NUMBERS = ("int", "uint", "float")
_INTEGERS = ("int", "uint")

BLOCK_IDS, BLOCK_COUNTS = ("block_x", "block_y", "block_z"), ("blocks_x", "blocks_y", "blocks_z")
LAUNCH_VALUES = ("thread_id", *BLOCK_IDS, *BLOCK_COUNTS)
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")

# name: (number of arguments, the kinds of element that it takes)
_SAME_TYPE: dict[str, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "rem", "min", "max"), (2, _NUMBERS)),
    **dict.fromkeys(COMPARISONS, (2, _NUMBERS)),
    **dict.fromkeys(("and", "or", "xor"), (2, (*_INTEGERS, "bool"))),
    **dict.fromkeys(("shl", "shr"), (2, _INTEGERS)),
    **dict.fromkeys(("neg", "abs", "sqrt", "round", "floor"), (1, ("float",))),
    # Within 2 ulp, with subnormal numbers taken as zero; only on a target with `fast_functions`.
    **dict.fromkeys(("fast_exp2", "fast_reciprocal"), (1, ("float",))),
    "fma": (3, ("float",)),
}


@lru_cache(1024)
def type_mismatch(name: str, result: Type, *args: Type) -> str | None:
    """Why the operation cannot give `result` from `args`, or None if it can."""
    if name in LAUNCH_VALUES:
        fits = not args and result.lanes == 1 and result.dtype.is_integer
    elif name == "cast":
        fits = len(args) == 1 and args[0].lanes == result.lanes and result.dtype is not BOOL
    elif name == "bitcast":
        fits = len(args) == 1 and args[0].lanes == result.lanes and args[0].dtype.bits == result.dtype.bits
    elif name == "select":
        fits = list(args) == [Type(BOOL, result.lanes), result, result]
    elif name in _SAME_TYPE:
        count, kinds = _SAME_TYPE[name]
        fits = (
            len(args) == count
            and len(set(args)) == 1
            and args[0].dtype.kind in kinds
            and (not args[0].dtype.is_narrow_float or (args[0].dtype is F16 and name == "fma"))
            and result == (Type(BOOL, args[0].lanes) if name in COMPARISONS else args[0])
        )
    else:
        return f"there is no operation {name!r}"
    return None if fits else f"{name} cannot make {result} from {list(args)}"
