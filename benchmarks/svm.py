"""IncrementalSVC beside scikit-learn and scikit-learn-intelex: python benchmarks/svm.py PART [SET ...]

PART is ovo, dense, updates, stream, small or memory. Needs the `bench` extra.
"""

import math
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
from harness import describe_machine, duration, header, row, seconds, split, versus
from sklearn.multiclass import OutputCodeClassifier
from sklearn.svm import SVC

from ecoc_lit import IncrementalSVC
from ecoc_lit.ecoc.coding import useful_columns

SETS = ["satimage", "optdigits", "pendigits", "letter", "usps", "mnist"]
C = float(os.environ.get("SVM_C", 10))
N_SINGLE_UPDATES = 200  # one is too quick to time, and rows differ widely in cost
N_LEAVE_ONE_OUT = 1000  # rows
N_STREAMED = 1000  # rows; gamma moves most while a model is small


def _accuracies(models: list, X: np.ndarray, y: np.ndarray) -> str:
    return ", ".join(f"{model.score(X, y):.4f}" for model in models)


def ovo(names: list[str]) -> None:
    from sklearnex.svm import SVC as IntelSVC

    header("Set", "Fit (SVC; intelex)", "Predict (SVC; intelex)", "Accuracy: ours, SVC")
    for name in names:
        X, X_test, y, y_test = split(name)
        ours = IncrementalSVC(C=C).fit(X, y)  # compiles, before the clock starts
        libsvm = SVC(C=C)
        models = [ours, libsvm, IntelSVC(C=C)]
        fits = [seconds(partial(model.fit, X, y)) for model in models]
        predictions = [seconds(partial(model.predict, X_test)) for model in models]
        row(name, versus(*fits), versus(*predictions), _accuracies([ours, libsvm], X_test, y_test))


def dense(names: list[str]) -> None:
    header("Set", "Bits", "Fit", "Predict", "Accuracy: ours, theirs")
    for name in names:
        X, X_test, y, y_test = split(name)
        n_classes = y.max() + 1
        usual_bits = math.ceil(10 * np.log2(n_classes))
        distinct_columns = 2 ** (n_classes - 1) - 1
        n_bits = min(usual_bits, distinct_columns)
        code_size = (n_bits + 0.5) / n_classes  # the peer multiplies by n_classes and rounds down
        peer = OutputCodeClassifier(SVC(C=C), code_size=code_size, n_jobs=2, random_state=0)
        peer_fit = seconds(partial(peer.fit, X, y))
        peer_predict = seconds(partial(peer.predict, X_test))

        # The peer's matrix is an unchecked draw. We train its useful columns, and scale our time up for the rest.
        peer_code = peer.code_book_.astype(np.int8)
        n_two_sided = np.count_nonzero(np.ptp(peer_code, axis=0))
        code = peer_code[:, useful_columns(peer_code)]
        ours = IncrementalSVC(C=C, code=code).fit(X, y)
        fit = seconds(partial(ours.fit, X, y)) * n_two_sided / code.shape[1]
        predict = seconds(partial(ours.predict, X_test))
        accuracies = _accuracies([ours, peer], X_test, y_test)
        row(name, n_bits, versus(fit, peer_fit), versus(predict, peer_predict), accuracies)


def _after_fresh_fit(work: Callable[[IncrementalSVC], object], X: np.ndarray, y: np.ndarray) -> float:
    """Median time of `work(model)` on a freshly fitted model, whose caches for updating are empty."""
    model = IncrementalSVC(C=C)
    times = []
    for _ in range(3):
        model.fit(X, y, sample_ids=range(len(y)))
        times.append(seconds(partial(work, model), most=1))
    return float(np.median(times))


