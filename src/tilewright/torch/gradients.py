"""The gradients of a product's factors, as further products."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from torch import Tensor

Multiply = Callable[[Tensor, Tensor], Tensor]


class Factor(NamedTuple):
    """What its own gradient needs to know of a factor. Only the other factor's needs its values."""

    shape: tuple[int, ...]
    by_columns: bool

    @staticmethod
    def of(tensor: Tensor) -> "Factor":
        return Factor(tuple(tensor.shape), tensor.ndim > 1 and bool(tensor.stride(-2) == 1))


def factor_gradients(
    multiply: Multiply, gradient: Tensor, factors: tuple[Factor, Factor], a: Tensor | None, b: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Those of `a` and `b` in `a @ b`. Each is computed if the other factor is given."""
    a_is_vector, b_is_vector = (len(factor.shape) == 1 for factor in factors)
    gradient = gradient.unsqueeze(-1) if b_is_vector else gradient
    gradient = gradient.unsqueeze(-2) if a_is_vector else gradient
    of_a = of_b = None
    if b is not None:
        of_a = _summed_product(multiply, gradient, b.unsqueeze(0) if b_is_vector else b.mT, factors[0])
    if a is not None:
        of_b = _summed_product(multiply, a.unsqueeze(1) if a_is_vector else a.mT, gradient, factors[1])
    return of_a, of_b


def _summed_product(multiply: Multiply, left: Tensor, right: Tensor, factor: Factor) -> Tensor:
    """`left @ right`, summed over the batch axes along which `factor` was broadcast, and laid out as it is.

    Those axes join K, so the sum is made in the accumulator, and no product is stored for each of their indices.
    """
    rank = max(left.ndim, right.ndim) - 2
    own_batch = (1,) * (rank - len(factor.shape[:-2])) + factor.shape[:-2]
    if summed := [axis for axis in range(rank) if own_batch[axis] == 1]:
        left, right = (x.reshape((1,) * (rank + 2 - x.ndim) + x.shape) for x in (left, right))
        kept = [axis for axis in range(rank) if axis not in summed]
        depth = prod([left.shape[axis] for axis in (*summed, -1)])
        left, right = left.permute(*kept, -2, *summed, -1), right.permute(*kept, *summed, -2, -1)
        left = left.reshape(*left.shape[: len(kept) + 1], depth)
        right = right.reshape(*right.shape[: len(kept)], depth, right.shape[-1])
    # Autograd would copy a gradient whose layout is not its parameter's.
    product = multiply(right.mT, left.mT).mT if factor.by_columns else multiply(left, right)
    return product.reshape(factor.shape)
