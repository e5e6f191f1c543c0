"""Run the demo or the tests from a fresh clone: python3 run.py {demo,test} [ARGUMENTS ...]

Creates .venv beside this file and installs the project there, again whenever its requirements change.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")


def install(extras: str) -> None:
    requirements = b"".join((ROOT / name).read_bytes() for name in ("settings.ini", "pyproject.toml"))
    stamp = ENVIRONMENT / f"installed{extras}"
    if stamp.exists() and stamp.read_bytes() == requirements:
        return
    print("Installing ecoc_lit in .venv; the first time, this downloads PyTorch.", flush=True)
    venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    if subprocess.call([PROGRAMS / "python", "-m", "pip", "install", "-q", "-e", f".{extras}"], cwd=ROOT):
        sys.exit("The installation failed; pip's message is above.")
    stamp.write_bytes(requirements)


def main() -> int:
    match sys.argv[1:]:
        case ["demo", *arguments]:
            install("")
            return subprocess.call([PROGRAMS / "ecoc-lit", "demo", *arguments])
        case ["test", *arguments]:
            install("[dev]")
            return subprocess.call([PROGRAMS / "python", "-m", "pytest", *arguments], cwd=ROOT)
    sys.exit(__doc__)


if __name__ == "__main__":
    sys.exit(main())
