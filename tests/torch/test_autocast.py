"""Under autocast, a weight is converted once for each block."""

import weakref
from contextlib import nullcontext

import pytest
import torch
from tensors import BF16, F16, F32, tensors
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilewright.torch as twt
from tilewright.torch.autocast import autocast_inputs


@pytest.fixture
def layer(place):
    x, weight = tensors((3, 8), (8, 8), dtype=F32, place=place)
    return x.detach(), weight


def repeated(linear, x, weight):
    for _ in range(4):
        x = linear(x, weight).tanh()
    return x


def converted(tensor):
    return autocast_inputs(tensor)[0]


def gradient(result, weight):
    return torch.autograd.grad(result.float().sum(), weight)


@pytest.mark.parametrize("watched", [nullcontext, torch.autograd.profiler.profile], ids=["direct", "dispatched"])
@pytest.mark.parametrize(("cache_enabled", "copies"), [(True, 1), (False, 3)])
def test_a_layer_that_is_used_again_saves_one_copy(place, layer, watched, cache_enabled, copies):
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with torch.autocast(place, BF16, cache_enabled=cache_enabled):
        with hooks, watched():
            ours = repeated(twt.linear, *layer)
        theirs = repeated(functional.linear, *layer)
    assert len({each.data_ptr() for each in saved if each.shape == (8, 8)}) == copies
    assert_close(gradient(ours, layer[1]), gradient(theirs, layer[1]), atol=0.1, rtol=0.05)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_copy_lives_until_the_outermost_block_ends(place, layer, mode):
    weight = layer[1]
    with mode(), torch.autocast(place, BF16):
        with torch.autocast(place, BF16):
            copy = weakref.ref(converted(weight))
        assert converted(weight) is copy()
        assert (converted(weight.T).data_ptr() == copy().data_ptr()) != torch.is_grad_enabled()
    assert copy() is None


def test_only_a_leaf_that_needs_gradients_is_cached(place, layer):
    x, weight = layer
    with torch.autocast(place, BF16):
        for other in (x, weight * 2, weight[:4]):
            assert converted(other) is not converted(other)


def test_a_copy_is_never_stale(place, layer):
    x, weight = layer
    with torch.autocast(place, BF16):
        for mode in (torch.inference_mode, torch.no_grad):
            with mode():
                first = twt.linear(x, weight)
        assert gradient(twt.linear(x, weight), weight)[0].any()
        with torch.no_grad():
            weight *= 2
        assert_close(twt.linear(x, weight), 2 * first)
        weight.data = weight.data * 2
        assert_close(twt.linear(x, weight), 4 * first)
        with torch.autocast(place, F16):
            assert converted(weight).dtype == F16


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(place, layer, use_reentrant):
    x, weight = layer
    with torch.autocast(place, BF16):
        result = checkpoint(lambda x: repeated(twt.linear, x, weight), x.requires_grad_(), use_reentrant=use_reentrant)
        expected = repeated(twt.linear, x, weight)
    result.sum().backward()
    assert_close(weight.grad, *gradient(expected, weight))


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_an_optimisers_step_is_seen(place, layer, kind):
    weight = layer[1]
    optimiser = torch.optim.SGD([weight], 1.0, **{kind: True})
    weight.grad = torch.ones_like(weight)
    with torch.autocast(place, BF16):
        for _ in range(3):
            assert converted(weight) is converted(weight)
            optimiser.step()
            assert torch.equal(converted(weight), weight.to(BF16))


def test_a_weight_that_was_made_in_inference_mode(place):
    with torch.inference_mode(), torch.autocast(place, BF16):
        weight = torch.nn.Parameter(torch.ones(8, 8, device=place))
        assert (converted(weight) == 1).all()
        assert (converted(weight.mul_(2)) == 2).all()


def test_a_copy_from_inference_mode_is_not_saved_for_a_frozen_weight(place, layer):
    weight = layer[1]
    with torch.autocast(place, BF16):
        with torch.inference_mode():
            converted(weight)
        assert not converted(weight.requires_grad_(False)).is_inference()


def test_where_hooks_on_saved_tensors_are_forbidden(place, layer):
    with torch.autograd.graph.disable_saved_tensors_hooks("forbidden"), torch.autocast(place, BF16):
        assert converted(layer[1]) is converted(layer[1])
