"""`torch.compile(backend="tilewright")`.

Inductor's C++ takes seconds to compile, so most tests stop after the pass, and run its graphs with PyTorch's operators.
"""

import copy
import importlib
import logging
import subprocess
import sys
from collections import Counter
from typing import NamedTuple

import pytest
import torch
from functorch.compile import make_boxed_func
from tensors import with_ramped_gradients as with_gradients
from torch import nn
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.nn import functional as F  # noqa: N812

import tilewright.torch
from tilewright.torch.backend.compiler import FusionPass
from tilewright.torch.fused.operator import FUSED, decoded

aten = torch.ops.aten
B, S, K, N = 4, 128, 16, 512
"""Large enough for fusion to pay on a CPU."""


class Call(NamedTuple):
    operations: Counter
    results: int
    is_gated: bool


class Compiled:
    """A function, and the graphs that the pass made of it."""

    def __init__(self, function, dynamic=False, **options):
        self.graphs, self.options = [], {"fx_graph_cache": False, **options}
        self.run = torch.compile(function, backend=self._backend, fullgraph=True, dynamic=dynamic)

    def _backend(self, module, inputs):
        return compile_fx(module, inputs, inner_compile=self._fuse, config_patches=self.options)

    def _fuse(self, module, inputs, **_):
        view_to_reshape(module)
        guards = torch._guards.detect_fake_mode(inputs).shape_env.guards
        before = len(guards)
        FusionPass()(module.graph)
        assert len(guards) == before
        module.graph.lint()
        module.recompile()
        self.graphs.append(module.graph)
        return make_boxed_func(module.forward)

    def calls(self, graph=0):
        found = []
        for node in self.graphs[graph].find_nodes(op="call_function", target=FUSED):
            formula = decoded(node.args[4])
            operations = Counter(formula.nodes[each].op for each in formula.live())
            found.append(Call(operations, len(formula.results), node.args[2] is not None))
        return found

    def left(self, graph=0):
        """The operators that Inductor would make kernels of."""
        targets = (node.target for node in self.graphs[graph].nodes if isinstance(node.target, torch._ops.OpOverload))
        return Counter(x.overloadpacket.__name__ for x in targets if x is not FUSED and not x.is_view)


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def inputs(*shapes, dtype=torch.float32, **options):
    """x, a weight, and any others."""
    x, weight, *others = (torch.randn(shape, dtype=dtype) for shape in ((B, S, K), (N, K), *shapes))
    return [each.requires_grad_(**options) if options else each for each in (x, weight / K**0.5, *others)]


def infer(function, *arguments, **options):
    compiled = Compiled(function, **options)
    torch.testing.assert_close(compiled.run(*arguments), function(*arguments), rtol=1e-4, atol=1e-4, equal_nan=True)
    return compiled


def error(results, answers):
    return max(((x.double() - y).norm() / y.norm()).item() for x, y in zip(results, answers, strict=True))


def train(function, *arguments, leaves=None, **options):
    compiled, leaves = Compiled(function, **options), leaves or arguments
    assert error(with_gradients(compiled.run, arguments, leaves), with_gradients(function, arguments, leaves)) < 1e-4
    return compiled


class SwiGLU(nn.Module):
    def __init__(self, width=K, hidden=N):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(width, hidden), nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


# ---- What is fused


@pytest.mark.parametrize(
    ("activation", "cheap"),
    [
        (F.gelu, "normal_cdf"),
        (nn.GELU("tanh"), "sigmoid"),
        (F.silu, "sigmoid"),
        (lambda x: 0.5 * x * (1.0 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3.0))), "sigmoid"),
    ],
    ids=["gelu", "gelu_tanh", "silu", "gelu_new"],
)
def test_an_activation_and_its_derivative_join_the_products_before_them(activation, cheap):
    model, x = nn.Sequential(nn.Linear(K, N), nn.Linear(N, K)), inputs()[0]
    compiled = train(lambda x: model[1](activation(model[0](x))), x, leaves=list(model.parameters()))
    (forward,), (backward,) = compiled.calls(0), compiled.calls(1)
    assert compiled.left(0) == {"addmm": 1}
    assert compiled.left(1) == {"mm": 2, "sum": 1}
    assert backward.operations["sum"] == 1  # The first bias's gradient.
    for call in (forward, backward):
        assert call.operations[cheap] == 1
        assert {"normal_cdf", "sigmoid", "erf", "tanh", "div"} & set(call.operations) == {cheap}


