"""The closed-form leave-one-out scores against real refits, and the probabilities that come from them."""

import pickle
from unittest.mock import Mock

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.metrics import log_loss
from sklearn.svm import SVC

from ecoc_lit import IncrementalSVC
from ecoc_lit.ecoc.probabilities import fit_temperature, softmax
from ecoc_lit.svm import ensemble, left_out, spans
from ecoc_lit.svm.leave_one_out import leave_one_out_scores

ALL_X, ALL_Y = make_blobs(6000, n_features=6, centers=4, cluster_std=5, random_state=0)
ALL_X /= 8
X_TEST, Y_TEST = ALL_X[3000:], ALL_Y[3000:]


def as_sparse(X):
    return sparse.csr_array(np.pad(X, [(0, 0), (0, 200)]))


def estimated_scores(model):
    state = model._state
    return state.left_out().scores(state.ensemble, state.rows.held)


@pytest.mark.parametrize("form", [np.asarray, as_sparse])
@pytest.mark.parametrize(
    "settings", [{"C": 1}, {"C": 10}, {"kernel": "linear"}, {"kernel": "poly", "coef0": 1}], ids=str
)
def test_the_estimate_is_near_libsvms_refits(settings, form):
    noise = np.random.default_rng(0).normal(0, 0.15, (100, 100))  # room to overfit, even for a linear machine
    X = np.hstack([ALL_X[:100], noise])
    y = ALL_Y[:100] % 2
    refits = []
    for row in range(len(y)):
        others = np.arange(len(y)) != row
        refit = SVC(gamma=0.3, **settings).fit(X[others], y[others])
        refits.append(-refit.decision_function(X[[row]])[0])  # our +1 is the first class

    model = IncrementalSVC(gamma=0.3, **settings).fit(form(X), y)
    error = np.abs(estimated_scores(model)[:, 0] - refits).mean()
    error_of_training_scores = np.abs(model.column_scores(form(X))[:, 0] - refits).mean()
    assert error < error_of_training_scores / 3


@pytest.mark.parametrize("code", ["ovo", "ova", "dense", "sparse"])
def test_the_estimate_is_near_the_exact_scores_under_every_code(code):
    model = IncrementalSVC(C=3, code=code, random_state=0).fit(ALL_X[:300], ALL_Y[:300])
    exact = leave_one_out_scores(model._state.ensemble)
    error = np.abs(estimated_scores(model) - exact).mean()
    assert error < np.abs(model.column_scores(ALL_X[:300]) - exact).mean() / 4


@pytest.mark.parametrize("code", ["ovo", "ova"])
def test_the_temperature_is_nearly_the_best_for_new_rows(code):
    model = IncrementalSVC(C=10, code=code).fit(ALL_X[:3000], ALL_Y[:3000])
    scores = model.class_scores(X_TEST)
    least_loss = log_loss(Y_TEST, softmax(scores, fit_temperature(scores, Y_TEST)))
    assert log_loss(Y_TEST, model.predict_proba(X_TEST)) < least_loss + 0.003


@pytest.mark.parametrize(("tol", "within"), [(1e-8, 1e-6), (1e-3, 3e-3)])
def test_the_sample_owes_nothing_to_history(tol, within):
    """There are more rows than the sample takes, and the estimates are carried from edit to edit."""
    X, y = ALL_X[:2600], ALL_Y[:2600].copy()
    model = IncrementalSVC(tol=tol).fit(X[:2590][::-1], y[:2590][::-1], sample_ids=range(2590)[::-1])
    for row in range(10):
        model.predict_proba(X[:1])
        model.partial_fit(X[[2590 + row]], y[[2590 + row]]).forget(row)
    y[20] = (y[20] + 1) % 4
    model.relabel(20, y[20])
    expected = clone(model).fit(X[10:], y[10:]).predict_proba(X_TEST)
    for each in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_allclose(each.predict_proba(X_TEST), expected, atol=within)


def test_an_edit_and_a_probability_repeat_only_what_changed(monkeypatch):
    model = IncrementalSVC(gamma=0.3).fit(ALL_X[:500], ALL_Y[:500])
    model.predict_proba(X_TEST[:1])
    solve_system = Mock(wraps=left_out.self_influences)
    monkeypatch.setattr(left_out, "self_influences", solve_system)
    model.partial_fit(ALL_X[[500]], (ALL_Y[[500]] + 1) % 4)

    monkeypatch.setattr(ensemble, "_ColumnSolver", Mock(side_effect=AssertionError("a machine was solved")))
    workspaces = dict(model._state.ensemble.workspaces)
    model.predict_proba(X_TEST[:1])
    assert 0 < solve_system.call_count <= 3  # of the 6 machines, 3 have the new row
    assert model._state.ensemble.workspaces == workspaces != {}


def test_copies_are_left_out_together():
    X, y = ALL_X[:150], ALL_Y[:150]
    repeats = np.arange(150) % 3 + 1
    weighted = IncrementalSVC(tol=1e-9).fit(X, y, sample_weight=repeats)
    repeated = IncrementalSVC(tol=1e-9).fit(X.repeat(repeats, axis=0), y.repeat(repeats))
    np.testing.assert_allclose(
        estimated_scores(repeated), estimated_scores(weighted).repeat(repeats, axis=0), atol=1e-6
    )
    np.testing.assert_allclose(repeated.predict_proba(X_TEST), weighted.predict_proba(X_TEST), atol=1e-6)


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_rows_far_from_zero_are_not_taken_for_copies(kernel):
    near = IncrementalSVC(kernel=kernel, gamma=0.3, tol=1e-6).fit(ALL_X[:200], ALL_Y[:200])
    far = clone(near).fit(ALL_X[:200] + 1e8, ALL_Y[:200])
    np.testing.assert_allclose(far.predict_proba(X_TEST + 1e8), near.predict_proba(X_TEST), atol=1e-3)


def test_too_many_margin_rows_are_thinned_by_content(monkeypatch):
    X, y = ALL_X[:300], ALL_Y[:300] % 2
    whole = estimated_scores(IncrementalSVC(C=100, gamma=3, tol=1e-9).fit(X, y))
    monkeypatch.setattr(spans, "_MOST_STAND_INS", 100)
    thinned = estimated_scores(IncrementalSVC(C=100, gamma=3, tol=1e-9).fit(X, y))
    backwards = estimated_scores(IncrementalSVC(C=100, gamma=3, tol=1e-9).fit(X[::-1], y[::-1]))
    np.testing.assert_allclose(backwards[::-1], thinned, atol=1e-6)
    loss_of_margin = (whole - thinned)[:, 0] * (1 - 2 * y)
    assert loss_of_margin.min() > -1e-6 and loss_of_margin.max() > 0.1
