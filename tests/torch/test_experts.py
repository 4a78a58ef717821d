"""tilewright.torch.experts. The oracle is a loop over the experts in PyTorch, in f64."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from kernels import tiny_hopper
from tensors import BF16, F16, F32, F64, Operators, tensors, with_gradients
from torch.autograd import gradcheck
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright.api.arrays.lookup import view_of
from tilewright.api.call import Call
from tilewright.compiler.printers.llvm import print_llvm
from tilewright.runtimes import base
from tilewright.runtimes.cpu import device as cpu
from tilewright.runtimes.cpu.jit import Library
from tilewright.schedules.hopper.schedule import Hopper
from tilewright.torch import experts
from tilewright.torch.activations import ACTIVATIONS
from tilewright.torch.moe import kernels


def layer(tokens=19, width=24, inner=16, count=5, top=3, dtype=F64, place="cpu", grad=True):
    """Expert 1 gets no token, and some choices are skipped."""
    shapes = (tokens, width), (count, 2 * inner, width), (count, width, inner), (tokens, top)
    scales = 1, width**-0.5, inner**-0.5, 1
    x, gate_up, down, weights = (
        (each * scale).to(place, dtype).requires_grad_(grad)
        for each, scale in zip(tensors(*shapes, grad=False), scales, strict=True)
    )
    ids = torch.randint(-1, count + 1, (tokens, top), generator=torch.Generator().manual_seed(0))
    return [x, gate_up, down, ids.masked_fill(ids == 1, 0).to(place), weights]


def looped(x, gate_up, down, ids, weights, activation="silu"):
    result = 0
    for expert in range(len(down)):
        gate, up = (x.double() @ gate_up[expert].double().T).chunk(2, 1)
        weight = weights.double().where(ids == expert, 0).sum(1, keepdim=True)
        result = result + weight * ((ACTIVATIONS[activation].unfused(gate) * up) @ down[expert].double().T)
    return result.to(x.dtype)


def assert_near(results, expected, dtype):
    tolerance = {F64: 1e-12, F32: 1e-5, F16: 2e-3, BF16: 1.6e-2}[dtype]
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(ours, theirs, rtol=0, atol=tolerance * theirs.abs().max().item() if theirs.numel() else 0)


@pytest.mark.parametrize("dtype", [F32, BF16, F16])
def test_results_and_gradients(place, dtype):
    inputs = layer(70, 72, 40, dtype=dtype, place=place)
    inputs[-1] = inputs[-1].detach().float().requires_grad_()
    expected = with_gradients(looped, inputs)
    assert_near(results := with_gradients(experts, inputs), expected, dtype)
    assert_close(with_gradients(experts, inputs), results, rtol=0, atol=0)
    with torch.inference_mode():
        assert_near([experts(*inputs)], expected[:1], dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 3000])
def test_a_layer_for_the_matrix_cores(tokens):
    inputs = layer(tokens, 512, 256, 16, 4, BF16, "cuda")
    assert_near(with_gradients(experts, inputs), with_gradients(looped, inputs), BF16)


@pytest.mark.parametrize("activation", ["gelu", "leaky_relu"])
def test_other_activations(activation):
    inputs = layer()
    assert_near(
        with_gradients(experts, inputs, activation=activation),
        with_gradients(looped, inputs, activation=activation),
        F64,
    )


def test_gradcheck():
    assert gradcheck(experts, layer(), fast_mode=True)


@pytest.mark.parametrize("wanted", [0, 1, 2, 4])
def test_one_gradient_alone(wanted):
    inputs = layer(grad=False)
    inputs[wanted].requires_grad_()
    assert_near(with_gradients(experts, inputs), with_gradients(looped, inputs), F64)


def test_strided_arguments_and_gradients_in_their_parameters_layout():
    inputs = [each.detach().mT.contiguous().mT.requires_grad_(each.requires_grad) for each in layer()]
    inputs[3] = inputs[3].int()
    assert_near(results := with_gradients(experts, inputs), with_gradients(looped, inputs), F64)
    assert [each.stride() for each in results[2:4]] == [each.stride() for each in inputs[1:3]]


def test_a_skipped_choice_adds_nothing_whatever_its_weight():
    inputs = layer()
    inputs[4].data[(inputs[3] < 0) | (inputs[3] > 4)] = torch.nan
    assert_near(with_gradients(experts, inputs), with_gradients(looped, inputs), F64)
    inputs[3].fill_(5)
    assert not any(each.any() for each in with_gradients(experts, inputs))


@pytest.mark.parametrize("sizes", [{"tokens": 0}, {"top": 0}, {"tokens": 1, "top": 1, "count": 1}])
def test_the_smallest_layers(sizes):
    inputs = layer(**sizes)
    inputs[3].zero_()
    assert_near(with_gradients(experts, inputs), with_gradients(looped, inputs), F64)


def test_training_copies_no_result_and_leaves_no_product_to_pytorch(monkeypatch):
    inputs = layer()
    with Operators() as seen, FlopCounterMode(display=False) as counter:
        with_gradients(experts, inputs)
    stages = "route", "expand", "contract", "contract_backward", "expand_backward"
    assert seen.products == [f"tilewright::experts_{stage}" for stage in stages]
    assert counter.get_total_flops() == 3 * 2 * (19 * 3) * 24 * (3 * 16)
    with_gradients(experts, inputs)
    monkeypatch.delattr(Call, "run")  # It is the way for results that overlap.
    with_gradients(experts, inputs)


def test_a_layer_settles_when_the_cache_of_kernels_is_full(monkeypatch):
    loaded = []
    monkeypatch.setattr(
        cpu, "_library", base.keeping_loaded(lambda *key: loaded.append(key) or Library(print_llvm(*key)))
    )
    monkeypatch.setattr(base, "KERNELS_LOADED", 0)  # Every load now acts as an eviction does.
    inputs = layer(width=8, inner=8, grad=False)
    experts(*inputs), experts(*inputs)
    loaded.clear()
    experts(*inputs)
    assert not loaded


def quantised(inputs, format, group=None):
    """The inputs with packed weights, and with the same values as tensors."""
    packed = [tw.quantize(each.detach(), format, group) for each in inputs[1:3]]
    dense = [torch.from_numpy(each.dequantize()).to(inputs[0].device) for each in packed]
    return [inputs[0], *packed, *inputs[3:]], [inputs[0], *dense, *inputs[3:]]


@pytest.mark.parametrize(
    ("format", "group", "inner"), [("mxfp4", None, 64), ("int4", 32, 48), ("fp8", (128, 128), 128)]
)
def test_quantised_experts(place, format, group, inner):
    """Halves of 48 rows would share a panel."""
    dtype = F32 if place == "cpu" else BF16
    ours, theirs = quantised(layer(9, 128, inner, dtype=dtype, place=place), format, group)
    expected = with_gradients(looped, theirs)
    with torch.inference_mode():
        assert_near([experts(*ours)], expected[:1], dtype)
    assert_near(with_gradients(experts, ours), expected, dtype)


def on_emulated_hopper(monkeypatch, schedule, *packed):
    """Runs each product on the emulator, with the strides that it has here. `packed` hold any quantised weights."""
    device = tiny_hopper()

    def product(a, b, offsets, fused=None, **options):
        options |= fused.options() if fused else {}
        wholes = {each._memory.address: each._memory.words.to_host().view(np.uint8) for each in packed}
        copies = {}

        def moved(each):
            if isinstance(each, torch.Tensor):
                storage = torch.empty(0, dtype=torch.uint8).set_(each.untyped_storage())
                wholes[storage.data_ptr()], each = storage.numpy(), tw.Array(view_of(each.detach(), ""))
            elif not isinstance(each, tw.Packed):
                return each
            view = view_of(each, "")
            start = max(address for address in wholes if address <= view.address)
            copy = copies.get(start) or copies.setdefault(start, tw.to_device(wholes[start], device))
            there = view_of(copy, "")
            view = replace(view, place=there.place, address=there.address + view.address - start)
            return tw.Packed(view, each.format) if isinstance(each, tw.Packed) else tw.Array(view)

        shape = (len(offsets), len(a)) if len(b.shape) == 2 else (len(options.get("rows", a)),)
        out = options.setdefault("out", a.new_empty(*shape, b.shape[-1]))
        tw.grouped_matmul(*tree_map(moved, (a, b, offsets)), schedule=schedule, **tree_map(moved, options))
        for start in {each.untyped_storage().data_ptr() for each in tree_leaves(out)}:
            wholes[start][:] = copies[start].numpy()
        return out

    monkeypatch.setattr(kernels, "grouped", product)


def test_training_on_an_emulated_hopper(monkeypatch):
    on_emulated_hopper(monkeypatch, Hopper(128, 128, pingpong=True))
    inputs = layer(50, 136, 72, 3, dtype=BF16)
    assert_near(with_gradients(experts, inputs), with_gradients(looped, inputs), BF16)


@pytest.mark.parametrize("family", ["mma", "hopper"])
def test_halves_of_quantised_weights_on_an_emulated_hopper(monkeypatch, family):
    ours, theirs = quantised(layer(9, 128, 96, 3, dtype=BF16, grad=False), "mxfp4")
    on_emulated_hopper(monkeypatch, family, *ours[1:3])
    assert_near([experts(*ours)], [looped(*theirs)], BF16)


def test_compiled_training_with_changing_sizes(place):
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(19, "default"), (7, "fail_on_recompile")]:
        inputs = layer(tokens, place=place)
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, inputs), with_gradients(experts, inputs), rtol=0, atol=0)


def test_compiled_quantised_experts_are_inputs_of_the_graph():
    compiled = torch.compile(lambda *inputs: experts(*inputs), fullgraph=True, backend="aot_eager")
    for sign, stance in [(1, "default"), (-1, "fail_on_recompile")]:
        inputs = layer(9, 128, 64, dtype=F32, grad=False)
        inputs[2] *= sign
        ours, theirs = quantised(inputs, "mxfp4")
        with torch.compiler.set_stance(stance):
            assert_near([compiled(*ours)], [looped(*theirs)], F32)


def test_autocast(place):
    def mixed(*inputs):
        with torch.autocast(place, BF16):
            return experts(*inputs)

    inputs = layer(70, 72, 40, dtype=F32, place=place)
    expected = with_gradients(lambda *inputs: experts(*(each.bfloat16() for each in inputs[:3]), *inputs[3:]), inputs)
    for function in (mixed, torch.compile(mixed, fullgraph=True, backend="aot_eager")):
        assert_close(with_gradients(function, inputs), expected, rtol=0, atol=0)


def test_a_program_exported_for_inference_still_trains():
    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return experts(*inputs)

    program = torch.export.export(Layer(), tuple(layer(grad=False)))
    called = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert called == [torch.ops.tilewright.experts.default]
    inputs = layer()
    assert_near(with_gradients(program.module(), inputs), with_gradients(looped, inputs), F64)


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_routing():
    inputs = layer(600, 128, 64, dtype=BF16, place="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        with_gradients(experts, inputs)
        gradient = torch.randn_like(inputs[0])
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            result = experts(*inputs)
            results = [result, *torch.autograd.grad(result, inputs[:3], gradient)]
        inputs[3].add_(1)
        graph.replay()
        result = looped(*inputs)
        assert_near(results, [result, *torch.autograd.grad(result, inputs[:3], gradient)], BF16)


@pytest.mark.parametrize(
    ("at", "change", "error", "message"),
    [
        (0, lambda x: x[None], ValueError, r"x has shape \(1, 19, 24\).*must be \(T, H\), \(E, 2I, H\) and"),
        (0, lambda x: x.float(), TypeError, "x is torch.float32 but gate_up is torch.float64"),
        (0, lambda x: x.numpy(), TypeError, "x must be a tensor, but is a ndarray"),
        (1, lambda gate_up: gate_up[:, 1:], ValueError, r"gate_up has \(5, 31, 24\)"),
        (1, tw.pack, TypeError, "gate_up: a tw.Packed must be quantised"),
        (1, lambda gate_up: tw.quantize(gate_up, "int8").T, ValueError, "gate_up: pass the tw.Packed itself"),
        (2, lambda down: tw.quantize(down, "int8"), TypeError, "quantised experts take f32, f16 or bf16"),
        (2, lambda down: down[1:], ValueError, r"down has \(4, 24, 16\)"),
        (3, lambda ids: ids.float(), TypeError, "ids must be a dense tensor of int32 or int64"),
        (3, lambda ids: ids[:, 1:], ValueError, r"ids has shape \(19, 2\) and weights has \(19, 3\)"),
        (4, lambda weights: weights.long(), TypeError, "weights is torch.int64"),
        (4, lambda weights: weights.to("meta"), ValueError, "x is on cpu but weights is on meta"),
        (5, lambda _: None, TypeError, "activation must be one of"),
    ],
)
def test_bad_arguments(at, change, error, message):
    inputs = [*layer(grad=False), "silu"]
    inputs[at] = change(inputs[at])
    with pytest.raises(error, match=message):
        experts(*inputs)


def test_transforms_are_refused():
    x, *others = layer()
    with pytest.raises(ValueError, match=r"experts does not work under torch\.func"):
        torch.func.grad(lambda x: experts(x, *others).sum())(x)


@pytest.mark.parametrize("frozen", [(), (1, 2)])
def test_second_derivatives_and_batched_gradients(frozen):
    def derivatives(function):
        result = function(*inputs)
        (upstream,) = tensors((2, *result.shape), grad=False)
        batched = torch.autograd.grad(result, leaves, upstream, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(result.square().sum(), leaves, create_graph=True)
        return batched, first, torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    inputs = [each.detach() if place in frozen else each for place, each in enumerate(layer())]
    leaves = [each for each in inputs if each.requires_grad]
    assert_close(derivatives(experts), derivatives(looped))
