"""label_issues, novelty_scores, prediction_sets and influential_rows, under every kind of model."""

import copy
from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

from ecoc_lit import IncrementalSVC, influential_rows, label_issues, novelty_scores, prediction_sets
from ecoc_lit.svm import classifier

NAMES = np.array(["ant", "bee", "cat", "dog", "eel"])


def as_sparse(X):
    return sparse.csr_array(np.pad(X, [(0, 0), (0, 200)]))


def as_frame(X):
    return pd.DataFrame(X).add_prefix("feature ")


def blobs(n_rows, n_classes, spread):
    X, y = make_blobs(n_rows, centers=np.eye(8)[:n_classes], cluster_std=spread, random_state=0)
    return X, NAMES[y]


CASES = {
    "ovo": ({}, 4, np.asarray),
    "ova": ({"code": "ova"}, 4, np.asarray),
    "dense code": ({"code": "dense", "random_state": 0, "decoder": "llw"}, 4, as_frame),
    "sparse code": ({"code": "sparse", "random_state": 0}, 4, np.asarray),
    "two classes": ({}, 2, np.asarray),
    "sparse rows": ({}, 4, as_sparse),
    "linear, sparse rows": ({"kernel": "linear", "code": "ova"}, 4, as_sparse),
    "poly": ({"kernel": "poly", "coef0": 1, "degree": 2}, 3, np.asarray),
}
every_case = pytest.mark.parametrize(("settings", "n_classes", "form"), CASES.values(), ids=CASES)


@every_case
def test_wrong_labels_come_first_and_can_be_corrected(settings, n_classes, form):
    X, y = blobs(300, n_classes, spread=0.2)
    given = y.copy()
    given[::10] = NAMES[(NAMES.searchsorted(y[::10]) + 1) % n_classes]
    ids = np.array([f"row {row}" for row in range(300)])
    model = IncrementalSVC(**settings).fit(form(X), given, sample_ids=ids)

    issues = label_issues(model)
    assert issues.columns.tolist() == ["sample_id", "label", "suggested", "score"]
    assert issues.score.is_monotonic_decreasing and issues.score.between(0, 1).all()
    assert issues.sample_id.tolist() == ids[issues.index].tolist()
    assert issues.label.tolist() == given[issues.index].tolist()
    assert average_precision_score((given != y)[issues.index], issues.score) > 0.98

    worst = issues.head(25)
    assert worst.suggested.tolist() == y[worst.index].tolist()
    corrected = label_issues(model.relabel(worst.sample_id, worst.suggested)).sort_index()
    assert (corrected.label != y).sum() == 5


@every_case
def test_an_unseen_class_is_novel(settings, n_classes, form):
    X, y = blobs(600, n_classes + 1, spread=0.2)
    is_known = y != NAMES[n_classes]
    model = IncrementalSVC(**settings).fit(form(X[:300][is_known[:300]]), y[:300][is_known[:300]])
    assert roc_auc_score(~is_known[300:], novelty_scores(model, form(X[300:]))) > 0.98


@every_case
def test_sets_cover_as_asked(settings, n_classes, form):
    X, y = blobs(6000, n_classes, spread=0.6)
    X_test = form(X[3000:])
    true_class = NAMES.searchsorted(y[3000:])
    requests = np.array([0.8, 0.9, 0.98])
    coverages = []
    for train in np.split(np.arange(3000), 5):
        model = IncrementalSVC(**settings).fit(form(X[train]), y[train])
        sets = np.array([prediction_sets(model, X_test, coverage) for coverage in requests])
        assert (sets[1:] >= sets[:-1]).all()
        coverages.append(sets[:, np.arange(3000), true_class].mean(axis=1))
    standard_errors = np.sqrt(requests * (1 - requests) * 2 / 3000)
    assert (np.abs(np.mean(coverages, axis=0) - requests) < 3 * standard_errors).all()


@every_case
def test_influence_is_what_forgetting_does(settings, n_classes, form):
    X, y = blobs(70, n_classes, spread=0.5)
    X = np.hstack([X, np.random.default_rng(0).normal(0, 0.1, (70, 60))])  # a linear machine needs features to span
    model = IncrementalSVC(C=3, gamma=0.5, **settings).fit(form(X[:60]), y[:60], sample_ids=range(100, 160))
    table = influential_rows(model, form(X[60:]), top=2)
    assert table.example.tolist() == np.repeat(range(10), 2).tolist()
    assert (table.sample_id == table.row + 100).all() and (table.label == y[table.row]).all()

    real_falls = []
    for line in table.itertuples():
        example = form(X[[60 + line.example]])
        runner_up, winner = model.code_[model.class_scores(example)[0].argsort()[-2:]]
        opposed = winner * runner_up < 0
        without = copy.copy(model).forget(line.sample_id)
        falls = winner * (model.column_scores(example) - without.column_scores(example))[0]
        real_falls.append(falls[opposed].mean())
    assert np.abs(table.influence - real_falls).mean() < np.mean(real_falls) / 2


def test_the_most_influential_row_is_libsvms():
    X, y = blobs(80, 2, spread=0.5)
    settings = {"C": 10, "gamma": 0.5, "tol": 1e-6}
    whole = SVC(**settings).fit(X[:50], y[:50]).decision_function(X[50:])
    refits = [SVC(**settings).fit(np.delete(X[:50], row, 0), np.delete(y[:50], row)) for row in range(50)]
    falls = np.array([np.sign(whole) * (whole - refit.decision_function(X[50:])) for refit in refits])
    table = influential_rows(IncrementalSVC(**settings).fit(X[:50], y[:50]), X[50:], top=1)
    assert (table.row == falls.argmax(axis=0)).mean() >= 0.9


