"""tilewright.torch.Linear and accelerate."""

import copy
import pickle
import sys
from pathlib import Path

import pytest
import torch
from support import forbid_planning
from tensors import Operators
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import tilewright.torch as twt

RELEASED = Path(__file__).parents[1] / "torch_v1"
"""Saved by the first release: the model of `test_what_the_first_release_saved_still_loads`, pickled and exported."""


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def conv1d(transformers):
    return transformers.pytorch_utils.Conv1D


def products_of(model, *inputs):
    with Operators() as seen:
        model(*inputs)
    return seen.products


class Initialised(nn.Linear):
    def reset_parameters(self):
        nn.init.normal_(self.weight)
        nn.init.ones_(self.bias)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("bias", [True, False])
def test_linear_stands_in_for_pytorchs(bias):
    theirs, ours, x = nn.Linear(5, 4, bias), twt.Linear(5, 4, bias), torch.randn(3, 5)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours.state_dict(), theirs.state_dict())
    assert_close(ours(input=x), theirs(x))
    with torch.inference_mode():
        assert_close(ours(x), theirs(x))
    assert isinstance(ours, nn.Linear) and repr(ours) == f"tilewright.{theirs!r}"


def test_accelerate_changes_nothing_but_the_kernels(conv1d):
    shared, calls, x = nn.Linear(5, 5), [], torch.randn(3, 5)
    model = nn.Sequential(shared, nn.Sequential(conv1d(4, 5), Initialised(4, 5)), shared, nn.Linear(5, 5, bias=False))
    model[3].weight = shared.weight
    model[1].eval()
    shared.bias.requires_grad_(False)
    shared.register_forward_hook(lambda *_: calls.append(1))
    optimiser, before = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model)
    members = [*model.modules(), *model.parameters()]

    for _ in range(2):
        assert twt.accelerate(model) is model
        assert products_of(model, x) == ["tilewright::linear"] * 5
    assert len(calls) == 4
    assert list(map(id, members)) == list(map(id, [*model.modules(), *model.parameters()]))
    assert [each.training for each in model.modules()] == [each.training for each in before.modules()]
    assert isinstance(model[1][0], conv1d) and isinstance(model[1][1], Initialised) and type(shared) is twt.Linear
    assert repr(model[1][0]) == "tilewright.Conv1D(nf=4, nx=5)"
    for each, steps in ((model, optimiser), (before, torch.optim.SGD(before.parameters(), 0.1))):
        each(x).square().sum().backward()
        steps.step()
    assert_close(model.state_dict(), before.state_dict())


def test_a_bare_layer_and_one_with_no_weights_yet():
    bare = nn.Linear(5, 4, device="meta")
    assert twt.accelerate(bare) is bare and type(bare) is twt.Linear
    assert bare(torch.empty(3, 5, device="meta")).shape == (3, 4)
    with pytest.raises(TypeError, match=r"^model must be a torch.nn.Module, but is a .*Dict"):
        twt.accelerate(bare.state_dict())


def test_what_it_cannot_run_is_left_alone():
    patched, tagged, sparse = (nn.Linear(5, 4) for _ in range(3))
    patched.forward = lambda x: x
    tagged.weight = nn.Parameter(tagged.weight.detach().as_subclass(Tagged))
    sparse.weight = nn.Parameter(sparse.weight.detach().to_sparse())
    layers = [Doubling(5, 4), patched, tagged, sparse, nn.Linear(5, 4, dtype=torch.complex64), nn.LazyLinear(4)]
    layers.append(nn.MultiheadAttention(4, 2).out_proj)
    classes = list(map(type, layers))
    assert list(map(type, twt.accelerate(nn.ModuleList(layers)))) == classes


@pytest.mark.parametrize("first", ["accelerated", "parametrised"])
def test_parametrised_layers(first):
    layer, x = nn.Linear(5, 4), torch.randn(3, 5)
    parametrizations.spectral_norm(twt.accelerate(layer) if first == "accelerated" else layer)
    twin = copy.deepcopy(layer)
    twt.accelerate(twt.accelerate(layer))
    assert_close(layer.state_dict(), twin.state_dict(), atol=0, rtol=0)
    assert_close(layer(x), twin(x))
    assert products_of(layer.eval(), x)[-1] == products_of(copy.deepcopy(layer), x)[-1] == "tilewright::linear"
    assert ("tilewright::linear" in products_of(twin, x)) == (first == "accelerated")
    assert type(parametrize.remove_parametrizations(layer, "weight")) is twt.Linear


