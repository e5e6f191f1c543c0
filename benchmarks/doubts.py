"""What an IncrementalSVC gets from leave-one-out, beside its peers: python benchmarks/doubts.py PART [SET ...]

PART is edits, calibration, labels, label_speed, novelty, sets or influence. Needs the `bench` extra.
Banking77's embeddings and the peers' cross-validated probabilities are kept in the data cache.
"""

import copy
import math
import sys
from functools import partial
from typing import Any

import numpy as np
from harness import describe_machine, duration, header, row, seconds, versus
from joblib import Memory
from sentences import embed
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, log_loss, pairwise_distances, roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import MinMaxScaler
from sklearn.svm import SVC

from ecoc_lit import IncrementalSVC, influential_rows, label_issues, load_dataset, novelty_scores, prediction_sets
from ecoc_lit.common.datasets import OPENML_IDS, cache_folder
from ecoc_lit.ecoc.probabilities import fit_temperature, softmax

UCI = sorted([*OPENML_IDS, "iris", "wine"])
LARGE = ["optdigits", "pendigits", "satimage", "segmentation", "letter", "banking77"]
CODES = ["ovo", "ova"]
FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)
LEAST_CLASS_ROWS = 10  # a smaller class would be missing from some of the peers' folds
FLIPPED_SHARE = 0.1
N_EDITS = 40
N_HELD_OUT_INTENTS = 15


def table(name: str) -> tuple[Any, np.ndarray]:
    """Rows and labels, without the smallest classes. `banking77` is embedded, and `tfidf` is the same texts."""
    data = load_dataset("banking77" if name == "tfidf" else name)
    if name == "tfidf":
        return TfidfVectorizer().fit_transform(data.X), data.y
    if name == "banking77":
        return embed(data.X.tolist()).astype(np.float64), data.y
    kept = np.bincount(data.y)[data.y] >= LEAST_CLASS_ROWS
    _, y = np.unique(data.y[kept], return_inverse=True)
    return MinMaxScaler().fit_transform(np.nan_to_num(data.X[kept].astype(np.float64))), y


