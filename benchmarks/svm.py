"""IncrementalSVC beside scikit-learn and scikit-learn-intelex: python benchmarks/svm.py PART [SET ...]

PART is ovo, dense, updates, small or memory. Needs the `bench` extra.
"""

import os
import subprocess
import sys
from functools import partial

import numpy as np
from harness import describe_machine, duration, header, row, seconds, split, versus
from sklearn.multiclass import OutputCodeClassifier
from sklearn.svm import SVC

from ecoc_lit import IncrementalSVC
from ecoc_lit.ecoc.coding import useful_columns

SETS = ["satimage", "optdigits", "pendigits", "letter", "usps", "mnist"]
C = float(os.environ.get("SVM_C", 10))


def ovo(names: list[str]) -> None:
    from sklearnex.svm import SVC as IntelSVC

    header("Set", "Fit (SVC; intelex)", "Predict (SVC; intelex)", "Accuracy: ours, SVC")
    for name in names:
        X, X_test, y, y_test = split(name)
        models = [IncrementalSVC(C=C).fit(X, y), SVC(C=C), IntelSVC(C=C)]
        fits = [seconds(partial(model.fit, X, y)) for model in models]
        predictions = [seconds(partial(model.predict, X_test)) for model in models]
        row(name, versus(*fits), versus(*predictions), ", ".join(f"{m.score(X_test, y_test):.4f}" for m in models[:2]))


def dense(names: list[str]) -> None:
    header("Set", "Bits", "Fit", "Predict", "Accuracy: ours, theirs")
    for name in names:
        X, X_test, y, y_test = split(name)
        n_classes = y.max() + 1
        n_bits = min(int(np.ceil(10 * np.log2(n_classes))), 2 ** (n_classes - 1) - 1)
        peer = OutputCodeClassifier(SVC(C=C), code_size=(n_bits + 0.5) / n_classes, n_jobs=2, random_state=0)
        peer_fit, peer_predict = seconds(partial(peer.fit, X, y)), seconds(partial(peer.predict, X_test))
        # The peer's matrix is an unchecked draw. We train its useful columns, and scale our time up for the rest.
        code = peer.code_book_.astype(np.int8)
        two_sided, code = np.count_nonzero(np.ptp(code, axis=0)), code[:, useful_columns(code)]
        model = IncrementalSVC(C=C, code=code).fit(X, y)
        fit = seconds(partial(model.fit, X, y)) * two_sided / code.shape[1]
        predict = seconds(partial(model.predict, X_test))
        accuracy = ", ".join(f"{m.score(X_test, y_test):.4f}" for m in (model, peer))
        row(name, n_bits, versus(fit, peer_fit), versus(predict, peer_predict), accuracy)


def _once(model: IncrementalSVC, work, X: np.ndarray, y: np.ndarray) -> float:
    """Median time of `work(model)` on a freshly fitted model, whose caches for updating are empty."""
    return float(
        np.median([seconds(partial(work, model.fit(X, y, sample_ids=range(len(y)))), most=1) for _ in range(3)])
    )


def _update_times(name: str) -> list[str]:
    X, X_new, y, y_new = split(name)
    model, gone = IncrementalSVC(C=C), np.random.default_rng(0).choice(len(y), 200, replace=False).tolist()

    def refit(n_new: int) -> float:
        return seconds(partial(SVC(C=C).fit, np.vstack([X, X_new[:n_new]]), np.append(y, y_new[:n_new])))

    def add_singly(model: IncrementalSVC) -> None:
        for i in range(200):
            model.partial_fit(X_new[i : i + 1], y_new[i : i + 1])

    add = _once(model, add_singly, X, y) / 200
    forget = _once(model, lambda model: [model.forget(i) for i in gone], X, y) / 200
    hundred = _once(model, lambda model: model.partial_fit(X_new[:100], y_new[:100]), X, y)
    third = _once(model, lambda model: model.partial_fit(X_new, y_new), X, y)
    leave_one_out = _once(model, IncrementalSVC.leave_one_out, X[:1000], y[:1000])
    small_refit, base = seconds(partial(SVC(C=C).fit, X[:999], y[:999])), refit(0)
    pairs = [(add, base), (forget, base), (hundred, refit(100)), (third, refit(len(y_new)))]
    return [duration(base), *(versus(*pair) for pair in [*pairs, (leave_one_out, 1000 * small_refit)])]


def updates(names: list[str]) -> None:
    header("Set", "SVC refit", "Add 1", "Forget 1", "Add 100", "Add all the test rows", "Leave-one-out, 1,000 rows")
    for name in names:
        row(name, *_update_times(name))


def _in_new_process(program: str) -> str:
    return subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout.strip()


FIRST_CALL = """
import time; start = time.perf_counter()
from sklearn.datasets import load_iris
from ecoc_lit import IncrementalSVC
X, y = load_iris(return_X_y=True)
IncrementalSVC().fit(X, y, sample_ids=range(150)).forget(70).partial_fit(X[[70]], y[[70]]).predict(X)
print(time.perf_counter() - start)
"""


def small(names: list[str]) -> None:
    header("Set", "Fit (SVC)", "Predict one row (SVC)")
    for name in ["iris", "glass", "vowel", "vehicle", *names]:
        X, X_test, y, _ = split(name)
        models = [IncrementalSVC(C=C).fit(X, y), SVC(C=C)]
        fits = [seconds(partial(model.fit, X, y), most=200) for model in models]
        row(name, versus(*fits), versus(*(seconds(partial(m.predict, X_test[:1]), most=200) for m in models)))
    first = np.median([float(_in_new_process(FIRST_CALL)) for _ in range(5)])
    print(f"\nImport, fit, forget, partial_fit and predict in a new process: {duration(first)}")


MEMORY = """
import re, time
from pathlib import Path
from sklearn.preprocessing import minmax_scale
from ecoc_lit import IncrementalSVC, load_dataset
data = load_dataset({name!r})
X, y = data.X[:60_000].reshape(-1, data.X[0].size), data.y[:60_000]
X = X / 255 if X.dtype == "uint8" else minmax_scale(X)
start = time.perf_counter()
IncrementalSVC(C={C}).fit(X, y)
peak = int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9
print(f"{{len(y):,}} | {{time.perf_counter() - start:.1f}} s | {{peak:.2f}} GB")
"""


def memory(_: list[str]) -> None:
    header("Set", "Rows", "Fit", "Peak memory of the process (Linux)")
    for name in ("shuttle_full", "mnist"):
        row(name, _in_new_process(MEMORY.format(name=name, C=C)))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (ovo, dense, updates, small, memory)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    describe_machine("numpy", "numba", "scikit-learn", "scikit-learn-intelex")
    parts[sys.argv[1]](sys.argv[2:] or SETS)
