"""Sets up .venv beside this file, and runs the tests or a tilewright command in it.

python3 run.py test                  lint, types, layers and every test
python3 run.py test --quick          a sample of the tests, in under two minutes; pytest's arguments may follow
python3 run.py test ARGUMENTS        only pytest, with these arguments
python3 run.py test-lowest           a smoke test, with the lowest versions that pyproject.toml allows
python3 run.py bench [options]       or any other command of `tilewright`
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from ctypes.util import find_library
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
CONSTRAINTS = ROOT / "constraints.txt"

# Every program that the tests call, or that those call in turn, by its package in Debian and Ubuntu.
TOOLS = {
    "oclgrind": ("OpenCL's race detector", ["oclgrind"]),
    "clang-19": ("a compiler for AMD GPUs and for Arm", ["clang-19"]),
    "clang-tools-19": ("its bundler, for HIP", ["clang-offload-bundler-19"]),
    "lld-19": ("its linker", ["lld-19", "ld.lld-19"]),
    "llvm-19": ("its readers of object files", ["llvm-nm-19", "llvm-objdump-19", "llvm-readelf-19"]),
    "gcc": ("a compiler for exported C", ["cc", "gcc"]),
    "g++": ("a compiler for C++, and the host compiler of nvcc", ["g++"]),
    "binutils": ("their assembler, linker and disassembler", ["as", "ld", "objdump"]),
    "cmake": ("a build system for exported C", ["cmake"]),
    "make": ("the tool that it drives", ["make"]),
    "chromium": ("a browser for exported WGSL", ["chromium"]),
    "qemu-user": ("an Arm processor for the NEON kernels", ["qemu-aarch64"]),
}
# All that the tests use: what it is, and whether it is here, however it came.
SYSTEM_PACKAGES = {
    **{name: (what, lambda each=each: all(map(shutil.which, each))) for name, (what, each) in TOOLS.items()},
    "pocl-opencl-icd": ("OpenCL on the CPU", lambda: any(Path("/etc/OpenCL/vendors").glob("*pocl*"))),
    "mesa-vulkan-drivers": ("WebGPU on the CPU", lambda: any(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*"))),
    "libvulkan1": ("the Vulkan loader", lambda: find_library("vulkan")),
    "libclblast1": ("the benchmark's OpenCL peer", lambda: find_library("clblast")),
    "ocl-icd-opencl-dev": ("OpenCL's headers", lambda: Path("/usr/include/CL/cl.h").exists()),
    "libamdhip64-dev": ("HIP's headers and runtime", lambda: Path("/usr/include/hip/hip_runtime_api.h").exists()),
    "libblas-test": ("netlib's tests of BLAS", lambda: any(Path("/usr/lib").glob("*/blas/xblat3s"))),
}
# NVIDIA's own wheels, for a machine without nvcc. They get a folder of their own, as PyTorch may want other versions.
NVCC_WHEELS = "cuda-toolkit[nvcc,nvvm,crt,cudart]==13.0.2"
NVCC_FOLDER = ENVIRONMENT / "nvcc"
LIGHT_EXTRAS = ["cuda", "opencl", "webgpu", "dask", "plot"]
CUDA_12_NVRTC = "nvidia-cuda-nvrtc-cu12==12.8.61; sys_platform != 'darwin'"  # As a CUDA 12 PyTorch brings.
SUITE_OPTIONS = ["--numprocesses=auto", "--maxprocesses=8", "--quiet"]
SMOKE_TESTS = [
    "tests/smoke.py",
    "tests/bench/test_shape_files.py::test_every_spelling_gives_the_same_rows",
    "tests/cli/test_commands.py::test_a_malformed_command_gives_no_traceback",
    "tests/cli/test_commands.py::test_an_option_that_takes_one_value_refuses_two",
    "tests/cli/test_commands.py::test_devices_lists_every_device",
    "tests/cli/test_commands.py::test_e5m2_files_as_numpy_saves_them",
    "tests/cli/test_commands.py::test_saying_the_same_twice_is_harmless",
    "tests/cli/test_commands.py::test_version_and_help",
    "tests/runtimes/test_cuda_versions.py",
]


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run(*command: str | Path) -> None:
    if status := subprocess.call(command):
        sys.exit(status)


def missing_packages() -> list[str]:
    return [name for name, (_, is_present) in SYSTEM_PACKAGES.items() if not is_present()]


def as_root() -> list[str] | None:
    """What to put before a command that needs root, or None if there is no way."""
    if os.geteuid() == 0:
        return []
    if shutil.which("sudo") is None:
        return None
    return ["sudo"] if sys.stdin.isatty() else ["sudo", "--non-interactive"]


def apt_install(packages: list[str]) -> None:
    """Installs those that it can. The caller finds out which."""
    if shutil.which("apt-get") is None or (prefix := as_root()) is None:
        return
    say(f"Installing with {'sudo ' * bool(prefix)}apt-get, for the tests: {' '.join(packages)}")
    if prefix and subprocess.call([*prefix, "true"]):
        return
    apt = [*prefix, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-o", "DPkg::Lock::Timeout=300"]
    subprocess.call([*apt, "update"])  # If it fails, the old lists may still do.
    # One package that this release lacks would stop them all.
    offered = [
        name
        for name in packages
        if subprocess.run(["apt-get", "install", "--simulate", name], capture_output=True).returncode == 0
    ]
    if offered:
        subprocess.call(
            [*apt, "install", "--no-install-recommends", "--no-remove", *offered], stdout=subprocess.DEVNULL
        )


def outcome_of_missing_tools() -> str:
    return "fail, since CI is set" if os.environ.get("CI") else "skip"


def install_system_packages() -> None:
    if sys.platform != "linux":  # Both the names and the ways to look for them are Linux's.
        say(f"Tests that need a device or a tool that is not here will {outcome_of_missing_tools()}.")
        return
    if missing := missing_packages():
        apt_install(missing)
    if missing := missing_packages():
        say("These are missing, and could not be installed. The names are those of Debian and Ubuntu.")
        for name in missing:
            say(f"  {name}: {SYSTEM_PACKAGES[name][0]}")
        say(f"Tests that cannot do without them will {outcome_of_missing_tools()}.")


def create_environment(folder: Path) -> None:
    if shutil.which("pip", path=folder / PROGRAMS.name):
        return
    if importlib.util.find_spec("ensurepip") is None:
        sys.exit("This Python cannot make a virtual environment. On Debian and Ubuntu: apt-get install python3-venv")
    venv.create(folder, with_pip=True, symlinks=os.name != "nt")


def install(extras: list[str]) -> bool:
    """Whether Tilewright is now there with these extras. It does nothing if they were, for today's requirements."""
    wanted = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes() + CONSTRAINTS.read_bytes()).hexdigest()
    present = {stamp.name for stamp in ENVIRONMENT.glob("installed-*") if stamp.read_text() == wanted}
    stamps = {f"installed-{name}" for name in ("base", *extras)}
    if stamps <= present or "installed-dev" in present:  # `dev` includes every other extra.
        return True
    suffix = f"[{','.join(extras)}]" if extras else ""
    say(f"Installing tilewright{suffix} into {ENVIRONMENT} ...")
    create_environment(ENVIRONMENT)
    pip = [PROGRAMS / "python", "-m", "pip", "install", "--quiet", "--constraint", CONSTRAINTS.name]
    if subprocess.call([*pip, "--editable", f".{suffix}"], cwd=ROOT, stdout=sys.stderr):
        return False
    for stamp in stamps:
        (ENVIRONMENT / stamp).write_text(wanted)
    return True


