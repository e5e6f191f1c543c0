"""DeepECOCClassifier with its default settings: python benchmarks/deep.py PART [SET ...]

PART is uci (ten folds of 16 sets), images (five seeds) or speed. Name some sets to run only those.
"""

import sys
import warnings
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
from harness import describe_machine, duration, header, row, seconds
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import BaseCrossValidator, GroupKFold, StratifiedKFold, cross_val_score, train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC

from ecoc_lit import DeepECOCClassifier, load_dataset

SMALL = "dermatology iris ecoli wine glass thyroid vowel balance yeast vehicle".split()
LARGE = "satimage letter pendigits segmentation optdigits shuttle".split()


def accuracies(models: Iterable[BaseEstimator], name: str, folds: BaseCrossValidator) -> list[float]:
    """Each model's cross-validated accuracy on one set."""
    data = load_dataset(name)
    groups = data.groups if isinstance(folds, GroupKFold) else None
    splits = list(folds.split(data.X, data.y, groups))
    means = []
    for model in models:
        pipeline = make_pipeline(SimpleImputer(), MinMaxScaler(), model)
        means.append(cross_val_score(pipeline, data.X, data.y, cv=splits, n_jobs=-1).mean())
    return means


def uci(names: list[str]) -> None:
    models = {
        "DeepECOC": DeepECOCClassifier(random_state=0),
        "SVC(C=10)": SVC(C=10),
        "Random forest": RandomForestClassifier(random_state=0),
    }
    header("Set", *models)
    table = []
    for name in names or SMALL + LARGE:
        scores = accuracies(models.values(), name, StratifiedKFold(10, shuffle=True, random_state=0))
        table.append(scores)
        row(name, *(f"{score:.3f}" for score in scores))
    means = np.mean(table, axis=0)
    row("**mean**", *(f"**{mean:.4f}**" for mean in means))
    by_speaker = accuracies(models.values(), "vowel", GroupKFold(5))
    row("vowel, folds by speaker", *(f"{score:.3f}" for score in by_speaker))


def standard_split(name: str) -> list[np.ndarray]:
    """`X, X_test, y, y_test`: an image set's own split, or a quarter of a table held out."""
    data = load_dataset(name)
    if "is_test" not in data:
        return train_test_split(data.X, data.y, stratify=data.y, random_state=0)
    X = data.X.reshape(len(data.X), -1) / 255
    return [X[~data.is_test], X[data.is_test], data.y[~data.is_test], data.y[data.is_test]]


def images(names: list[str]) -> None:
    header("Set", "Mean", "Each seed")
    for name in names or ("usps", "mnist"):
        X, X_test, y, y_test = standard_split(name)
        scores = []
        for seed in range(5):
            model = DeepECOCClassifier(random_state=seed).fit(X, y)
            scores.append(model.score(X_test, y_test))
        row(name, f"{np.mean(scores):.4f}", ", ".join(f"{score:.4f}" for score in scores))


class Trial(NamedTuple):
    accuracy: float
    fit_seconds: float

    def __str__(self) -> str:
        return f"{self.accuracy:.4f} in {duration(self.fit_seconds)}"


def measure(model: BaseEstimator, split: list[np.ndarray]) -> Trial:
    X, X_test, y, y_test = split
    fit_seconds = seconds(partial(model.fit, X, y), budget=3, most=3)
    return Trial(model.score(X_test, y_test), fit_seconds)


def shortest_fit(target: float, split: list[np.ndarray]) -> str:
    """The first fit of 1, 2, 4... epochs that reaches the target accuracy."""
    for epochs in (1, 2, 4, 8, 16, 32, 64):
        trial = measure(DeepECOCClassifier(epochs=epochs, random_state=0), split)
        if trial.accuracy >= target:
            return str(trial)
    return f"none up to {epochs} epochs"


def speed(names: list[str]) -> None:
    """The accuracy and time of an MLP of the same widths, of our default fit, and of our shortest to match the MLP."""
    X, _, y, _ = standard_split("wine")
    DeepECOCClassifier(epochs=1).fit(X, y)  # loads the libraries
    header("Set", "MLPClassifier", "Default fit", "Shortest fit that matches it")
    for name in names or ("iris", "letter", "pendigits", "usps", "mnist"):
        split = standard_split(name)
        ours = DeepECOCClassifier(random_state=0)
        default = measure(ours, split)
        widths = [code.shape[1] for code in ours.codes_]
        mlp = make_pipeline(StandardScaler(), MLPClassifier(widths, random_state=0))
        peer = measure(mlp, split)
        row(name, str(peer), str(default), shortest_fit(peer.accuracy, split))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (uci, images, speed)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    warnings.simplefilter("ignore", UserWarning)  # tiny classes in the folds, and the peer's iteration limit
    describe_machine("torch", "scikit-learn")
    parts[sys.argv[1]](sys.argv[2:])
