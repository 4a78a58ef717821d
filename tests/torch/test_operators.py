"""tilewright.torch's operators. The oracle is PyTorch's own arithmetic, in f64."""

import weakref
from functools import partial

import pytest
import torch
from tensors import BF16, F16, F32, F64, Operators, assert_replays, tensors, with_gradients
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
import tilewright.torch as twt

OPS = torch.ops.tilewright
UNFUSED = {
    None: lambda x: x,
    "relu": functional.relu,
    "leaky_relu": functional.leaky_relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
SHAPES = [
    ((3, 5), (5, 4)),
    ((5,), (5,)),
    ((5,), (2, 5, 4)),
    ((2, 3, 5), (5,)),
    ((2, 3, 5), (5, 4)),
    ((3, 5), (2, 5, 4)),
    ((2, 1, 3, 5), (3, 5, 4)),
    ((1, 3, 1), (1, 1, 1)),
    ((0, 5), (5, 4)),
    ((3, 0), (0, 4)),
    ((0, 3, 5), (1, 5, 4)),
]
LAYER = ((2, 3, 5), (4, 5), (4,), (2, 3, 4))
"""The shapes of x, the weight, the bias and the residual."""


def unfused(x, weight, bias=None, activation=None, residual=None):
    result = UNFUSED[activation](functional.linear(x, weight, bias))
    return result if residual is None else result + residual


def layer(linear, activation="gelu"):
    return lambda x, weight, bias, residual: linear(x, weight, bias, activation, residual)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_matmul_and_its_gradients(place, shapes):
    inputs = tensors(*shapes, place=place)
    assert_close(with_gradients(twt.matmul, inputs), with_gradients(torch.matmul, inputs))
    assert twt.matmul(*(each.to("meta") for each in inputs)).shape == torch.matmul(*inputs).shape


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [SHAPES[2], SHAPES[6]], ids=str)
def test_gradcheck_of_matmul(place, shapes):
    inputs = tensors(*shapes, place=place)
    assert gradcheck(twt.matmul, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(twt.matmul, inputs, fast_mode=True)


@pytest.mark.parametrize("activation", UNFUSED)
def test_each_activation_with_two_derivatives(place, activation):
    inputs, ours = tensors(*LAYER, place=place), layer(twt.linear, activation)
    assert_close(with_gradients(ours, inputs), with_gradients(layer(unfused, activation), inputs))
    assert gradcheck(ours, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(ours, inputs, fast_mode=True)


@pytest.mark.parametrize(
    "shapes",
    [((5,), (4, 5), (4,), (4,)), ((3, 5), (5,), (), (1,)), ((0, 5), *LAYER[1:3], (4,)), ((3, 0), (4, 0), (4,), (3, 1))],
    ids=str,
)
def test_linear_with_vectors_broadcasts_and_empty_sizes(place, shapes):
    inputs = tensors(*shapes, place=place)
    expected = with_gradients(lambda x, weight, bias, skip: (x @ weight.t() + bias).relu() + skip, inputs)
    assert_close(with_gradients(layer(twt.linear, "relu"), inputs), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-4), (BF16, 0.03), (F16, 0.004)], ids=str)
def test_narrow_types(place, dtype, tolerance):
    inputs = tensors((2, 68, 72), (200, 72), (200,), (2, 68, 200), dtype=dtype, place=place)
    expected = with_gradients(layer(unfused), [each.double() for each in inputs])
    for ours, exact in zip(with_gradients(layer(twt.linear), inputs), expected, strict=True):
        assert ours.dtype == dtype
        assert (ours - exact).abs().max() <= tolerance * exact.abs().max() / 2


@pytest.mark.parametrize(("wanted", "products"), [((0, 1, 2, 3), 2), ((0,), 1), ((1,), 1), ((2,), 0), ((3,), 0)])
def test_backward_runs_only_the_products_needed_and_all_on_our_kernels(wanted, products):
    inputs = [each.requires_grad_(number in wanted) for number, each in enumerate(tensors(*LAYER))]
    with Operators() as seen:
        ours = with_gradients(layer(twt.linear), inputs)
    derivative = ["tilewright::fused"] * (wanted != (3,))
    assert seen.products == ["tilewright::linear_with_sums", *derivative] + ["tilewright::matmul"] * products
    assert_close(ours, with_gradients(layer(unfused), inputs))


