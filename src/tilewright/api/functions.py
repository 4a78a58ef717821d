"""tw.matmul, its gated and grouped forms, and tw.to_device."""

from collections.abc import Callable, Sequence
from typing import Any, overload

from tilewright.api.arrays.array import Array, capturing_stream
from tilewright.api.arrays.lookup import view_of
from tilewright.api.arrays.packed import Packed
from tilewright.api.cache import PLANS
from tilewright.api.call import Call, run
from tilewright.api.request import make_request
from tilewright.gemm.epilogue.operations import silu
from tilewright.runtimes.registry import get_device

_ONE, _FULL, _NO_OPERANDS = 1, "full", ()
_BARE = "no options"


def matmul(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    alpha: float = _ONE,
    beta: float = _ONE,
    epilogue: Callable[..., Any] | None = None,
    operands: Sequence[Any] = _NO_OPERANDS,
    out: Any = None,
    out_dtype: Any = None,
    acc_dtype: Any = None,
    precision: str = _FULL,
    device: Any = None,
    schedule: Any = None,
    batch_invariant: bool = False,
) -> Any:
    """Computes `epilogue(alpha * a @ b + beta * c, *operands)` in one kernel.

    Shapes follow `numpy.matmul`, and any strides will do. The result is of `a`'s kind, where `a` lives;
    on a GPU the work is queued on the caller's current stream.

    Args:
        a, b: NumPy arrays or array-likes, PyTorch tensors, DLPack producers, `tw.Array`s or `tw.Packed`s.
        c: An array or a number that broadcasts to the result. It is never read if `beta` is 0.
        alpha, beta: Real numbers. With `alpha=0`, neither `a` nor `b` is read.
        epilogue: An elementwise function, made of arithmetic and functions such as `tw.gelu`.
            A result may end in a reduction, such as `tw.argmax`. If it returns a tuple, so does this.
        operands: Arrays or numbers for the epilogue, which broadcast to the result.
        out: Where to store the result. It may be `c`, or overlap any input.
        out_dtype: The result's type. By default it is the promoted type of `a` and `b`.
        acc_dtype: The accumulators' type: by default f32, f64 for f64, and i32 for 8-bit integers.
        precision: "full"; "split" or "tf32" to permit less for f32 inputs; or "int8" or "fp8" to permit
            quantising the array that meets a `tw.Packed`.
        device: Such as "cpu" or "cuda:0". By default where the arrays are.
        schedule: The name of a family of kernels, to overrule the planner.
        batch_invariant: Makes each row's bits the same whatever M, its place and the number of threads are.

    Raises:
        ValueError: The shapes do not fit.
        TypeError: A type is not supported, or the epilogue cannot be fused.
        UnavailableError: The device, or its driver, is missing.
    """
    bare = c is epilogue is out_dtype is acc_dtype is device is schedule is None and batch_invariant is False
    if bare and alpha is beta is _ONE and operands is _NO_OPERANDS and precision is _FULL:
        result = PLANS.run(_BARE, (a, b), (), out)
        return Call(make_request(a, b), out).run(_BARE) if result is None else result
    request = make_request(
        a,
        b,
        c=c,
        alpha=alpha,
        beta=beta,
        epilogue=epilogue,
        operands=operands,
        out_dtype=out_dtype,
        acc_dtype=acc_dtype,
        precision=precision,
        device=device,
        schedule=schedule,
        batch_invariant=batch_invariant,
    )
    return run(request, out)


def gated_matmul(
    a: Any, gate: Any, up: Any, activation: Callable[[Any], Any] | str = silu, *, out: Any = None, **same: Any
) -> Any:
    """Computes `activation(a @ gate) * (a @ up)` in one kernel, with no intermediate in memory.

    The other arguments are those of `matmul`, with this value in the place of `a @ b`.
    """
    if up is None:
        raise TypeError("up must be an array, but is None")
    request = make_request(a, gate, up=up, activation=activation, **same)
    return run(request, out)


def grouped_matmul(a: Any, b: Any, offsets: Any, *, rows: Any = None, out: Any = None, **same: Any) -> Any:
    """Computes a product for each group of `a`'s rows, or of K, without the host ever seeing the groups' sizes.

    Args:
        a: [M, K].
        b: [G, K, N], for a result [M, N] in which group g's rows have met `b[g]`, and rows past the last group are
            zero. Or [K, N], for groups that cut K, and a result [G, M, N].
        offsets: Where each group ends: the cumulative sum of their sizes. Groups may be empty.
        rows: Integers. The product is that of `a[rows]`, without the copy.
        out, same: As for `matmul`, and `up=` with `activation=` gates it. An operand with three axes, such as
            [G, 1, N], has a part for each group.

    Raises:
        ValueError: Offsets on the host fall or pass the end, or rows on the host are out of range. On a device they
            are clamped instead: an offset to between the one before it and the end, and a row to `a`'s first or last.
    """
    if offsets is None:
        raise TypeError("offsets must be an array of each group's end, but is None")
    return run(make_request(a, b, offsets=offsets, rows=rows, **same), out)


@overload
def to_device(x: Packed, device: Any) -> Packed: ...
@overload
def to_device(x: object, device: Any) -> Array: ...
def to_device(x: Any, device: Any) -> Array | Packed:
    """`x` as a `tw.Array` on `device`. Host data is copied; an array already on that GPU is shared.

    A `tw.Packed` gives a `tw.Packed`.
    """
    if isinstance(x, Packed):
        return x._on(get_device(device))
    view, target = view_of(x, "x"), get_device(device)
    if view.place is target:
        return Array(view.on_default_stream())
    return Array(view_of(view.to_host(), "x").copy_to(target, capturing_stream(target)))


Array._matmul = matmul
