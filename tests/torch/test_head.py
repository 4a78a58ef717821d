"""The head of a transformers language model, fused with its loss. The oracle is the same model, not accelerated."""

import copy
import gc
import importlib
import inspect
import io
import pickle
import sys
import weakref

import numpy as np
import pytest
import torch
from tensors import BF16, F32
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tilewright.torch import accelerate
from tilewright.torch.loss import head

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


def is_lazy(logits):
    return type(logits) is not torch.Tensor and logits._memory.operands is not None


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
        assert FUSED in operators and COMPUTED not in operators and is_lazy(output.logits)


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
    assert is_lazy(run(fused(build()), **named).logits)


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
    ],
)
def test_any_loss_function_stays_right(loss_of):
    def program(model):
        model.loss_function = lambda logits, labels, **_: loss_of(logits.view(-1, CLASSES), labels.view(-1))
        return step(model)

    assert_same(program)


def saved_and_loaded(thing):
    torch.save(thing, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def edited_through_a_view(logits):
    wide, flat = logits.double(), logits.view(-1)
    flat[::3] = 7
    return logits + 0, wide + 0


def edited_as_data(logits):
    logits.data /= 2
    first = logits + 0
    logits.data = torch.ones(3)
    return first, logits + 0


def as_anothers_data(logits):
    other = torch.empty(0)
    other.data = logits
    return other.mul_(2), logits + 0


READS = {
    "metadata": lambda x: (x.shape, x.stride(), x.dtype is F32, x.requires_grad, x.is_leaf, len(x), x.nbytes),
    "argmax": lambda x: x.argmax(-1),
    "indexing": lambda x: (x[0, -1, 3].item(), x[..., :-1, :].contiguous(), list(x), x[TOKENS > 9]),
    "lists of tensors": lambda x: torch.cat([x, x]),
    "numpy": lambda x: (x.detach().numpy(), x.numpy(force=True), np.asarray(x.detach().cpu())),
    "tolist": lambda x: x.tolist(),
    "dlpack": lambda x: torch.from_dlpack(x.detach()),
    "memory": lambda x: (x.data_ptr() == x[0].data_ptr() != 0, x.untyped_storage().nbytes()),
    "saving": lambda x: (saved_and_loaded(x), pickle.loads(pickle.dumps(x)), copy.deepcopy(x.detach())),
    "in place": lambda x: (x.mul_(2) is x, x.transpose_(0, 1).unsqueeze_(0) is x, x + 0),
    "out": lambda x: torch.neg(x.detach(), out=x.detach()) + x,
    "a view": edited_through_a_view,
    "data": edited_as_data,
    "another's data": as_anothers_data,
}


@pytest.mark.parametrize("read", READS)
def test_the_logits_can_be_read_even_after_an_optimisers_step(read):
    def program(model):
        output = run(model, output_hidden_states=True)
        output.loss.backward()
        torch.optim.AdamW(model.parameters(), 1.0, fused=True).step()
        output.hidden_states[-1].data.zero_()
        return READS[read](output[1])

    assert_same(program)


def test_a_read_that_bypasses_the_dispatcher_is_an_error():
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):
        torch.utils.dlpack.to_dlpack(run(fused(build())).logits)


LOSSES = {
    "whole": lambda logits: functional.cross_entropy(logits.view(-1, CLASSES), LABELS.view(-1)),
    "sliced": lambda logits: logits[:, :-1].logsumexp(-1).mean(),
}


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it.
@pytest.mark.parametrize("loss", LOSSES)
def test_a_compiled_function_may_take_the_logits(loss):
    def program(model):
        torch.compile(LOSSES[loss], backend="aot_eager")(run(model).logits).backward()
        return gradients(model)

    assert_same(program)


def test_printing():
    logits = run(fused(build())).logits
    assert str(logits.detach()) == f"{logits.detach()}" == str(logits.detach() + 0) and "grad_fn" in repr(logits)