@pytest.mark.parametrize("shapes", [((3, 5), (4, 5), ()), ((3, 5), (4, 5), (1,)), ((5,), (5,), ())], ids=str)
def test_a_wider_residual_gives_the_type_that_adding_it_would(shapes):
    x, weight, residual = tensors(*shapes, grad=False)
    arguments = (x.float(), weight.float(), None, None, residual)
    assert_close(twt.linear(*arguments), unfused(*arguments), atol=1e-5, rtol=0)


def test_lazily_negated_views():
    (pairs,) = tensors((4, 4, 2))

    def through_views(linear):
        view = torch.view_as_complex(pairs).conj().imag
        with torch.no_grad():
            direct = [linear(x, x.t()) for x in (pairs[..., 1], view, pairs[..., 1])]
        return direct, with_gradients(lambda _: linear(view, view, view[0], "tanh", view), [pairs])

    assert_close(through_views(twt.linear), through_views(unfused))


def test_a_frozen_layer_does_not_keep_its_input():
    x, weight = tensors(*LAYER[:2])
    hidden = x * 2
    result, reference = twt.linear(hidden, weight.detach()), weakref.ref(hidden)
    del hidden
    assert result.requires_grad and reference() is None


def test_gradients_have_their_operands_layouts():
    x, weight = tensors(*LAYER[:2])
    for stored in (weight, weight.detach().T.contiguous().T.requires_grad_()):
        assert with_gradients(twt.linear, [x, stored])[2].stride() == stored.stride()


def test_results_may_be_changed_in_place_but_saved_operands_may_not():
    inputs = tensors(*LAYER)
    doubled = [with_gradients(lambda *xs, f=f: layer(f)(*xs).mul_(2), inputs) for f in (twt.linear, unfused)]
    assert_close(*doubled)
    result = twt.linear(*inputs[:2])
    inputs[1].detach().zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


def test_a_gradient_that_autograd_knows_to_be_zero():
    a, b = tensors(*SHAPES[0])
    for function in (torch.sin, torch.sgn):
        assert_close(
            *(with_gradients(lambda a, b, f=f, g=function: g(f(a, b)), [a, b]) for f in (twt.matmul, torch.matmul))
        )


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("grad", [False, True])
def test_errors_name_the_argument(where, grad):
    x, weight, bias, residual = tensors(*LAYER, place=where, grad=grad)
    for error, message, call in [
        (ValueError, r"a has shape \(2, 3, 5\) and b has shape \(4, 5\): K is 5", lambda: twt.matmul(x, weight)),
        (ValueError, "at least one axis", lambda: twt.matmul(bias[0], bias)),
        (ValueError, "batch axes", lambda: twt.matmul(x, weight.T.expand(3, 5, 4))),
        (TypeError, "a is torch.float64 but b is torch.float32", lambda: twt.matmul(x, weight.T.float())),
        (TypeError, "^a is torch.int8.*tw.matmul", lambda: twt.matmul(x.char(), weight.T.char())),
        (ValueError, r"weight has shape \(5, 4\)", lambda: twt.linear(x, weight.T)),
        (ValueError, r"weight has shape \(1, 4, 5\)", lambda: twt.linear(x, weight[None])),
        (ValueError, r"^bias has shape \(3,\)", lambda: twt.linear(x, weight, bias[1:])),
        (TypeError, "but bias is torch.float32", lambda: twt.linear(x, weight, bias.float())),
        (ValueError, "^residual has shape", lambda: twt.linear(x[0], weight, residual=residual)),
        (ValueError, "^activation must", lambda: OPS.linear(x, weight, None, "sulu")),
        (ValueError, "is on meta", lambda: twt.linear(torch.ones(5, dtype=F64), weight.to("meta"))),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_sparse_tensors_are_refused():
    x, weight = tensors((3, 5), (4, 5), grad=False)
    with pytest.raises(TypeError, match=r"^weight: sparse"):
        twt.linear(x, weight.to_sparse())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shapes", "more"),
    [
        ("matmul", SHAPES[6], ()),
        ("linear", LAYER[:2], ()),
        ("linear", LAYER, ("gelu",)),
        ("linear_with_sums", LAYER, ("silu",)),
    ],
    ids=["matmul", "bare", "fused", "with accumulators"],
)
def test_opcheck(place, name, shapes, more):
    inputs = tensors(*shapes, place=place)
    outcomes = torch.library.opcheck(getattr(OPS, name).default, (*inputs[:3], *more, *inputs[3:]))
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("narrow", [BF16, F16], ids=str)
def test_autocast_does_what_it_does_to_pytorchs_own(place, narrow):
    inputs = tensors(*LAYER, dtype=F32, place=place)
    pairs = [
        (layer(twt.linear), layer(unfused), inputs),
        (twt.linear, functional.linear, inputs[:3]),
        (twt.matmul, torch.matmul, [inputs[0].to(narrow), inputs[1].T]),
        (twt.linear, functional.linear, [each.double() for each in inputs[:3]]),
    ]
    for ours, theirs, arguments in pairs:
        ours, theirs = (torch.autocast(place, narrow)(each) for each in (ours, theirs))
        assert_close(with_gradients(ours, arguments), with_gradients(theirs, arguments), atol=0.05, rtol=0.02)
    with torch.no_grad():
        assert twt.linear(*inputs[:3]).dtype == F32
        with torch.autocast(place, narrow):
            with pytest.raises(ValueError, match="weight has shape"):
                twt.linear(inputs[0], inputs[1].T)
            assert twt.linear(*inputs[:3]).dtype == narrow


