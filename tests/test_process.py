"""What the package does to the process around it: threads, read-only installs and progress bars."""

import io
import os
import shutil
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pytest
import sklearn
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import ThreadpoolController, threadpool_info, threadpool_limits

import ecoc_lit
from ecoc_lit import ECOCClassifier, load_dataset
from ecoc_lit.common import threads
from ecoc_lit.common.progress import progress_bar
from ecoc_lit.common.threads import count_threads, thread_map

CORES = 4


def thread_limits():
    return {library["filepath"]: library["num_threads"] for library in threadpool_info()}


@pytest.fixture
def four_cores(monkeypatch):
    """As on a machine with four cores and no limit set."""
    monkeypatch.setattr(threads, "_count_cores", lambda: CORES)
    with threadpool_limits(CORES):
        if count_threads(-1) != CORES:
            pytest.skip("a library here will not take four threads")
        # Recent threadpoolctl ignores other threads' limits while this one holds its own, which would hide any leak.
        for library in ThreadpoolController().lib_controllers:
            if hasattr(library, "clear_controlling_thread"):
                library.clear_controlling_thread()
        yield


def test_negative_n_jobs_keeps_to_the_users_limit(four_cores):
    assert [count_threads(n_jobs) for n_jobs in (None, 1, 3, 9, -1, -2, -9)] == [1, 1, 3, 9, 4, 3, 1]
    for api in {library["user_api"] for library in threadpool_info()}:
        with threadpool_limits(2, user_api=api):
            assert [count_threads(-1), count_threads(3)] == [2, 3]
    assert count_threads(-1) == CORES


def test_the_sequential_backend_is_not_remembered(four_cores):
    with joblib.parallel_config(backend="sequential"):
        assert [count_threads(-1), count_threads(-3)] == [1, 1]
    assert [count_threads(-1), count_threads(-3)] == [4, 2]


def test_workers_have_one_library_thread_and_know_how_many_they_are(four_cores):
    before = thread_limits()
    seen = thread_map(lambda _: (set(thread_limits().values()), count_threads(-1)), range(4), n_jobs=-1)
    assert seen == [({1}, CORES)] * 4
    assert thread_limits() == before


def test_a_map_inside_a_map_starts_no_more_threads(four_cores):
    def threads_used(_):
        return set(thread_map(lambda _: threading.get_ident(), range(8), n_jobs=-1)) - {threading.get_ident()}

    assert thread_map(threads_used, range(4), n_jobs=-1) == [set()] * 4


OVERLAP = """
import threading
import numpy, scipy.linalg
from threadpoolctl import ThreadpoolController, threadpool_info
from ecoc_lit.common.threads import thread_map

def limits():
    return [library["num_threads"] for library in threadpool_info()]

first_began, second_began, first_ended = (threading.Event() for _ in range(3))

def first():
    thread_map(lambda _: (first_began.set(), second_began.wait(60)), range(2), n_jobs=2)
    first_ended.set()

before = limits()
threading.Thread(target=first).start()
first_began.wait(60)
thread_map(lambda _: (second_began.set(), first_ended.wait(60)), range(2), n_jobs=2)
assert limits() == before, (before, limits())
print(max(before))
"""


