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
from distributed import Client, LocalCluster
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

from ecoc_lit import read_results, reproduce
from ecoc_lit.app.cli import main
from ecoc_lit.experiments import reproduce as registry
from ecoc_lit.experiments.reproduce import EXPERIMENTS
from ecoc_lit.experiments.results import as_table, write_results
from ecoc_lit.experiments.runner import make_grid, run_grid
from ecoc_lit.experiments.splits import deal_groups, load_split

RESULTS = Path(__file__).parents[1] / "nbs/7_experiments/results"
CHANCE = 0.1  # on the ten digits, which stand in for every set but those of "solvers"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ECOC_LIT_DATA", str(tmp_path))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return reproduce("mute-mnist", "smoke", tmp_path_factory.mktemp("alone"), n_jobs=1, device="cpu")


@pytest.fixture(scope="module")
def smoke_table(tmp_path_factory):
    """Gives an experiment's table at the smoke budget. The command line writes each one once."""
    folder = tmp_path_factory.mktemp("smoke")

    def table(name):
        path = folder / f"{name}-smoke.csv"
        if not path.exists():
            assert main(["reproduce", name, "--budget=smoke", "--quiet", f"--output={folder}"]) == 0
        return read_results(path)

    return table


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_a_smoke_table_is_whole_and_says_where_it_came_from(name, smoke_table):
    table = smoke_table(name)
    assert len(table) >= len(EXPERIMENTS[name].grid("smoke"))
    should_be_blank = pd.DataFrame(False, table.index, table.columns)
    if "conditioning" in table:  # an ordinary network has no code to measure
        should_be_blank.loc[table.target == "one-hot", ["conditioning", "likelihood", "top_k", "xor"]] = True
    pd.testing.assert_frame_equal(table.isna(), should_be_blank)
    assert table.attrs["command"].endswith(f"{name} --budget smoke")
    assert "torch" in table.attrs["versions"][0]


def test_both_solvers_are_accurate_and_agree(smoke_table):
    table = smoke_table("solvers")
    assert (table[["LIBSVM", "incremental"]] > 0.9).all(axis=None)
    assert (table.differ < 0.02).all()


@pytest.mark.parametrize("name", ["uci", "usps", "mnist", "mocap"])
def test_every_method_beats_chance(name, smoke_table):
    table = smoke_table(name)
    assert (table.accuracy > 1.5 * CHANCE).all()  # four steps leave the deepest stacks weak
    usual_depth = table.query("n_layers <= 3") if name == "usps" else table
    assert (usual_depth.accuracy > 4 * CHANCE).all()


def test_textures_beat_chance_and_more_of_them_do_better(smoke_table):
    accuracy = smoke_table("cifar-lbp").groupby("lbp").accuracy.mean()
    assert accuracy[36] > 1.5 * CHANCE
    assert accuracy[256] > accuracy[36] + 0.1


def test_every_search_comes_near_the_bound(smoke_table):
    table = smoke_table("mute-search")
    assert (table.objective / table.bound).between(0.9, 1).all()
    assert (table.distance >= 4).all()


def train_for_longer(name, changes, only=None):
    """The results of an experiment's smoke cells, with some settings changed.

    The smoke budget gives a convolutional network one or two steps, which leave it at chance.
    """
    experiment = EXPERIMENTS[name]
    grid = [settings for settings in experiment.grid("smoke") if only is None or settings["network"] == only]
    assert grid
    return [experiment.cell(**settings | changes, device="cpu") for settings in grid]


@pytest.mark.parametrize(
    ("name", "network", "changes"),
    [
        ("mute-mnist", "lenet", dict(n_train=60, epochs=150)),
        ("mute-cifar", "resnet20", dict(n_train=40, epochs=50, side=8)),
        ("mute-longer", "resnet20", dict(n_train=40, epochs=50, side=8, target="conditioned")),
    ],
)
def test_each_kind_of_target_is_learned_and_attacked(name, network, changes):
    for found in train_for_longer(name, changes | dict(n_test=50), only=network):
        assert found["clean"] > 4 * CHANCE
        assert found["fgsm 0.2"] < found["clean"]
        assert found["worst case"] == 0  # a budget of 0.5 can turn any image grey


def test_every_head_is_learned():
    [accuracy] = train_for_longer("resnet-head", dict(n_train=120, plain=50, before=50, after=30))
    assert len(accuracy) == 3
    assert all(each > 3 * CHANCE for each in accuracy.values()), accuracy


def test_classmates_are_neighbours_on_the_maps():
    for rows in train_for_longer("mute-tsne", dict(n_train=60, n_test=50, n_points=50, epochs=60)):
        points = pd.DataFrame(rows)
        accuracy = cross_val_score(KNeighborsClassifier(1), points[["x", "y"]], points.label, cv=2)
        assert accuracy.mean() > 5 * CHANCE


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_books_table_is_of_the_current_laptop_grid(name):
    table = read_results(RESULTS / f"{name}-laptop.csv")
    grid = pd.DataFrame(EXPERIMENTS[name].grid("laptop"))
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
    damaged = next(tmp_path.glob("ecoc_lit_results/cells/*.json"))
    damaged.write_bytes(b'{"sett\xff')
    pd.testing.assert_frame_equal(reproduce("solvers", "smoke"), before)
    assert "result" in json.loads(damaged.read_bytes())


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as cluster:
        yield cluster