def test_two_products_of_one_input_become_one_gated_kernel():
    model, x = SwiGLU().requires_grad_(False), inputs()[0]
    compiled = infer(model, x)
    assert [(each.is_gated, each.results) for each in compiled.calls()] == [(True, 1)]
    assert compiled.left() == {"addmm": 1}


@pytest.mark.parametrize("linear", [F.linear, tilewright.torch.linear])
def test_one_weight_for_both_is_gated_too_if_its_halves_meet(linear):
    x, weight, bias = inputs((N,))

    def function(join):
        up, gate = linear(x, weight, bias).chunk(2, -1)
        return join(F.silu(gate), up)

    gated, apart = (infer(function, join) for join in (torch.mul, lambda *both: both))
    assert [each.is_gated for each in gated.calls()] == [True]
    assert not gated.left()
    assert not apart.calls()
    assert apart.left()["addmm"] + apart.left()["linear"] == 1


def test_products_of_one_input_that_never_meet_stay_apart():
    x, weight, other = inputs((N, K))
    compiled = infer(lambda: (F.linear(x, weight).relu(), F.linear(x, other).relu()))
    assert [each.is_gated for each in compiled.calls()] == [False, False]


def test_every_pointwise_operator_has_pytorchs_values():
    def function(x, weight, other, mask):
        y = F.linear(x, weight)
        smooth = y.exp() + y.expm1() - (y.abs() + 1).log() + y.abs().log1p() * y.abs().sqrt() + (y * y + 1).rsqrt()
        smooth = torch.sub(smooth, y.sin() * y.cos() + y.erf() + y.tanh(), alpha=3) + (2 + y.sigmoid()).reciprocal()
        smooth = smooth + y**3 + (y.abs() + 1) ** -0.5 + (y.abs() + 1) ** 1.7 - y / (other.abs() + 1)
        steps = (y * 0 + other).round() + (y * 0 + other).floor() * (y * 0 + other).ceil() + y.sign()
        chosen = torch.where(((y > other) & mask) | ~(y <= 2) ^ y.isnan(), y.clamp(-1, 1), y.maximum(other))
        return smooth + steps + chosen + y.relu().minimum(other) * (y != 0) + (y >= 0).float()

    x, weight, other = inputs((N,))
    compiled = infer(function, x, weight, other, torch.rand(B, S, N) > 0.5)
    assert len(compiled.calls()) == 1
    assert compiled.left() == {"abs": 1, "add": 1}  # Of the vector.


@pytest.mark.parametrize("shape", [(B, S, N), (B, S, 1), (B, 1, N), (S, N), ()], ids=str)
def test_operands_broadcast(shape):
    x, weight, bias, other = inputs((N,), shape)
    compiled = infer(lambda: F.linear(x, weight, bias) * other)
    assert len(compiled.calls()) == 1
    assert not compiled.left()


