"""MLP blocks that accelerate fuses."""

import copy
import importlib
import pickle
import sys
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from support import forbid_planning
from tensors import BF16, F32, F64, Operators, compiled_backward
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright.torch as twt
from tilewright.torch.blocks.program import Frame

WIDTH, INNER, ROWS = 16, 32, (2, 5)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Gated(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, INNER, bias), nn.Linear(WIDTH, INNER, bias)
        self.act, self.drop, self.down = nn.SiLU(), nn.Dropout(0.0), nn.Linear(INNER, WIDTH, bias)

    def forward(self, x):
        return self.down(self.drop(self.act(self.gate(x)) * self.up(x)))


class Functional(Gated):
    def forward(self, x, scale=2):
        up = self.up(x)
        return x + scale * self.down(up * functional.silu(self.gate(x)))[..., :WIDTH]


class Halved(Gated):
    def __init__(self, bias=True):
        super().__init__(bias)
        self.gate, self.up = None, nn.Linear(WIDTH, 2 * INNER, bias)

    def forward(self, x):
        up, gate = self.up(x).chunk(2, -1)
        return self.down(self.act(gate) * up)


class Branching(Gated):
    def forward(self, x):
        hidden = self.act(self.gate(x)) * self.up(x)
        if self.training and hidden.dtype != torch.int8:
            hidden = hidden / 2
        return self.down(hidden)


class Keyword(Gated):
    def forward(self, x):
        return self.down(functional.gelu(self.up(x), approximate="tanh"))


def plain():
    return nn.Sequential(nn.Linear(WIDTH, INNER), nn.GELU("tanh"), nn.Linear(INNER, WIDTH))


def pair(model, *arguments, **options):
    return model, twt.accelerate(copy.deepcopy(model), *arguments, **options)


def tokens(dtype=F32, place="cpu"):
    return torch.randn(*ROWS, WIDTH).to(place, dtype).requires_grad_()


def outcome(model, x, run=None):
    """The result, and the gradients of all that has one."""
    y = (run or model)(x)
    leaves = [each for each in (x, *model.parameters()) if each.requires_grad]
    dy = torch.linspace(-1, 1, y.numel(), device=y.device).view(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, leaves, dy, materialize_grads=True)


@contextmanager
def activations():
    """Lists PyTorch's own, forward and backward. Under a mode of PyTorch's, nothing would be fused."""
    found = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield found
    names = [event.name for event in profile.events()]
    found += [name for name in names if name.startswith(("aten::silu", "aten::gelu", "aten::tanh", "aten::relu"))]


def is_fused(model, x):
    with activations() as found:
        model(x)
    return not found


def blocks_of(model):
    return [entry.detail for entry in twt.report(model) if entry.kind == "block"]


