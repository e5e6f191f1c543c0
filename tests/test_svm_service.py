"""IncrementalSVC in a live service: several threads, Ctrl-C, and a process that is killed."""

import copy
import gc
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.base import clone

from ecoc_lit import IncrementalSVC, load_dataset
from ecoc_lit.svm import classifier, ensemble

DIGITS = load_dataset("digits")
X = DIGITS.X.reshape(-1, 64).astype(np.float64)
Y = DIGITS.y
PROBES = X[1600:]
PATIENCE = 60  # seconds to wait for what should happen at once


@pytest.fixture(autouse=True)
def switch_threads_often():
    """So that a race has many chances to show."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


def fitted(n_rows, **settings):
    return IncrementalSVC(**settings).fit(X[:n_rows], Y[:n_rows], sample_ids=range(n_rows))


def assert_equals_a_fresh_fit(model, labels=Y):
    """Ids are row numbers of the digits. Scores are within a few times the default `tol`."""
    held = model.sample_ids_.astype(int)
    fresh = clone(model).fit(X[held], labels[held])
    assert model.gamma_ == fresh.gamma_
    assert model.kkt_violation() < model.tol
    np.testing.assert_allclose(model.column_scores(PROBES), fresh.column_scores(PROBES), atol=5e-3, equal_nan=False)
    return fresh


def test_no_edit_is_lost():
    model = fitted(600)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(model.forget, range(200)))
    assert model.sample_ids_.tolist() == list(range(200, 600))
    assert_equals_a_fresh_fit(model)


def test_first_calls_from_several_threads_all_count():
    model = IncrementalSVC()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda row: model.partial_fit(X[[row]], Y[[row]], sample_ids=[row]), range(40)))
    assert sorted(model.sample_ids_) == list(range(40))


def test_readers_see_the_old_model_or_the_new():
    zeros = np.flatnonzero(Y[:200] == 0)  # this class sorts first, so its coming and going shifts all the others
    others = np.flatnonzero((Y[:200] > 0) & (Y[:200] < 4))
    model = IncrementalSVC(tol=1e-8).fit(X[others], Y[others])
    probes = PROBES[:20]
    without = copy.copy(model)
    model.partial_fit(X[zeros], Y[zeros], sample_ids=zeros)
    labels = [each.predict(probes).tolist() for each in (without, model)]
    probabilities = {len(each.classes_): each.predict_proba(probes) for each in (without, model)}
    finished = threading.Event()

    def read_labels():
        seen = set()
        while not finished.is_set():
            seen.add(labels.index(model.predict(probes).tolist()))
        return seen

    def read_probabilities():
        while not finished.is_set():
            answer = model.predict_proba(probes)
            np.testing.assert_allclose(answer, probabilities[answer.shape[1]], atol=1e-5)

    with ThreadPoolExecutor(3) as threads:
        readers = [threads.submit(read) for read in (read_labels, read_labels, read_probabilities)]
        try:
            for _ in range(60):
                model.forget(zeros)
                model.partial_fit(X[zeros], Y[zeros], sample_ids=zeros)
        finally:
            finished.set()
    assert readers[0].result() | readers[1].result() == {0, 1}
    readers[2].result()


class Gate:
    """Holds the first caller of a function until it is opened."""

    def __init__(self, function):
        self.function = function
        self.reached = threading.Event()
        self.opened = threading.Event()

    def __call__(self, *args):
        if not self.reached.is_set():
            self.reached.set()
            assert self.opened.wait(PATIENCE)
        return self.function(*args)


@pytest.mark.parametrize(
    "edit",
    [lambda m: m.forget(range(50)), lambda m: m.move_C(5), lambda m: m.fit(X[:30, :9], Y[:30] % 2)],
    ids=["forget", "move_C", "fit"],
)
def test_readers_do_not_wait_for_a_writer(edit, monkeypatch, tmp_path):
    model = fitted(100, tol=1e-8)
    expected = copy.deepcopy(model).predict_proba(PROBES)
    gate = Gate(ensemble.warn_unconverged)  # the solver's last step
    monkeypatch.setattr(ensemble, "warn_unconverged", gate)
    with ThreadPoolExecutor(1) as threads:
        writer = threads.submit(edit, model)
        assert gate.reached.wait(PATIENCE)
        model.save(tmp_path / "model")
        for each in (model, IncrementalSVC.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
            np.testing.assert_allclose(each.predict_proba(PROBES), expected, atol=1e-6)
            assert (each.C, len(each.sample_ids_), len(each.leave_one_out())) == (1, 100, 100)
        assert not writer.done()
        gate.opened.set()
        writer.result()


def test_a_slow_save_cannot_bring_a_forgotten_row_back(monkeypatch, tmp_path):
    model = fitted(100)
    gate = Gate(classifier.write_model)
    monkeypatch.setattr(classifier, "write_model", gate)
    with ThreadPoolExecutor(2) as threads:
        slow = threads.submit(model.save, tmp_path / "model")
        assert gate.reached.wait(PATIENCE)
        later = threads.submit(model.forget(7).save, tmp_path / "model")
        with pytest.raises(TimeoutError):
            later.result(timeout=0.1)
        gate.opened.set()
        slow.result()
        later.result()
    assert 7 not in IncrementalSVC.load(tmp_path / "model").sample_ids_


def test_copies_of_a_model_can_be_edited_side_by_side():
    original = fitted(200).partial_fit(X[[200]], Y[[200]], sample_ids=[200])

    def edit_a_copy(first_row):
        model = copy.copy(original)
        for row in range(first_row, first_row + 30):
            model.partial_fit(X[[row]], Y[[row]], sample_ids=[row]).forget(row % 200)
        return model

    with ThreadPoolExecutor(3) as threads:
        for model in [*threads.map(edit_a_copy, [300, 400, 500]), original]:
            assert_equals_a_fresh_fit(model)


def test_ten_thousand_edits_from_four_threads_with_saves_and_loads(tmp_path):
    n_threads = 4
    n_rounds = 5
    pool = np.flatnonzero(Y < 4)[:400]  # four classes keep an edit quick
    labels = Y.copy()
    held = set(pool[:5].tolist())
    model = IncrementalSVC().fit(X[pool[:5]], Y[pool[:5]], sample_ids=pool[:5])

    def edit(seed, own_rows):
        """Each thread has rows of its own, so the rows that remain do not depend on the timing."""
        rng = np.random.default_rng(seed)
        for row in rng.choice(own_rows, 10_000 // (n_threads * n_rounds)).tolist():
            if row not in held:
                model.partial_fit(X[[row]], labels[[row]], sample_ids=[row])
                held.add(row)
            elif rng.random() < 0.3:
                labels[row] = rng.choice([Y[row], rng.integers(5)], p=[0.8, 0.2])
                model.relabel(row, labels[row])
            else:
                model.forget(row)
                held.remove(row)
            if rng.random() < 0.01:
                model.save(tmp_path / "model")
                assert (row in IncrementalSVC.load(tmp_path / "model").sample_ids_) == (row in held)

    for seeds in np.arange(n_rounds * n_threads).reshape(n_rounds, n_threads):
        with ThreadPoolExecutor(n_threads) as threads:
            list(threads.map(edit, seeds, np.array_split(pool, n_threads)))
        model.save(tmp_path / "model")
        model = IncrementalSVC.load(tmp_path / "model")

    assert sorted(model.sample_ids_) == sorted(held)
    fresh = assert_equals_a_fresh_fit(model, labels)
    known = PROBES[Y[1600:] < 4]
    np.testing.assert_array_equal(model.predict(known), fresh.predict(known))
    np.testing.assert_allclose(model.predict_proba(known), fresh.predict_proba(known), atol=5e-3)


@pytest.fixture
def ctrl_c_after():
    """Sets a timer whose signal has Ctrl-C's own handler, so that it can land anywhere, compiled code included."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        pytest.skip("needs timer signals, in the main thread")
    handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, handler)


