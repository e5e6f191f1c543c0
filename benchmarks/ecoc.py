"""Chapter 1 beside scikit-learn: python benchmarks/ecoc.py"""

from functools import partial

import numpy as np
from harness import describe_machine, duration, header, row, seconds, split, versus
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import log_loss
from sklearn.multiclass import OutputCodeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from ecoc_lit import ECOCClassifier, IncrementalSVC, make_code, summarize_code
from ecoc_lit.ecoc.coding import useful_columns


def code_of(peer: OutputCodeClassifier) -> np.ndarray:
    """The peer's matrix, as signs."""
    return np.where(peer.code_book_ > 0, 1, -1).astype(np.int8)


def peer_with_a_valid_code(learner, X, y, n_jobs: int) -> OutputCodeClassifier:
    """The peer draws its own matrix, so we try seeds until it draws one that we accept too."""
    n_classes = y.max() + 1
    bits_per_class = 1 if n_classes < 5 else 1.5  # a few classes have only a few different splits
    for seed in range(1000):
        peer = OutputCodeClassifier(GaussianNB(), code_size=bits_per_class, random_state=seed).fit(X, y)
        if useful_columns(code_of(peer)).all():
            return peer.set_params(estimator=learner, n_jobs=n_jobs).fit(X, y)
    raise RuntimeError("no seed gave a valid code")


def compare_speed(name: str, learner, n_jobs: int, X, X_test, y) -> None:
    peer = peer_with_a_valid_code(learner, X, y, n_jobs)
    ours = ECOCClassifier(learner, code=code_of(peer), n_jobs=n_jobs).fit(X, y)
    our_fit = seconds(partial(ours.fit, X, y), 1, 50)
    peer_fit = seconds(partial(peer.fit, X, y), 1, 50)
    our_predict = seconds(partial(ours.predict, X_test), 0.3, 50)
    peer_predict = seconds(partial(peer.predict, X_test), 0.3, 50)
    row(name, type(learner).__name__, n_jobs, versus(our_fit, peer_fit), versus(our_predict, peer_predict))


def speed() -> None:
    header("Set", "Learner", "n_jobs", "Fit (OutputCodeClassifier)", "Predict (OutputCodeClassifier)")
    quick_learners = [RidgeClassifier(), LogisticRegression(), GaussianNB(), DecisionTreeClassifier(random_state=0)]
    all_learners = [*quick_learners, SVC()]
    for name, learners, job_counts in [
        ("iris", all_learners, [1]),
        ("satimage", all_learners, [1, 2]),
        ("letter", quick_learners, [1, 2]),
    ]:
        X, X_test, y, _ = split(name)
        for learner in learners:
            for n_jobs in job_counts:
                compare_speed(name, learner, n_jobs, X, X_test, y)


def codes() -> None:
    header("Code", "Classes", "Bits", "Minimum distance", "Time")
    for name in ("dense", "sparse"):
        for n_classes in (10, 100, 1000):
            summary = summarize_code(make_code(name, n_classes, random_state=0))
            time = seconds(partial(make_code, name, n_classes))
            row(name, n_classes, summary.n_bits, summary.min_row_distance, duration(time))


def quality() -> None:
    header("Set", "Accuracy: soft vote, SVC", "Log loss: ECOCClassifier, IncrementalSVC, CalibratedClassifierCV")
    for name in ("satimage", "letter", "pendigits", "segmentation", "optdigits", "shuttle"):
        X, X_test, y, y_test = split(name)
        gamma = 1 / X.shape[1] / X.var()  # "scale" would give each column its own
        svc = SVC(C=10, gamma=gamma).fit(X, y)
        ours = ECOCClassifier(svc, calibrate=True, random_state=0).fit(X, y)
        accuracies = [f"{model.score(X_test, y_test):.4f}" for model in (ours, svc)]
        losses = []
        if np.bincount(y).min() >= 5:  # the peer needs five examples of every class
            for model in (ours, IncrementalSVC(C=10).fit(X, y), CalibratedClassifierCV(svc).fit(X, y)):
                loss = log_loss(y_test, model.predict_proba(X_test), labels=model.classes_)
                losses.append(f"{loss:.3f}")
        row(name, ", ".join(accuracies), ", ".join(losses))


if __name__ == "__main__":
    describe_machine("numpy", "scikit-learn")
    speed()
    codes()
    quality()