def block(linear, matmul):
    return lambda x, weight, bias, residual: matmul(linear(x.sin(), weight, bias, "gelu", residual), weight).cos()


def test_compiled_training_with_changing_sizes(place):
    compiled = torch.compile(block(twt.linear, twt.matmul), fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, stance in [(3, "default"), (7, "fail_on_recompile")]:
        inputs = tensors((2, rows, 5), *LAYER[1:3], (2, rows, 4), place=place)
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, inputs), with_gradients(block(unfused, torch.matmul), inputs))


def test_compiled_autocast(place):
    inputs, ours = tensors(*LAYER, dtype=F32, place=place), torch.autocast(place, BF16)(layer(twt.linear))
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(compiled, inputs), with_gradients(ours, inputs), atol=0.05, rtol=0.02)


def test_an_exported_program_holds_the_operator_and_trains(tmp_path):
    model, (x,) = twt.Linear(5, 4, dtype=F64), tensors(LAYER[0])
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    assert [node.target for node in program.graph.nodes if node.op == "call_function"] == [OPS.linear.default]
    assert_close(with_gradients(program.module(), [x]), with_gradients(model, [x]))


def test_the_profiler_sees_the_operators():
    x, weight = tensors(*LAYER[:2], grad=False)
    with torch.autograd.profiler.profile() as profile:
        twt.linear(x, weight)
    assert "tilewright::linear" in [event.name for event in profile.function_events]