SHAPES = {
    "gated": (Gated, "down(silu(gate(x)) * up(x))"),
    "biases": (partial(Gated, bias=True), "down(silu(gate(x)) * up(x))"),
    "functional": (Functional, "down(silu(gate(x)) * up(x))"),
    "halved": (Halved, "down(silu(gate(x)) * up(x))"),
    "branching": (Branching, "silu(gate(x)) * up(x)"),
    "keyword": (partial(Keyword, bias=True), "down(gelu_tanh(up(x)))"),
    "sequential": (plain, "down(gelu_tanh(up(x)))"),
    "half a block": (lambda: plain()[:2], "gelu_tanh(up(x))"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_fused_forward_and_backward(shape, place):
    make, formula = SHAPES[shape]
    (theirs, ours), x = pair(make().to(place)), tokens(place=place)
    assert blocks_of(ours) == [formula]
    assert_close(outcome(ours, x), outcome(theirs, x))
    with activations() as found:
        outcome(ours, x)
        with torch.inference_mode():
            inferred = ours(x)
    assert not found and not is_fused(theirs, x)
    assert_close(inferred, theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())
    assert isinstance(ours, type(theirs)) and type(ours).__name__ == type(theirs).__name__


HUGGING_FACE = {
    "llama.LlamaMLP": "down(silu(gate(x)) * up(x))",
    "phi3.Phi3MLP": "down(silu(gate(x)) * up(x))",
    "gemma.GemmaMLP": "down(gelu_tanh(gate(x)) * up(x))",
    "t5.T5DenseGatedActDense": "gelu_tanh(gate(x)) * up(x)",
    "gpt2.GPT2MLP": "down(gelu_tanh(up(x)))",
    "gpt_neox.GPTNeoXMLP": "down(gelu(up(x)))",
    "bert.BertIntermediate": "gelu(up(x))",
}


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_hugging_faces_blocks(transformers, name):
    family, kind = name.split(".")
    kind = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), kind)
    config = transformers.AutoConfig.for_model(family, **{"feed_forward_proj": "gated-gelu"} if family == "t5" else {})
    config.hidden_size, config.intermediate_size, config.d_ff = WIDTH, INNER, INNER
    (theirs, ours), x = pair(kind(INNER, config) if family == "gpt2" else kind(config)), tokens()
    assert blocks_of(ours) == [HUGGING_FACE[name]] and is_fused(ours, x)
    outcomes = []
    for model in (theirs, ours):
        torch.manual_seed(1)  # For their dropout.
        outcomes.append(outcome(model, x))
    assert_close(*outcomes)
    assert [each.stride() for each in outcomes[1][2:]] == [each.stride() for each in ours.parameters()]


@pytest.mark.parametrize("make", [partial(Gated, bias=True), plain])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_has_no_more_error_than_pytorchs(make, autocast, place):
    exact, x = make().to(place, BF16).double(), torch.randn(300, WIDTH).to(place, BF16)
    answers, errors = outcome(exact, x.double().requires_grad_()), []
    for model in pair(copy.deepcopy(exact).to(F32 if autocast else BF16)):
        run = torch.autocast(torch.device(place).type, BF16, autocast)(model)
        results = outcome(model, x.to(F32 if autocast else BF16).requires_grad_(), run)
        errors.append(
            sum((each - answer).norm() / answer.norm() for each, answer in zip(results, answers, strict=True))
        )
        assert results[0].dtype is BF16
    assert errors[1] <= errors[0] and is_fused(run, x)


@pytest.mark.parametrize("trained", ["x", "gate.weight", "up.bias", "down.weight", "x down.bias"])
def test_only_some_gradients_are_wanted(trained):
    model, x = Gated(bias=True).requires_grad_(False), tokens().requires_grad_("x" in trained.split())
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trained.split())
    assert_close(*(outcome(each, x) for each in pair(model)))


def test_training_keeps_only_the_preactivations():
    def saved_by(model, x):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: shapes.append(tensor.shape), lambda _: None):
            model(x)
        return [shape[-1] for shape in shapes if shape[:-1] == ROWS]

    model = twt.accelerate(Gated())
    assert saved_by(model, tokens()) == [WIDTH, INNER, INNER]
    assert saved_by(model.requires_grad_(False), tokens()) == [INNER, INNER]


@pytest.mark.parametrize("make", [partial(Gated, bias=True), Branching, plain])
@pytest.mark.parametrize("frozen", [False, True])
def test_second_derivatives(make, frozen):
    def penalty_gradients(model):
        leaves = [each for each in (x, *model.parameters()) if each.requires_grad]
        first = torch.autograd.grad(model(x).square().sum(), leaves, create_graph=True)
        (of_a_sum,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in (*first, of_a_sum)), leaves)

    x = tokens(F64)
    assert_close(*map(penalty_gradients, pair(make().double().requires_grad_(not frozen))))


@pytest.mark.parametrize("shape", [(WIDTH,), (1, 1, WIDTH), (0, WIDTH)])
def test_a_vector_one_row_and_none(shape):
    x = torch.randn(shape, requires_grad=True)
    assert_close(*(outcome(each, x) for each in pair(Gated(bias=True))))


def changed_in_place(model, x):
    return model(x).mul_(2)


def with_a_default_device(model, x):
    with torch.device("cpu"):
        return model(x)