def random_split(name: str, n_train: int, n_test: int, seed: int = 0) -> tuple[Any, Any, np.ndarray, np.ndarray]:
    """`X, X_test, y, y_test`, of at most these sizes, and with at least a quarter of the rows left for testing."""
    X, y = table(name)
    shuffled = np.random.default_rng(seed).permutation(len(y))
    train, rest = np.split(shuffled, [min(n_train, 3 * len(y) // 4)])
    test = rest[np.isin(y[rest], y[train])][:n_test]
    return X[train], X[test], y[train], y[test]


def edits(names: list[str]) -> None:
    header("Set", "Rows", "Code", "SVC refit", "First predict_proba", "An edit and predict_proba: p50", "p99")
    for name in names or ["letter", "banking77", "tfidf"]:
        X, X_new, y, y_new = random_split(name, 15_000, N_EDITS)
        refit = seconds(partial(SVC(C=10).fit, X, y))
        IncrementalSVC().fit(X[:300], y[:300], sample_ids=range(300)).forget(range(3)).predict_proba(X_new)  # compiles

        def edit_and_ask(model: IncrementalSVC, i: int, X_new: Any = X_new, y_new: np.ndarray = y_new) -> None:
            edited = model.forget(i) if i % 2 else model.partial_fit(X_new[[i]], y_new[[i]])
            edited.predict_proba(X_new[:1])

        for code in CODES:
            model = IncrementalSVC(C=10, code=code).fit(X, y, sample_ids=range(len(y)))
            first = seconds(partial(model.predict_proba, X_new[:1]), most=1)
            times = [seconds(partial(edit_and_ask, model, i), most=1) for i in range(N_EDITS)]
            median, worst = np.percentile(times, [50, 99])
            row(name, len(y), code, duration(refit), duration(first), versus(median, refit), versus(worst, refit))


def _calibration_error(probabilities: np.ndarray, y: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, in ten groups of equal size."""
    confidence = probabilities.max(axis=1)
    excess = confidence - (probabilities.argmax(axis=1) == y)
    return sum(abs(excess[group].sum()) for group in np.array_split(confidence.argsort(), 10)) / len(y)


def calibration(names: list[str]) -> None:
    header("Set", "Code", "Log loss: ours, a five-fold temperature", "Calibration error: the same")
    for name in names or LARGE:
        X, X_test, y, y_test = random_split(name, 2000, 3000)
        for code in CODES:
            model = IncrementalSVC(C=10, code=code).fit(X, y)
            held_out = cross_val_predict(model, X, y, cv=FOLDS, method="decision_function")
            by_folds = softmax(model.decision_function(X_test), fit_temperature(held_out, y))
            both = [model.predict_proba(X_test), by_folds]
            losses = ", ".join(f"{log_loss(y_test, each, labels=model.classes_):.4f}" for each in both)
            row(name, code, losses, ", ".join(f"{_calibration_error(each, y_test):.4f}" for each in both))


def _flipped(X: np.ndarray, y: np.ndarray, to_similar: bool, rng: np.random.Generator) -> np.ndarray:
    """With some labels moved to any other class, or to the class with the nearest mean."""
    n_classes = y.max() + 1
    distances = pairwise_distances([X[y == label].mean(axis=0) for label in range(n_classes)])
    np.fill_diagonal(distances, np.inf)
    wrong = distances.argmin(axis=1)[y] if to_similar else (y + rng.integers(1, n_classes, len(y))) % n_classes
    return np.where(rng.permutation(len(y)) < FLIPPED_SHARE * len(y), wrong, y)


@Memory(cache_folder() / "peers", verbose=0).cache
def _peers_probabilities(X: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    svc = CalibratedClassifierCV(SVC(), ensemble=False)
    peers = [LogisticRegression(max_iter=1000), RandomForestClassifier(random_state=0), svc]
    return [cross_val_predict(peer, X, y, cv=FOLDS, method="predict_proba") for peer in peers]


def _average_precisions(X: np.ndarray, y: np.ndarray, given: np.ndarray) -> list[float]:
    """Ours under each code, and then cleanlab's over each peer by its default score and by its normalised margin."""
    from cleanlab.rank import get_label_quality_scores

    doubts = [label_issues(IncrementalSVC(code=code).fit(X, given)).score.sort_index() for code in CODES]
    for method in ("self_confidence", "normalized_margin"):
        doubts += [-get_label_quality_scores(given, each, method=method) for each in _peers_probabilities(X, given)]
    return [average_precision_score(given != y, doubt) for doubt in doubts]


def labels(names: list[str]) -> None:
    header("Set", "Flips", "Ours: ovo, ova", "cleanlab: logistic, forest, SVC", "Its best by margin", "Our lead")
    for name in names or [*UCI, "banking77"]:
        X, y = table(name)
        rng = np.random.default_rng(0)
        sample = rng.permutation(len(y))[: 2500 if name == "banking77" else 1000]
        sample = sample[np.bincount(y[sample])[y[sample]] >= LEAST_CLASS_ROWS]
        X = X[sample]
        _, y = np.unique(y[sample], return_inverse=True)
        n_draws = math.ceil(800 / len(y))  # so that at least 80 flips are judged
        for flips in ("random", "similar"):
            draws = [_average_precisions(X, y, _flipped(X, y, flips == "similar", rng)) for _ in range(n_draws)]
            ours, by_default, by_margin = np.split(np.mean(draws, axis=0), [2, 5])
            cells = [", ".join(f"{value:.3f}" for value in values) for values in (ours, by_default, [by_margin.max()])]
            row(name, flips, *cells, f"{ours[0] - by_default.max():+.3f}")


def label_speed(names: list[str]) -> None:
    """The peer is five plain fits and their scores. The probabilities that cleanlab needs cost several times more."""
    header("Set", "Rows", "Code", "label_issues (five-fold SVC)", "With the fit")
    for name in names or ["banking77"]:
        X, _, y, _ = random_split(name, 10_000, 0)
        given = _flipped(X, y, to_similar=False, rng=np.random.default_rng(0))
        peer = seconds(partial(cross_val_predict, SVC(), X, given, cv=FOLDS, method="decision_function"))
        label_issues(IncrementalSVC().fit(X[:300], given[:300]))  # compiles
        for code in CODES:
            model = IncrementalSVC(code=code)
            fit = seconds(partial(model.fit, X, given), most=1)
            ours = seconds(partial(label_issues, model), most=1)
            row(name, len(y), code, versus(ours, peer), versus(fit + ours, peer))


def novelty(names: list[str]) -> None:
    header("Set", "Draw of intents", "AUROC: ovo, ova", "Nearest neighbour", "Logistic regression: C=1, C=100")
    is_test = load_dataset("banking77").is_test
    for name in names or ["banking77"]:
        X, y = table(name)
        for seed in (100, 101, 102):
            is_stranger = np.isin(y, np.random.default_rng(seed).choice(77, N_HELD_OUT_INTENTS, replace=False))
            train = ~is_test & ~is_stranger
            models = [IncrementalSVC(code=code).fit(X[train], y[train]) for code in CODES]
            logistic = [LogisticRegression(C=C, max_iter=1000).fit(X[train], y[train]) for C in (1, 100)]
            groups = [
                [novelty_scores(model, X[is_test]) for model in models],
                [pairwise_distances(X[is_test], X[train]).min(axis=1)],
                [-model.predict_proba(X[is_test]).max(axis=1) for model in logistic],
            ]
            auroc = partial(roc_auc_score, is_stranger[is_test])
            row(name, seed, *(", ".join(f"{auroc(scores):.3f}" for scores in group) for group in groups))


def sets(names: list[str]) -> None:
    requests = [0.8, 0.9, 0.95, 0.99]
    header("Set", "Rows", "Code", *(f"Coverage (classes in a set) at {request}" for request in requests))
    for name in names or LARGE:
        splits = [random_split(name, 3000, 3000, seed) for seed in range(3)]
        for code in CODES:
            results = []
            for X, X_test, y, y_test in splits:
                model = IncrementalSVC(code=code).fit(X, y)
                is_true_class = model.classes_ == y_test[:, None]
                all_sets = [prediction_sets(model, X_test, request) for request in requests]
                results.append([(each[is_true_class].mean(), each.sum(axis=1).mean()) for each in all_sets])
            row(name, len(y), code, *(f"{covered:.3f} ({size:.2f})" for covered, size in np.mean(results, axis=0)))


def _lead_lost(model: IncrementalSVC, example: Any, sample_ids: Any) -> float:
    """How far forgetting these rows lowers the winner's mean margin in the columns that oppose it to the runner-up."""
    runner_up, winner = model.code_[model.class_scores(example)[0].argsort()[-2:]]
    without = copy.copy(model).forget(sample_ids)
    falls = winner * (model.column_scores(example) - without.column_scores(example))[0]
    return falls[winner * runner_up < 0].mean()


def influence(names: list[str]) -> None:
    header("Set", "Code", "First row: estimated, real fall", "Correlation", "Fall without five: ours, the nearest")
    for name in names or ["optdigits", "letter", "banking77"]:
        X, X_test, y, _ = random_split(name, 2000, 30)
        for code in CODES:
            gamma = IncrementalSVC(code=code).fit(X, y).gamma_  # fixed, so that only the machines change
            model = IncrementalSVC(code=code, gamma=gamma).fit(X, y, sample_ids=range(len(y)))
            results = []
            for index, rows in influential_rows(model, X_test).groupby("example"):
                example = X_test[[index]]
                by_distance = pairwise_distances(example, X)[0].argsort()
                nearest = by_distance[y[by_distance] == model.predict(example)][:5]  # of the predicted class
                falls = [_lead_lost(model, example, ids) for ids in (rows.sample_id[:1], rows.sample_id, nearest)]
                results.append([rows.influence.iloc[0], *falls])
            estimated, real, of_five, of_nearest = np.transpose(results)
            first = f"{estimated.mean():.3f}, {real.mean():.3f}"
            five = f"{of_five.mean():.3f}, {of_nearest.mean():.3f}"
            row(name, code, first, f"{np.corrcoef(estimated, real)[0, 1]:.3f}", five)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (edits, calibration, labels, label_speed, novelty, sets, influence)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    describe_machine("numpy", "numba", "scikit-learn")
    parts[sys.argv[1]](sys.argv[2:])
