"""Gradients for any epilogue. The oracle is the same function on tensors, which PyTorch differentiates."""

from functools import partial

import numpy as np
import pytest
import torch
from tensors import BF16, F32, F64, Operators, assert_replays, tensors, with_gradients
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
import tilewright.torch as twt
from tilewright.gemm.epilogue.formula import flattened

OPS = torch.ops.tilewright
LONG_K, SHORT_K = 40, 5
"""The forward pass stores a product with the first, and the backward pass repeats one with the second."""


def theirs(a, b, epilogue, operands=()):
    return epilogue(a @ b, *operands)


def applied(matmul, epilogue):
    return lambda a, b, *operands: matmul(a, b, epilogue, operands)


def assert_agree(epilogue, inputs):
    assert_close(*(with_gradients(applied(matmul, epilogue), inputs) for matmul in (twt.matmul, theirs)))


def layer(acc, bias, scale, residual):
    return tw.gelu(acc + bias) * scale + residual


def layer_inputs(k=LONG_K, rows=3, **options):
    return tensors((2, rows, k), (k, 4), (4,), (rows, 1), (2, rows, 4), **options)


def reductions(acc, bias):
    x = acc + bias
    extremes = tw.max(x, -2), tw.min(x * bias, None), tw.max(x, (0, 2), keepdims=True), tw.argmax(x, -1)
    return tw.logsumexp(x, -1), tw.sum(x * x, (0, 1)), *extremes, tw.topk(x, 2, largest=False)


def saved_sizes(function, *inputs):
    """Of what autograd keeps besides the inputs."""
    saved, own = [], {each.data_ptr() for each in inputs}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*inputs)
    return [each.numel() for each in saved if each.data_ptr() not in own]


@pytest.mark.parametrize("k", [LONG_K, SHORT_K])
def test_operands_of_each_shape(place, k):
    inputs = layer_inputs(k, place=place)
    assert_agree(layer, inputs)
    assert gradcheck(applied(twt.matmul, layer), inputs, fast_mode=True, check_batched_grad=True, check_forward_ad=True)


def test_second_derivatives():
    def epilogue(acc, bias):
        return tw.silu(acc + bias), tw.logsumexp(acc, -1), tw.max(acc * acc, -1)

    inputs = tensors((3, LONG_K), (LONG_K, 4), (4,))
    assert gradgradcheck(applied(twt.matmul, epilogue), inputs, fast_mode=True)


def test_reductions(place):
    inputs = layer_inputs(place=place)[:3]
    assert_agree(reductions, inputs)
    assert max(saved_sizes(applied(twt.matmul, reductions), *inputs)) < 2 * 3 * 4


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,), ()),
        ((2, 3, 5), (5,), (3,)),
        ((5,), (2, 5, 4), (2, 1)),
        ((2, 1, 3, 5), (2, 5, 4), (2, 1, 4)),
        ((0, 5), (5, 4), (4,)),
    ],
    ids=str,
)
def test_vectors_batches_and_empty_sizes(shapes):
    assert_agree(lambda acc, x: (tw.tanh(acc * x), tw.sum(acc)), tensors(*shapes))


def test_kinks_and_ties_follow_pytorch():
    x = torch.tensor([[-1.0, 0, 0, 1, 2, 6]], dtype=F64, requires_grad=True)
    y = torch.tensor([-1.0, 0, 2, 0, 2, 3], dtype=F64, requires_grad=True)

    def epilogue(x, y):
        kinks = functional.relu(x), functional.leaky_relu(x), functional.relu6(x), abs(x), x.clamp(0, 1), x.floor()
        return *kinks, torch.maximum(x, y), torch.minimum(x, y), torch.where(y > 0, x, y), abs(x) ** abs(y)

    assert_agree(epilogue, [torch.ones(1, 1, dtype=F64), x, y])
    (gradient,) = torch.autograd.grad(twt.matmul(torch.ones(1, 1, dtype=F64), x, lambda x: tw.max(x * (x < 1), -1)), x)
    assert gradient.tolist() == [[0, 1, 0, 0, 0, 0]]


