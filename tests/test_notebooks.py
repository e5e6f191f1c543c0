"""Every notebook runs, the package is its current export, and chapters import only what came before."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fastcore.docments import MarkdownRenderer
from notebook_runner import notebook_passes

import ecoc_lit
from ecoc_lit.common.datasets import BY_HAND, OPENML_IDS, TORCHVISION

ROOT = Path(__file__).parents[1]
PROGRAMS = Path(sys.executable).parent
NOTEBOOKS = [path for path in sorted((ROOT / "nbs").rglob("*.ipynb")) if ".ipynb_checkpoints" not in path.parts]
CHAPTERS = ["common", "ecoc", "svm", "nets", "deep", "similarity", "mute", "robustness", "experiments", "app"]


def name_of(path):
    return path.relative_to(ROOT / "nbs").with_suffix("").as_posix()


def code_cells(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def slow_code(path):
    return "\n".join(cell for cell in code_cells(path) if "#| slow" in cell)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
def test_notebook_runs(path, tmp_path):
    assert notebook_passes(path, tmp_path, skip=["notest", "slow"])


@pytest.mark.slow
@pytest.mark.parametrize("path", list(filter(slow_code, NOTEBOOKS)), ids=name_of)
def test_notebook_runs_with_its_slow_cells(path, tmp_path, cached):
    for name in {*OPENML_IDS, *TORCHVISION, *BY_HAND} & set(re.findall(r'"(\w+)"', slow_code(path))):
        cached(name)
    if "transformers" in slow_code(path) or "Dino(" in slow_code(path):
        pytest.importorskip("transformers")
    assert notebook_passes(path, tmp_path, skip=["notest"])


def test_a_failing_cell_fails_its_notebook(tmp_path):
    notebook = json.loads((ROOT / "nbs/nets/17_margins.ipynb").read_text(encoding="utf-8"))
    notebook["cells"][-1]["source"] = ["assert False"]
    (tmp_path / "broken.ipynb").write_text(json.dumps(notebook))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    assert not notebook_passes(tmp_path / "broken.ipynb", tmp_path, skip=[])


def test_every_link_between_notebooks_leads_somewhere():
    links = []
    for path in NOTEBOOKS:
        targets = re.findall(r"\]\(([\w./]+\.ipynb)", path.read_text(encoding="utf-8"))
        links += [path.parent / target for target in targets]
    assert links
    assert [link for link in links if not link.exists()] == []


def modules(root):
    return {path.relative_to(root): path.read_text(encoding="utf-8") for path in root.glob("ecoc_lit/**/*.py")}


def test_the_package_is_the_current_export(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    (tmp_path / "ecoc_lit").mkdir()
    shutil.copy(ROOT / "ecoc_lit/__init__.py", tmp_path / "ecoc_lit")
    subprocess.run([PROGRAMS / "nbdev-export"], cwd=tmp_path, check=True)
    exported = modules(tmp_path)
    present = modules(ROOT)
    stale = sorted(str(path) for path in exported.keys() | present.keys() if exported.get(path) != present.get(path))
    assert not stale, "run nbdev-export, and delete any module that no notebook exports"


def test_each_module_comes_from_the_notebook_of_its_name():
    expected = {}
    for path in NOTEBOOKS:
        found = re.search(r"#\| default_exp (\S+)", "\n".join(code_cells(path)))
        if found:
            expected[found[1]] = re.sub(r"\b\d+_", "", name_of(path)).replace("/", ".")
    in_package = {".".join(path.with_suffix("").parts[1:]) for path in modules(ROOT) if not path.name.startswith("_")}
    assert list(expected) == list(expected.values())
    assert set(expected) == in_package


def chapter_of(name):
    """The sub-package that defines a public name. Any other name is taken to be a sub-package."""
    return getattr(ecoc_lit, name).__module__.split(".")[1] if name in ecoc_lit.__all__ else name


def chapters_imported(source):
    """The sub-packages that some code imports, also by way of the package's top-level names."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            names.append(f"{node.value.id}.{node.attr}")
    inside = (name.split(".")[1] for name in names if name.startswith("ecoc_lit."))
    return {chapter_of(name) for name in inside} & set(CHAPTERS)


def test_the_import_check_sees_every_form():
    source = "import ecoc_lit.svm.dual\nfrom ecoc_lit import design_mute\ndef f():\n  from ecoc_lit.deep import layers"
    assert chapters_imported(source + "\necoc_lit.class_confusion") == {"svm", "mute", "deep", "similarity"}


@pytest.mark.parametrize("path", [p for p in NOTEBOOKS if p.parent.name.split("_")[-1] in CHAPTERS], ids=name_of)
def test_a_chapter_imports_only_earlier_ones(path):
    allowed = CHAPTERS[: CHAPTERS.index(path.parent.name.split("_")[-1]) + 1]
    assert chapters_imported("\n".join(code_cells(path))) <= set(allowed)


def test_the_api_pages_show_every_public_name_as_it_is_now():
    shown = set()
    for path in ROOT.glob("nbs/api/*.ipynb"):
        for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
            source = "".join(cell["source"])
            if "MarkdownRenderer(" in source:
                shown.add(re.search(r"ec\.(\w+)", source)[1])
                current = eval(source, {"MarkdownRenderer": MarkdownRenderer, "ec": ecoc_lit})._repr_markdown_()
                stored = "".join(cell["outputs"][0]["data"]["text/markdown"])
                assert re.findall(r"\w+", stored) == re.findall(r"\w+", current), f"run nbdev-test {path} --save"
    assert shown == set(ecoc_lit.__all__)


def test_the_readme_holds_the_front_page():
    def words(text):
        return re.sub(r"[^a-z0-9]", "", re.sub(r"\]\(.*?\)|#\|.*", "", text).lower())

    readme = words((ROOT / "README.md").read_text(encoding="utf-8"))
    for cell in json.loads((ROOT / "nbs/index.ipynb").read_text(encoding="utf-8"))["cells"][1:]:
        source = "".join(cell["source"])
        if "#| hide" not in source:
            assert words(source) in readme, "run nbdev-readme"
