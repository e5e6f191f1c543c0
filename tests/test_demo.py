"""`ecoc-lit demo`. Its run on all the digits is checked by the demo's own notebook."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from torch import nn

from ecoc_lit import load_dataset
from ecoc_lit.app import demo, html_report, plain_words
from ecoc_lit.app.cli import main
from ecoc_lit.common import image_folders

MODELS = ["ECOC", "incremental SVM", "DeepECOC", "one-hot CNN", "MUTE CNN"]
START_OF_A_RELEASED_REPORT = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>ecoc_lit on digits</title><style>"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(image_folders, "_classes_loaded", {})


def accuracies(printed):
    return [float(re.search(rf"^{model} +(\S+)", printed, re.M)[1]) for model in MODELS]


def write_folder(root, sizes):
    """One digit for each class, in several sizes, modes and formats."""
    digits = load_dataset("digits")
    kinds = [("L", "png"), ("RGB", "JPG"), ("P", "gif")]
    for digit, (name, size) in enumerate(sizes.items()):
        (root / name).mkdir(parents=True)
        for i, image in enumerate(digits.X[digits.y == digit][:size]):
            mode, ending = kinds[i % len(kinds)]
            picture = Image.fromarray((255 * image[0]).astype(np.uint8)).resize((20 + i, 30))
            picture.convert(mode).save(root / name / f"{i}.{ending}")
    return root


def test_a_folder_is_sampled_and_its_names_stay_text(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(demo, "MAX_TRAIN", 24)
    monkeypatch.setattr(demo, "MAX_TEST", 8)
    monkeypatch.setattr(demo, "IMAGE_SIDE", 12)  # still more pixels than principal components
    folder = write_folder(tmp_path / "a&b", {"<img src=x onerror=alert(1)>": 30, "$_$ 猫\x1b": 30, "rare": 1})
    (folder / "notes\x1b.txt").touch()
    (tmp_path / "ecoc_lit_report.html").write_text("an earlier report")

    assert main(["demo", "--data", "a&b"]) == 0
    printed = capfd.readouterr()
    page = (tmp_path / "ecoc_lit_report-2.html").read_text(encoding="utf-8")
    assert printed.err == ""  # no progress bars, since this is not a terminal
    assert all(accuracy > 0.5 for accuracy in accuracies(printed.out))
    for text in (printed.out, page):
        assert "sample of 32 of the 61 images" in text
        assert "passed over" in text
        assert "did best, with" in text
        assert "In 11 tests on damaged images" in text
        assert "\x1b" not in text
    assert "&lt;img src=x" in page
    assert "a&amp;b" in page
    assert "$_$ 猫" in page
    assert page.count("<img") == 8
    assert (tmp_path / "ecoc_lit_report.html").read_text() == "an earlier report"
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(("n_channels", "largest_budget"), [(1, 0.2), (3, 0.016)])
def test_the_budgets_suit_the_images(n_channels, largest_budget):
    images = np.random.default_rng(0).random((4, n_channels, 4, 4), dtype=np.float32)
    labels = np.array([0, 1, 0, 1])
    data = demo.DemoData("noise", np.array(["a", "b"]), images, labels, images, labels, [])
    net = nn.Sequential(nn.Flatten(), nn.Linear(images[0].size, 2))
    report = demo._attack({"linear": net}, data, random_state=0)
    assert report.strength[report.condition == "worst_case"].max() == largest_budget


@pytest.mark.parametrize(
    ("held_out", "n_tested", "note"),
    [
        ({"valid": 2}, 2, "own validation split"),
        ({"test": 3}, 3, "own test split"),
        ({"val": 2, "test": 3}, 3, "validation split was not used"),
    ],
)
def test_a_folders_own_split_is_used(tmp_path, held_out, n_tested, note):
    write_folder(tmp_path / "set/train", {"a": 4, "b": 5})
    for name, size in held_out.items():
        write_folder(tmp_path / "set" / name, {"b": size})
    data = demo.load_demo_data("set")
    assert data.class_names.tolist() == ["a", "b"]
    assert np.bincount(data.labels).tolist() == [4, 5]
    assert data.test_labels.tolist() == [1] * n_tested
    assert note in data.notes[-1]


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
        (["--output", "missing/report.html"], "missing/report.html: give a file name in a folder that exists"),
        (["--device", "gpu"], "unknown device 'gpu'"),
    ],
)
def test_bad_input_gets_one_line_that_names_it(arguments, named, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    write_folder(tmp_path / "hollow", {"a": 2, "nothing": 0})
    write_folder(tmp_path / "singles", {"a": 1, "b": 1})
    write_folder(tmp_path / "broken", {"a": 2, "b": 2})
    (tmp_path / "broken/b/bad name.png").write_bytes(b"\x89PNG\r\n\x1a\n cut")
    assert main(["demo", *arguments]) == 1
    complaint = capsys.readouterr().err
    assert named in complaint
    assert complaint.count("\n") == 1
    assert not list(tmp_path.glob("*.html*"))


@pytest.mark.parametrize("content", ["", "my thesis", "<!doctype html>\n<title>ecoc_lit on my blog</title>"])
def test_output_refuses_a_file_that_is_not_a_report(tmp_path, capsys, monkeypatch, content):
    monkeypatch.setattr(demo, "load_demo_data", lambda *_: pytest.fail("the work began"))
    (tmp_path / "page.html").write_text(content)
    assert main(["demo", "--output", "page.html"]) == 1
    assert "page.html exists and is not an ecoc_lit report" in capsys.readouterr().err
    assert (tmp_path / "page.html").read_text() == content


@pytest.fixture
def no_training(monkeypatch):
    """Replaces the demo's work with a stand-in, and returns the options that each run was given."""
    runs = []

    def run_demo(data, **options):
        runs.append(options)
        return demo.DemoResult(data, pd.DataFrame(), None, None, None, None, None)

    monkeypatch.setattr(demo, "run_demo", run_demo)
    monkeypatch.setattr(plain_words, "summarise", lambda result: [])
    monkeypatch.setattr(html_report, "render_report", lambda result: f"a report on {result.data.name}")
    return runs


