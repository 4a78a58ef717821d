"""The public interface is frozen in public.txt.

A line that changes or goes breaks somebody's program. New things need new lines: `python tests/test_public.py` adds
them, and never takes one away. Edit a line by hand only to add what no caller can notice, such as an optional argument.
"""

import inspect
import re
import tempfile
from pathlib import Path
from types import FunctionType

import numpy as np
import torch
import typer.main

import tilewright as tw
import tilewright.dask
import tilewright.torch
from tilewright.api.request import make_request
from tilewright.cli import app
from tilewright.export.targets import TARGETS, AbsentDevice, named_target

FROZEN = Path(__file__).with_name("public.txt")
A = np.ones((2, 2), np.float32)


def signature(function):
    """Without annotations, which callers cannot see."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        default = each.default.__name__ if inspect.isfunction(each.default) else each.default
        parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters))


def modules():
    for module in (tw, tw.schedules, tilewright.torch, tilewright.dask):
        for name in module.__all__:
            thing = getattr(module, name)
            is_made_by_users = thing in (tw.KernelWriter, tw.schedules.Simt, tw.schedules.Direct)
            if inspect.isfunction(thing) or is_made_by_users:
                yield f"{module.__name__}.{name}{signature(thing)}"
            else:
                yield f"{module.__name__}.{name}"
    yield f"**same{signature(make_request)}"
    for name in ("matmul", "linear", "linear_with_sums", "quantised_linear", "dequantize"):
        yield str(getattr(torch.ops.tilewright, name).default._schema)


def objects():
    """One of each kind that users are handed, and those of its members that the manual describes."""
    writer = tw.KernelWriter("kernel", 1)
    writer.store(writer.output("out", "f32"), 0, 1.0)
    with tw.watch_memory() as traffic:
        writer.finish().run(1, "emulator:sm_80", out=A.copy())
    yield "Plan", tw.plan(A, A), "__call__ name source explain export"
    yield "Report", tw.check(A + A, A, A), "ok text relative_error sampled loose __bool__"
    yield "device", tw.devices()[0], "name description"
    members = "shape dtype strides device T numpy buffer offset native_device from_buffer"
    yield "Array", tw.to_device(A, "cpu"), f"{members} __matmul__ __rmatmul__ __dlpack__ __dlpack_device__"
    members = "shape format nbytes device T dequantize from_gguf from_gptq from_awq from_codes __matmul__ __rmatmul__"
    yield "Packed", tw.quantize(A, "int4"), members
    mma = tw.instruction("mma.m16n8k16.f32.f16", "sm_80")
    yield "instruction", mma, "name arch m n k lanes dtype acc_dtype layout __call__"
    yield "lane", tw.run_lanes(lambda lane: lane, 1)[0], "id barrier execute"
    yield "traffic", traffic, "lines"
    yield "traffic.lines[i]", traffic.lines[0], "file line buffer is_write space transactions least excess"
    yield "KernelWriter", writer, " ".join(name for name in dir(writer) if not name.startswith("_"))
    yield "value", writer.thread_id, "dtype lanes"
    yield "tile", writer.tile((2, 2)), "dtype shape T __getitem__ __matmul__"
    yield "view", writer.view(writer.shared("memory", "f32", 4), (2, 2)), "load store T __matmul__"
    yield "kernel", writer.finish(), "source run export"


def members():
    for title, thing, names in objects():
        for name in names.split():
            is_method = isinstance(inspect.getattr_static(thing, name), FunctionType | staticmethod | classmethod)
            takes_names = is_method and (name == "__call__" or not name.startswith("_"))
            yield f"{title}.{name}{signature(getattr(thing, name)) if takes_names else ''}"


def commands():
    group = typer.main.get_command(app)
    own = [spelling for each in group.params for spelling in each.opts] + group.context_settings["help_option_names"]
    yield from (f"tilewright {spelling}" for spelling in own)
    for name, command in group.commands.items():
        yield f"tilewright {name}"
        for place, each in enumerate(command.params):
            is_option = each.param_type_name == "option"
            traits = [
                "flag" if is_option and each.is_flag else "required" if each.required else f"default {each.default}",
                *["repeatable"] * each.multiple,
                *[f"${each.envvar}"] * bool(each.envvar),
            ]
            for spelling in each.opts + each.secondary_opts if is_option else [f"argument {place}"]:
                yield f"tilewright {name} {spelling}: {', '.join(traits)}"
    yield from (f"tilewright export --target {target}" for target in TARGETS)


def wrappers():
    """The declarations of an export in each language."""
    for target in ("cpu:aarch64", "opencl", "sm_80", "gfx942", "wgsl"):
        device, same = AbsentDevice(target, named_target(target)), {"c": A, "alpha": 0.5}
        with tempfile.TemporaryDirectory() as folder:
            tw.plan(A, A, device=device, schedule="skinny", **same).export(folder, name="mm")
            text = Path(folder, "mm.js" if target == "wgsl" else "mm.h").read_text()
        if target == "wgsl":
            found = re.findall(r"^export (?:async )?(\w+ \w+)", text, re.MULTILINE)
        else:
            code = re.sub(r"(?s)// ---- The rest.*|/\*.*?\*/|//[^\n]*", "", text)
            found = re.findall(r"#define (MM_(?:MIN_M|[MNK]\b|WORKSPACE_BYTES\S*))", code)
            code = " ".join(re.sub(r'(?m)^(#.*|extern "C" \{|\})$', "", code).split())
            found += [each.strip() for each in re.findall(r"(?:[^;{]|\{[^}]*\})+;", code)]
        yield from (f"export {target.partition(':')[0]}: {each}" for each in found)


def surface():
    return [*modules(), *members(), *commands(), *wrappers()]


def test_the_public_interface_only_grows():
    frozen, present = set(FROZEN.read_text(encoding="utf-8").splitlines()), set(surface())
    assert not sorted(frozen - present), "these are public, and must keep working"
    assert not sorted(present - frozen), "to make these public for ever, run `python tests/test_public.py`"


if __name__ == "__main__":
    lines = {*FROZEN.read_text(encoding="utf-8").splitlines(), *surface()}
    FROZEN.write_text("".join(f"{line}\n" for line in sorted(lines)), encoding="utf-8")
