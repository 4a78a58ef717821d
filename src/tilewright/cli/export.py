"""tilewright export."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tilewright as tw
from tilewright.api.arrays.strided import Strided
from tilewright.bench.cases import Case
from tilewright.cli.display import print_json
from tilewright.cli.files import read_array
from tilewright.cli.options import AsJson, Options, Texts, with_options
from tilewright.compiler.ir.types import DType
from tilewright.compiler.layout import dense_strides
from tilewright.export.targets import TARGETS, AbsentDevice, named_target
from tilewright.export.text import summary

_WEIGHTS_HELP = "B, as [N, K]: a .npy file to quantise by --format, or a checkpoint. By default it is random."
_TENSOR_HELP = "The checkpoint's tensor; with --gated, the gate's and then the up's."


@with_options(
    "epilogue", "operands", "gated", "formats", "group", "out_dtype", "precision", "schedule", "batch_invariant"
)
def export(
    target: Annotated[str, Option("--target", help=f"One of {', '.join(TARGETS)}.")],
    shapes: Annotated[list[str], Option("--shape", metavar="MxNxK")],
    folder: Annotated[Path, Option("--output", "-o", metavar="FOLDER")],
    options: Options,
    dtypes: Annotated[Texts, Option("--dtype", help="Such as f32 (the default), i8 or bf16xi8.")] = None,
    layouts: Annotated[
        Texts, Option("--layout", help="nn (the default), nt, tn or tt: t is stored transposed.")
    ] = None,
    weights: Annotated[Path | None, Option("--weights", metavar="FILE", help=_WEIGHTS_HELP)] = None,
    tensors: Annotated[Texts, Option("--tensor", metavar="NAME", help=_TENSOR_HELP)] = None,
    batch: Annotated[int, Option("--batch", min=1, max=2**31, help="How many products one call computes.")] = 1,
    min_m: Annotated[int | None, Option("--min-m", help="Also take any M from this up to the shape's.")] = None,
    cores: Annotated[int | None, Option(min=1, max=1024, help="The CPU threads or SMs to plan for.")] = None,
    name: Annotated[str, Option("--name", help="The prefix of every file and symbol.")] = "matmul",
    force: Annotated[bool, Option("--force", help="Replace files of the same names.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a kernel, its manifest and a host wrapper, for use without Python. The device need not be here."""
    device = AbsentDevice(target, named_target(target, cores))
    usual_layouts = ["nt" if options.formats or weights else "nn"]
    options = replace(options, shapes=shapes, dtypes=dtypes, layouts=layouts or usual_layouts)
    case, *others = options.cases([row._replace(batch=batch) for row in options.rows()], ["f32"])
    if others:
        raise ValueError(
            "an export has one --shape, --dtype, --format and --layout; for several values of M, use --min-m"
        )
    if tensors and not weights:
        raise ValueError("--tensor needs --weights")

    def without_memory(shape: tuple[int, ...], dtype: DType, _: float) -> tw.Array:
        return tw.Array(Strided(device, 0, shape, dense_strides(shape), dtype, None))

    if weights:
        inputs = replace(case, format=None).inputs(without_memory)._replace(bs=_read_weights(weights, tensors, case))
    else:
        inputs = case.inputs(without_memory)
    plan = tw.plan(**case.arguments(inputs))
    manifest = plan.export(folder, name=name, min_m=min_m, force=force)
    if as_json:
        print_json(manifest)
        return
    print(summary(manifest))
    origins = {f"operands[{at}]": each for at, each in enumerate(case.epilogue.operands if case.epilogue else ())}
    for array in manifest["arrays"]:
        if array.get("origin") in origins and "alias" not in array:
            print(f"{array['name']} is your {origins[array['origin']]}, whose name a wrapper cannot use.")
        if "weights" in array:
            source = "your" if weights else "random"
            print(f"{array['name']} is {array['weights']['file']}: {source} weights, in {array['weights']['format']}.")
    for scalar in manifest["scalars"]:
        print(f"{scalar['name']} is {scalar['value']}, unless a call changes it.")
    print(f"Wrote {', '.join(manifest['files'])} to {folder}. README.md says how to use them.")


def _read_weights(path: Path, names: Texts, case: Case) -> tuple[tw.Packed, ...]:
    """Each B. A checkpoint's tensor stays as it is if it is quantised already."""
    stored: dict[str, Any]
    if names:
        checkpoint = tw.load_weights(path)
        if unknown := [name for name in names if name not in checkpoint]:
            raise ValueError(f"--tensor: {path} has none called {unknown[0]!r}")
        stored = {name: checkpoint[name] for name in names}
    elif path.suffix.lower() == ".npy":
        stored = {str(path): read_array(path, case.dtype)}
    else:
        raise ValueError(f"--weights: {path} is no .npy file; if it is a checkpoint, name a --tensor")
    if len(stored) != case.products:
        raise ValueError("--tensor: name one of a checkpoint's; or with --gated two, the gate's and then the up's")

    def packed(name: str, weight: Any) -> tw.Packed:
        if weight.shape != case.stored_b_shape:
            raise ValueError(f"--weights: {name} has shape {weight.shape}, but {case} needs {case.stored_b_shape}")
        if isinstance(weight, tw.Packed):
            if case.format:
                raise ValueError(f"--format: {name} is {weight.format} already, so leave the option out")
            return weight
        if case.format is None:
            raise ValueError(f"--weights: {name} is not quantised, so give a --format")
        return tw.quantize(weight, *case.format)

    bs = (packed(name, weight) for name, weight in stored.items())
    return tuple(b if case.layout[1] == "n" else b.T for b in bs)
