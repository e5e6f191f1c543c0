"""What the three classifiers share: scikit-learn's contract, and input as people really have it."""

from copy import deepcopy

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


@pytest.fixture(scope="module", params=MODELS, ids=lambda model: type(model).__name__)
def model(request):
    """Each classifier, unfitted. Tests fit a clone."""
    return request.param


@pytest.fixture(scope="module")
def fitted(model):
    """The same classifier, fitted once on Iris."""
    fitted = clone(model).fit(IRIS.X, IRIS.y)
    assert fitted.score(IRIS.X, IRIS.y) > 0.9
    assert np.isfinite(fitted.predict_proba(IRIS.X)).all()
    return fitted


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


def test_column_names_are_checked(model):
    check_dataframe_column_names_consistency(type(model).__name__, model)


def test_model_selection_tools(model):
    X = IRIS.X
    y = IRIS.class_names[IRIS.y]
    assert cross_val_score(model, X, y, scoring="roc_auc_ovr", cv=3).min() > 0.95
    assert CalibratedClassifierCV(model, cv=3).fit(X, y).score(X, y) > 0.9
    pipeline = make_pipeline(StandardScaler(), model)
    step_name, _ = pipeline.steps[-1]
    search = GridSearchCV(pipeline, {f"{step_name}__code": ["ovo", "ova"]}, cv=3, error_score="raise").fit(X, y)
    probabilities = search.predict_proba(X)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-6)
    np.testing.assert_array_equal(search.classes_[probabilities.argmax(axis=1)], search.predict(X))


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_row_gets_the_same_answer_in_any_company(kernel):
    model = clone(QUICK_DEEP).set_params(kernel=kernel).fit(IRIS.X, IRIS.y)
    for method in (model.predict_proba, model.transform):
        together = method(IRIS.X)
        assert np.isfinite(together).all()
        backwards = method(IRIS.X[::-1])
        np.testing.assert_array_equal(backwards[::-1], together)
        one_at_a_time = [method([row])[0] for row in IRIS.X]
        np.testing.assert_array_equal(one_at_a_time, together)


def read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


@pytest.mark.parametrize(
    "form",
    [sparse.csr_matrix, sparse.coo_array, pd.DataFrame, np.float32, read_only, np.asfortranarray, np.ndarray.tolist],
)
def test_the_same_rows_in_another_form(model, fitted, form):
    X = form(IRIS.X)
    predicted = clone(model).fit(X, IRIS.y).predict(X)
    np.testing.assert_array_equal(predicted, fitted.predict(IRIS.X))


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.Categorical, lambda y: pd.Series(y, dtype="string")])
def test_tiny_classes_case_sensitive_labels_and_a_constant_feature(model, form):
    labels = ["hid"] * 20 + ["hId"] * 20 + ["two"] * 2 + ["one"]
    centres = {"hid": (0, 0), "hId": (9, 0), "two": (0, 9), "one": (9, 9)}
    X = np.random.default_rng(0).normal(0, 0.3, (len(labels), 3))
    X[:, :2] += [centres[label] for label in labels]
    X[:, 2] = 7
    model = clone(model).fit(X, form(labels))
    assert model.classes_.tolist() == ["hId", "hid", "one", "two"]
    assert model.predict(X[:40]).tolist() == labels[:40]
    most_probable = model.classes_[model.predict_proba(X).argmax(axis=1)]
    np.testing.assert_array_equal(most_probable, model.predict(X))


@pytest.mark.parametrize(
    "labels", [[True, False], [-5, 10**12], [1.0, 2.0], pd.array([3, 4], dtype="Int64"), np.array([3, 4], object)]
)
def test_other_kinds_of_label(model, labels):
    X = IRIS.X[:100]  # the first two classes
    indices = IRIS.y[:100]
    y = [labels[k] for k in indices] if isinstance(labels, list) else labels[indices]
    assert clone(model).fit(X, y).predict(X).tolist() == list(y)


ONE_LABEL_MISSING = ["a", "b"] * 74 + ["a", None]


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (np.vstack([IRIS.X[:-1, :3], [1, 1, np.nan]]), IRIS.y, "NaN"),
        (IRIS.X[:, :3], IRIS.y * 0, "one class"),
        (IRIS.X[:, :3], IRIS.y[:-1], "inconsistent numbers"),
        (IRIS.X[:, :3], ONE_LABEL_MISSING, "missing"),
        (IRIS.X[:, :3], pd.Series(ONE_LABEL_MISSING), "missing"),
        (IRIS.X[:, :3], IRIS.X[:, 0], "continuous"),
    ],
)
def test_a_failed_fit_names_its_cause_and_changes_nothing(fitted, X, y, message):
    model = deepcopy(fitted)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
    np.testing.assert_array_equal(model.predict_proba(IRIS.X), fitted.predict_proba(IRIS.X))