def test_captured_tensors_indices_and_integers():
    a, b, scale = tensors((3, LONG_K), (LONG_K, 4), ())
    target = torch.tensor([[2], [0], [3]])

    def loss_terms(matmul):
        def epilogue(acc, target, power):
            logits = scale * acc
            chosen = tw.where(tw.column_index(acc) == target, logits**power, 0.0)
            return tw.logsumexp(logits, -1), tw.sum(chosen, -1), acc > 0, tw.cast(acc, "i32")

        return with_gradients(lambda a, b, _: matmul(a, b, epilogue, (target, 2)), [a, b, scale])

    assert_close(loss_terms(twt.matmul), loss_terms(theirs))


def test_results_that_go_unused_and_inputs_that_need_no_gradient():
    a, b, bias = tensors((3, LONG_K), (LONG_K, 4), (4,))
    first, _ = twt.matmul(a.detach(), b, lambda acc, bias: (2 * acc, tw.sin(acc + bias)), (bias,))
    with Operators() as seen:
        first.sum().backward()
    assert seen.products == ["tilewright::fused", "tilewright::matmul"]
    assert bias.grad is None
    assert_close(b.grad, 2 * a.sum(0)[:, None].expand(-1, 4))


def test_only_what_the_derivative_reads_is_kept():
    a, b, bias = tensors((3, LONG_K), (LONG_K, 4), (4,))
    assert saved_sizes(applied(twt.matmul, lambda acc, bias: 2 * acc + bias), a, b, bias) == []
    assert saved_sizes(applied(twt.matmul, lambda acc, bias: tw.gelu(acc + bias)), a, b, bias) == [12]
    result = twt.matmul(a, b, lambda acc: tw.relu(acc + bias))
    assert [each.data_ptr() for each in result.grad_fn.saved_tensors[3:] if each is not None] == [result.data_ptr()]


@pytest.mark.parametrize(("k", "products"), [(LONG_K, 3), (SHORT_K, 4)])
def test_the_products_are_counted_and_all_are_ours(k, products):
    with FlopCounterMode(display=False) as counter, Operators() as seen:
        with_gradients(applied(twt.matmul, layer), layer_inputs(k))
    assert seen.products == ["tilewright::fused"] * 2 + ["tilewright::matmul"] * 2
    assert counter.get_total_flops() == products * 2 * 6 * k * 4


def test_gated(place):
    def ours(a, gate, up, bias, slope):
        def activation(x):
            return tw.silu(x * slope)

        return twt.gated_matmul(a, gate, up, activation, epilogue=lambda x, y: x + y, operands=(bias,))

    inputs = tensors((3, LONG_K), (LONG_K, 4), (LONG_K, 4), (4,), (), place=place)
    expected = with_gradients(lambda a, gate, up, bias, slope: tw.silu(a @ gate * slope) * (a @ up) + bias, inputs)
    assert_close(with_gradients(ours, inputs), expected)
    assert gradcheck(twt.gated_matmul, inputs[:3], fast_mode=True)


def errors(results, exact):
    return torch.stack([(x - y).norm() / y.norm() for x, y in zip(results, exact, strict=True)])


def test_autocast_is_as_accurate_as_pytorchs(place):
    def block(matmul):
        def epilogue(acc, bias):
            return tw.gelu(acc / 8 + bias), tw.logsumexp(acc / 8, -1)

        return lambda x, weight, bias: matmul(x, weight.T, epilogue, (bias,))

    inputs = tensors((2, 68, 72), (200, 72), (200,), dtype=F32, place=place)
    exact = with_gradients(block(theirs), [each.double() for each in inputs])
    ours = with_gradients(torch.autocast(place, BF16)(block(twt.matmul)), inputs)
    eager = with_gradients(lambda *xs: block(theirs)(*(x.bfloat16() for x in xs)), inputs)
    assert [each.dtype for each in ours] == [BF16, BF16, F32, F32, F32]
    assert (errors(ours, exact) <= 1.1 * errors(eager, exact)).all()


def test_function_transforms():
    def transformed(matmul):
        def loss(a, b, bias):
            return sum(each.sum() for each in flattened(matmul(a, b, reductions, (bias,))))

        a, b, bias = layer_inputs(grad=False)[:3]
        return torch.vmap(torch.func.grad(loss, (1, 2)), (0, None, None))(torch.stack([a, a * a]), b, bias)

    assert_close(transformed(twt.matmul), transformed(theirs))


def test_compiled_training(place):
    def model(matmul, a, b, bias, scale, residual):
        def epilogue(acc, residual):
            y = scale * functional.gelu(acc + bias) + residual
            return y, tw.cast(tw.logsumexp(y, -1), "f64"), tw.topk(y, 2)

        return matmul(a.sin(), b, epilogue, (residual,))

    compiled, inputs = torch.compile(model, fullgraph=True, backend="aot_eager"), layer_inputs(place=place)
    assert_close(with_gradients(partial(compiled, twt.matmul), inputs), with_gradients(partial(model, theirs), inputs))