def test_a_dask_cluster_gives_the_same_table(alone, cluster):
    n_tasks_before = cluster.scheduler.n_tasks
    table = reproduce("mute-mnist", "smoke", scheduler=cluster.scheduler_address, device="cpu")
    assert cluster.scheduler.n_tasks - n_tasks_before >= len(alone)
    pd.testing.assert_frame_equal(table, alone)


def test_a_cell_is_filed_under_the_device_of_its_worker(cluster, tmp_path):
    def pretend(accelerator):
        import torch

        present = torch.device(accelerator) if accelerator else None
        torch.accelerator.current_accelerator = lambda check_available=False: present
        torch.accelerator.device_count = lambda: int(present is not None)

    def cell(seed, device):
        return time.time_ns()

    def run_on(*accelerators):
        with Client(cluster, set_as_default=False) as client:
            for worker, accelerator in zip(client.nthreads(), accelerators, strict=True):
                client.run(pretend, accelerator, workers=[worker])
        return run_grid(cell, grid, tmp_path, scheduler=cluster.scheduler_address)

    grid = make_grid(seed=range(4))
    here = run_grid(cell, grid, tmp_path, n_jobs=1, device="cpu")
    on_gpus = run_on("mps", "mps")
    assert all(each["hardware"].endswith("with mps") for each in on_gpus)
    assert run_on("mps", "mps") == on_gpus
    assert run_on(None, None) == here

    grid = make_grid(seed=range(4, 12))
    mixed = run_on("mps", None)
    assert run_on("mps", None) == mixed
    for before, after in zip(mixed, run_on(None, None), strict=True):
        ran_on_gpu = before["hardware"].endswith("with mps")
        assert (after != before) == ran_on_gpu


def test_groups_and_subtypes_stay_on_one_side(tmp_path):
    groups = np.arange(120) // 10
    np.savez(
        tmp_path / "mine.npz", X=groups[:, None], y=groups % 2, class_names=["a", "b"], groups=groups, new=groups > 8
    )
    tested = []
    for seed in range(3):
        split = load_split("mine", seed, "groups")
        test_groups = set(split.X_test.ravel())
        assert set(split.X.ravel()) == set(range(12)) - test_groups
        tested.extend(test_groups)
    assert sorted(tested) == list(range(12))
    assert set(load_split("mine", 0, "new").X_test.ravel()) == {9, 10, 11}
    with pytest.raises(ValueError, match="needs an array of that name"):
        load_split("mine", 0, "heldout_subtype")


@pytest.mark.parametrize("n_folds", [2, 4, 10])
def test_a_speaker_who_says_every_class_stays_on_one_side(n_folds):
    speakers, vowels = np.divmod(np.arange(15 * 11), 11)
    folds = deal_groups(vowels, speakers, n_folds)
    assert len(folds) == n_folds
    for train, test in folds:
        assert len(test) > 0
        assert set(speakers[train]) == set(speakers) - set(speakers[test])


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
    assert "mocap: skipped" in printed.err
    assert "quick: 8 rows" in printed.out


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
    assert named in complaint
    assert complaint.count("\n") == 1
    assert not list(tmp_path.rglob("*.json"))


def test_the_list_names_every_experiment(capsys):
    assert main(["reproduce", "--list"]) == 0
    rows = capsys.readouterr().out.splitlines()[2:]  # after two lines of headings
    assert [row.split()[0] for row in rows] == list(EXPERIMENTS)


@pytest.mark.parametrize("student", [False, True])
def test_the_book_is_handed_out_whole(student, tmp_path):
    options = ["--student"] if student else []
    assert main(["notebooks", "my book", *options]) == 0
    book = tmp_path / "my book"
    source = RESULTS.parents[1]
    for pattern in (
        "[0-9]_*/*.ipynb",
        "common/*.ipynb",
        "nets/*.ipynb",
        "app/*.ipynb",
        "guides/*.ipynb",
        "*/results/*.csv",
    ):
        expected = sorted(path.name for path in source.glob(pattern))
        assert expected
        assert sorted(path.name for path in book.glob(pattern)) == expected
    for chapter in book.glob("[0-9]_*"):
        exercises = max(chapter.glob("*.ipynb"))
        cells = json.loads(exercises.read_text())["cells"]
        folded = sum(cell["metadata"].get("jupyter", {}).get("source_hidden", False) for cell in cells)
        blank = sum(cell["source"] == ["# Your answer"] for cell in cells)
        if student:
            assert 3 <= blank <= 5
            assert folded == 0
        else:
            assert 3 <= folded <= 5
            assert blank == 0
