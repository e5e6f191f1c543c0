"""Install the last commit as a wheel, as an sdist and from a git URL, and use each: python checks/install.py

The package goes into a new environment outside the checkout, with no development tools. This needs `build`.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(*command, cwd):
    print("$", *command, flush=True)
    subprocess.run(command, cwd=cwd, check=True)


def main(scratch: Path) -> None:
    run("git", "clone", "--quiet", ROOT, "clone", cwd=scratch)
    run(sys.executable, "-m", "build", "--quiet", "--outdir", "dist", "clone", cwd=scratch)
    venv.create(scratch / "env", with_pip=True)
    programs = scratch / "env" / ("Scripts" if os.name == "nt" else "bin")
    sources = {
        "wheel": next(scratch.glob("dist/*.whl")),
        "sdist": next(scratch.glob("dist/*.tar.gz")),
        "git": f"git+{ROOT.as_uri()}",
    }
    for kind, source in sources.items():
        folder = scratch / kind
        folder.mkdir()
        run(programs / "pip", "install", "--quiet", source, cwd=folder)
        run(programs / "python", "-I", ROOT / "checks/public_names.py", cwd=folder)
        run(programs / "ecoc-lit", "demo", "--quiet", cwd=folder)
        run(programs / "ecoc-lit", "notebooks", "book", cwd=folder)
        assert list((scratch / "env").rglob("ecoc_lit/py.typed")), "py.typed is missing"
        for ending in ("ipynb", "csv"):
            expected = {path.name for path in scratch.glob(f"clone/nbs/**/*.{ending}") if path.parent.name != "api"}
            assert {path.name for path in folder.glob(f"book/**/*.{ending}")} == expected
        run(programs / "pip", "uninstall", "--quiet", "--yes", "ecoc_lit", cwd=folder)
    print("All three installations work.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
