"""What an expert layer takes. These run on real tensors and on fake ones, whose sizes may be symbols."""

import torch
from torch import Tensor

from tilewright.torch.moe.sort import MAX_CHOICES, MAX_EXPERTS
from tilewright.torch.rules import check_tensors


def check_shapes(x: Tensor, gate_up: tuple[int, ...], down: tuple[int, ...]) -> None:
    is_layer = x.ndim == 2 and len(gate_up) == len(down) == 3
    if not is_layer or gate_up != (down[0], 2 * down[2], x.shape[1]) or down[1] != x.shape[1]:
        shapes = f"x has shape {tuple(x.shape)}, gate_up has {gate_up} and down has {down}"
        raise ValueError(f"{shapes}: they must be (T, H), (E, 2I, H) and (E, H, I)")


def check_weight(x: Tensor, name: str, weight: Tensor, description: str | None) -> None:
    check_tensors(x=x, **{} if description else {name: weight})
    if description and x.dtype is torch.float64:
        raise TypeError(f"x is {x.dtype}, but quantised experts take f32, f16 or bf16")
    if weight.device != x.device:
        raise ValueError(f"x is on {x.device} but {name} is on {weight.device}")


def check_routing(x: Tensor, ids: Tensor, weights: Tensor, experts: int) -> None:
    check_tensors(weights=weights)
    if ids.dtype not in (torch.int32, torch.int64) or ids.layout is not torch.strided:
        raise TypeError(f"ids must be a dense tensor of int32 or int64, but is {ids.layout} and {ids.dtype}")
    if ids.ndim != 2 or ids.shape != weights.shape or ids.shape[0] != x.shape[0]:
        shapes = f"ids has shape {tuple(ids.shape)} and weights has {tuple(weights.shape)}"
        raise ValueError(f"{shapes}: both must be (T, top), where T is {x.shape[0]}")
    for name, tensor in (("ids", ids), ("weights", weights)):
        if tensor.device != x.device:
            raise ValueError(f"x is on {x.device} but {name} is on {tensor.device}")
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"there are {experts:,} experts, but a layer has from 1 to {MAX_EXPERTS:,}")
    # Comparing a symbol would bound it, which torch.export takes for an error.
    if isinstance(choices := ids.numel(), int) and choices > MAX_CHOICES:
        raise ValueError(f"ids has {choices:,} elements, but a call takes at most 2^30; split the tokens")