FUSED_USES = {
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "by keyword": lambda model, x: model(x=x),
    "changed in place": changed_in_place,
    "default device": with_a_default_device,
    "other parameters": lambda model, x: torch.func.functional_call(model, {"up.weight": 2 * model.up.weight}, x),
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model))(x),
}


@pytest.mark.parametrize("use", FUSED_USES)
def test_it_stays_fused(use):
    (theirs, ours), x = pair(Gated()), tokens()
    with activations() as found:
        result = outcome(ours, x, partial(FUSED_USES[use], ours))
    assert not found
    assert_close(result, outcome(theirs, x, partial(FUSED_USES[use], theirs)))


def test_backward_twice_in_batches_and_through_a_reentrant_checkpoint():
    def gradients(model):
        x.grad, y = None, model(x)
        batched = torch.autograd.grad(y, x, dys, retain_graph=True, is_grads_batched=True)
        (y + checkpoint(model, x, use_reentrant=True)).sum().backward()
        return batched, x.grad, [each.grad for each in model.parameters()]

    x, dys = tokens(), torch.randn(3, *ROWS, WIDTH)
    assert_close(*map(gradients, pair(Gated())))


def test_a_checkpoint_does_not_repeat_the_down_product(monkeypatch):
    model, kernels, calls = twt.accelerate(Gated()), sys.modules["tilewright.torch.blocks.kernels"], []
    down_into = kernels.down_into
    monkeypatch.setattr(kernels, "down_into", lambda *arguments: calls.append(down_into(*arguments)))
    checkpoint(model, tokens(), use_reentrant=False).sum().backward()
    assert len(calls) == 1


@pytest.mark.parametrize("member", ["act", "up", "down"])
def test_a_hook_may_come_or_go_before_a_checkpoint_is_recomputed(member):
    def run(model, x):
        with model.get_submodule(member).register_forward_hook(lambda *_: None):
            y = checkpoint(model, x, use_reentrant=False)
        return checkpoint(model, y, use_reentrant=False)

    def gradients(model):
        loss = run(model, x).square().sum()
        with FlopCounterMode(display=False):
            loss.backward(retain_graph=True)
        loss.backward()
        return [each.grad for each in model.parameters()]

    x = tokens()
    assert_close(*map(gradients, pair(Gated())))


def test_compiled_autograd_of_a_block_and_of_linear():
    (theirs, ours), x = pair(Gated()), tokens()
    functional.silu(theirs.up(theirs(x))).sum().backward()
    compiled_backward(twt.linear(ours(x), ours.up.weight, activation="silu").sum())
    assert_close(*[[each.grad for each in model.parameters()] for model in (ours, theirs)])


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + x.sum(-1, keepdim=True)


class Tagged(torch.Tensor):
    pass


def negated(module, inputs, output):
    return -output


def doubled(module, first, *_):
    return tuple(2 * each for each in first)


