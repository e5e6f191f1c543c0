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


def peer_with_a_valid_code(learner, X, y, n_jobs: int) -> OutputCodeClassifier:
    """The peer draws its own matrix, so we try seeds until it draws one that we accept too."""
    n_classes = y.max() + 1
    for seed in range(1000):
        peer = OutputCodeClassifier(GaussianNB(), code_size=1 if n_classes < 5 else 1.5, random_state=seed)
        code = np.where(peer.fit(X, y).code_book_ > 0, 1, -1).astype(np.int8)
        if useful_columns(code).all():
            return peer.set_params(estimator=learner, n_jobs=n_jobs).fit(X, y)
    raise RuntimeError("no seed gave a valid code")


def speed() -> None:
    header("Set", "Learner", "n_jobs", "Fit (OutputCodeClassifier)", "Predict (OutputCodeClassifier)")
    learners = [RidgeClassifier(), LogisticRegression(), GaussianNB(), DecisionTreeClassifier(random_state=0), SVC()]
    for name in ("iris", "satimage", "letter"):
        X, X_test, y, _ = split(name)
        for learner in learners[: 4 if name == "letter" else 5]:
            for n_jobs in (1,) if name == "iris" else (1, 2):
                peer = peer_with_a_valid_code(learner, X, y, n_jobs)
                ours = ECOCClassifier(learner, code=np.where(peer.code_book_ > 0, 1, -1), n_jobs=n_jobs).fit(X, y)
                fits = (seconds(partial(model.fit, X, y), 1, 50) for model in (ours, peer))
                predictions = (seconds(partial(model.predict, X_test), 0.3, 50) for model in (ours, peer))
                row(name, type(learner).__name__, n_jobs, versus(*fits), versus(*predictions))


def codes() -> None:
    header("Code", "Classes", "Bits", "Minimum distance", "Time")
    for name in ("dense", "sparse"):
        for n_classes in (10, 100, 1000):
            summary = summarize_code(make_code(name, n_classes, random_state=0))
            row(
                name,
                n_classes,
                summary.n_bits,
                summary.min_row_distance,
                duration(seconds(partial(make_code, name, n_classes))),
            )


def quality() -> None:
    header("Set", "Accuracy: soft vote, SVC", "Log loss: ECOCClassifier, IncrementalSVC, CalibratedClassifierCV")
    for name in ("satimage", "letter", "pendigits", "segmentation", "optdigits", "shuttle"):
        X, X_test, y, y_test = split(name)
        svc = SVC(C=10, gamma=1 / X.shape[1] / X.var())
        models = [
            ECOCClassifier(svc, calibrate=True, random_state=0),
            IncrementalSVC(C=10),
            CalibratedClassifierCV(svc),
        ]
        calibrated = models if np.bincount(y).min() >= 5 else []  # the peer needs five rows of every class
        losses = [log_loss(y_test, m.fit(X, y).predict_proba(X_test), labels=m.classes_) for m in calibrated]
        accuracies = [model.score(X_test, y_test) for model in (models[0].fit(X, y), svc.fit(X, y))]
        row(name, ", ".join(f"{value:.4f}" for value in accuracies), ", ".join(f"{value:.3f}" for value in losses))


if __name__ == "__main__":
    describe_machine("numpy", "scikit-learn")
    speed()
    codes()
    quality()
