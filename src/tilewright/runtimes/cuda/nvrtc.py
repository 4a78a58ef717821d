"""CUDA source to a cubin. This needs no driver and no GPU."""

from typing import Any, NamedTuple

from tilewright.errors import KernelError, UnavailableError
from tilewright.runtimes.base import install_hint


class Compilation(NamedTuple):
    cubin: bytes
    log: str
    """What ptxas reports: registers, spills, and any wgmma that it had to serialise."""


def compile_cuda(source: str, architecture: str) -> Compilation:
    try:
        from cuda.bindings import nvrtc

        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    except (ImportError, RuntimeError) as error:
        raise UnavailableError(f"device: NVRTC is missing; {install_hint('cuda')}") from error

    def fetch(get_size: Any, get: Any) -> bytes:
        content = bytes(get_size(program)[1])
        get(program, content)
        return content

    # The IR says where a multiply and an add are fused, so the compiler must not.
    options = [
        f"--gpu-architecture={architecture}".encode(),
        b"--std=c++17",
        b"--minimal",
        b"--fmad=false",
        b"--ptxas-options=-v",
    ]
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status == nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION:
            raise UnavailableError(f"device: the installed NVRTC cannot compile for {architecture}: {log}")
        if status:
            raise KernelError(f"NVRTC refused a generated kernel:\n{log}")
        return Compilation(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