def _update_times(name: str) -> list[str]:
    X, X_new, y, y_new = split(name)
    to_forget = np.random.default_rng(0).choice(len(y), N_SINGLE_UPDATES, replace=False).tolist()

    def refit(n_new: int) -> float:
        X_all = np.vstack([X, X_new[:n_new]])
        y_all = np.append(y, y_new[:n_new])
        return seconds(partial(SVC(C=C).fit, X_all, y_all))

    def add_singly(model: IncrementalSVC) -> None:
        for i in range(N_SINGLE_UPDATES):
            model.partial_fit(X_new[i : i + 1], y_new[i : i + 1])

    def forget_singly(model: IncrementalSVC) -> None:
        for sample_id in to_forget:
            model.forget(sample_id)

    add_one = _after_fresh_fit(add_singly, X, y) / N_SINGLE_UPDATES
    forget_one = _after_fresh_fit(forget_singly, X, y) / N_SINGLE_UPDATES
    add_hundred = _after_fresh_fit(lambda model: model.partial_fit(X_new[:100], y_new[:100]), X, y)
    add_all = _after_fresh_fit(lambda model: model.partial_fit(X_new, y_new), X, y)

    X_few = X[:N_LEAVE_ONE_OUT]
    y_few = y[:N_LEAVE_ONE_OUT]
    leave_one_out = _after_fresh_fit(IncrementalSVC.leave_one_out, X_few, y_few)
    refit_without_one = seconds(partial(SVC(C=C).fit, X_few[:-1], y_few[:-1]))
    plain_refit = refit(0)
    return [
        duration(plain_refit),
        versus(add_one, plain_refit),
        versus(forget_one, plain_refit),
        versus(add_hundred, refit(100)),
        versus(add_all, refit(len(y_new))),
        versus(leave_one_out, N_LEAVE_ONE_OUT * refit_without_one),
    ]


def updates(names: list[str]) -> None:
    header("Set", "SVC refit", "Add 1", "Forget 1", "Add 100", "Add all the test rows", "Leave-one-out, 1,000 rows")
    for name in names:
        row(name, *_update_times(name))


def stream(names: list[str]) -> None:
    header("Set", "Mean (SVC's fit of them all)", "Median", "99th percentile", "Changes of gamma")
    for name in names:
        X, _, y, _ = split(name)
        X = X[:N_STREAMED]
        y = y[:N_STREAMED]
        IncrementalSVC(C=C).fit(X, y, sample_ids=range(len(y))).forget(range(3))  # compiles
        model = IncrementalSVC(C=C)
        times = []
        gammas = []
        for i in range(len(y)):
            times.append(seconds(partial(model.partial_fit, X[i : i + 1], y[i : i + 1]), most=1))
            gammas.append(model.gamma_)
        refit = seconds(partial(SVC(C=C).fit, X, y))
        median, slow = np.percentile(times, [50, 99])
        n_changes = np.count_nonzero(np.diff(gammas))
        row(name, versus(float(np.mean(times)), refit), duration(median), duration(slow), n_changes)


def _in_new_process(program: str) -> str:
    finished = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True)
    return finished.stdout.strip()


FIRST_CALL = """
import time
start = time.perf_counter()
from sklearn.datasets import load_iris
from ecoc_lit import IncrementalSVC
X, y = load_iris(return_X_y=True)
model = IncrementalSVC().fit(X, y, sample_ids=range(150))
model.forget(70)
model.partial_fit(X[[70]], y[[70]])
model.predict(X)
print(time.perf_counter() - start)
"""


def small(names: list[str]) -> None:
    header("Set", "Fit (SVC)", "Predict one row (SVC)")
    for name in ["iris", "glass", "vowel", "vehicle", *names]:
        X, X_test, y, _ = split(name)
        models = [IncrementalSVC(C=C).fit(X, y), SVC(C=C)]
        fits = [seconds(partial(model.fit, X, y), most=200) for model in models]
        predictions = [seconds(partial(model.predict, X_test[:1]), most=200) for model in models]
        row(name, versus(*fits), versus(*predictions))
    first = np.median([float(_in_new_process(FIRST_CALL)) for _ in range(5)])
    print(f"\nImport, fit, forget, partial_fit and predict in a new process: {duration(first)}")


MEMORY = """
import re, time
from pathlib import Path
from sklearn.preprocessing import minmax_scale
from ecoc_lit import IncrementalSVC, load_dataset
data = load_dataset({name!r})
X = data.X[:60_000].reshape(-1, data.X[0].size)
y = data.y[:60_000]
X = X / 255 if X.dtype == "uint8" else minmax_scale(X)
start = time.perf_counter()
IncrementalSVC(C={C}).fit(X, y)
elapsed = time.perf_counter() - start
status = Path("/proc/self/status").read_text()
peak_kib = int(re.search(r"VmHWM:\\s*(\\d+)", status)[1])
print(f"{{len(y):,}} | {{elapsed:.1f}} s | {{peak_kib * 1024 / 1e9:.2f}} GB")
"""


def memory(_: list[str]) -> None:
    header("Set", "Rows", "Fit", "Peak memory of the process (Linux)")
    for name in ("shuttle_full", "mnist"):
        row(name, _in_new_process(MEMORY.format(name=name, C=C)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (ovo, dense, updates, stream, small, memory)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    describe_machine("numpy", "numba", "scikit-learn", "scikit-learn-intelex")
    run_part = parts[sys.argv[1]]
    run_part(sys.argv[2:] or SETS)
