"""DeepECOCClassifier with its default settings: python benchmarks/deep.py PART [SET ...]

PART is uci (ten folds of 16 sets), images (five seeds) or speed. Name some sets to run only those.
"""

import sys
import warnings
from functools import partial

import numpy as np
from harness import describe_machine, duration, header, row, seconds
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GroupKFold, StratifiedKFold, cross_val_score, train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC

from ecoc_lit import DeepECOCClassifier, load_dataset

SMALL = "dermatology iris ecoli wine glass thyroid vowel balance yeast vehicle".split()
LARGE = "satimage letter pendigits segmentation optdigits shuttle".split()


def uci(names: list[str]) -> None:
    models = {
        "DeepECOC": DeepECOCClassifier(random_state=0),
        "SVC(C=10)": SVC(C=10),
        "Random forest": RandomForestClassifier(random_state=0),
    }

    def accuracies(name: str, folds) -> list[float]:
        data = load_dataset(name)
        splits = list(
            folds.split(data.X, data.y, data.groups) if isinstance(folds, GroupKFold) else folds.split(data.X, data.y)
        )
        pipelines = (make_pipeline(SimpleImputer(), MinMaxScaler(), model) for model in models.values())
        return [cross_val_score(pipeline, data.X, data.y, cv=splits, n_jobs=-1).mean() for pipeline in pipelines]

    header("Set", *models)
    table = []
    for name in names or SMALL + LARGE:
        table.append(accuracies(name, StratifiedKFold(10, shuffle=True, random_state=0)))
        row(name, *(f"{value:.3f}" for value in table[-1]))
    row("**mean**", *(f"**{value:.4f}**" for value in np.mean(table, axis=0)))
    row("vowel, folds by speaker", *(f"{value:.3f}" for value in accuracies("vowel", GroupKFold(5))))


def standard_split(name: str) -> list[np.ndarray]:
    data = load_dataset(name)
    if "is_test" not in data:
        return train_test_split(data.X, data.y, stratify=data.y, random_state=0)
    X = data.X.reshape(len(data.X), -1) / 255
    return [X[~data.is_test], X[data.is_test], data.y[~data.is_test], data.y[data.is_test]]


def images(names: list[str]) -> None:
    header("Set", "Mean", "Each seed")
    for name in names or ("usps", "mnist"):
        X, X_test, y, y_test = standard_split(name)
        scores = [DeepECOCClassifier(random_state=seed).fit(X, y).score(X_test, y_test) for seed in range(5)]
        row(name, f"{np.mean(scores):.4f}", ", ".join(f"{score:.4f}" for score in scores))


def speed(names: list[str]) -> None:
    """The peer's accuracy and time, our default fit's, and those of the first of 1, 2, 4... epochs to match it."""
    DeepECOCClassifier(epochs=1).fit(*standard_split("wine")[::2])  # loads the libraries
    header("Set", "MLPClassifier", "Default fit", "Shortest fit that matches it")
    for name in names or ("iris", "letter", "pendigits", "usps", "mnist"):
        X, X_test, y, y_test = standard_split(name)

        def measure(model, X=X, y=y, X_test=X_test, y_test=y_test) -> tuple[float, float]:
            spent = seconds(partial(model.fit, X, y), budget=3, most=3)
            return model.score(X_test, y_test), spent

        default = measure(ours := DeepECOCClassifier(random_state=0))
        widths = [code.shape[1] for code in ours.codes_]
        peer = measure(make_pipeline(StandardScaler(), MLPClassifier(widths, random_state=0)))
        trials = (measure(DeepECOCClassifier(epochs=2**power, random_state=0)) for power in range(7))
        shortest = next((trial for trial in trials if trial[0] >= peer[0]), None)
        row(
            name,
            *(f"{t[0]:.4f} in {duration(t[1])}" if t else "none up to 64 epochs" for t in (peer, default, shortest)),
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (uci, images, speed)}
    if len(sys.argv) < 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    warnings.simplefilter("ignore", UserWarning)  # tiny classes in the folds, and the peer's iteration limit
    describe_machine("torch", "scikit-learn")
    parts[sys.argv[1]](sys.argv[2:])
