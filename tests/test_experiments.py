"""Every experiment at its smoke budget; the runner killed, in processes and on a cluster; and the book's tables."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster

from ecoc_lit import read_results, reproduce
from ecoc_lit.app.cli import main
from ecoc_lit.experiments import reproduce as registry
from ecoc_lit.experiments.reproduce import EXPERIMENTS
from ecoc_lit.experiments.results import as_table, write_results
from ecoc_lit.experiments.runner import make_grid, run_grid
from ecoc_lit.experiments.splits import deal_groups, load_split

RESULTS = Path(__file__).parents[1] / "nbs/7_experiments/results"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ECOC_LIT_DATA", str(tmp_path))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return reproduce("mute-mnist", "smoke", tmp_path_factory.mktemp("alone"), n_jobs=1, device="cpu")


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_smoke(name, capsys):
    assert main(["reproduce", name, "--budget", "smoke", "--quiet"]) == 0
    table = read_results(capsys.readouterr().out.split()[-1])
    assert len(table) >= len(EXPERIMENTS[name].grid("smoke")) and table.notna().all(axis=None)
    assert table.attrs["command"].endswith(f"{name} --budget smoke") and "torch" in table.attrs["versions"][0]


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_books_table_is_of_the_current_laptop_grid(name):
    table, grid = read_results(RESULTS / f"{name}-laptop.csv"), pd.DataFrame(EXPERIMENTS[name].grid("laptop"))
    pd.testing.assert_frame_equal(table[grid.columns].drop_duplicates(ignore_index=True), grid, check_dtype=False)
    assert abs(table.attrs["core_minutes"] - EXPERIMENTS[name].core_minutes) <= 1


@pytest.mark.skipif(os.name == "nt", reason="kills a process group")
def test_a_killed_run_resumes_to_the_same_table(tmp_path, alone):
    command = [Path(sys.executable).with_name("ecoc-lit"), "reproduce", "mute-mnist", "--budget=smoke", "--jobs=2"]
    with subprocess.Popen([*command, "--output=run", "--device=cpu"], start_new_session=True) as process:
        while not list(tmp_path.glob("run/cells/*.json")) and process.poll() is None:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("run/cells/*.json")}
    assert 0 < len(kept) < len(alone)
    pd.testing.assert_frame_equal(reproduce("mute-mnist", "smoke", "run", device="cpu"), alone)
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_a_damaged_cell_is_run_again(tmp_path):
    before = reproduce("solvers", "smoke")
    next(tmp_path.glob("ecoc_lit_results/cells/*.json")).write_bytes(b'{"sett\xff')
    pd.testing.assert_frame_equal(reproduce("solvers", "smoke"), before)


def test_a_dask_cluster_gives_the_same_table(alone):
    with LocalCluster(n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as cluster:
        table = reproduce("mute-mnist", "smoke", scheduler=cluster.scheduler_address, device="cpu")
        assert cluster.scheduler.n_tasks >= len(alone)
    pd.testing.assert_frame_equal(table, alone)


def test_groups_and_subtypes_stay_on_one_side(tmp_path):
    groups = np.arange(120) // 10
    np.savez(
        tmp_path / "mine.npz", X=groups[:, None], y=groups % 2, class_names=["a", "b"], groups=groups, new=groups > 8
    )
    tested = [set(load_split("mine", seed, "groups").X_test.ravel()) for seed in range(3)]
    assert sorted(group for fold in tested for group in fold) == list(range(12))
    assert not tested[0] & set(load_split("mine", 0, "groups").X.ravel())
    assert set(load_split("mine", 0, "new").X_test.ravel()) == {9, 10, 11}
    with pytest.raises(ValueError, match="needs an array of that name"):
        load_split("mine", 0, "heldout_subtype")


@pytest.mark.parametrize("n_folds", [2, 4, 10])
def test_a_speaker_who_says_every_class_stays_on_one_side(n_folds):
    speakers, vowels = np.divmod(np.arange(15 * 11), 11)
    folds = deal_groups(vowels, speakers, n_folds)
    assert len(folds) == n_folds and not any(set(speakers[train]) & set(speakers[test]) for train, test in folds)


def test_tiny_and_listed_settings_survive_the_table(tmp_path):
    def cell(rate, widths, device):
        return {"loss": 1 / rate}

    cells = run_grid(cell, make_grid(rate=[1e-5, 3e-6], widths=(64, 32)), tmp_path, n_jobs=1)
    write_results(as_table(cells, "test"), "table.csv")
    assert read_results("table.csv")[["rate", "widths"]].values.tolist() == [[1e-5, [64, 32]], [3e-6, [64, 32]]]
    with pytest.raises(ValueError, match="'loss' names both a setting and a result"):
        as_table([cells[0] | {"settings": {"loss": "hinge"}}], "test")
    with pytest.raises(ZeroDivisionError, match="in the cell .*'rate': 0"):
        run_grid(cell, make_grid(rate=0, widths=1), tmp_path, n_jobs=1)


def test_all_goes_on_past_a_set_that_must_be_added_by_hand(monkeypatch, capsys):
    quick = EXPERIMENTS["solvers"]._replace(grid=lambda _: EXPERIMENTS["solvers"].grid("smoke"))
    monkeypatch.setattr(registry, "EXPERIMENTS", {"mocap": EXPERIMENTS["mocap"], "quick": quick})
    assert main(["reproduce", "all", "--jobs=1", "--quiet"]) == 0
    printed = capsys.readouterr()
    assert "mocap: skipped" in printed.err and "quick: 8 rows" in printed.out


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["solvers", "tabel4"], "unknown experiment 'tabel4'"),
        (["mocap"], "mocap.cs.cmu.edu"),
        (["solvers", "--budget=smoke", "--device=gpu"], "unknown device 'gpu'"),
        (["solvers", "--budget=smoke", "--jobs=0"], "n_jobs"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(arguments, named, tmp_path, capsys):
    assert main(["reproduce", *arguments]) == 1
    complaint = capsys.readouterr().err
    assert named in complaint and complaint.count("\n") == 1 and not list(tmp_path.rglob("*.json"))


def test_the_list_names_every_experiment(capsys):
    assert main(["reproduce", "--list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]] == list(EXPERIMENTS)


@pytest.mark.parametrize("student", [False, True])
def test_the_book_is_handed_out_whole(student, tmp_path):
    assert main(["notebooks", "my book", *["--student"] * student]) == 0
    book, source = tmp_path / "my book", RESULTS.parents[1]
    for pattern in ("[0-9]_*/*.ipynb", "common/*.ipynb", "guides/*.ipynb", "*/results/*.csv"):
        assert [path.name for path in sorted(book.glob(pattern))] == [
            path.name for path in sorted(source.glob(pattern))
        ]
    for chapter in book.glob("[0-9]_*"):
        cells = json.loads(max(chapter.glob("*.ipynb")).read_text())["cells"]
        folded = sum(cell["metadata"].get("jupyter", {}).get("source_hidden", False) for cell in cells)
        blank = sum(cell["source"] == ["# Your answer"] for cell in cells)
        assert (blank if student else folded) in (3, 4, 5) and not (folded if student else blank)