def test_overlapping_calls_restore_the_limits():
    """The first call ends while the second runs. A fresh process, since a limit set here would shield BLAS."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    process = subprocess.run([sys.executable, "-c", OVERLAP], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    if int(process.stdout) == 1:
        pytest.skip("one core, so there was no limit to lose")


def test_a_call_takes_the_pool_once_it_is_free():
    def job(position):
        if position == 1:
            threads.POOL.lock.release()
        return threading.current_thread() is threading.main_thread()

    threads.POOL.lock.acquire()
    assert thread_map(job, range(4), n_jobs=2) == [True, True, False, False]


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_failure_stops_the_map_and_restores_the_limits(four_cores, failure):
    started = []

    def job(position):
        started.append(position)
        if position == 0:
            raise failure
        time.sleep(0.02)

    before = thread_limits()
    with pytest.raises(failure):
        thread_map(job, range(1000), n_jobs=2)
    assert len(started) < 1000
    assert thread_limits() == before
    assert not threads.POOL.lock.locked()


class SlowLearner(LogisticRegression):
    """Slow enough to be worth threads, and notes which threads scored."""

    scorers = set()

    def decision_function(self, X):
        self.scorers.add(threading.get_ident())
        time.sleep(0.01)
        return super().decision_function(X)


def test_overlapping_predictions(four_cores):
    iris = load_dataset("iris")
    with joblib.parallel_config(backend="sequential"):
        model = ECOCClassifier(SlowLearner(), code="ovo", n_jobs=-1).fit(iris.X, iris.y)
        expected = model.predict(iris.X)
    before = thread_limits()
    with ThreadPoolExecutor(3) as callers:
        predictions = list(callers.map(model.predict, [iris.X] * 9))
    np.testing.assert_array_equal(predictions, [expected] * 9)
    assert thread_limits() == before


def test_workers_get_the_callers_configuration():
    iris = load_dataset("iris")
    by_name = make_column_transformer(("passthrough", ["x2", "x3"]))
    learner = make_pipeline(StandardScaler(), by_name, SlowLearner())
    with sklearn.config_context(transform_output="pandas"):
        with joblib.parallel_config(backend="sequential"):
            model = ECOCClassifier(learner, code="ovo", n_jobs=2).fit(iris.X, iris.y)
        SlowLearner.scorers.clear()
        assert model.score(iris.X, iris.y) > 0.9
    assert len(SlowLearner.scorers) > 1
    with np.errstate(divide="raise"):
        assert thread_map(lambda _: np.geterr()["divide"], range(2), n_jobs=2) == ["raise"] * 2


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_a_grid_search_leaves_each_model_one_core(monkeypatch, backend):
    class ThreadCounter(ClassifierMixin, BaseEstimator):  # local, so that it travels to other processes by value
        def fit(self, X, y):
            return self

        def score(self, X, y):
            return count_threads(-1)

    for name in list(os.environ):
        if name.endswith("_NUM_THREADS"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "2")  # keeps the test light on a large machine
    with threadpool_limits(2), joblib.parallel_config(backend=backend):
        search = GridSearchCV(ThreadCounter(), {}, cv=2, n_jobs=-1, refit=False).fit(np.eye(4), [0, 1, 0, 1])
    assert search.best_score_ == 1


USE_THE_PACKAGE = """
import ecoc_lit, ecoc_lit.svm.classifier
print(ecoc_lit.__file__)
print(ecoc_lit.make_code("dense", 6, random_state=0).shape[0], len(ecoc_lit.load_dataset("iris").y))
"""


def test_the_package_works_with_nowhere_to_write(tmp_path):
    """Permissions do not bind root, so a file stands wherever a cache folder would go."""
    package = tmp_path / "ecoc_lit"
    shutil.copytree(Path(ecoc_lit.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for module in list(package.rglob("*.py")):
        (module.parent / "__pycache__").touch()
    home = tmp_path / "home"
    home.touch()
    environment = os.environ | dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(home))
    environment.pop("ECOC_LIT_DATA", None)
    command = [sys.executable, "-c", USE_THE_PACKAGE]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.stdout.splitlines() == [str(package / "__init__.py"), "6 150"], process.stderr


def test_compiled_code_is_cached_where_it_can_be():
    from ecoc_lit.ecoc import random_codes

    functions = [value for value in vars(random_codes).values() if hasattr(value, "py_func")]
    assert functions
    assert all(function.stats.cache_path for function in functions)


def run_a_bar():
    assert list(progress_bar("columns", range(3), verbose=True)) == [0, 1, 2]
    assert thread_map(abs, [-1, -2], n_jobs=2, progress="machines") == [1, 2]


def test_bars_stay_out_of_files_and_pipes(capfd, monkeypatch):
    run_a_bar()
    assert capfd.readouterr() == ("", "")
    monkeypatch.setattr(sys, "stderr", None)  # as under pythonw
    run_a_bar()


def test_bars_show_on_a_terminal(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    run_a_bar()
    assert "\rcolumns:   0%" in terminal.getvalue()
    assert "\rmachines:   0%" in terminal.getvalue()


def test_bars_show_in_jupyter_unless_redirected(monkeypatch):
    class OutStream(io.StringIO):
        """Stands in for the kernel's stream, which is not a terminal either."""

    monkeypatch.setitem(sys.modules, "ipykernel.iostream", types.SimpleNamespace(OutStream=OutStream))
    for stream, shown in [(OutStream(), True), (io.StringIO(), False)]:
        monkeypatch.setattr(sys, "stderr", stream)
        run_a_bar()
        assert ("\rcolumns" in stream.getvalue()) == shown
