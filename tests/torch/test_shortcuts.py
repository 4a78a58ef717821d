"""A call that repeats an earlier one skips most checks. It must still notice whatever has changed."""

import pytest
import torch
from tensors import Operators, tensors, with_gradients
from torch.nn import functional
from torch.testing import assert_close

import tilewright as tw
import tilewright.torch as twt
from tilewright.api.cache import PLANS
from tilewright.torch import kernels
from tilewright.torch.layers import layer_forward

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*(beta state|prototype stage)")


def repeated(*inputs):
    PLANS.clear()
    for _ in range(3):  # Loading the first call's kernels may evict others, which drops every plan.
        twt.linear(*inputs).sum().backward()
    return inputs


@pytest.fixture
def inputs():
    return repeated(*tensors((16, 7), (6, 7), (6,), dtype=torch.float32))


def outcome(linear, *inputs):
    """With the gradients of its sum, whose layouts `repeated` has run."""
    return with_gradients(linear, inputs, upstream=lambda y: y.new_ones(()).expand_as(y))


@pytest.mark.parametrize("count", [2, 3], ids=["plain", "biased"])
def test_a_repeated_call_and_its_gradients_never_go_the_long_way(count, monkeypatch):
    repeated(*tensors(*[(16, 7), (6, 7), (6,)][:count], dtype=torch.float32))
    others = [torch.randn(shape, requires_grad=True) for shape in [(16, 7), (6, 7), (6,)][:count]]
    for name in ("linear", "matmul"):
        monkeypatch.setattr(kernels, name, lambda *_: pytest.fail("it went the long way"))
    for linear in (twt.linear, lambda x, weight, bias=None: layer_forward(x, weight, bias)):
        assert_close(outcome(linear, *others), outcome(functional.linear, *others))


def test_tensors_of_the_same_sizes_are_told_apart(inputs):
    x, weight, bias = inputs
    alike = [
        (x.detach(), weight, bias),
        (x, weight.detach(), bias.detach()),
        (x.view(2, 8, 7), weight, bias),
        (x.t().contiguous().t(), weight, bias),
        (x._neg_view(), weight, bias),
        (x, weight, bias[:1]),
        (x, weight),
    ]
    for each in alike:
        for _ in range(3):
            assert_close(outcome(twt.linear, *each), outcome(functional.linear, *each))
    with torch.no_grad():
        assert not twt.linear(*inputs).requires_grad


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
        lambda x: torch.nested.nested_tensor(list(x.view(2, 8, 7))),
    ],
    ids=["coo", "csr", "mkldnn", "nested"],
)
def test_a_layer_still_hands_pytorch_what_is_not_dense(inputs, convert):
    x, weight, bias = inputs
    ours, theirs = (linear(convert(x.detach()), weight, bias) for linear in (layer_forward, functional.linear))
    assert_close(*(each.unbind() if each.is_nested else each.to_dense() for each in (ours, theirs)))


def test_whatever_watches_still_sees_the_call(inputs):
    x, weight, bias = inputs
    with Operators() as seen:
        twt.linear(*inputs)
    assert seen.products == ["tilewright::linear"]
    assert "tilewright::linear" in str(torch.jit.trace(twt.linear, inputs, check_trace=False).graph)
    with torch.autocast("cpu", torch.bfloat16):
        assert twt.linear(*inputs).dtype is torch.bfloat16
    stack = torch.stack([x, -x])
    assert_close(torch.vmap(lambda x: twt.linear(x, weight, bias))(stack), functional.linear(stack, weight, bias))


def test_a_storage_that_has_shrunk_is_refused(inputs):
    inputs[2].untyped_storage().resize_(4)
    with pytest.raises(TypeError, match="resized to 4 bytes"):
        twt.linear(*inputs)


def test_a_changed_default_device_is_followed(inputs, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DEVICE", "cpu:5")
    with pytest.raises(tw.UnavailableError, match="cpu:5"):
        twt.linear(*inputs)