def test_operands_that_need_different_shapes_are_not_both_taken():
    x, weight, first, second = inputs((B, 1, N), (2 * B, 1, N))
    infer(lambda: (F.linear(x, weight) * first).view(2 * B, S // 2, N) * second)


def test_a_batched_product_takes_a_mask_that_its_heads_share():
    q, k, mask = torch.randn(2, 4, 256, K), torch.randn(2, 4, 256, K), torch.rand(2, 1, 256, 256) > 0.5
    compiled = infer(lambda: (q @ k.mT / 4).masked_fill(mask, -torch.inf))
    assert len(compiled.calls()) == 1
    assert not compiled.left()


def test_a_sum_of_products_goes_to_the_last():
    x, weight, other_x, other_weight = inputs((B, S, K), (N, K))
    compiled = infer(lambda: F.linear(x, weight) + F.linear(other_x, other_weight))
    assert compiled.left() == {"mm": 1}


@pytest.mark.parametrize(
    ("reduce", "op"),
    [
        (lambda y: y.argmax(-1), "argmax"),
        (lambda y: y.min(-1, keepdim=True), "argmin"),
        (lambda y: y.square().mean(-1, keepdim=True), "sum"),
        (lambda y: y.amax((0, 1)), "max"),
        (lambda y: y.abs().sum(), "sum"),
        (lambda y: y.logsumexp(-1), "logsumexp"),
    ],
)
def test_a_reduced_product_is_never_stored(reduce, op):
    x, weight = inputs()
    compiled = infer(lambda: reduce(F.linear(x, weight)))
    (call,) = compiled.calls()
    assert call.operations[op] == 1
    stored = compiled.graphs[0].find_nodes(op="call_function", target=FUSED)[0].meta["val"]
    assert all(each.numel() <= B * S for each in stored)


def test_exponentials_with_a_given_shift_are_stored_and_summed():
    x, weight, shift = inputs((B, S, 1))
    compiled = infer(lambda: (powers := (F.linear(x, weight) - shift).exp(), powers.sum(-1)))
    assert [(each.results, each.operations["sum"]) for each in compiled.calls()] == [(2, 1)]


def test_a_reduction_leaves_out_the_columns_of_padding():
    (x, weight), target = inputs(), torch.randint(N - 7, (B * S,))
    weight[-7:] *= 100
    compiled = infer(lambda: F.cross_entropy(F.linear(x, weight)[..., :-7].flatten(0, 1), target))
    assert compiled.calls()[0].operations["logsumexp"]
    assert not infer(lambda: F.linear(x, weight)[..., 7:].argmin(-1)).calls()


def test_layers_of_an_accelerated_model_take_what_follows_them():
    layer = tilewright.torch.accelerate(nn.Linear(K, N)).requires_grad_(False)
    x, weight, other = inputs((B, S, N))
    assert not infer(lambda: layer(x) * other).left()
    assert not infer(lambda: tilewright.torch.matmul(x, weight.T) * other).left()
    invariant = infer(lambda: tilewright.torch.linear(x, weight, batch_invariant=True) * other)
    assert invariant.left() == {"linear": 1, "mul": 1}


# ---- What is left


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y,
        lambda y: (y * 2).softmax(-1),  # Inductor's kernel would read and write as much.
        lambda y: (y * 2).lgamma(),
        lambda y: y.double() * 2,
        lambda y: y.long() + 1,
        lambda y: y.transpose(0, 1) * 2,
        lambda y: y.sum(1),
        lambda y: y[:2, :2].relu(),
    ],
)
def test_what_cannot_be_fused_or_would_not_gain_stays_with_inductor(function):
    x, weight = inputs()
    assert not infer(lambda: function(F.linear(x, weight))).calls()


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 4), torch.float32), ((0, 4), torch.float32), ((512, 512), torch.int64)]
)
def test_tiny_empty_and_integer_products_stay(shape, dtype):
    a = torch.ones(shape, dtype=dtype)
    assert not infer(lambda: (a @ a.T).relu()).calls()


def test_an_operand_that_depends_on_the_product_makes_no_cycle():
    def function(x, weight):
        y = F.linear(x, weight).relu()
        return y * y.cumsum(-1) + y / y.sum(-1, keepdim=True)

    infer(function, *inputs())


def test_results_alias_and_inputs_change_as_in_eager_mode():
    def function(x, weight, total):
        y = F.linear(x, weight) + total
        total.mul_(2)
        x.zero_()
        return y, y.view(-1, N), y.clone(), y + total

    ours = inputs((B, S, N))
    theirs, compiled = copy.deepcopy(ours), Compiled(function)
    results = compiled.run(*ours)
    torch.testing.assert_close((results, ours), (function(*theirs), theirs))
    assert compiled.calls()
    assert results[0].data_ptr() == results[1].data_ptr() != results[2].data_ptr()


