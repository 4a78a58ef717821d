"""tilewright.torch.linear_cross_entropy. The oracle is PyTorch's linear layer and cross-entropy, in f64."""

from math import inf, nan

import pytest
import torch
from kernels import tiny_hopper
from tensors import BF16, F16, F32, F64, Operators, tensors
from tensors import with_ramped_gradients as with_gradients
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.torch import linear_cross_entropy
from tilewright.torch.loss import kernels, products
from tilewright.torch.loss.kernels import CHUNK_LIMITS, ChunkLimits, chunk_rows

REDUCTIONS = ["mean", "sum", "none"]
REAL_LIMITS = dict(CHUNK_LIMITS)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for device in CHUNK_LIMITS:
        monkeypatch.setitem(CHUNK_LIMITS, device, ChunkLimits(rows=32, least_bytes=0))


def problem(tokens=(3, 25), classes=301, width=24, dtype=F64, place="cpu"):
    """Three chunks, an odd vocabulary, and some targets ignored."""
    x, weight, bias = tensors((*tokens, width), (classes, width), classes, dtype=dtype, place=place)
    target = torch.randint(classes, tokens, generator=torch.Generator().manual_seed(0))
    target.view(-1)[1::7] = -100
    return [x, weight, target.to(place), bias]


def pytorchs(x, weight, target, bias=None, ignore_index=-100, reduction="mean"):
    logits = functional.linear(x, weight, bias).reshape(target.numel(), len(weight))
    logits = logits.to(torch.promote_types(x.dtype, F32))
    loss = functional.cross_entropy(logits, target.flatten().long(), ignore_index=ignore_index, reduction=reduction)
    return loss.view(target.shape) if reduction == "none" else loss


def exact(x, weight, target, bias=None, **options):
    return pytorchs(x.double(), weight.double(), target, None if bias is None else bias.double(), **options)


def assert_exact(inputs, function=linear_cross_entropy, **options):
    results, expected = (with_gradients(each, inputs, **options) for each in (function, exact))
    assert_close(results, expected, rtol=1e-9, atol=1e-11, equal_nan=True)


def errors(results, expected):
    return torch.tensor([((x.double() - y).norm() / y.norm()).item() for x, y in zip(results, expected, strict=True)])


@pytest.mark.parametrize(("dtype", "reduction"), [(BF16, "mean"), (BF16, "none"), (F16, "mean"), (F32, "mean")])
def test_the_error_is_no_more_than_pytorchs(place, dtype, reduction):
    inputs = problem(dtype=dtype, place=place)
    wide = [each.detach().double().requires_grad_() if each.requires_grad else each for each in inputs]
    expected = with_gradients(exact, wide, reduction=reduction)
    ours, theirs = (with_gradients(each, inputs, reduction=reduction) for each in (linear_cross_entropy, pytorchs))
    assert [each.dtype for each in ours] == [F32, dtype, dtype, dtype]
    loss_error, *own = errors(ours, expected)  # That of one number is too much a matter of luck to compare.
    assert loss_error < torch.finfo(dtype).eps / 16 + 1e-6
    assert (torch.stack(own) <= 1.05 * errors(theirs, expected)[1:] + 2e-6).all()
    assert_close(with_gradients(linear_cross_entropy, inputs, reduction=reduction), ours, rtol=0, atol=0)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("tokens", [(3, 25), (), (0,), (2, 0)])
def test_any_leading_axes(tokens, reduction):
    inputs = problem(tokens)
    assert_exact(inputs, reduction=reduction)
    with torch.inference_mode():
        assert_close(*(each(*inputs, reduction=reduction) for each in (linear_cross_entropy, exact)), equal_nan=True)


@pytest.mark.parametrize(("classes", "width"), [(1, 24), (301, 0)])
def test_one_class_and_no_width(classes, width):
    assert_exact(problem(classes=classes, width=width))