def test_the_logits_are_the_same_whatever_modes_they_are_first_read_in():
    def program(model):
        logits = run(model).logits
        with torch.inference_mode(), torch.autocast("cpu", BF16):
            logits.tolist()
        logits.mul_(2).square().mean().backward()
        return logits + 0, gradients(model)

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


def curvature(output):
    (gradient,) = torch.autograd.grad(output.loss, output.logits, create_graph=True)
    return gradient, torch.autograd.grad(gradient.square().sum(), output.logits)


@pytest.mark.parametrize("watch", [retained, hooked, curvature])
def test_the_logits_own_gradient(watch):
    assert_same(lambda model: (watch(run(model)), gradients(model)))


def test_second_derivatives_with_a_tied_weight():
    def program(model):
        model.set_attn_implementation("eager")
        (gradient,) = torch.autograd.grad(run(model).loss, model.lm_head.weight, create_graph=True)
        gradient.square().sum().backward()
        return gradient, gradients(model)

    assert_same(program, "Qwen3ForCausalLM", tolerance=1e-3)


def test_autocast_and_a_conversion_of_the_output_to_f32(place):
    def program(model):
        with torch.autocast(place, BF16):
            output = run(model)
        assert output.logits.dtype is BF16
        output = type(output)({name: output[name].float() for name in ("loss", "logits")})
        output.loss.backward()
        assert is_lazy(output.logits) == is_fused(model)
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


def test_a_model_that_checkpoints_its_head():
    class Model(type(build())):
        def forward(self, tokens, labels):
            def loss_of(hidden):
                return self.loss_function(self.lm_head(hidden), labels, CLASSES)

            return checkpoint(loss_of, self.model(tokens)[0], use_reentrant=False)

    ours, theirs = build(), build()
    ours.__class__ = Model
    fused(ours)(TOKENS, LABELS).backward()
    assert_close(gradients(ours), step(theirs)[1])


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
            assert is_lazy(output.logits) == is_fused(model)
            (output.loss + (output.logits.square().mean() if uses_logits else 0)).backward()
        return gradients(model)

    assert_same(program)


def test_a_compiled_model_and_a_compiled_use_of_lazy_logits():
    torch.compiler.reset()
    expected = step(build())
    assert_close(step(torch.compile(fused(build()), fullgraph=True, backend="eager"), use_cache=False), expected)
    square = torch.compile(lambda logits: logits.square().mean(), backend="aot_eager")
    assert_same(lambda model: (square(run(model).logits).backward(), gradients(model)))


def test_the_logits_are_plain_where_laziness_gains_nothing():
    model = fused(build())
    with torch.no_grad():
        without_gradients = run(model)
    for output in (without_gradients, model(TOKENS), model(TOKENS[:1], labels=LABELS[:1])):
        assert type(output.logits) is torch.Tensor


def test_a_frozen_weight_is_not_copied():
    model = fused(build())
    model.lm_head.requires_grad_(False)
    first, second = (model.forward(TOKENS[:1], labels=LABELS[:1]).logits for _ in range(2))  # As peft calls it.
    assert is_lazy(first)
    assert_close(first + 0, build()(TOKENS[:1]).logits)
    model.lm_head.weight.zero_()
    with pytest.raises(RuntimeError, match="has since changed in place"):
        second.sum()


def test_the_copy_of_the_weight_goes_with_the_output():
    gc.disable()
    try:
        output = run(fused(build()))
        loss, kept = output.loss, weakref.ref(output.logits._memory.operands)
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
        assert is_lazy(run(each).logits) and type(each).__base__ is type(original)
    head.restore(model)
    assert type(model) is type(original) and head.survey(model) == {"lm_head": "its model is not accelerated"}


def test_a_head_that_is_left_has_a_reason():
    def reasons(model):
        head.fuse(model)
        return head.survey(model)

    def reason(model):
        ((name, why),) = reasons(nn.Sequential(model)).items()
        assert name == "0.lm_head" and type(run(model).logits) is torch.Tensor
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
    assert "sharded" in head.survey(model)["lm_head"] and type(run(model).logits) is torch.Tensor
