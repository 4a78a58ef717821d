"""Every function takes the same activations."""

import importlib
import sys
from functools import partial

import pytest
import torch
from tensors import tensors, with_gradients
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import tilewright as tw
import tilewright.torch as twt
from tilewright.gemm.epilogue.derivative import with_slope
from tilewright.gemm.epilogue.trace import trace
from tilewright.torch.activations import ACTIVATIONS, known_name, name_of
from tilewright.torch.fused.unfused import evaluate

with pytest.MonkeyPatch.context() as patch:
    patch.setitem(sys.modules, "kernels", None)  # It would take our kernels.py for the package of that name.
    ACT2FN = importlib.import_module("transformers.activations").ACT2FN

SPELLINGS = {
    None: [nn.Identity(), lambda x: x, ACT2FN["linear"]],
    "relu": [tw.relu, torch.relu, functional.relu, nn.ReLU(inplace=True)],
    "leaky_relu": [tw.leaky_relu, functional.leaky_relu, nn.LeakyReLU()],
    "gelu": [tw.gelu, functional.gelu, nn.GELU(), partial(tw.gelu, approximate="none"), ACT2FN["gelu_python"]],
    "gelu_tanh": ["gelu_new", nn.GELU("tanh"), partial(functional.gelu, approximate="tanh"), ACT2FN["gelu_fast"]],
    "silu": ["swish", tw.silu, functional.silu, nn.SiLU(), ACT2FN["silu"]],
    "sigmoid": [tw.sigmoid, torch.sigmoid, functional.sigmoid, nn.Sigmoid()],
    "tanh": [tw.tanh, torch.tanh, functional.tanh, nn.Tanh()],
    "mish": [functional.mish, nn.Mish()],
}
MODULES = {name: ACT2FN[name] for name in ACT2FN if name not in ("linear", "prelu", "xielu")}
MODULES |= {
    str(each): each
    for each in (nn.LeakyReLU(0.2), nn.ELU(0.5), nn.Hardtanh(-2, 1), nn.Hardsigmoid(), nn.Softplus(2, 5), nn.Softsign())
}
MODULES["log_sigmoid"] = nn.LogSigmoid()


class Swish(nn.Module):
    beta = 1.5

    def forward(self, x):
        return x * (self.beta * x).sigmoid()


def test_the_spellings_of_each_name():
    assert {name: set(map(name_of, ways)) for name, ways in SPELLINGS.items()} == {name: {name} for name in SPELLINGS}


def test_each_module_of_pytorchs_and_hugging_faces():
    x = torch.linspace(-12, 12, 97, dtype=torch.float64, requires_grad=True)  # It meets every kink.
    activations = [ACTIVATIONS[name_of(module)] for module in MODULES.values()]
    ones = torch.ones_like(x)
    fused = tw.matmul(
        ones[None, :1].detach(), x.detach()[None], epilogue=lambda x: tuple(y.fused(x) for y in activations)
    )
    for (name, module), activation, value in zip(MODULES.items(), activations, fused, strict=True):
        derivative = trace(1, 1, None, lambda x, each=activation: with_slope(each.fused, x)[1], ())
        expected = module(x)
        (slope,) = torch.autograd.grad(expected, x, ones)
        found = value[0], activation.unfused(x), *evaluate(derivative.formula, [x], (), derivative.scalars)
        assert_close(found, (expected, expected, slope), msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.parametrize("activation", ["relu2", Swish()], ids=["a name", "a module of one's own"])
def test_every_function_takes_it(activation):
    function = ACT2FN[activation] if isinstance(activation, str) else activation
    x, gate_up, down = inputs = tensors((3, 5), (1, 8, 5), (1, 5, 4))
    gate, up = gate_up[0, :4], gate_up[0, 4:]
    routing = torch.zeros(3, 1, dtype=torch.int64), torch.ones(3, 1)

    def block(hidden):
        return with_gradients(torch.matmul, (hidden, down[0].T), inputs)

    expected = block(function(x @ gate.T) * (x @ up.T))
    assert_close(block(twt.linear(x, gate, None, activation) * (x @ up.T)), expected)
    assert_close(block(twt.gated_matmul(x, gate.T, up.T, activation)), expected)
    assert_close(with_gradients(twt.experts, (*inputs, *routing, activation)), expected)
    with torch.no_grad():
        assert_close(tw.gated_matmul(x, gate.T, up.T, activation) @ down[0].T, expected[0])


def test_compiled_code_recognises_them_and_sees_a_changed_number():
    swish, leaky, known = Swish(), nn.LeakyReLU(0.2), [nn.SiLU(), functional.gelu, ACT2FN["gelu"], lambda x: x]

    def each(linear, x, weight):
        return [linear(x, weight, None, activation) for activation in (swish, leaky, *known)]

    compiled, inputs = torch.compile(each, fullgraph=True, backend="eager"), tensors((3, 5), (4, 5), grad=False)
    for swish.beta in (1.5, 2.5):
        assert_close(compiled(twt.linear, *inputs), each(lambda x, weight, _, f: f(x @ weight.T), *inputs))


def test_only_pure_modules_are_traced_unasked():
    assert [known_name(each) for each in (Swish(), nn.PReLU(), nn.Softmax(), lambda x: x * x)] == [None] * 4


@pytest.mark.parametrize(
    ("activation", "error", "message"),
    [
        ("sulu", ValueError, "^activation must be one of 'relu'"),
        ([], TypeError, "^activation must be one of 'relu'"),
        (nn.Softmax(-1), TypeError, "torch.softmax cannot be fused"),
        (nn.Dropout(), TypeError, "torch.dropout cannot be fused"),
        (lambda x: torch.div(x, 2, rounding_mode="floor"), TypeError, "torch.div with rounding_mode="),
        (lambda x: tw.sum(x, -1), TypeError, "^activation: .*one value for each element"),
        (lambda x: x * tw.row_index(x), TypeError, "^activation: .*one value for each element"),
        (lambda x: x * torch.ones(4), TypeError, "^activation: .*reads a tensor.*matmul"),
    ],
)
def test_others_are_refused(activation, error, message):
    with pytest.raises(error, match=message):
        twt.linear(*tensors((3, 5), (4, 5)), activation=activation)