def test_any_strides_and_int32_targets():
    x, weight, target, _ = problem((75,))
    assert_exact([x.T.contiguous().T, weight.T.contiguous().T, target.int().repeat_interleave(2)[::2]])


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_derivatives_of_two_orders(reduction):
    x, weight, target, bias = problem()

    def loss(x, weight, bias):  # As with a tied embedding, `x` depends on the weight.
        return linear_cross_entropy(x + weight[0], weight, target, bias, reduction=reduction)

    assert gradcheck(loss, (x, weight, bias), check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(loss, (x, weight, bias), fast_mode=True)
    recorded = torch.autograd.grad(loss(x, weight, bias).sum(), weight, create_graph=True)
    assert_close(recorded, torch.autograd.grad(loss(x, weight, bias).sum(), weight))


def test_gradients_of_each_sample_under_torch_func():
    x, weight, target, _ = problem()
    ours, theirs = (
        torch.vmap(torch.func.grad(each, 1), (0, None, 0))(x, weight, target) for each in (linear_cross_entropy, exact)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_ignored_tokens_have_no_gradient(reduction):
    x, weight, target, bias = inputs = problem()
    assert_exact([x, weight, target.clamp(min=0), bias], ignore_index=0, reduction=reduction)
    target.fill_(-100)
    assert_exact(inputs, reduction=reduction)
    (linear_cross_entropy(*inputs, reduction=reduction).sum() / 0).backward()
    assert not (x.grad.any() or weight.grad.any() or bias.grad.any())


def test_extreme_logits():
    x, weight, target, bias = problem()
    masked = bias.detach().index_fill(0, torch.arange(200, 301), -inf).requires_grad_()
    assert_exact([x * 1000, weight, target.clamp(max=199), masked])
    with torch.no_grad():
        x[0, 1] = nan  # It is ignored.
        assert_close(linear_cross_entropy(x, weight, target, bias), exact(x, weight, target, bias))


def test_a_confident_prediction_keeps_its_small_loss_and_gradient():
    x, weight, target, bias = problem(dtype=BF16)
    inputs = [x / 8, weight, target.fill_(5), bias.index_fill(0, torch.tensor(5), 30)]
    ours, expected = (with_gradients(each, inputs) for each in (linear_cross_entropy, exact))
    assert expected[0] < 1e-9 and (errors(ours, expected) < 0.02).all()


@pytest.mark.parametrize("stray", [301, -1, 2**32 + 5])
def test_a_target_out_of_range(place, stray):
    x, _, target, _ = inputs = problem(dtype=F32, place=place)
    target[0, 0] = stray
    if place == "cpu":
        with pytest.raises(IndexError, match=f"target has {stray}, which is neither a class below 301"):
            linear_cross_entropy(*inputs)
        return
    for reduction in ("sum", "none"):
        loss, grad_x, *_ = with_gradients(linear_cross_entropy, inputs, reduction=reduction)
        assert loss.isnan().sum() == 1 and grad_x[0, 0].isnan().all() and grad_x.isnan().sum() == x.shape[-1]


@pytest.mark.parametrize(("reduction", "logit_products"), [("mean", 1), ("none", 2)])
@pytest.mark.parametrize("trained", [(0, 1, 3), (0,), (1,), (3,)])
def test_only_wanted_gradients_are_made(trained, reduction, logit_products):
    inputs = [each if number in trained else each.detach() for number, each in enumerate(problem())]
    assert_exact(inputs, reduction=reduction)
    with FlopCounterMode(display=False) as counter, Operators() as operators:
        with_gradients(linear_cross_entropy, inputs, reduction=reduction)
    assert counter.get_total_flops() == 2 * 75 * 301 * 24 * (logit_products + len({0, 1} & set(trained)))
    assert all(name.startswith("tilewright::cross_entropy") for name in operators.products)


def test_it_holds_one_chunk_of_logits_and_none_without_gradients():
    inputs = [each if number in (2, 3) else each.detach() for number, each in enumerate(problem((1000,)))]

    def largest_allocation():
        with torch.profiler.profile(profile_memory=True) as profile:
            linear_cross_entropy(*inputs)
        return max(each.self_cpu_memory_usage for each in profile.events() if each.name.startswith("aten::"))

    assert largest_allocation() == 32 * 304 * 8
    with torch.no_grad():
        assert largest_allocation() <= 1000 * 8


@pytest.mark.parametrize(
    ("tokens", "row_bytes", "device", "rows"),
    [
        (8192, 128256 * 2, "cuda", 4096),
        (8193, 128256 * 2, "cuda", 2816),
        (2048, 128256 * 2, "cuda", 1024),
        (8192, 262144 * 4, "cuda", 1024),
        (100, 128256 * 2, "cuda", 100),
        (1 << 20, 1024, "cuda", 65536),
        (4096, 32000 * 4, "cpu", 512),
        (3, 1 << 31, "cpu", 1),
    ],
)
def test_the_size_of_a_chunk(tokens, row_bytes, device, rows):
    assert chunk_rows(tokens, row_bytes, REAL_LIMITS[device]) == rows


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_retained_graph_gives_the_same_gradients_again(reduction):
    x, weight, *_ = inputs = problem()
    loss = linear_cross_entropy(*inputs, reduction=reduction).mul_(2).sum()
    first = torch.autograd.grad(loss * 4, (x, weight), retain_graph=True)
    assert_close([4 * each for each in torch.autograd.grad(loss, (x, weight))], list(first), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_autocast_with_a_gradient_scaler_loses_no_small_gradient(place):
    """Each probability is far below f16's least number, and only the scaler's factor brings its gradient into range."""
    x, weight, target, bias = problem(dtype=F32, place=place)
    inputs = [(x / 8).half().float(), weight, target.fill_(5), bias.index_fill(0, target[0, :1], 17)]
    with torch.autocast(place, F16):
        loss = linear_cross_entropy(*inputs)
    (scaled,) = torch.autograd.grad(torch.amp.GradScaler(place).scale(loss), weight)
    (expected,) = torch.autograd.grad(exact(*inputs), weight)
    assert (loss.dtype, scaled.dtype) == (F32, F32) and expected[6:].abs().median() < 2**-24
    assert errors([scaled[6:] / 2**16], [expected[6:]]) < 0.01


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiled_whole_with_any_sizes(reduction):
    torch.compiler.reset()
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_exact(problem(), compiled, reduction=reduction)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_exact(problem((4, 9)), compiled, reduction=reduction)


def test_an_exported_program_has_gradients():
    class Loss(torch.nn.Module):
        def forward(self, x, weight, target, bias):
            return linear_cross_entropy(x, weight, target, bias)

    program = torch.export.export(Loss(), tuple(each.detach() for each in problem()))
    assert "tilewright.linear_cross_entropy" in str(program.graph)
    assert_exact(problem(), program.module())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": [1, 2]}, TypeError, "target must be a tensor"),
        ({"target": torch.zeros(3, 25)}, TypeError, "int64 or int32"),
        ({"target": torch.zeros(75).long()}, ValueError, r"must be \(..., H\), \(V, H\) and \(...\)"),
        ({"target": torch.zeros(3, 25, device="meta").long()}, ValueError, "target is on meta"),
        ({"weight": torch.zeros(301, 24)}, TypeError, "convert one, or use autocast"),
        ({"weight": torch.zeros(24, 301).double()}, ValueError, "weight has"),
        ({"weight": torch.zeros(0, 24).double()}, ValueError, "no classes"),
        ({"bias": torch.zeros(1).double()}, ValueError, "one element for each"),
        ({"reduction": "batchmean"}, ValueError, "'mean', 'sum' or 'none'"),
        ({"ignore_index": None}, RuntimeError, "'int' for argument 'ignore_index'"),
    ],
)
def test_errors_name_their_cause(change, error, message):
    with pytest.raises(error, match=message):
        linear_cross_entropy(**dict(zip(("x", "weight", "target", "bias"), problem(), strict=True)) | change)


def test_on_an_emulated_hopper(monkeypatch):
    def emulated(a, b, epilogue=None, *operands, out):
        operands = [each for each in operands if each is not None]
        with torch.no_grad():
            tw.matmul(a, b, epilogue=epilogue, operands=operands, out=out, device=device)

    device, inputs = tiny_hopper(), problem((40,), 131, 64, BF16)[:3]
    expected = with_gradients(linear_cross_entropy, inputs)
    monkeypatch.setattr(kernels, "product", emulated)
    monkeypatch.setattr(products, "product", emulated)
    assert (errors(with_gradients(linear_cross_entropy, inputs), expected) < 2e-3).all()


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_cuda_graph_follows_new_targets(torch, monkeypatch, reduction):
    """Capturing also shows that the host never waits."""
    monkeypatch.setitem(CHUNK_LIMITS, "cuda", ChunkLimits(rows=512, least_bytes=0))
    inputs = problem((1300,), 5003, 256, BF16, "cuda")[:3]

    def step():
        loss = linear_cross_entropy(*inputs, reduction=reduction).sum()
        return loss.detach(), *torch.autograd.grad(loss, inputs[:2])

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    inputs[2].copy_(inputs[2].flip(0))
    graph.replay()
    assert_close(replayed, step(), rtol=0, atol=0)
    loss = exact(*inputs, reduction=reduction).sum()
    assert (errors(replayed, [loss, *torch.autograd.grad(loss, inputs[:2])]) < 0.03).all()
