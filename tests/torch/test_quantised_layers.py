"""accelerate(model, weights=...)."""

import copy
import io
import json
import pickle
import weakref

import pytest
import torch
from safetensors import torch as safetensors
from tensors import BF16, F16, F32, Operators, with_gradients
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import tilewright as tw
import tilewright.torch as twt
from tilewright.api.call import Call
from tilewright.gemm.quantised.named import NAMED_FORMATS

pytestmark = pytest.mark.filterwarnings("error:computing with a quantised")
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Subclass(nn.Linear):
    pass


def mlp():
    return nn.Sequential(nn.Linear(160, 72), nn.GELU(), Subclass(72, 40, bias=False))


def both(dense, format="int4", **options):
    """A quantised copy of the model, and the model itself with its weights rounded to the same values."""
    ours = twt.accelerate(copy.deepcopy(dense), format, **options)
    for layer, twin in zip(dense.modules(), ours.modules(), strict=True):
        if hasattr(twin, "packed"):
            is_linear, weight = isinstance(layer, nn.Linear), layer.weight.requires_grad_(False)
            weight = weight if is_linear else weight.T
            weight.copy_(torch.from_numpy(tw.quantize(weight, format, options.get("group")).dequantize()))
    return ours, dense


def quantised_names(model):
    return [name for name, layer in model.named_modules() if hasattr(layer, "packed")]


@pytest.mark.parametrize("format", NAMED_FORMATS)
def test_a_layer_multiplies_by_the_rounded_weight(format, place):
    (ours, dense), x = both(nn.Linear(160, 72).to(place), format), torch.randn(2, 3, 160, device=place)
    assert_close(ours(input=x), dense(x), **CLOSE)
    assert isinstance(ours, nn.Linear) and ours.packed.format == format
    assert repr(ours) == f"tilewright.Linear(in_features=160, out_features=72, bias=True, weights='{format}')"


def test_the_dense_weights_are_freed():
    model = twt.accelerate(nn.Sequential(nn.Linear(256, 64, bias=False)))
    weight = weakref.ref(model[0].weight)
    assert twt.accelerate(twt.accelerate(model, "int4", group=32), "int4") is model
    assert weight() is None and not list(model.parameters())
    assert sum(each.nbytes for each in model.buffers()) == 256 * 64 * 4.5 / 8


def test_gradients_reach_the_input_and_the_bias(place):
    (ours, dense), x = both(mlp().to(place)), torch.randn(2, 3, 160, device=place)
    with Operators() as seen:
        found = with_gradients(ours, [x.requires_grad_()])
    assert_close(found, with_gradients(dense, [x]), **CLOSE)
    assert seen.products == ["tilewright::quantised_linear"] * 4


TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f, in_dims=1)(x.T),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x[0]),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.flip(0),)),
    "second": lambda f, x: torch.autograd.functional.hvp(lambda x: f(x).square().sum(), x, x),
    "symbolic trace": lambda f, x: torch.fx.symbolic_trace(f)(x),
    "export": lambda f, x: torch.export.export(f, (x,)).module()(-x),
    "functional call": lambda f, x: torch.func.functional_call(f, f.state_dict(), x),
    "no rows": lambda f, x: f(x[:0]),
}


@pytest.mark.parametrize("use", TRANSFORMS)
def test_transforms(use):
    x = torch.randn(6, 160)
    assert_close(*(TRANSFORMS[use](each, x) for each in both(mlp())), **CLOSE)


def test_a_repeated_call_and_a_new_m_take_the_hot_path(monkeypatch):
    (ours, dense), x = both(mlp()), torch.randn(6, 160)
    with torch.no_grad():
        ours(x)
        monkeypatch.delattr(Call, "run")
        other, other_dense = both(mlp())
        for rows in (x, x, x, x[:5]):
            assert_close((ours(rows), other(rows)), (dense(rows), other_dense(rows)), **CLOSE)


def test_it_compiles_whole_and_autocasts(place):
    (ours, dense), x = both(mlp().to(place)), torch.randn(6, 160, device=place, requires_grad=True)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(with_gradients(compiled, [x]), with_gradients(dense, [x]), **CLOSE)
    with torch.autocast(place, BF16):
        assert_close(ours(x), dense(x), atol=0.01, rtol=0.02)


def test_the_operator_keeps_pytorchs_rules():
    layer, x = twt.accelerate(nn.Linear(160, 72), "int4"), torch.randn(6, 160, requires_grad=True)
    arguments = (x, layer.words, layer.bias, layer.description_text)
    assert set(torch.library.opcheck(torch.ops.tilewright.quantised_linear, arguments).values()) == {"SUCCESS"}


def test_it_moves_and_changes_type(place):
    (ours, dense), x = both(mlp()), torch.randn(6, 160)
    expected, words = dense(x), ours[0].words.clone()
    ours.to(place, F16)
    assert_close(ours(x.to(place, F16)), expected.to(place, F16), atol=2e-3, rtol=1e-2)
    assert (ours[2].weight.dtype, ours[2].weight.device.type, ours[2].weight.shape) == (F16, place, (40, 72))
    assert torch.equal(ours.cpu()[0].words, words)
    assert ours.to("meta")(x.to("meta", F16)).shape == (6, 40)


