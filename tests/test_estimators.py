"""What the three classifiers share: scikit-learn's contract, and input as people really have it."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

from ecoc_lit import DeepECOCClassifier, ECOCClassifier, IncrementalSVC, load_dataset

IRIS = load_dataset("iris")
QUICK_DEEP = DeepECOCClassifier(width=8, n_layers=2, epochs=5, random_state=0)
MODELS = [ECOCClassifier(LogisticRegression(), calibrate=True, random_state=0), IncrementalSVC(), QUICK_DEEP]
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)


def learners_own_failures(model):
    if isinstance(getattr(model, "estimator", None), SGDClassifier):
        return {f"check_sample_weight_equivalence_on_{kind}_data": "SGD fails it alone" for kind in ("dense", "sparse")}
    return {}


@parametrize_with_checks(
    [
        ECOCClassifier(LogisticRegression()),
        ECOCClassifier(LogisticRegression(), code="dense", decoder="llw", calibrate=True),
        ECOCClassifier(DecisionTreeClassifier(), code="sparse"),
        ECOCClassifier(GaussianNB(), code="ova"),
        ECOCClassifier(KNeighborsClassifier(1), code="decoc"),
        ECOCClassifier(SGDClassifier()),
        IncrementalSVC(tol=1e-10),
        IncrementalSVC(tol=1e-10, kernel="linear", code="ova"),
        QUICK_DEEP,
    ],
    expected_failed_checks=learners_own_failures,
)
@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@each_model
def test_column_names_are_checked(model):
    check_dataframe_column_names_consistency(type(model).__name__, model)


@each_model
def test_model_selection_tools(model):
    X, y = IRIS.X, IRIS.class_names[IRIS.y]
    assert cross_val_score(model, X, y, scoring="roc_auc_ovr", cv=3).min() > 0.95
    assert CalibratedClassifierCV(model, cv=3).fit(X, y).score(X, y) > 0.9
    pipeline = make_pipeline(StandardScaler(), model)
    search = GridSearchCV(pipeline, {f"{pipeline.steps[-1][0]}__code": ["ovo", "ova"]}, cv=3).fit(X, y)
    probabilities = search.predict_proba(X)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-6)
    np.testing.assert_array_equal(search.classes_[probabilities.argmax(axis=1)], search.predict(X))


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_row_gets_the_same_answer_in_any_company(kernel):
    model = clone(QUICK_DEEP).set_params(kernel=kernel).fit(IRIS.X, IRIS.y)
    for method in (model.predict_proba, model.transform):
        np.testing.assert_array_equal(method(IRIS.X[::-1])[::-1], method(IRIS.X))
        np.testing.assert_array_equal([method([row])[0] for row in IRIS.X], method(IRIS.X))


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


@each_model
@pytest.mark.parametrize(
    "form",
    [sparse.csr_matrix, sparse.coo_array, pd.DataFrame, np.float32, read_only, np.asfortranarray, np.ndarray.tolist],
)
def test_the_same_rows_in_another_form(model, form):
    expected = clone(model).fit(IRIS.X, IRIS.y).predict(IRIS.X)
    np.testing.assert_array_equal(clone(model).fit(form(IRIS.X), IRIS.y).predict(form(IRIS.X)), expected)


@each_model
@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.Categorical, lambda y: pd.Series(y, dtype="string")])
def test_tiny_classes_case_sensitive_labels_and_a_constant_feature(model, form):
    labels = ["hid"] * 20 + ["hId"] * 20 + ["two"] * 2 + ["one"]
    centres = {"hid": (0, 0), "hId": (9, 0), "two": (0, 9), "one": (9, 9)}
    X = np.array([(*centres[label], 7) for label in labels]) + np.random.default_rng(0).normal(0, 0.3, (43, 3)) * [
        1,
        1,
        0,
    ]
    model = clone(model).fit(X, form(labels))
    assert model.classes_.tolist() == ["hId", "hid", "one", "two"]
    assert model.predict(X[:40]).tolist() == labels[:40]
    np.testing.assert_array_equal(model.classes_[model.predict_proba(X).argmax(axis=1)], model.predict(X))


@each_model
@pytest.mark.parametrize(
    "labels", [[True, False], [-5, 10**12], [1.0, 2.0], pd.array([3, 4], dtype="Int64"), np.array([3, 4], object)]
)
def test_other_kinds_of_label(model, labels):
    y = labels[IRIS.y[:100]] if hasattr(labels, "dtype") else [labels[k] for k in IRIS.y[:100]]
    assert clone(model).fit(IRIS.X[:100], y).predict(IRIS.X[:100]).tolist() == list(y)


@each_model
@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.vstack([IRIS.X[:-1, :3], [1, 1, np.nan]]), IRIS.y, "NaN"),
        (IRIS.X[:, :3], IRIS.y * 0, "one class"),
        (IRIS.X[:, :3], IRIS.y[:-1], "inconsistent numbers"),
        (IRIS.X[:, :3], [*"ab" * 74, "a", None], "missing"),
        (IRIS.X[:, :3], pd.Series([*"ab" * 74, "a", None]), "missing"),
        (IRIS.X[:, :3], IRIS.X[:, 0], "continuous"),
    ],
)
def test_a_failed_fit_names_its_cause_and_changes_nothing(model, X, y, message):
    model = clone(model).fit(IRIS.X, IRIS.y)
    before = model.predict_proba(IRIS.X)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
    np.testing.assert_array_equal(model.predict_proba(IRIS.X), before)
