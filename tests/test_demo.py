import re

import numpy as np
import pytest
from PIL import Image

from ecoc_lit import load_dataset
from ecoc_lit.app import demo
from ecoc_lit.app.cli import main

MODELS = ["ECOC", "incremental SVM", "DeepECOC", "one-hot CNN", "MUTE CNN"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def accuracies(printed):
    return [float(re.search(rf"^{model} +(\S+)", printed, re.M)[1]) for model in MODELS]


def write_folder(root, sizes):
    digits = load_dataset("digits")
    for digit, (name, size) in enumerate(sizes.items()):
        (root / name).mkdir(parents=True)
        for i, image in enumerate(digits.X[digits.y == digit][:size]):
            picture = Image.fromarray((255 * image[0]).astype(np.uint8)).resize((20 + i, 30))
            picture.convert(["L", "RGB", "P"][i % 3]).save(root / name / f"{i}.{['png', 'JPG', 'gif'][i % 3]}")
    return root


def test_the_default_demo(tmp_path, capsys):
    (tmp_path / "ecoc_lit_report.html").write_text("an earlier report")
    assert main(["demo"]) == 0
    printed = capsys.readouterr()
    assert min(accuracies(printed.out)) >= 0.96 and "%|" in printed.err
    assert (tmp_path / "ecoc_lit_report.html").read_text() == "an earlier report"
    assert (tmp_path / "ecoc_lit_report-2.html").read_text(encoding="utf-8").count("<img") == 8
    assert len(list(tmp_path.iterdir())) == 2


def test_a_folder_is_sampled_and_its_names_stay_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "MAX_TRAIN", 24)
    monkeypatch.setattr(demo, "MAX_TEST", 8)
    write_folder(tmp_path / "a&b", {"<img src=x onerror=alert(1)>": 30, "$_$ 猫\x1b": 30, "rare": 1})
    assert main(["demo", "--data", "a&b", "--quiet"]) == 0
    printed, page = capsys.readouterr(), (tmp_path / "ecoc_lit_report.html").read_text(encoding="utf-8")
    assert printed.err == "" and min(accuracies(printed.out)) > 0.5
    assert all("sample of 32 of the 61 images" in text for text in (printed.out, page))
    assert "&lt;img src=x" in page and "<img src=x" not in page and "a&amp;b" in page and "$_$ 猫" in page


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--data", "mnits"], "unknown data set 'mnits'"),
        (["--data", "iris"], "'iris' is a table"),
        (["--data", "empty"], "empty needs one sub-folder"),
        (["--data", "hollow"], "nothing holds no images"),
        (["--data", "broken"], "bad name.png"),
        (["--data", "singles"], "too few images"),
        (["--data", "missing/"], "missing is not a folder"),
        (["--output", "missing/report.html"], "missing/report.html"),
        (["--device", "gpu"], "unknown device 'gpu'"),
    ],
)
def test_bad_input_gets_one_line_that_names_it(arguments, named, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    write_folder(tmp_path / "hollow", {"a": 2, "nothing": 0})
    write_folder(tmp_path / "singles", {"a": 1, "b": 1})
    (write_folder(tmp_path / "broken", {"a": 2, "b": 2}) / "b" / "bad name.png").write_bytes(b"\x89PNG\r\n\x1a\n cut")
    assert main(["demo", *arguments]) == 1
    complaint = capsys.readouterr().err
    assert named in complaint and complaint.count("\n") == 1
    assert not list(tmp_path.glob("*.html*"))


@pytest.mark.slow
def test_mnist_is_sampled(cached, capsys):
    cached("mnist")
    assert main(["demo", "--data", "mnist", "--quiet"]) == 0
    printed = capsys.readouterr().out
    assert "sample of 6,000 of 60,000" in printed and min(accuracies(printed)) > 0.94