def test_a_pruned_layer():
    layer, x = prune.l1_unstructured(nn.Linear(5, 4), "weight", 0.5), torch.randn(3, 5)
    expected = layer(x)
    assert products_of(twt.accelerate(layer), x) == ["tilewright::linear"]
    assert_close(layer(x), expected)


def test_pickles_and_copies_stay_accelerated(conv1d):
    model, x = twt.accelerate(nn.Sequential(nn.Linear(5, 5), conv1d(4, 5), Initialised(4, 5))), torch.randn(3, 5)
    stored = pickle.dumps(model, protocol=2)
    assert b"tilewright.torch.layers\nLinear\n" in stored and b"tilewright.torch.layers\nblank_layer\n" in stored
    for twin in (pickle.loads(stored), copy.deepcopy(model)):
        assert list(map(type, twin)) == list(map(type, model)) and twin[1].weight is not model[1].weight
        assert_close(twin(x), model(x))


@pytest.mark.parametrize("file", ["model.pickle", "model.pt2"])
def test_what_the_first_release_saved_still_loads(conv1d, file, monkeypatch):
    monkeypatch.setitem(sys.modules, "test_torch_layers", sys.modules[__name__])  # Where the pickle finds Initialised.
    path, x = RELEASED / file, torch.randn(3, 5)
    loaded = torch.export.load(path).module() if file.endswith("pt2") else pickle.loads(path.read_bytes())
    model = nn.Sequential(nn.Linear(5, 5), conv1d(4, 5), Initialised(4, 5))
    model.load_state_dict(loaded.state_dict())
    assert_close(loaded(x), model(x))
    assert products_of(loaded, x) == ["tilewright::linear"] * 3


def test_an_accelerated_model_compiles_whole(conv1d):
    model, x = nn.Sequential(nn.Linear(5, 5), conv1d(4, 5), Initialised(4, 5)), torch.randn(3, 5)
    expected = model(x)
    assert_close(torch.compile(twt.accelerate(model), fullgraph=True, backend="eager")(x), expected)


@pytest.mark.slow
def test_a_gpt2_gives_the_same_text_loss_and_gradients(transformers, place):
    config = transformers.GPT2Config(vocab_size=101, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    before = transformers.GPT2LMHeadModel(config).to(place).eval()
    after, tokens = twt.accelerate(copy.deepcopy(before)), torch.randint(1, 101, (2, 5), device=place)
    assert after.lm_head.weight is after.transformer.wte.weight
    assert products_of(after, tokens).count("tilewright::linear") == 5

    def outcome(model):
        loss = model(tokens, labels=tokens).loss
        text = model.generate(tokens, max_new_tokens=3, do_sample=False, pad_token_id=0)
        return text, loss, torch.autograd.grad(loss, list(model.parameters()))

    assert_close(outcome(after), outcome(before))


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 16)).eval()


def assert_unbroken(use, model=None):
    """`use` gives the same for the model and for an accelerated copy, which is returned."""
    model, x = model or mlp(), torch.randn(8, 32)
    accelerated = twt.accelerate(copy.deepcopy(model))
    assert_close(use(accelerated, x), use(model, x))
    return accelerated


def with_hook(model, x, index):
    model[index].register_forward_hook(lambda module, inputs, output: -output)
    return model(x)


def with_another_activation(model, x):
    model[1] = nn.Softplus()
    return model(x)


def with_sparse_weight(model, x):
    model[0].weight = nn.Parameter(model[0].weight.detach().to_sparse_csr())
    return model(x)