@pytest.mark.parametrize("earlier", [START_OF_A_RELEASED_REPORT, html_report._TOP], ids=["released", "current"])
def test_output_replaces_an_earlier_report(tmp_path, no_training, earlier):
    (tmp_path / "page.html").write_text(earlier)
    assert main(["demo", "--output", "page.html"]) == 0
    assert (tmp_path / "page.html").read_text() == "a report on digits"


def test_the_defaults_and_the_options_reach_the_demo(tmp_path, no_training):
    assert main(["demo"]) == 0
    assert main(["demo", "--quiet", "--seed", "3", "--device", "cpu"]) == 0
    assert no_training == [
        {"seed": 0, "device": "auto", "verbose": True},
        {"seed": 3, "device": "cpu", "verbose": False},
    ]
    assert (tmp_path / "ecoc_lit_report.html").read_text() == "a report on digits"


@pytest.mark.parametrize("disguised", [False, True])
def test_ctrl_c_while_writing_leaves_the_earlier_report(tmp_path, capsys, monkeypatch, no_training, disguised):
    def interrupt(_):
        if disguised:  # as numba passes it on
            raise SystemError("returned a result with an exception set") from KeyboardInterrupt()
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    report = tmp_path / "page.html"
    report.write_text(START_OF_A_RELEASED_REPORT)
    assert main(["demo", "--output", "page.html"]) == 130
    assert capsys.readouterr().err == "ecoc-lit: interrupted\n"
    assert list(tmp_path.iterdir()) == [report]
    assert report.read_text() == START_OF_A_RELEASED_REPORT


COMMAND = """
import signal, sys
from ecoc_lit.app.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with Ctrl-C ignored
sys.exit(main(["demo"]))
"""


@pytest.mark.skipif(os.name == "nt", reason="sends a POSIX signal")
def test_a_real_ctrl_c_exits_cleanly(tmp_path):
    command = [sys.executable, "-c", COMMAND]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("digits: 10 classes")
        process.send_signal(signal.SIGINT)
        _, complaint = process.communicate()
    assert process.returncode == 130
    assert complaint == "ecoc-lit: interrupted\n"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_mnist_is_sampled(cached, capsys):
    cached("mnist")
    assert main(["demo", "--data", "mnist", "--quiet"]) == 0
    printed = capsys.readouterr().out
    assert "sample of 6,000 of 60,000" in printed
    assert all(accuracy > 0.94 for accuracy in accuracies(printed))