def flops(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        function(*inputs)
    return counter.get_total_flops()


def test_flops_are_counted_as_pytorchs_own_are():
    assert flops(twt.Linear(32, 16), torch.ones(8, 32)) == 8192

    def gated(linear):
        return lambda x, gate, up: linear(x, gate, None, "silu") * linear(x, up)

    for ours, theirs, shapes in [
        (layer(twt.linear), layer(unfused), LAYER),
        (gated(twt.linear), gated(unfused), (*LAYER[:2], LAYER[1])),
        (twt.matmul, torch.matmul, SHAPES[6]),
    ]:
        inputs = tensors(*shapes)
        assert flops(torch.no_grad()(ours), *inputs) == flops(theirs, *inputs) > 0
        assert flops(with_gradients, ours, inputs) == flops(with_gradients, theirs, inputs)


@pytest.mark.slow
def test_function_transforms(place):
    x, weight, bias, residual = tensors(*LAYER, place=place, grad=False)

    def transformed(linear, matmul):
        def loss(weight, x, residual):
            return linear(x, weight, bias, "silu", residual).square().sum()

        return (
            torch.vmap(torch.func.grad(loss), (None, 0, 0))(weight, x, residual),
            torch.func.hessian(loss)(weight, x[0], residual[0]),
            torch.func.jacfwd(torch.func.jacfwd(loss))(weight, x[0], residual[0]),
            torch.func.jacfwd(torch.func.hessian(lambda y: matmul(matmul(y, y), y)))(weight[:2, :2]),
            torch.func.linearize(lambda y: matmul(y, y.T), weight)[1](weight),
            torch.vmap(matmul, (1, None))(x[0].T, weight[0]),
            torch.vmap(matmul, (None, 0))(x, weight),
            torch.vmap(matmul, (0, None))(weight, x.mT),
        )

    assert_close(transformed(twt.linear, twt.matmul), transformed(unfused, torch.matmul))


def twice_forwards(function):
    return lambda x: torch.func.jvp(lambda y: torch.func.jvp(function, (y,), (x,))[1], (x,), (x,))


@pytest.mark.parametrize("transform", [torch.func.grad, twice_forwards], ids=lambda each: each.__name__)
def test_a_transform_in_compiled_code(place, transform):
    (x,) = tensors((3, 5), place=place, grad=False)
    ours, theirs = (transform(lambda x, f=f: f(x, x).sin().sum()) for f in (twt.linear, unfused))
    assert_close(torch.compile(ours, fullgraph=True, backend="aot_eager")(x), theirs(x))


def test_a_tangent_is_carried_or_refused_but_never_dropped(place):
    a, b, tangent = tensors(*SHAPES[0], (3, 5), place=place, grad=False)
    tw.matmul(a, b)
    recorded = twt.matmul(a, leaf := b.clone().requires_grad_())
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(a, tangent)
        assert_close(forward_ad.unpack_dual(twt.matmul(dual, b)).tangent, tangent @ b)
        (gradient,) = torch.autograd.grad(recorded, leaf, forward_ad.make_dual(a @ b, tangent @ b))
        assert_close(forward_ad.unpack_dual(gradient).tangent, a.T @ tangent @ b)
        with pytest.raises(TypeError, match=r"^a: .*tangent.*tilewright.torch.matmul"):
            tw.matmul(dual, b)
        with pytest.raises(NotImplementedError, match="jvp"):
            OPS.matmul(dual, b)


@pytest.mark.gpu
def test_a_training_step_in_a_cuda_graph():
    inputs = tensors((2, 68, 72), (200, 72), (200,), (2, 68, 200), dtype=BF16, place="cuda")

    def step():
        result = block(twt.linear, twt.matmul)(*inputs)
        return result.detach(), *torch.autograd.grad(result.sum(), inputs)

    assert_replays(step, inputs[0])


@pytest.mark.gpu
def test_inductor_with_its_cuda_graphs():
    def ours(x, weight, bias, residual):
        return twt.matmul(twt.linear(x, weight, bias, "relu", residual), weight)

    compiled = torch.compile(ours, fullgraph=True, mode="reduce-overhead")
    inputs = tensors((40, 72), (88, 72), (88,), (40, 88), dtype=BF16, place="cuda", grad=False)
    for _ in range(4):  # It warms up, records, and then replays.
        inputs[0] += 1
        assert_close(compiled(*inputs), ours(*inputs), atol=0, rtol=0)


@pytest.mark.gpu
def test_tf32_only_where_pytorch_is_allowed_it(monkeypatch):
    a, b = tensors((512, 512), (512, 512), dtype=F32, place="cuda", grad=False)
    assert torch.equal(twt.matmul(a, b), tw.matmul(a, b))
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    assert torch.equal(twt.matmul(a, b), tw.matmul(a, b, precision="tf32"))