@pytest.mark.gpu
def test_a_cuda_graph_captures_it():
    (ours, dense), x = both(mlp().cuda().requires_grad_(False)), torch.randn(6, 160, device="cuda")
    ours(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ours(x)
    x.neg_()
    graph.replay()
    assert_close(y, dense(x), **CLOSE)


def through_torch_save(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("stored", [through_torch_save, lambda m: safetensors.load(safetensors.save(m.state_dict()))])
@pytest.mark.parametrize("format", ["int4", "uint4", "nvfp4"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_state_dict_loads(stored, format, device):
    model = mlp()
    model[2].weight.data *= 1e-9  # Its scales need another type than a fresh layer's.
    state, fresh = stored(twt.accelerate(model, format)), twt.accelerate(mlp().to(device), format)
    assert set(state) == {"0.bias", "0.words", "0.format", "2.words", "2.format"}
    fresh.load_state_dict(state, assign=device == "meta")
    assert_close(fresh.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert (fresh[2].packed.dequantize() == model[2].packed.dequantize()).all()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_dense_state_dict_is_quantised_as_it_loads(transformers, device):
    dense = nn.Sequential(nn.Linear(160, 72), transformers.pytorch_utils.Conv1D(40, 72))
    model = twt.accelerate(copy.deepcopy(dense).to(device), "uint4", group=-1)
    nn.init.normal_(dense[0].weight), nn.init.normal_(dense[1].weight)
    model.load_state_dict(dense.state_dict(), assign=device == "meta")
    assert_close(model.state_dict(), twt.accelerate(dense, "uint4", group=-1).state_dict(), atol=0, rtol=0)


def edited(state, **changes):
    record = json.loads(bytes(state["0.format"].tolist())) | changes
    return state | {"0.format": torch.tensor(list(json.dumps(record).encode()), dtype=torch.uint8)}


def state_of(k=160, format="int4", **options):
    return twt.accelerate(nn.Sequential(nn.Linear(k, 72, bias=False)), format, **options).state_dict()


BAD_STATES = {
    r"the state dict has nf4 .* but the layer has int4": lambda: state_of(format="nf4"),
    r"the state dict has int4 \(u4g32": lambda: state_of(group=32),
    r"the state dict has .*\(72, 159\), but": lambda: state_of(k=159),
    r"int4 .* takes words .* but has torch.int32 of shape \(3, 32\)": lambda: (
        state_of() | {"0.words": torch.zeros(3, 32, dtype=torch.int32)}
    ),
    "int4 .* but has torch.float32": lambda: (state := state_of()) | {"0.words": state["0.words"].float()},
    "the state dict has only one": lambda: {"0.words": state_of()["0.words"]},
    "this weight was saved in format 2": lambda: edited(state_of(), version=2),
    "the description .* is damaged": lambda: edited(state_of(), quantisation={}),
    r"it has shape \(160, 72\)": lambda: {"0.weight": torch.ones(160, 72)},
    "weight has a NaN": lambda: {"0.weight": torch.full((72, 160), torch.nan)},
}


@pytest.mark.parametrize("message", BAD_STATES)
def test_a_state_dict_that_does_not_fit_is_refused(message):
    model = twt.accelerate(nn.Sequential(nn.Linear(160, 72, bias=False)), "int4")
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=rf"\t0\.weight: {message}"):
        model.load_state_dict(BAD_STATES[message](), strict=False)
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_pickles_and_copies(transformers):
    model, x = twt.accelerate(mlp().append(transformers.pytorch_utils.Conv1D(8, 40))), torch.randn(6, 160)
    stored = pickle.dumps(twt.accelerate(model, "int4"), protocol=2)
    assert b"tilewright.torch.layers\nblank_quantised_layer\n" in stored
    for twin in (pickle.loads(stored), copy.deepcopy(model)):
        assert list(map(type, twin)) == list(map(type, model)) and quantised_names(twin) == ["0", "2", "3"]
        assert twin[0].words.data_ptr() != model[0].words.data_ptr() and torch.equal(twin(x), model(x))


def test_a_failure_leaves_the_model_unchanged():
    model = mlp()
    model[2].weight.data[3, 5] = torch.inf
    with pytest.raises(ValueError, match=r"^2: weight has a NaN, an infinity"):
        twt.accelerate(model, "int4")
    assert list(map(type, model)) == list(map(type, mlp())) and model.state_dict().keys() == mlp().state_dict().keys()


def test_bad_arguments():
    model, x = twt.accelerate(mlp(), "int4"), torch.randn(6, 160)
    for error, message, call in [
        (ValueError, "^weights must be one of int8, int4", lambda: twt.accelerate(mlp(), "int5")),
        (ValueError, "^0: group must be a multiple of 16", lambda: twt.accelerate(mlp(), "int4", group=24)),
        (ValueError, "^group is for quantised weights", lambda: twt.accelerate(mlp(), group=32)),
        (TypeError, "^filter must be a function", lambda: twt.accelerate(mlp(), filter=["0"])),
        (ValueError, "^0: it is already int4", lambda: twt.accelerate(model, "int8")),
        (ValueError, r"^x has shape \(6, 72\) and weight has shape \(72, 160\)", lambda: model(x[:, :72])),
        (TypeError, "^x is torch.float16 but bias is torch.float32", lambda: model(x.half())),
        (TypeError, "takes f32, f16 or bf16", lambda: model[2](x[:, :72].double())),
        (ValueError, "takes words of torch.int32", lambda: model.type(F32)(x)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_the_filter_chooses_layers():
    model = twt.accelerate(mlp(), "int8", lambda name, layer: layer.out_features == 40)
    assert type(model[0]) is nn.Linear
    twt.accelerate(model, "nf4", filter=lambda name, layer: name == "0")
    assert [model[each].packed.format for each in (0, 2)] == ["nf4", "int8"]
    assert type(twt.accelerate(mlp(), filter=lambda name, layer: name != "0")[0]) is nn.Linear


def test_what_stays_dense():
    shared, embedding, head = nn.Linear(32, 32), nn.Embedding(50, 32), nn.Linear(32, 50)
    head.weight = embedding.weight
    pruned, normed = prune.identity(nn.Linear(32, 32), "weight"), parametrizations.weight_norm(nn.Linear(32, 32))
    model = nn.ModuleList([shared, shared, embedding, head, pruned, normed, nn.Linear(32, 32).double()])
    assert quantised_names(twt.accelerate(model, "int4")) == ["0"]
    assert head.weight is embedding.weight and all(isinstance(each, twt.Linear) for each in model[3:])


def test_the_weight_can_be_read_but_not_changed():
    (ours, dense), x = both(nn.Linear(160, 72)), torch.randn(6, 160)
    ours.weight.requires_grad = False
    with pytest.warns(UserWarning, match="makes a dense copy"):
        assert_close((x @ ours.weight.T, ours(x.to_sparse())), (x @ dense.weight.T, dense(x)))
    for change in (
        lambda weight: weight.data.add_(1),
        lambda weight: setattr(weight, "data", dense.weight),
        lambda weight: weight.__setitem__(0, 1),
        lambda weight: torch.neg(dense.weight, out=weight),
        nn.init.zeros_,
    ):
        with pytest.raises(TypeError, match="a quantised weight is constant"):
            change(ours.weight)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("compiles", [False, True])
def test_an_encoder_leaves_its_fused_path(compiles):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(160, 2, 72, batch_first=True), 1).eval()
    (ours, dense), x, graphs = both(encoder), torch.randn(2, 3, 160), []
    assert quantised_names(ours) == ["layers.0.linear1", "layers.0.linear2"]
    with torch.no_grad():
        run = torch.compile(ours, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        assert_close((run if compiles else ours)(x), dense(x), **CLOSE)
    assert [graph.code.count("tilewright.quantised_linear") for graph in graphs] == [2] * compiles


class Adapted(nn.Module):
    adapter_layer_names = ("adapter",)  # As peft marks its own.

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(160, 72).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(160, 4), nn.Linear(4, 160))

    def forward(self, x):
        return self.base(x + self.adapter(x))


def test_an_adapter_trains_through_it():
    model, x, losses = twt.accelerate(Adapted(), "int4"), torch.randn(6, 160), []
    assert quantised_names(model) == ["base"]
    optimiser = torch.optim.Adam(model.adapter.parameters(), 0.02)
    for _ in range(40):
        optimiser.zero_grad()
        losses.append(model(x).square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow
@pytest.mark.parametrize("family", ["GPT2", "T5"])
def test_a_hugging_face_model_runs_saves_and_loads(transformers, family, tmp_path):
    if family == "GPT2":
        config = transformers.GPT2Config(vocab_size=101, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        make = transformers.GPT2LMHeadModel
    else:
        config = transformers.T5Config(vocab_size=101, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
        config.decoder_start_token_id, make = 0, transformers.T5ForConditionalGeneration
    (ours, dense), tokens = both(make(config).eval()), torch.randint(1, 101, (2, 3))
    assert quantised_names(ours) and "lm_head" not in quantised_names(ours)
    ours.save_pretrained(tmp_path)
    fresh = twt.accelerate(make(config).eval(), "int4")
    safetensors.load_model(fresh, tmp_path / "model.safetensors")
    for model in (ours, fresh):
        assert_close(model(tokens, labels=tokens).logits, dense(tokens, labels=tokens).logits, **CLOSE)


def test_the_dense_functions_say_what_takes_packed_weights():
    x, w = torch.ones(2, 64), tw.quantize(torch.ones(8, 64), "int4")
    with pytest.raises(TypeError, match=r"b: this takes no tw\.Packed; use tw\.matmul"):
        twt.matmul(x, w.T)
    with pytest.raises(TypeError, match=r"weight: this takes no tw\.Packed"):
        twt.linear(x, w)