def test_classes_that_no_column_opposes_still_have_influential_rows():
    X, y = blobs(90, 3, spread=0.4)
    model = IncrementalSVC(code=np.array([[1, 0], [0, 1], [-1, -1]])).fit(X, y)
    assert influential_rows(model, X, top=1).example.tolist() == list(range(90))


def test_the_answers_depend_only_on_the_rows_held():
    X, y = blobs(260, 4, spread=0.5)
    model = IncrementalSVC(tol=1e-9).fit(X[:150], y[:150], sample_ids=range(150))
    prediction_sets(model, X)
    y[60] = "dog" if y[60] != "dog" else "ant"
    model.forget(range(50)).relabel(60, y[60]).partial_fit(X[150:200], y[150:200], sample_ids=range(150, 200))
    fresh = clone(model).fit(X[50:200], y[50:200], sample_ids=range(50, 200))

    pd.testing.assert_frame_equal(label_issues(model), label_issues(fresh), atol=1e-5)
    pd.testing.assert_frame_equal(influential_rows(model, X[200:]), influential_rows(fresh, X[200:]), atol=1e-5)
    np.testing.assert_allclose(novelty_scores(model, X[200:]), novelty_scores(fresh, X[200:]), atol=1e-5)
    np.testing.assert_array_equal(prediction_sets(model, X[200:]), prediction_sets(fresh, X[200:]))

    for each in (model, clone(fresh.set_params(decoder="hinge")).fit(X[50:200], y[50:200])):
        sets = prediction_sets(each.set_params(decoder="hinge"), X[200:])
        np.testing.assert_array_equal(sets, prediction_sets(fresh, X[200:]))


def test_copies_do_not_vouch_for_each_other():
    X, y = blobs(200, 3, spread=0.2)
    wrong = "bee" if y[0] != "bee" else "ant"
    model = IncrementalSVC(C=100).fit(X[1:], y[1:]).partial_fit(X[[0] * 6], [wrong] * 6)
    worst = label_issues(model).head(6)
    assert worst.index.tolist() == list(range(199, 205)) and (worst.suggested == y[0]).all()

    table = influential_rows(model, X[:1], top=6)
    assert table.row.tolist() == list(range(199, 205)) and table.influence.nunique() == 1


def test_rows_without_weight_ids_or_classmates():
    X, y = blobs(60, 2, spread=0.2)
    model = IncrementalSVC().fit(X, y, sample_weight=np.arange(60) != 7)
    model.partial_fit(X[:1], ["typo"], sample_ids=[UUID(int=1)])
    issues = label_issues(model)
    assert sorted(issues.index) == [row for row in range(61) if row != 7]
    assert issues.iloc[0].tolist()[:3] == [UUID(int=1), "typo", y[0]]
    assert all(sample_id is None for sample_id in issues.sample_id[1:])
    assert 7 not in influential_rows(model, X, top=100).row.tolist()


@pytest.mark.parametrize("X", [[[0.0], [1.0]], [[1.0], [1.0]]], ids=["apart", "contradictory"])
def test_two_rows_are_enough(X):
    model = IncrementalSVC().fit(X, [True, False])
    assert np.isfinite(label_issues(model).score).all() and np.isfinite(novelty_scores(model, X)).all()
    assert prediction_sets(model, X).all()
    assert set(influential_rows(model, X).row) <= {0, 1}


def test_novelty_is_right_far_from_the_origin():
    X, y = blobs(120, 3, spread=0.3)
    near = novelty_scores(IncrementalSVC(gamma=0.5, tol=1e-6).fit(X[:90], y[:90]), X[90:])
    far = novelty_scores(IncrementalSVC(gamma=0.5, tol=1e-6).fit(X[:90] + 1e9, y[:90]), X[90:] + 1e9)
    np.testing.assert_allclose(far, near, atol=1e-4)


def test_bad_input_is_refused():
    X, y = blobs(40, 2, spread=0.3)
    model = IncrementalSVC().fit(X, y)
    for function in (novelty_scores, prediction_sets, influential_rows):
        with pytest.raises(ValueError, match="3 features"):
            function(model, X[:, :3])
        with pytest.raises(NotFittedError):
            function(IncrementalSVC(), X)
    with pytest.raises(TypeError, match="got Pipeline"):
        label_issues(make_pipeline(model))
    for coverage in (0, 90, np.nan):
        with pytest.raises(ValueError, match="coverage"):
            prediction_sets(model, X, coverage)
    with pytest.raises(ValueError, match="top"):
        influential_rows(model, X, top=0)


def test_the_questions_do_not_wait_for_a_writer():
    X, y = blobs(60, 3, spread=0.3)
    model = IncrementalSVC().fit(X, y)
    with ThreadPoolExecutor(4) as readers, model._lock(classifier._EDITING):
        answers = [readers.submit(function, model, X) for function in (novelty_scores, prediction_sets)]
        answers += [readers.submit(label_issues, model), readers.submit(influential_rows, model, X, top=1)]
        assert [len(answer.result(timeout=60)) for answer in answers] == [60] * 4
