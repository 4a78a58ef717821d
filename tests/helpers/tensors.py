"""What the tests of tilewright.torch share."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16


def tensors(*shapes, dtype=F64, place="cpu", grad=True):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(place, dtype).requires_grad_(grad) for shape in shapes]


def noise(like):
    return tensors(like.shape, dtype=like.dtype, place=like.device, grad=False)[0]


def ramp(like):
    return torch.linspace(0.5, 1.5, like.numel(), device=like.device).view(like.shape).to(like.dtype)


def with_gradients(function, inputs, leaves=None, upstream=noise, **options):
    """Its results, and then the leaves' gradients. By default those are its inputs and its parameters."""
    results = tree_leaves(function(*inputs, **options))
    if leaves is None:
        parameters = function.parameters() if isinstance(function, torch.nn.Module) else ()
        leaves = [each for each in (*inputs, *parameters) if getattr(each, "requires_grad", False)]
    if not leaves:
        return results
    floats = [each for each in results if each.requires_grad]
    return [*results, *torch.autograd.grad(floats, leaves, [upstream(each) for each in floats], allow_unused=True)]


with_ramped_gradients = partial(with_gradients, upstream=ramp)


def compiled_backward(loss):
    """By compiled autograd, with no graph break."""
    from torch._dynamo import compiled_autograd

    with compiled_autograd._enable(torch.compile(fullgraph=True, backend="eager")):
        loss.backward()


def assert_replays(step, changed):
    """Captured in a CUDA graph, `step` follows a change to a tensor that it reads."""
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    changed.detach().mul_(0.5)
    graph.replay()
    torch.testing.assert_close(captured, step(), atol=0, rtol=0)


class Operators(TorchDispatchMode):
    """Lists the products that are run, PyTorch's and ours."""

    def __init__(self):
        super().__init__()
        self.products = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "tilewright" or function.name().endswith(("mm", "mv", "dot")):
            self.products.append(function.name())
        return function(*args, **kwargs or {})
