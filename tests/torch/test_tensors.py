"""Tensors under PyTorch's tracers and modes, and tensors that a kernel must not touch, in new and repeated calls."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from kernels import copier
from tensors import F32, tensors
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
import tilewright.torch as twt
from tilewright.api.cache import PLANS

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
A, B, OTHER = tensors((16, 7), (7, 6), (16, 7), dtype=F32, grad=False)


@pytest.fixture(params=["new", "repeated"])
def repeated(request):
    PLANS.clear()
    return request.param == "repeated"


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def under(mode, function):
    def call(*arguments):
        with mode():
            return function(*arguments)

    return call


def on_a_constant(function):
    return lambda x: function(A) + x[0, 0]


def entry_points():
    """Functions of a tensor like A, each with what it should give."""
    plan, kernel, out, doubled = tw.plan(A, B), copier(), torch.empty(16, 6), torch.empty(16, 7)
    return [
        (lambda x: tw.matmul(x, B), lambda x: x @ B),
        (lambda x: tw.matmul(x, B, out=out), lambda x: x @ B),
        (lambda x: tw.gated_matmul(x, B, B, tw.relu), lambda x: (x @ B).relu() * (x @ B)),
        (lambda x: plan(x, B), lambda x: x @ B),
        (lambda x: torch.from_numpy(tw.to_device(x, "cpu").numpy()), lambda x: x),
        (lambda x: kernel.run(14, x=x, y=doubled, scale=2) or doubled, lambda x: x * 2),
    ]


TRACERS = {
    "jit.trace": lambda function, x: torch.jit.trace(function, x),
    "make_fx": lambda function, x: make_fx(function)(x),
    "pre-dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "fake": lambda function, x: make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(x),
    "symbolic": lambda function, x: make_fx(function, tracing_mode="symbolic", _allow_non_fake_inputs=True)(x),
    "export": lambda function, x: torch.export.export(Calling(function), (x,)).module(),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_is_refused_and_leaves_nothing_behind(tracer, repeated):
    for function, expected in entry_points():
        for traced in (function, on_a_constant(function)):
            if repeated:
                function(A)
            with pytest.raises(TypeError, match=r"tilewright\.torch"):
                TRACERS[tracer](traced, OTHER)
        result = function(A)
        assert type(result) is torch.Tensor
        assert_close(result, expected(A))


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_of_the_operator_takes_new_inputs(tracer, repeated):
    def function(x):
        return twt.matmul(x, B) + twt.linear(torch.tensor([[2.0]]), torch.tensor([[3.0]]))

    if repeated:
        function(A)
    assert_close(TRACERS[tracer](function, A)(OTHER), OTHER @ B + 6)


def test_fake_tensors_and_their_mode_are_refused(repeated):
    if repeated:
        tw.matmul(A, B)
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    for context, a in ((mode, A), (nullcontext(), mode.from_tensor(OTHER)[:])):
        with context, pytest.raises(TypeError, match=r"^a: .*tilewright\.torch"):
            tw.matmul(a, B)
    with mode, no_dispatch():
        result = tw.matmul(A, B)
    assert_close(result, A @ B)


TRANSFORMS = {
    "vmap": lambda function: lambda x: torch.vmap(function)(x[None])[0],
    "grad": lambda function: lambda x: torch.func.grad(lambda x: (x.sum(), function(x)), has_aux=True)(x)[1],
    "functionalize": torch.func.functionalize,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_may_multiply_constants_but_not_its_argument(transform, repeated):
    if repeated:
        tw.matmul(A, B)
    with pytest.raises(TypeError, match=r"^a: .*tilewright\.torch"):
        TRANSFORMS[transform](lambda x: tw.matmul(x[1:], B))(torch.ones(17, 7))
    assert_close(TRANSFORMS[transform](on_a_constant(lambda a: tw.matmul(a, B)))(OTHER), A @ B + OTHER[0, 0])
    assert_close(tw.matmul(A, B), A @ B)


def narrowed(function, arguments, options):
    result = function(*arguments, **options or {})
    return result.half() if "empty" in str(function) else result


class NarrowingDispatch(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return narrowed(function, args, kwargs)


class NarrowingFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return narrowed(function, args, kwargs)


MODES = {"dispatch": NarrowingDispatch, "function": NarrowingFunctions, "device": partial(torch.device, "meta")}


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_that_traces_nothing_changes_nothing(mode, repeated):
    for function, expected in [*entry_points(), (lambda x: twt.matmul(x, B), lambda x: x @ B)]:
        if repeated:
            function(A)
        assert_close(under(MODES[mode], function)(OTHER), expected(OTHER))
        assert_close(function(A), expected(A))


@pytest.mark.slow
def test_compiled_code_calls_it_between_graphs():
    (rows,) = tensors((20, 7), dtype=F32, grad=False)
    tw.matmul(A, B)
    compiled = torch.compile(lambda x: tw.matmul(x, B).sin(), backend="eager")
    for x in (rows[:16], rows[4:]):
        assert_close(compiled(x), (x @ B).sin())


def test_a_strict_export_says_what_to_call(repeated):
    if repeated:
        tw.matmul(A, B)
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"tilewright\.torch"):
        torch.export.export(Calling(lambda x: tw.matmul(x, B)), (A,), strict=True)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_nested_tensor_is_refused_after_plain_calls():
    nested = torch.nested.nested_tensor([A, OTHER])
    for multiply in (tw.matmul, tw.plan(A, B), twt.matmul):
        for _ in range(3):
            multiply(A, B)
        with pytest.raises(TypeError, match=r"^a: sparse and nested"):
            multiply(nested, B)


def views(count, place):
    """Each ends where its storage does, 128 bytes in."""
    return [torch.ones(32, device=place)[16:].view(4, 4) for _ in range(count)]


CALLS = {
    "a": lambda x, y, z: tw.matmul(x, y),
    "b": lambda x, y, z: tw.plan(y, z)(y, x),
    "up": lambda x, y, z: tw.gated_matmul(y, z, x),
    "operands": lambda x, y, z: tw.matmul(y, z, epilogue=lambda acc, x: acc + x, operands=(x,)),
    "out": lambda x, y, z: tw.matmul(y, z, out=x),
    "x": lambda x, y, z: twt.linear(x, y),
    "bias": lambda x, y, z: torch.autocast(x.device.type, torch.bfloat16)(twt.linear)(y, z, x),
    "residual": lambda x, y, z: twt.linear(y, z.requires_grad_(), residual=x),
    "y": lambda x, y, z: copier().run(2, x=y, y=x, scale=2),
}


@pytest.mark.parametrize("size", [0, 124])
@pytest.mark.parametrize("argument", CALLS)
def test_a_view_must_fit_its_storage(place, argument, size, repeated):
    x, y, z = views(3, place)
    if repeated:
        CALLS[argument](x, y, z)
    x.untyped_storage().resize_(size)
    with pytest.raises(TypeError, match=rf"^{argument}\S*: .*resized to {size} bytes"):
        CALLS[argument](x, y, z)
    x.untyped_storage().resize_(128)
    CALLS[argument](x, y, z)


def test_a_weight_must_fit_its_storage_forwards_and_backwards():
    x, weight = views(2, "cpu")
    result = twt.linear(x.requires_grad_(), weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage of size 0"):  # PyTorch's own, as it is transposed.
        twt.linear(x, weight)
    with pytest.raises(RuntimeError, match="resized to 0 bytes"):
        result.sum().backward()


@pytest.mark.parametrize("known_out", [None, "plain", "inference"])
@pytest.mark.parametrize("inputs", ["plain", "inference"])
def test_an_inference_tensor_is_written_only_in_inference_mode(known_out, inputs):
    """Also once the call is known from that mode, where the two kinds of tensor can look alike."""
    PLANS.clear()
    clone = {"plain": torch.clone, "inference": under(torch.inference_mode, torch.clone)}
    a, b, out = clone[inputs](A), clone[inputs](B), clone["inference"](torch.zeros(16, 6))
    for multiply in (tw.matmul, tw.plan(a, b)):
        if known_out:
            under(torch.inference_mode, partial(multiply, out=clone[known_out](out)))(a, b)
        with pytest.raises(TypeError, match=r"^out: an inference tensor"):
            multiply(a, b, out=out)
    with pytest.raises(TypeError, match="an inference tensor"):
        copier().run(12, x=A, y=out, scale=2)
    assert not out.any()
    with torch.inference_mode():
        tw.matmul(A, B, out=out)
    assert_close(tw.matmul(out, B.T), A @ B @ B.T)
