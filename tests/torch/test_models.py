"""tilewright.torch.restore and tilewright.torch.report."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import tilewright.torch as twt


@pytest.fixture
def qwen(transformers):
    """Its first two layers have blocks, and its third has experts."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "moe_intermediate_size": 32, "vocab_size": 50, "head_dim": 8}
    counts = {"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 8}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(mlp_only_layers=[0, 1], **sizes, **counts))


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.GELU("tanh"), nn.Linear(32, 16))


def members_of(model):
    return [(type(each), sorted(vars(each)), list(each._parameters), list(each._buffers)) for each in model.modules()]


@pytest.mark.parametrize("options", [{}, {"filter": lambda name, _: ".1." not in name}])
def test_restore_leaves_no_trace(qwen, options):
    before, implementation = members_of(qwen), qwen.config._experts_implementation
    twt.accelerate(twt.accelerate(qwen, **options), **options)
    for model in (pickle.loads(pickle.dumps(qwen)), qwen):
        assert model.config._experts_implementation == "tilewright"
        assert twt.restore(model) is model
        assert members_of(model) == before and model.config._experts_implementation == implementation
        assert b"tilewright" not in pickle.dumps(model)


def test_restore_gives_experts_their_configuration_back_and_keeps_a_later_choice(qwen):
    experts, implementation = qwen.model.layers[2].mlp.experts, qwen.config._experts_implementation
    twt.restore(twt.accelerate(experts))
    assert experts.config is qwen.config and qwen.config._experts_implementation == implementation
    twt.accelerate(qwen).set_experts_implementation("batched_mm")
    assert twt.restore(qwen).config._experts_implementation == "batched_mm"


def test_restore_keeps_a_parametrisation_and_pytorchs_fast_path():
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu")
    parametrizations.weight_norm(layer.linear1)
    assert twt.accelerate(layer, batch_invariant=True).activation_relu_or_gelu == 0
    assert twt.restore(layer).activation_relu_or_gelu == 2 and not hasattr(layer.linear2, "batch_invariant")
    assert type(parametrize.remove_parametrizations(layer.linear1, "weight")) is nn.Linear
    with pytest.raises(TypeError, match=r"model must be a torch.nn.Module"):
        twt.restore(None)


def test_a_quantised_layer_gets_its_rounded_weight(transformers):
    model, x = mlp().append(transformers.pytorch_utils.Conv1D(32, 16)), torch.randn(2, 5, 16)
    before, dense = members_of(model), copy.deepcopy(model.state_dict())
    rounded = twt.accelerate(model, "int8")(x)
    with pytest.warns(UserWarning, match="3 of the layers get frozen weights of their rounded values"):
        twt.restore(model)
    assert members_of(model) == before and not model[0].weight.requires_grad
    assert_close(model(x), rounded)
    model.load_state_dict(dense)
    assert_close(model.state_dict(), dense)


def test_the_report_of_a_language_model(qwen):
    assert {entry.status for entry in twt.report(qwen)} == {"left"} and twt.report(qwen).share == 0
    report = twt.report(twt.accelerate(qwen, filter=lambda name, _: not name.endswith("o_proj")))
    found = {(entry.name, entry.kind): entry[2:] for entry in report}
    assert found["model.layers.0.mlp", "block"] == ("fused", "down(silu(gate(x)) * up(x))")
    assert found["model.layers.2.mlp.experts", "experts"] == ("swapped", "grouped products")
    assert found["lm_head", "head"] == ("fused", "with its loss, in training")
    assert found["model.layers.1.self_attn.q_proj", "layer"] == ("swapped", "dense")
    status, reason = found["model.layers.1.self_attn.o_proj", "layer"]
    assert status == "left" and "filter" in reason
    sizes = {name: each.numel() for name, each in qwen.named_parameters()}
    reached = [size for name, size in sizes.items() if ("proj" in name and "o_proj" not in name) or "head" in name]
    assert (report.reached, report.parameters) == (sum(reached), sum(sizes.values()))
    rows = [line.split(None, 4) for line in str(report).splitlines()]
    assert ["model.layers.*.mlp", "2", "block", "fused", "down(silu(gate(x)) * up(x))"] in rows
    assert rows[-1][0] == f"{report.share:.1%}"


def test_the_report_says_why():
    hooked, exotic, patched = mlp(), mlp(), nn.Linear(2, 2)
    hooked[0].register_forward_hook(print)
    exotic[1], patched.forward = nn.Softshrink(), print
    wrapped, unwrapped = mlp(), mlp()
    wrapped.forward, unwrapped[1].forward = print, unwrapped[1].forward
    members = [hooked, exotic, patched, nn.LazyLinear(2), nn.MultiheadAttention(2, 1), wrapped, unwrapped]
    model = twt.accelerate(nn.ModuleList([*members, nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))]))
    assert {entry.name: entry.detail for entry in twt.report(model) if entry.status == "left"} == {
        "0": "it has a hook or a patch on a layer",
        "1": "it has an activation that cannot be fused, Softshrink",
        "2": "it has a forward of its own",
        "3": "its weights are not plain, dense tensors of floats, on a CPU or an NVIDIA GPU",
        "4.out_proj": "nn.MultiheadAttention reads its weight, and never calls it",
        "5": "its forward has been replaced",
    }


def test_the_report_counts_a_quantised_weight_by_its_elements():
    dense = twt.report(twt.accelerate(mlp()))
    quantised = twt.report(twt.accelerate(mlp(), "int8", batch_invariant=True))
    assert (quantised.reached, quantised.share) == (dense.reached, 1)
    assert [entry.detail for entry in quantised if entry.kind == "layer"] == ["int8, batch-invariant"] * 2
    assert twt.report(nn.ReLU()).share == 0 and twt.report(twt.accelerate(mlp().to("meta"))) == dense


def test_a_model_on_the_meta_device_still_runs_with_labels(transformers):
    config = transformers.LlamaConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=50)
    with torch.device("meta"):
        model = twt.accelerate(transformers.LlamaForCausalLM(config))
        tokens, mask = torch.zeros(4, 8, dtype=torch.long), torch.zeros(4, 1, 8, 8)
    assert model(tokens, attention_mask=mask, labels=tokens, use_cache=False).loss.is_meta
