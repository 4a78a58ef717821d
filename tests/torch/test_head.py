"""The head of a transformers language model, fused with its loss. The oracle is the same model, not accelerated."""

import copy
import dataclasses
import functools
import gc
import importlib
import inspect
import pickle
import sys
import weakref
from collections import OrderedDict

import pytest
import torch
from tensors import BF16, F32, compiled_backward, tensors
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

from tilewright.torch import accelerate
from tilewright.torch.loss import head
from tilewright.torch.loss.lazy import HeadCall, LazyLogits

CLASSES = 67
SIZES = {"vocab_size": CLASSES, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MLP = {"intermediate_size": 32}
GROUPED = {"num_key_value_heads": 1, "head_dim": 8, **MLP}
MODELS = {
    "LlamaForCausalLM": GROUPED,
    "GPT2LMHeadModel": {"bos_token_id": 0, "eos_token_id": 0},
    "Qwen3ForCausalLM": {"tie_word_embeddings": True, **GROUPED},
    "BertForMaskedLM": MLP,
    "Gemma2ForCausalLM": {"final_logit_softcapping": 0.5, **GROUPED},
}
TOKENS = torch.randint(CLASSES, (2, 12), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(TOKENS % 5 == 0, -100)
FUSED, COMPUTED = "tilewright::cross_entropy_forward", "tilewright::matmul"


@pytest.fixture(autouse=True)
def hide_the_kernels_helper(monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # transformers would take it for the package of that name.


def build(name="LlamaForCausalLM"):
    torch.manual_seed(0)
    kind = getattr(importlib.import_module("transformers"), name)
    return kind(kind.config_class(**SIZES, **MODELS[name], initializer_range=0.3)).eval()


def fused(model, **options):
    """Only the head is accelerated, so that any product of ours is its."""
    return accelerate(model, filter=lambda _, layer: layer is model.get_output_embeddings(), **options)


def run(model, **named):
    return model(TOKENS.to(model.device), labels=LABELS.to(model.device), **named)


def gradients(model):
    return [each.grad for each in model.parameters()]


def step(model, **named):
    loss = run(model, **named).loss
    loss.backward()
    return loss, gradients(model)


def is_fused(model):
    return None in head.survey(model).values()


def held_logits(output):
    return OrderedDict.get(output, "logits")


def is_lazy(output):
    return type(held_logits(output)) is LazyLogits


def assert_same(program, name="LlamaForCausalLM", place="cpu", tolerance=2e-5):
    """`program` is given the model."""
    ours, theirs = program(fused(build(name).to(place))), program(build(name).to(place))
    assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step(place, name):
    assert_same(step, name, place)
    model = fused(build(name).to(place))
    ((head_name, reason),) = head.survey(model).items()
    assert reason is None and model.get_submodule(head_name) is model.get_output_embeddings()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        (output := run(model)).loss.backward()
    operators = {each.name for each in profile.events()}
    if name == "Gemma2ForCausalLM":
        assert FUSED not in operators and "not the plain cross-entropy" in head.survey(model)[head_name]
    else:
        assert FUSED in operators and COMPUTED not in operators and is_lazy(output)


@pytest.mark.parametrize(
    "named",
    [
        {"num_items_in_batch": torch.tensor(7)},
        {"shift_labels": LABELS.flip(1)},
        {"shift_labels": TOKENS, "ignore_index": int(TOKENS[0, 0])},
        {"shift_labels": LABELS[:, -9:].contiguous(), "logits_to_keep": 9},
    ],
)
def test_the_losss_arguments(named):
    assert_same(lambda model: step(model, **named))
    assert is_lazy(run(fused(build()), **named))


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda logits, labels: functional.cross_entropy(logits, labels, reduction="none").square().mean(),
        lambda logits, labels: functional.cross_entropy(logits, labels).mul_(2) + logits.square().mean(),
        lambda logits, labels: functional.cross_entropy(logits, labels, label_smoothing=0.1),
        lambda logits, labels: functional.cross_entropy(logits, labels, torch.linspace(1, 2, CLASSES)),
        lambda logits, labels: functional.cross_entropy(logits, torch.full(logits.shape, 1 / CLASSES)),
        torch.autocast("cpu", BF16)(functional.cross_entropy),
        lambda logits, labels: functional.cross_entropy(logits.div_(2), labels),
        lambda logits, labels: functional.cross_entropy(logits.bfloat16().float(), labels),
        lambda logits, labels: functional.cross_entropy(logits.detach(), labels) + logits.mean(),
        lambda logits, labels: functional.cross_entropy(logits.view(CLASSES, -1), torch.arange(CLASSES) % 24),
        lambda logits, labels: functional.cross_entropy(logits, labels) + functional.cross_entropy(logits, labels),
        lambda logits, labels: functional.cross_entropy(logits.clone().mul_(2), labels) + logits.mean(),
        lambda logits, labels: functional.cross_entropy(logits, labels + 0 * len(logits.view(-1).mul_(2))),
    ],
)
def test_any_use_of_lazy_logits_stays_right(loss_of):
    def outcome(logits):
        loss = loss_of(logits.view(-1, CLASSES), LABELS.view(-1))
        return loss, torch.autograd.grad(loss, inputs)

    inputs = tensors((2, 12, 16), (CLASSES, 16), (CLASSES,), dtype=F32)
    assert_close(outcome(HeadCall(*inputs).logits()), outcome(functional.linear(*inputs)), rtol=2e-5, atol=2e-5)


TAKES = {
    "attribute": lambda output: output.logits,
    "key": lambda output: output["logits"],
    "index": lambda output: output[1],
    "slice": lambda output: output[:2][1],
    "get": lambda output: next(map(output.get, ["logits"])),
    "tuple": lambda output: output.to_tuple()[1],
    "values": lambda output: list(output.values())[1],
    "items": lambda output: dict(output.items())["logits"],
    "unpacked": lambda output: {**output}["logits"],
    "vars": lambda output: vars(output)["logits"],
    "pytree": lambda output: _pytree.tree_leaves(output)[1],
    "replace": lambda output: dataclasses.replace(output, loss=None).logits,
    "pickle": lambda output: pickle.loads(pickle.dumps(output)).logits,
}


@pytest.mark.parametrize("take", TAKES)
def test_a_program_takes_plain_logits_even_after_an_optimisers_step(take):
    model, expected = fused(build()), run(build())
    output = run(model, output_hidden_states=True)
    assert isinstance(output, type(expected)) and output.loss is output["loss"] is output[0] is output.get("loss")
    output.loss.backward()
    torch.optim.AdamW(model.parameters(), 1.0, fused=True).step()
    output.hidden_states[-1].data.zero_()
    assert is_lazy(output)
    logits = TAKES[take](output)
    assert type(logits) is torch.Tensor and not vars(logits) and type(output) is type(expected)
    assert_close(torch.from_dlpack(torch.utils.dlpack.to_dlpack(logits)), expected.logits, check_stride=True)


def test_a_tuple_holds_plain_logits():
    assert type(run(fused(build()), return_dict=False)[1]) is torch.Tensor
    assert_same(lambda model: run(model, return_dict=False)[:2])


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it.
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_function_may_take_the_logits_or_the_output(fullgraph, monkeypatch):
    monkeypatch.setattr("tilewright.torch.loss.output._GIVEN_TO_DYNAMO", set())
    of_logits = torch.compile(lambda logits: logits.square().mean(), fullgraph=True, backend="eager")
    of_output = torch.compile(lambda output: output.logits.square().mean(), fullgraph=fullgraph, backend="eager")

    def program(model):
        more_than_dynamo_would_recompile = sum(of_output(run(model, use_cache=False)) for _ in range(10)) / 10
        return (of_logits(run(model).logits) + more_than_dynamo_would_recompile).backward(), gradients(model)

    assert_same(program)


def test_tree_map_pairs_a_lazy_output_with_a_plain_one():
    model, plain = fused(build()), run(build(), use_cache=False)
    for order in (slice(None), slice(None, None, -1)):
        lazy = run(model, use_cache=False)
        assert is_lazy(lazy)
        difference = _pytree.tree_map(torch.sub, *[lazy, plain][order])
        assert type(difference) is type(plain) and difference.logits.abs().max() < 1e-4
    assert _pytree.tree_structure(run(model, use_cache=False)) == _pytree.tree_structure(plain)


def test_the_logits_are_the_same_whatever_modes_they_are_first_read_in():
    def program(model):
        first, second = run(model), run(model)
        with torch.inference_mode(), torch.autocast("cpu", BF16):
            first.logits.tolist()
        torch.func.grad(lambda scale: (second.logits * scale).sum())(torch.ones(()))
        (first.logits.mul_(2) * second.logits).mean().backward()
        return first.logits, gradients(model)

    assert_same(program)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BertForMaskedLM"])
def test_a_second_loss_on_the_logits(name):
    def program(model):
        output = run(model)
        output.logits[:, 0] *= 2
        (output.loss + functional.cross_entropy(output.logits.view(-1, CLASSES), TOKENS.view(-1))).backward()
        return gradients(model)

    assert_same(program, name)


def retained(output):
    output.logits.retain_grad()
    output.loss.backward(retain_graph=True)
    output.loss.backward()
    return output.logits.grad


def hooked(output):
    output.logits.register_hook(lambda gradient: gradient * 3)
    return output.loss.backward()


def hooked_at_its_node(output):
    output.logits.grad_fn.register_prehook(lambda gradients: (gradients[0] * 3,))
    return output.loss.backward()


def curvature(output):
    (gradient,) = torch.autograd.grad(output.loss, output.logits, create_graph=True)
    return gradient, torch.autograd.grad(gradient.square().sum(), output.logits)


@pytest.mark.parametrize("watch", [retained, hooked, hooked_at_its_node, curvature])
def test_the_logits_own_gradient(watch):
    assert_same(lambda model: (watch(run(model)), gradients(model)))


def test_reading_the_logits_adds_only_their_own_product():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output = run(fused(build()))
        output.logits.argmax(-1)
        output.loss.backward()
    names = [each.name for each in profile.events()]
    assert "tilewright::linear" in names and COMPUTED not in names


@pytest.mark.parametrize("is_hooked", [False, True])
def test_compiled_autograd(is_hooked):
    def program(model):
        model.model.requires_grad_(False).norm.requires_grad_()  # The compiler then has little else to read.
        output = run(model)
        if is_hooked:
            output.logits.register_hook(lambda gradient: gradient * 3)
        (compiled_backward if is_fused(model) else torch.Tensor.backward)(output.loss)
        return gradients(model)

    assert_same(program)


def test_second_derivatives_with_a_tied_weight():
    def program(model):
        model.set_attn_implementation("eager")
        (gradient,) = torch.autograd.grad(run(model).loss, model.lm_head.weight, create_graph=True)
        gradient.square().sum().backward()
        return gradient, gradients(model)

    assert_same(program, "Qwen3ForCausalLM", tolerance=1e-3)


def convert_to_fp32(output):
    """As accelerate's, which Trainer calls."""
    return type(output)({name: each.float() for name, each in output.items()})


def test_autocast_and_a_conversion_of_the_output_to_f32(place, monkeypatch):
    monkeypatch.setitem(globals(), "__name__", "accelerate.utils.operations")

    def program(model):
        with torch.autocast(place, BF16):
            output = run(model, use_cache=False)
        assert held_logits(output).dtype is BF16
        output = convert_to_fp32(output)
        output.loss.backward()
        assert is_lazy(output) == is_fused(model)
        return output.loss, output.logits + 0, gradients(model)

    assert_same(program, place=place, tolerance=0.02)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    def program(model):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        start = torch.ones((), requires_grad=True)
        checkpoint(lambda scale: run(model).loss * scale, start, use_reentrant=reentrant).backward()
        return step(model)

    assert_same(program)


def as_own_forward(model, use):
    class Model(type(build())):
        def forward(self, input_ids, labels):
            use(self.lm_head(self.model(input_ids)[0]))

    model.__class__ = Model


def as_loss_function(model, use):
    model.loss_function = functools.wraps(model.loss_function)(lambda logits, **_: use(logits))


@pytest.mark.parametrize(("install", "reason"), [(as_own_forward, "forward"), (as_loss_function, "loss function")])
def test_a_programs_own_code_inside_the_model_meets_plain_logits(install, reason):
    install(model := build(), (seen := []).append)
    run(fused(model))
    assert [type(each) for each in seen] == [torch.Tensor] and reason in head.survey(model)["lm_head"]


def test_so_does_a_hook_between_the_head_and_the_loss():
    model, seen = fused(build("BertForMaskedLM")), []
    model.cls.register_forward_hook(lambda _, inputs, logits: seen.append(type(logits)))
    run(model)
    assert seen == [torch.Tensor]


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("options", [{}, {"find_unused_parameters": True}, {"static_graph": True}])
@pytest.mark.parametrize("uses_logits", [False, True])
def test_distributed_data_parallel(process_group, options, uses_logits):
    def program(model):
        parallel = nn.parallel.DistributedDataParallel(model, **options)
        for _ in range(3):
            output = parallel(TOKENS, labels=LABELS, use_cache=False)
            assert is_lazy(output) == is_fused(model)
            (output.loss + (output.logits.square().mean() if uses_logits else 0)).backward()
        return gradients(model)

    assert_same(program)


def test_a_compiled_model():
    torch.compiler.reset()
    expected = step(build())
    assert_close(step(torch.compile(fused(build()), fullgraph=True, backend="eager"), use_cache=False), expected)


def test_the_logits_are_plain_where_laziness_gains_nothing():
    model = fused(build())
    with torch.no_grad():
        without_gradients = run(model)
    for output in (without_gradients, model(TOKENS), model(TOKENS[:1], labels=LABELS[:1])):
        assert not is_lazy(output)


def test_a_frozen_head_may_change_before_its_logits_are_read():
    model = fused(build())
    model.lm_head.requires_grad_(False)
    output = model.forward(TOKENS, labels=LABELS)  # As peft calls it.
    model.lm_head.weight.zero_()
    assert is_lazy(output)
    assert_close(output.logits, build()(TOKENS).logits)


def test_the_copy_of_the_weight_goes_with_the_output():
    gc.disable()
    try:
        output = run(fused(build()))
        loss, kept = output.loss, weakref.ref(held_logits(output)._call)
        loss.backward()
        del output
        assert kept() is None
    finally:
        gc.enable()


def test_hooks_on_the_head_see_its_output_and_gradient():
    def program(model):
        seen = []
        with model.lm_head.register_forward_hook(lambda _, inputs, output: seen.append(output) or output * 2):
            step(model)
        with model.lm_head.register_full_backward_hook(lambda _, inputs, outputs: seen.append(outputs)):
            return step(model), seen

    assert_same(program)


def test_the_model_stays_what_it_was():
    original, model = build(), fused(build())
    assert list(model.state_dict()) == list(original.state_dict()) and str(type(model)) == str(type(original))
    assert inspect.signature(model.forward) == inspect.signature(original.forward)
    with pytest.raises(IndexError, match="target has 99"):
        model(TOKENS, labels=torch.full_like(TOKENS, 99))
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fused(model)):
        assert is_lazy(run(each)) and type(each).__base__ is type(original)
    head.restore(model)
    assert type(model) is type(original) and head.survey(model) == {"lm_head": "its model is not accelerated"}


def test_a_head_that_is_left_has_a_reason():
    def reasons(model):
        head.fuse(model)
        return head.survey(model)

    def reason(model):
        ((name, why),) = reasons(nn.Sequential(model)).items()
        assert name == "0.lm_head" and not is_lazy(run(model))
        return why

    wrapped, hooked = build(), fused(build())
    wrapped.lm_head = nn.Sequential(wrapped.lm_head)
    hooked.lm_head.register_forward_pre_hook(lambda *_: None)
    assert "not accelerated" in reason(build())
    assert "quantised" in reason(fused(build(), weights="int8"))
    assert "batch-invariant" in reason(fused(build(), batch_invariant=True))
    assert "Sequential" in reason(wrapped)
    assert "hooks" in reason(hooked)
    assert reasons(build().model) == reasons(nn.Linear(2, 2)) == {}


def test_a_sharded_head_is_left(process_group):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(fused(build()), mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    assert "sharded" in head.survey(model)["lm_head"] and not is_lazy(run(model))
