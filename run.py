"""Run the demo or the tests, or build the site, from a fresh clone: python3 run.py {demo,test,site} [ARGUMENTS ...]

Creates .venv beside this file and installs the project there, again whenever its requirements change.
"""

import os
import shutil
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
        case ["site"]:
            if not shutil.which("quarto"):  # nbdev would try to install it with sudo
                sys.exit("The site needs Quarto on the PATH: see quarto.org, or conda-forge's quarto package.")
            install("[dev]")
            path = os.pathsep.join([str(PROGRAMS), os.environ["PATH"]])
            status = subprocess.call(
                [PROGRAMS / "nbdev-docs", "--n-workers", "0"], cwd=ROOT, env=os.environ | {"PATH": path}
            )
            if not status:
                print("Read it with: python3 -m http.server --bind 127.0.0.1 --directory _docs")
            return status
    sys.exit(__doc__)


if __name__ == "__main__":
    sys.exit(main())
