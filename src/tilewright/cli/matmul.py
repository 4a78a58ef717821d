"""tilewright matmul."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

import tilewright as tw
from tilewright.cli.display import print_json
from tilewright.cli.files import read_product, require_extension, write_array, write_files
from tilewright.cli.options import AsJson, Options, parse_dtype, with_options
from tilewright.gemm.epilogue.formula import flattened


@with_options("device", "out_dtype", "epilogue", "operands", "schedule")
def matmul(
    a: Annotated[Path, Argument(metavar="A.npy")],
    b: Annotated[Path, Argument(metavar="B.npy")],
    outputs: Annotated[list[Path], Option("--output", "-o", metavar="D.npy", help="One for each result.")],
    options: Options,
    dtype: Annotated[str | None, Option(help="Convert A and B to this type first.")] = None,
    as_json: AsJson = False,
) -> None:
    """Multiply two .npy files."""
    for path in outputs:
        require_extension(path, "--output", ".npy")
    left, right, same = read_product(a, b, parse_dtype(dtype, "--dtype") if dtype else None, options)
    plan = tw.plan(left, right, schedule=options.schedule, **same)
    returned = plan(left, right, *same["operands"])
    results = [np.asarray(each) for each in flattened(returned)]
    if len(results) != len(outputs) or len(set(map(os.path.realpath, outputs))) != len(outputs):
        raise ValueError(f"--output: give a different file for each of the {len(results)} results")
    files = dict(zip(outputs, results, strict=True))
    write_files({path: partial(write_array, result) for path, result in files.items()})
    written = [{"file": str(path), "shape": each.shape, "dtype": each.dtype.name} for path, each in files.items()]
    if as_json:
        print_json({"kernel": plan.name, "results": written})
    else:
        for each in written:
            print(f"Wrote {each['file']}: {each['shape']} {each['dtype']}, by {plan.name}")
