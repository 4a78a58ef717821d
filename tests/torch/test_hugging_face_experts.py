"""experts_implementation="tilewright". The oracle is each model's own loop over its experts."""

import copy
import importlib
import pickle
import subprocess
import sys

import pytest
import torch
from tensors import BF16, F64, Operators, tensors, with_gradients
from torch.testing import assert_close

from tilewright.torch import accelerate
from tilewright.torch.on_import import on_import

TINY = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 16}
TINY |= {"num_key_value_heads": 2, "intermediate_size": 24, "num_experts_per_tok": 2, "initializer_range": 0.2}
SIZES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 24},
    "gpt_oss": {"num_local_experts": 4, "swiglu_limit": 1.0},
}
TOKENS = torch.randint(50, (2, 9), generator=torch.Generator().manual_seed(0))
STAGES = [f"tilewright::experts_{stage}" for stage in ("route", "expand", "contract")]


@pytest.fixture(autouse=True)
def hide_the_kernels_helper(monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # transformers would take it for the package of that name.


def tiny(name, implementation="eager", place="cpu"):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(name, **TINY, **SIZES[name])
    model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for own, parameter in model.named_parameters():
        if own.endswith("proj_bias"):
            parameter.data.normal_()
    return model.to(place).eval()


def outcome(model, *inputs, **options):
    """With the gradients of the mean square, which are about as large for any model."""
    return with_gradients(model, inputs, upstream=lambda y: 2 * y.detach() / y.numel(), **options)


def stages_run(model):
    with Operators() as seen, torch.no_grad():
        model(TOKENS)
    return [name for name in seen.products if "tilewright::experts" in name]


@pytest.mark.parametrize("name", SIZES)
def test_logits_and_gradients(name, place):
    ours, theirs = (
        outcome(tiny(name, each, place), TOKENS.to(place), use_cache=False) for each in ("tilewright", "eager")
    )
    assert_close(ours, theirs, rtol=1e-4, atol=2e-5)
    assert stages_run(tiny(name, "tilewright")) == 2 * STAGES


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_a_compiled_block_under_autocast(name):
    ours, theirs = (tiny(name, each).model.layers[0].mlp.experts for each in ("tilewright", "eager"))
    x, weights = tensors((18, 32), (18, 2), dtype=torch.float32, grad=False)
    inputs = x, torch.stack([TOKENS.flatten() % 2, TOKENS.flatten() % 2 + 2], 1), weights
    with torch.autocast("cpu", BF16):
        results = outcome(torch.compile(ours, fullgraph=True, backend="aot_eager"), *inputs)
        assert_close(results, outcome(ours, *inputs), rtol=0, atol=0)
    assert_close(results[0], theirs(*inputs), rtol=0.03, atol=0.15)


def test_second_derivatives_with_biases():
    def curvature(implementation):
        module = tiny("gpt_oss", implementation).model.layers[0].mlp.experts.to(F64)
        x, weights = tensors((9, 32), (9, 2))
        leaves = [x, weights, *module.parameters()]
        first = torch.autograd.grad(module(x, TOKENS.T % 4, weights).square().sum(), leaves, create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    assert_close(curvature("tilewright"), curvature("eager"))


def test_experts_with_no_gate():
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHConfig, NemotronHExperts

    config = NemotronHConfig(hidden_size=32, moe_intermediate_size=24, n_routed_experts=4)
    config._experts_implementation = "eager"
    theirs = NemotronHExperts(config).to(F64)
    theirs.up_proj.data, theirs.down_proj.data, x, weights = tensors((4, 24, 32), (4, 32, 24), (9, 32), (9, 2))
    ours, inputs = accelerate(copy.deepcopy(theirs)), (x, TOKENS.T % 5, weights)
    with Operators() as seen:
        results = outcome(ours, *inputs)
    assert seen.products[:3] == STAGES
    assert_close(results, outcome(theirs, *inputs))


def test_accelerate_selects_it_and_a_pickle_keeps_it():
    model = accelerate(tiny("mixtral", None))
    assert stages_run(pickle.loads(pickle.dumps(model))) == 2 * STAGES
    model.set_experts_implementation("eager")
    assert not stages_run(model)


def test_a_pickle_of_experts_alone_runs_in_a_new_process():
    block = accelerate(tiny("mixtral")).model.layers[0].mlp  # It has no linear layer, whose class would be ours.
    script = "import pickle, sys, torch; pickle.load(sys.stdin.buffer)(torch.ones(1, 3, 32))"
    subprocess.run([sys.executable, "-c", script], input=pickle.dumps(block), check=True)


def test_a_filter_chooses_among_experts_too():
    assert stages_run(accelerate(tiny("mixtral"), filter=lambda name, _: ".1." in name)) == STAGES
    assert not stages_run(accelerate(tiny("mixtral"), filter=lambda _, layer: layer.out_features > 10**6))
    assert not stages_run(accelerate(tiny("mixtral"), filter=lambda _, layer: layer.weight.numel() > 10**6))


def test_a_layer_is_accelerated_without_the_rest_of_its_model():
    model = tiny("mixtral")
    accelerate(model.model.layers[0])
    assert stages_run(model) == STAGES


def test_what_is_left_to_pytorch_is_reported():
    model = tiny("mixtral")
    with pytest.warns(match=r"layers\.0\.mlp\.experts \(MixtralExperts\) and 1 more are left .* not batch-invariant"):
        assert not stages_run(accelerate(copy.deepcopy(model), batch_invariant=True))

    expected = model(TOKENS).logits
    experts = model.model.layers[1].mlp.experts
    experts.has_post_expert_norm, experts._apply_post_expert_norm = True, lambda rows, ids: rows
    with pytest.warns(match=r"layers\.1\.mlp\.experts \(MixtralExperts\) is left to PyTorch: it normalises"):
        assert stages_run(accelerate(model)) == STAGES
    model.set_experts_implementation("tilewright")
    with pytest.warns(match="MixtralExperts is left to PyTorch: it normalises"):
        assert_close(model(TOKENS).logits, expected)


def test_experts_that_were_already_ours_are_not_reported_as_pytorchs():
    with pytest.warns(match="are left to Tilewright, as chosen earlier: grouped products are not batch-invariant"):
        assert stages_run(accelerate(tiny("mixtral", "tilewright"), batch_invariant=True)) == 2 * STAGES


def test_registering_waits_for_the_other_librarys_import(tmp_path, monkeypatch):
    (tmp_path / "imported_later.py").write_text("answer = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    seen = []
    on_import("imported_later", lambda module: seen.append(module.answer))
    assert not seen
    assert type(importlib.import_module("imported_later").__loader__).__name__ == "SourceFileLoader"
    on_import("imported_later", lambda module: seen.append(-module.answer))
    assert seen == [42, -42]