USES = {
    "hook on the layer": lambda model, x: with_hook(model, x, 0),
    "hook on the activation": lambda model, x: with_hook(model, x, 1),
    "another activation": with_another_activation,
    "slice": lambda model, x: model[:2](x),
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="eager")(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module()(x),
    "sparse input": lambda model, x: model(x.to_sparse()),
    "sparse weight": with_sparse_weight,
    "jagged input": lambda model, x: model(torch.nested.nested_tensor([x[:3], x[3:]], layout=torch.jagged)).values(),
    "subclass": lambda model, x: model(x.as_subclass(Tagged)),
    "complex": lambda model, x: model[0].to(torch.complex64)(x * 1j),
    "integers": lambda model, x: torch.func.functional_call(model[0], {"weight": x.int(), "bias": None}, x.int()),
    "script": lambda model, x: torch.jit.script(model)(x),
    "trace": lambda model, x: torch.jit.trace(model, x)(x[:3] * 2),
    "symbolic trace": lambda model, x: torch.fx.symbolic_trace(model)(x.to_sparse()),
    "functionalize": lambda model, x: torch.func.functionalize(torch.func.jacrev(model))(x),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:Complex modules", "ignore:.*torch.jit")
@pytest.mark.parametrize("use", USES)
def test_a_model_that_worked_goes_on_working(use):
    assert_unbroken(USES[use])


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:Complex modules", "ignore:.*torch.jit")
@pytest.mark.parametrize("use", USES)
def test_a_model_goes_on_working_after_its_layouts_have_run(use):
    def after_plain_calls(model, x):
        for _ in range(3):
            model(x)
        return USES[use](model, x)

    assert_unbroken(after_plain_calls, mlp().requires_grad_(False))


def test_a_square_weight_is_not_taken_for_its_transpose():
    layer, x = twt.Linear(6, 6, bias=False).requires_grad_(False), torch.randn(3, 6)
    weight = layer.weight
    for rows in (x, x, x, x[:2]):
        assert_close((layer(rows), twt.linear(rows, weight.T)), (rows @ weight.T, rows @ weight))
        assert_close(twt.matmul(rows, weight), rows @ weight)


@pytest.mark.filterwarnings("ignore:Complex modules")
def test_a_conv1d_takes_what_it_took(conv1d):
    assert_unbroken(lambda model, x: model.to(torch.complex64)(x * 1j), conv1d(4, 32))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_nests_its_padded_input():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 16, batch_first=True), 1).eval()
    padding, nested = torch.arange(4) >= torch.tensor([[3], [2]]), []
    encoder.layers[0].linear1.register_forward_hook(lambda layer, inputs, output: nested.append(output.is_nested))
    with torch.no_grad():
        assert_unbroken(lambda model, x: model(x.view(2, 4, 32), src_key_padding_mask=padding), encoder)
    assert nested == [True, True]


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
def test_torchao_quantises_before_or_after(config):
    from torchao import quantization

    def quantised(model, x):
        quantization.quantize_(model[0], getattr(quantization, config)())
        return model(x)

    after, before, x = assert_unbroken(quantised), mlp(), torch.randn(8, 32)
    expected = quantised(before, x)
    assert_close(twt.accelerate(before)(x), expected)
    assert [products_of(each, x).count("tilewright::linear") for each in (before, after)] == [1, 1]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, True])
def test_export_to_onnx(dynamo, tmp_path):
    from onnx.reference import ReferenceEvaluator

    model, x, path = twt.accelerate(mlp()), torch.randn(8, 32), str(tmp_path / "model.onnx")
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=dynamo)
    (result,) = ReferenceEvaluator(path).run(None, {"x": -x.numpy()})
    assert_close(torch.from_numpy(result), model(-x))
    assert products_of(model, x) == ["tilewright::linear"] * 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_traces_keep_our_operator():
    model, x = twt.accelerate(mlp()), torch.randn(8, 32)
    graph = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(model)))
    for traced in (graph, torch.jit.trace(model, x), torch.export.export(model, (x,), strict=True).module()):
        assert products_of(traced, x) == ["tilewright::linear"] * 2


@pytest.mark.parametrize("weights", [None, "int4"])
def test_batch_invariant_layers_give_a_row_the_same_bits_however_they_are_run(place, weights):
    model = nn.Sequential(nn.Linear(1100, 40), nn.ReLU()).to(place)
    model = pickle.loads(pickle.dumps(twt.accelerate(model, weights, batch_invariant=True)))
    x = torch.randn(70, 1100, device=place, requires_grad=True)
    whole = model(x)
    whole.sum().backward()
    exported = torch.export.export(model, (x[5:6].detach(),)).module()
    with torch.no_grad():
        assert torch.equal(model(x[5]), whole[5]) and torch.equal(exported(x[5:6]), whole[5:6])
    assert x.grad.any()
    with pytest.raises(ValueError, match="batch_invariant: it does not hold under"):
        torch.vmap(model)(x)
    with pytest.raises(TypeError, match="batch_invariant: it needs plain"):
        model(x.detach().to_sparse())


def test_a_prepared_model_neither_plans_nor_compiles(place, monkeypatch):
    model = nn.Sequential(nn.Linear(24, 128), nn.ReLU(), nn.Linear(128, 8, bias=False)).to(place)
    with pytest.raises(ValueError, match="no accelerated layer"):
        twt.prepare(model, max_m=3)
    twt.accelerate(twt.accelerate(model), "int4", lambda name, _: name == "2")
    twt.prepare(model, max_m=3)
    forbid_planning(monkeypatch)
    for rows in [(1, 1), (2,), (1, 3)]:
        x = torch.randn(*rows, 24, device=place)
        with torch.no_grad():
            fused = model(x)
        assert_close(fused, model(x))