def test_the_gradient_of_a_maximum_still_finds_it():
    x, weight = inputs(requires_grad=True)
    train(lambda x, weight: (y := F.gelu(F.linear(x, weight))).amax(-1, True) + y.logsumexp(-1, True), x, weight)


def test_a_maximum_is_looked_for_in_the_arithmetic_that_found_it():
    x, weight, down = inputs((K, N), requires_grad=True)

    def function(x, weight, down):
        hidden = F.linear(x, weight).sigmoid()
        return F.linear(hidden, down) + (hidden * 1.1).exp().amax(-1, keepdim=True)

    compiled = train(function, x, weight, down)
    assert not any(each.operations["eq"] for each in compiled.calls(1))


def test_a_row_that_is_masked_whole_keeps_its_loss():
    (x, weight), mask, target = inputs(), torch.rand(B * S, 1) > 0.5, torch.randint(N, (B * S,))
    infer(lambda: F.cross_entropy(F.linear(x, weight).view(-1, N).masked_fill(mask, -1e30), target))


# ---- Types and shapes


def test_dynamic_shapes_compile_once():
    model = SwiGLU()

    def function(x, gate):
        return model.down(model.gate(x) * gate) + model(x)

    compiled, leaves = Compiled(function, dynamic=True), list(model.parameters())
    for batch, length in ((5, 130), (3, 7)):
        arguments = torch.randn(batch, length, K), torch.randn(batch, 1, N)
        assert (
            error(with_gradients(compiled.run, arguments, leaves), with_gradients(function, arguments, leaves)) < 1e-4
        )
    assert len(compiled.graphs) == 2
    assert compiled.calls(0)
    assert compiled.calls(1)


def test_under_autocast_the_error_is_no_more_than_pytorchs():
    model, x = SwiGLU(), torch.randn(2 * B, S, K)
    function, leaves = torch.autocast("cpu", torch.bfloat16)(model.forward), list(model.parameters())
    compiled, answers = Compiled(function), with_gradients(model, [x], leaves)
    results = with_gradients(compiled.run, [x], leaves)
    assert results[0].dtype == torch.bfloat16
    assert error(results, answers) <= error(with_gradients(function, [x], leaves), answers)
    assert compiled.calls(0)
    assert compiled.calls(1)


def test_a_softmax_agrees_with_the_logits_as_they_are_stored():
    (x, weight), target = inputs(dtype=torch.bfloat16), torch.randint(4 * N, (B * S,))

    def function(x, weight):
        logits = F.linear(x, weight).view(B * S, -1)
        return logits, F.cross_entropy(logits.float(), target, reduction="none")

    compiled = Compiled(function)
    logits, losses = compiled.run(x * 16, weight.repeat(4, 1))
    assert compiled.calls()[0].operations["logsumexp"]
    torch.testing.assert_close(losses, F.cross_entropy(logits.float(), target, reduction="none"), rtol=1e-5, atol=1e-4)


def test_emulated_precision_casts_round_every_step():
    x, weight, other = (each.round() for each in inputs((B, S, N), dtype=torch.bfloat16))

    def function():
        return (F.linear(x, weight) * 1.37 + other) * 0.71

    compiled = Compiled(function, emulate_precision_casts=True)
    assert torch.equal(compiled.run(), function())
    assert compiled.calls()


# ---- Whole models