def test_ctrl_c_leaves_the_old_model_or_the_new_for_good(ctrl_c_after):
    model = fitted(150)
    rng = np.random.default_rng(0)

    def edit():
        """Toggle a row, and now and then move C. `outcomes` lists what an interrupt may leave."""
        row = int(rng.integers(300))
        ids, C = before = (set(model.sample_ids_), model.C)
        if row < 5:
            outcomes[:] = [before, (ids, 3 - C)]
            model.move_C(3 - C)
        elif row in ids:
            outcomes[:] = [before, (ids - {row}, C)]
            model.forget(row)
        else:
            outcomes[:] = [before, (ids | {row}, C)]
            model.partial_fit(X[[row]], Y[[row]], sample_ids=[row])

    outcomes = []
    for _ in range(100):  # compile first
        edit()
    kept = []  # as Jupyter keeps the last exception, with its frames
    for trial in range(400):
        gc.disable()  # Python would drop an interrupt that landed in some other object's finaliser
        try:
            ctrl_c_after(rng.uniform(1e-4, 2e-3))
            for _ in range(10_000):
                edit()
            pytest.fail("the interrupt was lost")
        except KeyboardInterrupt as interrupt:
            kept.append(interrupt)
        finally:
            gc.enable()
        assert (set(model.sample_ids_), model.C) in outcomes
        if trial % 50 == 0:
            assert_equals_a_fresh_fit(model)

    with ThreadPoolExecutor(1) as threads:  # another thread, which would wait for a lock that was left held
        threads.submit(model.forget, model.sample_ids_[:50]).result(PATIENCE)
    remaining = model.sample_ids_.tolist()
    kept.clear()
    gc.collect()
    assert model.sample_ids_.tolist() == remaining
    assert_equals_a_fresh_fit(model)


KILLED_WHILE_SAVING = """
import os, sys
from ecoc_lit.common.storage import replacing
with replacing(sys.argv[1]) as file:
    file.write(open(sys.argv[1], "rb").read())
    file.flush()
    os._exit(1)  # as if killed: nothing is cleaned up
"""


def test_a_killed_save_leaves_no_draft_that_outlives_the_next(tmp_path):
    secret = np.float64(0.123456789)
    path = tmp_path / "model[1].npz"
    model = fitted(30).partial_fit(np.full((1, 64), secret), [0], sample_ids=["secret"])
    model.save(path)
    neighbour = tmp_path / ".model[1].npz.backup"
    neighbour.write_text("not a draft")
    subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, path])
    assert sum(secret.tobytes() in file.read_bytes() for file in tmp_path.iterdir()) == 2

    model.forget("secret").save(path)
    assert set(tmp_path.iterdir()) == {path, neighbour}
    assert secret.tobytes() not in path.read_bytes()
