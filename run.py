"""Sets up .venv beside this file, and runs the tests or a tilewright command in it.

python3 run.py test [pytest's arguments]
python3 run.py bench [options]       or any other command of `tilewright`
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")


def run(*command: str | Path) -> None:
    if status := subprocess.call(command):
        sys.exit(status)


def install(extras: str) -> None:
    """Does nothing if these extras are already there for the present requirements."""
    constraints = ROOT / "constraints.txt"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + constraints.read_bytes()).hexdigest()
    stamp = ENVIRONMENT / f"installed-{extras or 'base'}"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing Tilewright into {ENVIRONMENT} ...", file=sys.stderr)
    if shutil.which("pip", path=PROGRAMS) is None:
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    project = f"{ROOT}[{extras}]" if extras else ROOT
    run(PROGRAMS / "python", "-m", "pip", "install", "--quiet", "--constraint", constraints, "--editable", project)
    stamp.write_text(wanted)


def test(arguments: list[str]) -> None:
    install("dev")
    os.chdir(ROOT)
    if not arguments:
        run(PROGRAMS / "ruff", "check")
        run(PROGRAMS / "ruff", "format", "--check")
        run(PROGRAMS / "mypy")
        run(PROGRAMS / "lint-imports")
    run(PROGRAMS / "pytest", *(arguments or ["--numprocesses=auto", "--maxprocesses=8", "--quiet"]))


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Tilewright needs Python 3.11 or later.")
    arguments = sys.argv[1:]
    if not arguments:
        sys.exit(__doc__)
    if arguments[0] == "test":
        test(arguments[1:])
    else:
        # PyTorch is there only to be the peer: it brings cuBLAS.
        install("cuda,torch" if shutil.which("nvidia-smi") else "")
        run(PROGRAMS / "python", "-m", "tilewright", *arguments)


if __name__ == "__main__":
    main()