def provide_nvcc() -> None:
    os.environ["PATH"] += os.pathsep + str(NVCC_FOLDER / "nvidia" / "cu13" / "bin")
    if shutil.which("nvcc") or sys.platform != "linux":  # There is none for macOS, and on Windows it needs MSVC.
        return
    say(f"Installing nvcc into {NVCC_FOLDER} ...")
    pip = [PROGRAMS / "python", "-m", "pip", "install", "--quiet", "--upgrade", "--target", NVCC_FOLDER, NVCC_WHEELS]
    if subprocess.call(pip, stdout=sys.stderr) or not shutil.which("nvcc"):
        say("nvcc, which builds exported CUDA, is missing and could not be installed. NVIDIA's CUDA Toolkit has it.")
        say(f"Tests that cannot do without it will {outcome_of_missing_tools()}.")


def test(arguments: list[str]) -> None:
    install_system_packages()
    if not install(["dev"]):
        sys.exit("The tests' requirements could not be installed.")
    provide_nvcc()
    os.chdir(ROOT)
    if not arguments:
        run(PROGRAMS / "ruff", "check")
        run(PROGRAMS / "ruff", "format", "--check")
        run(PROGRAMS / "mypy")
        run(PROGRAMS / "lint-imports")
    is_suite = not arguments or "--quick" in arguments
    run(PROGRAMS / "pytest", *(SUITE_OPTIONS if is_suite else []), *arguments)


def lowest_requirements() -> list[str]:
    import tomllib  # Not at the top, so that an older Python gets as far as the message in `main`.

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = [project["dependencies"], *(project["optional-dependencies"][extra] for extra in LIGHT_EXTRAS)]
    return [requirement.replace(">=", "==") for group in groups for requirement in group]


def test_lowest() -> None:
    install_system_packages()
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory(prefix="tilewright-lowest-") as folder:
        say(f"Installing the lowest versions into {folder} ...")
        create_environment(Path(folder))
        python = Path(folder, PROGRAMS.name, "python")
        requirements = [f".[{','.join(LIGHT_EXTRAS)}]", *lowest_requirements(), CUDA_12_NVRTC, "pytest"]
        run(python, "-m", "pip", "install", "--quiet", "--no-compile", *requirements)
        run(python, "-m", "pytest", "--quiet", *SMOKE_TESTS)


def extras_for(arguments: list[str]) -> list[str]:
    """What a command needs to find the best device."""
    extras = ["opencl", "webgpu"]
    if shutil.which("nvidia-smi"):
        # PyTorch is there only to be the peer: it brings cuBLAS.
        extras += ["cuda", "torch"] if arguments[0] == "bench" else ["cuda"]
    if any(argument.partition("=")[0] == "--plot" for argument in arguments):
        extras.append("plot")
    return extras


def command(arguments: list[str]) -> None:
    extras = extras_for(arguments)
    if not install(extras):
        # An extra may have no wheel for this platform, and the rest are of use without it.
        if not install([]):
            sys.exit("Tilewright could not be installed.")
        for extra in extras:
            if not install([extra]):
                say(f"Going on without the {extra} extra.")
    run(PROGRAMS / "python", "-m", "tilewright", *arguments)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Tilewright needs Python 3.11 or later.")
    arguments = sys.argv[1:]
    if not arguments:
        sys.exit(__doc__)
    if arguments[0] == "test":
        test(arguments[1:])
    elif arguments == ["test-lowest"]:
        test_lowest()
    else:
        command(arguments)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
