"""A CPU: the kernels as LLVM IR and as an object file, and a header that holds the wrapper."""

import llvmlite.binding as llvm

from tilewright.compiler.printers.llvm import print_llvm
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import CpuTarget
from tilewright.export.c_wrapper import CWrapper
from tilewright.export.manifest import Contents, Json, Written
from tilewright.export.processors import ARM_FEATURES, CPUID_BITS, XCR0_BITS, Processor, processor_for
from tilewright.export.product import Product
from tilewright.export.text import fill
from tilewright.gemm.problem import Problem
from tilewright.runtimes.cpu.jit import optimise, using_llvm

_LINE_BYTES = 64
_MULTIPLY_ADDS_WORTH_WAKING = 5 << 19
"""On Zen 3, waking a thread costs its caller 9 µs, and smaller products do not reliably repay that."""
_ROWS_TO_READ_B, _DEPTH_TO_STORE = 3, 16
"""Passing over B takes as long as so many more rows would, and storing a result as so many steps of K."""


class _CpuWrapper(CWrapper):
    def grid(self, launch: Json, axes: list[str]) -> tuple[str, list[str]]:
        if axes:
            return "launch_timed", [" * ".join(axes)]
        return "launch", [self.in_m(launch["blocks"]), self.in_m(launch["workers"])]


@using_llvm()
def _object_file(sources: list[str], processor: Processor) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in processor.features)
    machine = llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.model, features, opt=2, reloc="pic", codemodel="small"
    )
    context = llvm.create_context()
    whole, *others = (llvm.parse_assembly(source, context) for source in sources)
    for module in others:
        whole.link_in(module)
    return bytes(machine.emit_object(optimise(str(whole), machine)))


def _feature_check(name: str, processor: Processor) -> tuple[str, str]:
    """What it includes, and its code."""
    if not processor.features:
        return "", fill("cpu_baseline.h", name)
    if processor.triple.startswith("aarch64"):
        checks = []
        for feature in processor.features:
            macro, word, bit = ARM_FEATURES[feature]
            checks.append(fill("cpu_arm_feature.h", name, feature=feature, macro=macro, word=word, bit=bit))
        return "#ifdef __linux__\n#include <sys/auxv.h>\n#endif", fill("cpu_arm.h", name, checks="\n".join(checks))
    rows = (f'      {{"{feature}", {", ".join(map(str, CPUID_BITS[feature]))}}},' for feature in processor.features)
    registers = max(XCR0_BITS.get(feature, 0) for feature in processor.features)
    permission = fill("cpu_amx.h", name) if "amx-tile" in processor.features else ""
    check = fill("cpu_x86.h", name, rows="\n".join(rows), registers=hex(registers), permission=permission)
    return "#include <cpuid.h>", check


def _first_long_m(problem: Problem) -> int:
    """From here on, a call is long enough to wake sleeping threads for."""
    per_row = problem.batches * len(problem.b) * problem.n * (problem.k + _DEPTH_TO_STORE)
    return ceil_div(_MULTIPLY_ADDS_WORTH_WAKING, per_row) - _ROWS_TO_READ_B


def write_cpu(contents: Contents, target: CpuTarget) -> Written:
    name, kernels = contents.name, contents.kernels
    processor = processor_for(target, kernels)
    feature_includes, feature_check = _feature_check(name, processor)
    # The workspace holds padding to align it, the program's own, and then each thread's scratch.
    workspace = contents.manifest["workspace"]
    own_bytes = round_up(workspace["bytes"], _LINE_BYTES)
    workspace["bytes"] = _LINE_BYTES + own_bytes
    workspace["bytes_per_thread"] = round_up(max(kernel.shared_bytes for kernel in kernels), _LINE_BYTES)
    wrapper = _CpuWrapper(contents)
    entries = [
        {"entry": prefix, "is_long": f"arguments->m >= {_first_long_m(x.problem)}" if isinstance(x, Product) else 0}
        for prefix, x, _ in contents.entries
    ]
    has_user_kernel = not all(isinstance(each.source, Product) for each in contents.entries)
    functions = fill(
        "cpu.h",
        name,
        entries,
        declarations="\n".join(f"{name}_kernel {kernel.name};" for kernel in kernels),
        kernels="\n".join(f"      {kernel.name}," for kernel in kernels),
        support=wrapper.support(),
        feature_check=feature_check,
        pool=fill("cpu_pool.h", name),
        timed=fill("cpu_timed.h", name, count=len(kernels)) if has_user_kernel else "",
        own_bytes=own_bytes,
        scratch_bytes=workspace["bytes_per_thread"],
        calls=wrapper.calls(),
    )
    includes = fill("cpu_includes.h", name, features=feature_includes)
    sources = {f"{kernel.name}.ll": print_llvm(kernel) for kernel in kernels}
    files: dict[str, str | bytes] = {
        **sources,
        f"{name}.o": _object_file(list(sources.values()), processor),
        f"{name}.h": wrapper.header(includes, functions),
    }
    needs = {"triple": processor.triple, "features": [*processor.features]}
    example = wrapper.example()
    usage = fill("cpu.md", name, triple=processor.triple, model=processor.model, threads=target.threads, **example)
    return Written(files, list(sources), needs, usage)