def test_compiled_code_sees_a_closure_change():
    a, b, bias = tensors((3, LONG_K), (LONG_K, 4), (4,), grad=False)
    compiled = torch.compile(lambda: twt.matmul(a, b, lambda acc: gain * acc + bias), fullgraph=True, backend="eager")
    for gain in (0.5, 0.25):
        bias = bias + 1
        assert_close(compiled(), gain * a @ b + bias)


class Gated(torch.nn.Module):
    def forward(self, a, gate, up):
        return twt.gated_matmul(a, gate, up), twt.matmul(a, up, lambda acc: tw.sum(acc * 2 + 0.5, -1))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_trains(tmp_path, strict):
    inputs = tensors((3, LONG_K), (LONG_K, 4), (LONG_K, 4))
    examples = tuple(each.detach() for each in inputs)
    torch.export.save(torch.export.export(Gated(), examples, strict=strict), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    assert [node.target for node in program.graph.nodes].count(OPS.fused.default) == 2
    assert_close(with_gradients(program.module(), inputs), with_gradients(Gated(), inputs))


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("grad", [False, True])
def test_errors_name_the_argument(where, grad):
    a, b, bias = tensors((3, 5), (5, 4), (4,), place=where, grad=grad)
    add, text = (lambda acc, x: acc + x), '{"version":1,"nodes":[["array",[],1]],"results":[0]}'
    for error, message, call in [
        (ValueError, r"^operands\[0\] has shape \(3,\)", lambda: twt.matmul(a, b, add, (bias[1:],))),
        (TypeError, r"^operands\[0\] must be a tensor or a number", lambda: twt.matmul(a, b, add, (np.ones(4),))),
        (TypeError, "^operands must be a tuple", lambda: twt.matmul(a, b, add, bias)),
        (TypeError, r"^operands\[0\]", lambda: twt.matmul(a, b, add, (bias.cfloat(),))),
        (ValueError, "no epilogue to take them", lambda: twt.matmul(a, b, operands=(bias,))),
        (ValueError, "is on meta", lambda: twt.matmul(a.to("meta"), b.to("meta"), add, (torch.ones(4),))),
        (TypeError, "torch.softmax cannot be fused", lambda: twt.matmul(a, b, lambda acc: torch.softmax(acc, -1))),
        (ValueError, "cannot be fused", lambda: twt.matmul(a[None], b, lambda acc: tw.sum(acc, 0))),
        (TypeError, "torch.jit.trace cannot", lambda: torch.jit.trace(lambda a: twt.matmul(a, b, tw.relu), a)),
        (ValueError, "K is 4", lambda: twt.matmul(b, b, tw.relu)),
        (TypeError, "^up must be a tensor", lambda: twt.gated_matmul(a, b, None)),
        (ValueError, r"up has shape \(5, 3\)", lambda: twt.gated_matmul(a, b, b[:, 1:])),
        (TypeError, "but up is torch.float32", lambda: twt.gated_matmul(a, b, b.float())),
        (ValueError, "^activation must be", lambda: twt.gated_matmul(a, b, b, "sulu")),
        (ValueError, "it reads array 1", lambda: OPS.fused(a, b, None, [bias], text, [], [])),
        (ValueError, "^dtypes: there are 1", lambda: OPS.fused(a, b, None, [bias, bias], text, [], [F32, F32])),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.gpu
def test_a_training_step_in_a_cuda_graph():
    inputs = tensors((2, 68, 72), (72, 200), (72, 200), (200,), dtype=BF16, place="cuda")

    def step():
        a, gate, up, bias = inputs
        results = twt.gated_matmul(a, gate, up, epilogue=lambda x: (x * bias, tw.max(x, -1)))
        return *(x.detach() for x in results), *torch.autograd.grad(sum(x.square().sum() for x in results), inputs)

    assert_replays(step, inputs[0])


@pytest.mark.gpu
def test_inductor_trains_it():
    inputs, ours = layer_inputs(place="cuda"), applied(twt.matmul, layer)
    assert_close(with_gradients(torch.compile(ours, fullgraph=True), inputs), with_gradients(ours, inputs))