def language_model(name, width=32, vocabulary=1000):
    transformers = importlib.import_module("transformers")
    if name == "llama":
        sizes = {"hidden_size": width, "intermediate_size": 16 * width, "num_attention_heads": 2}
        config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=vocabulary, **sizes)
    else:
        sizes = {"n_embd": width, "n_inner": 16 * width, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = transformers.GPT2Config(n_layer=1, vocab_size=vocabulary, **sizes, **no_dropout)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.loss_type = "ForCausalLM"  # Or GPT-2 would warn, which breaks the graph.
    return model


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_language_model_trains(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # transformers would take our helper for the package.
    model, tokens = language_model(name), torch.randint(1000, (B, S))

    def loss(tokens):
        return model(tokens, labels=tokens, use_cache=False).loss

    compiled = train(loss, tokens, leaves=list(model.parameters()))
    for graph in (0, 1):
        assert sum(each.operations["sigmoid"] for each in compiled.calls(graph)) == 1
        assert not {"sigmoid", "tanh"} & set(compiled.left(graph))
    assert compiled.calls(0)[-1].operations["logsumexp"]


# ---- Through Inductor


def kernels_run(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return Counter(each.name for each in profile.events())


def test_inductor_runs_the_fused_kernels_forward_and_backward(place, caplog):
    model = nn.Sequential(nn.Linear(K, N, bias=False), nn.GELU(), nn.Linear(N, K, bias=False)).to(place)
    compiled, leaves = (
        torch.compile(model, backend="tilewright", options={"fx_graph_cache": False}),
        [*model.parameters()],
    )
    x = torch.randn(B if place == "cpu" else 64 * B, S, K, device=place)  # A GPU needs more, for fusion to pay.
    with caplog.at_level(logging.INFO, "tilewright.torch.backend"):
        assert error(with_gradients(compiled, [x], leaves), with_gradients(model, [x], leaves)) < 1e-4
    counts = kernels_run(lambda: with_gradients(compiled, [x], leaves))
    assert (counts["tilewright::fused"], counts["aten::mm"]) == (2, 3)  # Eager mode has five products, and two GELUs.
    assert sum("is fused" in each for each in caplog.messages) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "dynamic"), [("default", True), ("reduce-overhead", False)])
def test_bf16_on_a_gpu_has_no_more_error_than_pytorch(mode, dynamic):
    model = SwiGLU(256, 2048).cuda().bfloat16()
    exact, compiled = (
        copy.deepcopy(model).double(),
        torch.compile(model, backend="tilewright", mode=mode, dynamic=dynamic),
    )
    for length in (1024, 1024, 1024, 520):  # The third replays a CUDA graph.
        x = torch.randn(B, length, 256, device="cuda", dtype=torch.bfloat16)
        answers = with_gradients(exact, [x.double()], [*exact.parameters()])
        ours, theirs = (error(with_gradients(each, [x], [*model.parameters()]), answers) for each in (compiled, model))
        assert ours <= 1.02 * theirs
    counts = kernels_run(lambda: with_gradients(compiled, [x[:, :512].contiguous()], [*model.parameters()]))
    assert counts["tilewright::fused"] >= 2


def test_a_users_pass_runs_first_and_decides_whether_graphs_are_cached():
    class Counting(CustomGraphPass):
        def __init__(self, name):
            self.name, self.products = name, []

        def __call__(self, graph):
            self.products += graph.find_nodes(op="call_function", target=aten.mm.default)

        def uuid(self):
            return self.name

    (x, weight), own = inputs(), Counting(None)
    compiled = torch.compile(
        lambda: F.linear(x, weight).relu(), backend="tilewright", options={"post_grad_custom_pre_pass": own}
    )
    assert kernels_run(compiled)["tilewright::fused"]
    assert len(own.products) == 1
    assert FusionPass(own).uuid() is FusionPass(print).uuid() is None
    assert len({FusionPass(each).uuid() for each in (None, Counting("a"), Counting("a"), Counting("b"))}) == 3


@pytest.mark.parametrize("option", ["no_such_option", "cpp_wrapper"])
def test_an_option_that_cannot_work_is_named(option):
    with pytest.raises(RuntimeError, match=option):
        torch.compile(lambda x: x + 1, backend="tilewright", options={option: True})(torch.ones(1))


@pytest.mark.slow
def test_importing_the_package_names_the_backend_without_loading_inductor():
    program = """
import sys, tilewright.torch
assert not {"torch._dynamo", "torch._inductor"} & set(sys.modules)
from torch._dynamo.backends import registry
assert "tilewright" in registry._BACKENDS
assert registry.lookup_backend("tilewright").__name__ == "compile_graph"
"""
    subprocess.run([sys.executable, "-c", program], check=True)
