"""`tw.gelu` and its kin, given tensors."""

import numpy as np
import pytest
from support import assert_equal

import tilewright as tw
from tilewright.gemm.epilogue.operations import FUNCTIONS

torch = pytest.importorskip("torch")

CALLS = {
    **FUNCTIONS,
    "gelu_tanh": lambda x: tw.gelu(x, "tanh"),
    "maximum": lambda x: tw.maximum(np.float32(1), x),
    "minimum": lambda x: tw.minimum(x, 2 - x * 1),
    "clip": lambda x: tw.clip(x, -1, 2),
    "where": lambda x: tw.where(x > 1, x, 0.5),
}
del CALLS["cast"], CALLS["abs"]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA device")
    return request.param


@pytest.mark.parametrize("name", CALLS)
def test_a_tensor_gives_a_tensor_of_its_type_with_gradients(place, name):
    function, values = CALLS[name], np.array([-2.5, -0.75, 0, 0.5, 1.5, 25, np.nan])
    for dtype, tolerance in ((torch.float64, 1e-13), (torch.bfloat16, 2e-2)):
        x = torch.tensor(values, dtype=dtype, device=place, requires_grad=True)
        y = function(x)
        assert (y.dtype, y.device) == (torch.bool if name == "isnan" else dtype, x.device)
        np.testing.assert_allclose(y.detach().double().cpu(), function(values), rtol=tolerance)
    if name != "isnan":
        x = torch.tensor([0.3, 1.7], dtype=torch.float64, device=place, requires_grad=True)
        assert function(x).requires_grad and torch.autograd.gradcheck(function, x)


@pytest.mark.parametrize("name", CALLS)
def test_integers_and_bools_give_what_arrays_of_them_do(name):
    for values in (np.array([1, 3]), np.array([True])):
        np.testing.assert_allclose(CALLS[name](torch.tensor(values)), CALLS[name](values), rtol=1e-6)


def test_arrays_and_numbers_may_stand_beside_a_tensor(place):
    x = torch.tensor([1.0, 4.0], device=place)
    assert tw.maximum(np.float32([2, 3]), x).tolist() == [2, 4]
    assert tw.where(np.array([0, 2]), x, -1).tolist() == [-1, 4]
    assert tw.where(False, 7, x).tolist() == [1, 4]


def test_a_cast_saturates_integers_and_keeps_gradients_of_floats(place):
    x = torch.tensor([-300, 2.5, 3.5, 1e30, np.nan], dtype=torch.bfloat16, device=place, requires_grad=True)
    whole = tw.cast(x, "i8")
    assert (whole.dtype, whole.device, whole.tolist()) == (torch.int8, x.device, [-128, 2, 4, 127, 0])
    assert tw.cast(x, "f32").dtype is torch.float32 and tw.cast(x, "f32").requires_grad
    assert_equal(tw.cast(x, "e4m3").detach().float().cpu().numpy(), np.float32([-288, 2.5, 3.5, np.nan, np.nan]))


def test_torch_compile_traces_through_them():
    x = torch.linspace(-2, 2, 5)
    compiled = torch.compile(lambda x: tw.clip(tw.gelu(x), 0, 1), backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), torch.nn.functional.gelu(x).clamp(0, 1))