CHANGES = {
    "forward hook": lambda member: member.register_forward_hook(negated),
    "forward pre-hook": lambda member: member.register_forward_pre_hook(doubled),
    "backward hook": lambda member: member.register_full_backward_hook(doubled),
    "backward pre-hook": lambda member: member.register_full_backward_pre_hook(doubled),
    "patch": lambda member: setattr(member, "forward", lambda x: -type(member).forward(member, x)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("member", ["gate", "up", "act", "drop", "down"])
def test_a_member_that_is_watched_is_called(member, change):
    models, x = pair(Gated()), tokens()
    before = outcome(models[1], x)
    for model in models:
        CHANGES[change](getattr(model, member))
    after = outcome(models[1], x)
    assert_close(after, outcome(models[0], x))
    assert not torch.allclose(after[1], before[1])


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_global_hook_sees_every_member(kind):
    model, seen = twt.accelerate(Gated()), set()
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(lambda module, *_: seen.add(module)):
        outcome(model, tokens())
    nn.modules.module._global_is_full_backward_hook = None  # Removing the hook does not reset it.
    assert seen == set(model.modules())


LATER = {
    "adapter on the up": lambda model: setattr(model, "up", Adapted(model.up)),
    "adapter on the down": lambda model: setattr(model, "down", Adapted(model.down)),
    "another activation": lambda model: setattr(model, "act", nn.Softmax(-1)),
    "dropout": lambda model: setattr(model.drop, "p", 0.5),
    "one bias": lambda model: setattr(model.up, "bias", nn.Parameter(torch.ones(INNER))),
    "an up that broadcasts": lambda model: setattr(model.up, "weight", nn.Parameter(torch.ones(1, WIDTH))),
    "parametrised": lambda model: [parametrizations.spectral_norm(each) for each in (model.gate, model.down)],
    "pruned": lambda model: prune.l1_unstructured(model.gate, "weight", 0.5),
    "subclass": lambda model: setattr(model.down, "weight", nn.Parameter(model.down.weight.data.as_subclass(Tagged))),
}


@pytest.mark.parametrize("change", LATER)
def test_members_may_change_later(change):
    outcomes, x = [], tokens()
    for model in pair(Gated()):
        outcome(model, x)
        torch.manual_seed(1)
        LATER[change](model)
        outcomes.append([each.as_subclass(torch.Tensor) for each in (*outcome(model, x), *model.buffers())])
    assert_close(*outcomes)


def test_a_global_and_the_forward_itself_may_change_later(monkeypatch):
    (theirs, ours), x = pair(Functional()), tokens()
    assert_close((ours(x, 3), ours(x, scale=4)), (theirs(x, 3), theirs(x, scale=4)))
    with pytest.raises(TypeError, match="unexpected keyword argument 'y'"):
        ours(x, y=1)
    monkeypatch.setattr(functional, "silu", torch.sin)
    assert_close(ours(x), theirs(x))
    monkeypatch.setattr(Functional, "forward", lambda self, x: -x)
    assert_close(ours(x), -x)


TOOLS = {
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="eager")(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module()(x),
    "script": lambda model, x: torch.jit.script(model)(x),
    "trace": lambda model, x: torch.jit.trace(model, x)(2 * x),
    "symbolic trace": lambda model, x: torch.fx.symbolic_trace(model)(x),
    "vmap": lambda model, x: torch.vmap(model)(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,)),
    "subclass": lambda model, x: model(x.as_subclass(Tagged)),
    "meta": lambda model, x: model.to("meta")(x.to("meta")).shape,
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tool", TOOLS)
def test_tools_get_the_original_forward(tool):
    x = tokens()
    assert_close(*(TOOLS[tool](model, x) for model in pair(Gated())))


def test_a_mode_sees_every_product():
    model = twt.accelerate(Gated())
    with Operators() as seen:
        model(tokens())
    assert seen.products == ["tilewright::linear"] * 3


class Rereading(Gated):
    def forward(self, x):
        gate = self.gate(x)
        return self.down(self.act(gate) * self.up(x) + gate)


class RereadingInABranch(Gated):
    def forward(self, x):
        gate = self.gate(x)
        hidden = self.act(gate) * self.up(x)
        return self.down(gate if self.training else hidden)


class Interrupted(Gated):
    def forward(self, x):
        x = x.clone()
        gate = self.gate(x)
        x.mul_(2)
        return self.down(self.act(gate) * self.up(x))


class Storing(Gated):
    def forward(self, x):
        self.latest = self.gate(x)
        return self.down(self.act(self.latest) * self.up(x))


class Identifying(Gated):
    def forward(self, x):
        gate = self.gate(x)
        return self.down(self.act(gate) * self.up(x) if self.gate.bias is not None else gate)


class Introspecting(Gated):
    def forward(self, x):
        gate = self.gate(x)
        return self.down(self.act(gate) * self.up(x) + locals()["gate"])


class HalvedByRows(Halved):
    def forward(self, x):
        up, gate = self.up(x).chunk(2, 0)
        return self.act(gate) * up


@pytest.mark.parametrize(
    "make", [Rereading, RereadingInABranch, Interrupted, Storing, Identifying, Introspecting, HalvedByRows]
)
@torch.no_grad()
def test_what_cannot_be_proved_is_left(make):
    (theirs, ours), x = pair(make()), tokens()
    assert type(ours) is make and not blocks_of(ours)
    assert_close(ours(x), theirs(x))


def test_both_sides_of_a_branch():
    (theirs, ours), x = pair(Branching().eval()), tokens()
    assert_close(ours(x), theirs(x))
    assert not torch.allclose(ours(x), ours.train()(x))


@torch.no_grad()
def test_a_long_chain_frees_each_value_and_fuses_each_block():
    model, alive, results = twt.accelerate(nn.Sequential(*plain(), nn.Softplus(), *plain(), nn.Softplus())), [], []

    def note(module, inputs, output):
        alive.append(sum(each() is not None for each in results))
        results.append(weakref.ref(output))

    for layer in (model[2], model[6]):
        layer.register_forward_hook(note)
    assert is_fused(model, tokens()) and alive == [0, 0]


def test_bad_input_gets_a_layers_error():
    model = twt.accelerate(Gated())
    for mode in (nullcontext, torch.no_grad):
        with mode(), pytest.raises(ValueError, match=r"x has shape \(2, 3\) and weight has shape \(32, 16\)"):
            model(torch.ones(2, 3))
        with mode(), pytest.raises(TypeError, match=r"x is torch.float64 but weight is torch.float32"):
            model(tokens(F64))
    model.down = twt.Linear(INNER + 1, WIDTH)
    with pytest.raises(ValueError, match=r"weight has shape \(16, 33\)"):
        model(tokens())


def test_a_block_follows_the_filter_and_batch_invariance_of_its_layers():
    x = tokens()
    assert type(twt.accelerate(Gated(), filter=lambda name, layer: name != "gate")) is Gated
    without_down = twt.accelerate(Gated(), filter=lambda name, layer: layer.out_features > WIDTH)
    assert blocks_of(without_down) == ["silu(gate(x)) * up(x)"] and is_fused(without_down, x)
    invariant = twt.accelerate(Gated(), batch_invariant=True)
    assert blocks_of(invariant) == ["it has a batch-invariant layer"] and not is_fused(invariant, x)


@pytest.mark.parametrize("make", [Gated, Halved, plain])
def test_quantised_blocks_are_fused_in_inference(make, place):
    model, x = twt.accelerate(make().to(place), "int8"), tokens(place=place)
    with torch.no_grad():
        fused = model(x)
        assert is_fused(model, x)
    assert_close(fused, model(x))
    assert outcome(model, x)[1].any()


def test_a_gate_and_an_up_of_two_formats_are_not_one_product():
    model, x = twt.accelerate(Gated(), "int8", lambda name, _: name == "gate"), tokens()
    twt.accelerate(model)
    whole, gate_alone = blocks_of(model)
    assert "differ in their formats" in whole and gate_alone == "silu(up(x)), in inference"
    assert_close(torch.no_grad()(model)(x), model(x))


def test_a_prepared_block_neither_plans_nor_compiles(place, monkeypatch):
    theirs, ours = pair(nn.Sequential(Gated(bias=True), Halved()).to(place))
    twt.prepare(ours, max_m=3)
    forbid_planning(monkeypatch)
    for rows in [(1, 1), (2,), (1, 3)]:
        x = torch.randn(*rows, WIDTH, device=place)
        assert_close((ours(x), torch.no_grad()(ours)(x)), (theirs(x), theirs(x)))


def test_an_earlier_pickle_of_a_chain_loads():
    stored = pickle.dumps(twt.accelerate(plain()), protocol=2)
    earlier = stored.replace(
        b"tilewright.torch.blocks.module\nblank_block\n", b"tilewright.torch.layers\nblank_chain\n"
    )
    assert earlier != stored and is_fused(pickle.loads(earlier), tokens())


@pytest.mark.gpu
def test_a_training_step_in_a_cuda_graph():
    (theirs, ours), x = pair(Gated(bias=True).cuda()), tokens(place="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        outcome(ours, x)
    with torch.cuda.graph(graph, stream=stream):
        captured = outcome(ours, x)
    x.detach().normal_()
    graph.replay()
    assert_close(captured, outcome(theirs, x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_finds_the_names_that_the_forward_uses():
    (theirs, ours), x = pair(Keyword()), tokens()
    assert_close(torch.jit.script(ours)(x), theirs(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_may_hold_a_scripted_module():
    (theirs, ours), x = pair(nn.Sequential(plain(), torch.jit.script(nn.Tanh()))), tokens()
    assert_close(ours(x), theirs(x))
    assert [each.status for each in twt.report(ours) if each.kind == "block"] == ["fused"]


class Registered(Gated):
    def __init_subclass__(cls, key):
        cls.key = key


class Rebuilt(Gated):
    def __reduce__(self):
        return Rebuilt, (), self.__dict__


@pytest.mark.parametrize(("kind", "reason"), [(Registered, "__init_subclass__"), (Rebuilt, "pickled")])
def test_a_class_that_would_notice_a_subclass_is_left(kind, reason):
    model = twt.accelerate(kind())
    assert type(model) is kind and reason in twt.report(model).entries[0].detail


def repeated(model, x):
    """In inference. From the third call on, a module that is only a block takes a shortcut."""
    with torch.no_grad():
        return [model(x) for _ in range(3)][-1]


def leaky():
    return nn.Sequential(nn.Linear(WIDTH, INNER), nn.LeakyReLU(0.25), nn.Identity(), nn.Linear(INNER, WIDTH))


@pytest.mark.parametrize("make", [Gated, partial(Gated, bias=True), plain, leaky])
def test_repeated_inference_is_not_interpreted(make, place, monkeypatch):
    (theirs, ours), x = pair(make().to(place)), tokens(place=place)
    repeated(ours, tokens(place=place))
    monkeypatch.setattr(Frame, "run", lambda *_: pytest.fail("it went the long way"))
    assert_close(repeated(ours, x), theirs(x))


class Shifted(Gated):
    def forward(self, x):
        x += 1
        return self.down(self.act(self.gate(x)) * self.up(x))


@pytest.mark.parametrize("make", [Functional, Halved, Branching, Keyword, Shifted, lambda: plain().append(nn.Tanh())])
def test_repeated_inference_leaves_out_nothing_around_a_block(make):
    x = tokens()
    assert_close(*(repeated(model, x.detach().clone()) for model in pair(make())))


BETWEEN_CALLS = LATER | {
    "another known activation": lambda model: setattr(model, "act", nn.ReLU()),
    "new values": lambda model: setattr(model.gate.weight, "data", torch.randn(INNER, WIDTH)),
    "a shadowed member": lambda model: vars(model).update(up=torch.nn.Linear(WIDTH, INNER)),
    **{
        f"{change} on {member}": lambda model, change=change, member=member: CHANGES[change](getattr(model, member))
        for change in ("forward hook", "forward pre-hook", "patch")
        for member in ("gate", "up", "act", "drop", "down")
    },
}


@pytest.mark.parametrize("change", BETWEEN_CALLS)
def test_repeated_inference_notices_a_change(change):
    results, x = [], tokens()
    for model in pair(Gated()):
        repeated(model, x)
        torch.manual_seed(1)
        BETWEEN_CALLS[change](model)
        results.append(repeated(model, x).as_subclass(torch.Tensor))
    assert_close(*results)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("tool", TOOLS)
def test_tools_get_the_original_forward_after_repeated_inference(tool):
    (theirs, ours), x = pair(Gated()), tokens()
    repeated(ours, x)
    with torch.no_grad():
        assert_close(TOOLS[tool](ours, x), TOOLS[tool](theirs, x))


def test_repeated_inference_follows_modes_autocast_and_storage():
    model, x = twt.accelerate(Gated(bias=True)), tokens()
    repeated(model, x)
    with torch.no_grad():
        with Operators() as seen:
            model(x)
        assert seen.products == ["tilewright::linear"] * 3
        with torch.autocast("cpu", BF16):
            assert model(x).dtype is BF16
        model.up.bias.untyped_storage().resize_(4)
        with pytest.raises(TypeError, match="resized to 4 bytes"):
            model(x)
