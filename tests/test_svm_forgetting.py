"""Under its defaults an IncrementalSVC is a function of the rows that it holds, whatever came and went."""

import pickle
from unittest.mock import Mock

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.svm import SVC

from ecoc_lit import IncrementalSVC, load_dataset
from ecoc_lit.svm import ensemble

DIGITS = load_dataset("digits")
DIGITS_X = DIGITS.X.reshape(-1, 64).astype(np.float64)
GRID_ROUNDING = 0.022  # half a step of gamma's grid


def assert_equals_a_fresh_fit(model, X, y, probes, within):
    fresh = clone(model).fit(X, y)
    assert model.gamma_ == fresh.gamma_
    np.testing.assert_allclose(model.column_scores(probes), fresh.column_scores(probes), atol=within, equal_nan=False)
    np.testing.assert_allclose(model.predict_proba(probes), fresh.predict_proba(probes), atol=within, equal_nan=False)
    np.testing.assert_array_equal(model.predict(probes), fresh.predict(probes))


def two_classes(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 5))
    y = X[:, 0] - X[:, 1] + rng.normal(0, 0.4, n_rows) > 0
    return X, y.astype(int)


X, Y = two_classes(300)
X_TEST, Y_TEST = two_classes(300, seed=1)


def test_forgetting_one_of_the_first_five_digits():
    model = IncrementalSVC(C=10).fit(DIGITS_X[:5], DIGITS.y[:5], sample_ids=range(5))
    model.partial_fit(DIGITS_X[5:1400], DIGITS.y[5:1400], sample_ids=range(5, 1400))
    model.forget([3, 141])
    remaining = np.delete(np.arange(1400), [3, 141])
    assert_equals_a_fresh_fit(model, DIGITS_X[remaining], DIGITS.y[remaining], DIGITS_X[1400:], within=5e-3)


@pytest.mark.parametrize(
    ("settings", "value", "n_wild"),
    [
        ({"gamma": 0.2}, 1.7e9, 1),
        ({"gamma": 0.2}, -1e20, 1),
        ({"gamma": 0.2}, -1e20, 40),
        ({}, 1.7e9, 1),
        ({}, -1e20, 40),
        ({"kernel": "linear"}, 1.7e9, 1),
        ({"kernel": "linear"}, -1e20, 40),
        ({"kernel": "poly"}, 1.7e9, 1),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*did not reach tol")
def test_wild_rows_that_came_first_leave_no_trace(settings, value, n_wild):
    wild = X_TEST[:n_wild].copy()
    wild[:, 2] = value
    model = IncrementalSVC(tol=1e-8, **settings).partial_fit(wild, Y_TEST[:n_wild], sample_ids=range(n_wild))
    for batch in np.split(np.arange(300), [1, 2, 3, 10]):
        model.partial_fit(X[batch], Y[batch])
    model.forget(range(n_wild))
    assert_equals_a_fresh_fit(model, X, Y, X_TEST, within=1e-5)
    assert model.score(X_TEST, Y_TEST) > 0.8
    assert model.kkt_violation() < 1e-8


@pytest.mark.parametrize("form", [np.asarray, lambda X: sparse.csr_array(np.pad(X, [(0, 0), (0, 200)]))])
@pytest.mark.parametrize("value", [-9999, 1.7e9, 1e100])
def test_bad_records_do_not_spoil_a_live_model(value, form):
    model = IncrementalSVC().fit(form(X), Y)
    gamma = model.gamma_
    probabilities = model.predict_proba(form(X_TEST))

    wild = X_TEST[:4].copy()
    wild[:, 2] = value
    for row in range(4):
        model.partial_fit(form(wild[[row]]), Y_TEST[[row]])
    assert model.gamma_ == gamma
    assert model.kkt_violation() < model.tol
    assert np.abs(model.predict_proba(form(X_TEST)) - probabilities).mean() < 0.02

    # They are learned like any others. LIBSVM gets them nearer, where their kernel values are the same.
    nearer = np.where(wild == value, 100 / np.sqrt(5 * gamma), wild)
    libsvm = SVC(gamma=gamma, tol=1e-6).fit(np.vstack([X, nearer]), np.append(Y, Y_TEST[:4]))
    np.testing.assert_allclose(model.decision_function(form(wild)), libsvm.decision_function(nearer), atol=5e-3)


@pytest.mark.filterwarnings("ignore:.*did not reach tol")
def test_huge_weights_and_a_huge_C_leave_no_trace():
    model = IncrementalSVC(gamma=0.2, tol=1e-8).fit(X, Y)
    with pytest.warns(UserWarning, match="did not reach tol"):
        model.partial_fit(X_TEST[[0, 0]], [0, 1], sample_weight=[1e14, 1e14], sample_ids=["yes", "no"])
    assert model.kkt_violation() > model.tol
    model.forget(["yes", "no"])
    assert_equals_a_fresh_fit(model, X, Y, X_TEST, within=1e-5)

    contradicted_X = np.vstack([X[:40], X[:1]])
    contradicted_y = np.append(Y[:40], 1 - Y[0])
    model.set_params(C=1e14).fit(contradicted_X, contradicted_y)
    assert_equals_a_fresh_fit(model.move_C(1), contradicted_X, contradicted_y, X_TEST, within=1e-5)


def test_a_forgotten_row_cannot_overflow_a_later_kernel():
    model = IncrementalSVC(kernel="poly", decoder="llw", tol=1e-8)
    model.partial_fit(X[:2] * 1e80, [0, 1], sample_ids=[0, 1]).partial_fit(X[:6], Y[:6])
    model.forget([0, 1])
    assert_equals_a_fresh_fit(model, X[:6], Y[:6], X_TEST, within=1e-5)
    np.testing.assert_array_equal(model.leave_one_out(), clone(model).fit(X[:6], Y[:6]).leave_one_out())


def test_the_centre_holds_no_forgotten_value(tmp_path):
    """The centre is a median, and so it repeats the very values of some rows."""
    far = X[:60] + 1e4
    for kernel in ("rbf", "linear"):
        model = IncrementalSVC(kernel=kernel).fit(far, Y[:60], sample_ids=range(60))
        for row in range(40):
            model.forget(row).save(tmp_path / "model")
            stored = pickle.dumps(model) + (tmp_path / "model").read_bytes()
            assert not any(value.tobytes() in stored for value in far[: row + 1].ravel())


def test_a_sliding_window_seldom_moves_the_centre(monkeypatch):
    model = IncrementalSVC(gamma=0.1).fit(DIGITS_X[:1280], DIGITS.y[:1280] % 2, sample_ids=range(1280))
    new_centre = Mock(wraps=ensemble.Centre.of)
    monkeypatch.setattr(ensemble.Centre, "of", new_centre)
    for row in range(100):
        model.partial_fit(DIGITS_X[[1280 + row]], [row % 2]).forget(row)
    assert 0 < new_centre.call_count <= 5


def tables():
    rng = np.random.default_rng(0)
    counts = rng.poisson(5 / np.arange(1, 401), size=(500, 400)) * (rng.random((500, 400)) < 0.3)
    return {
        "digits": DIGITS_X[:500],
        "unscaled": load_dataset("wine").X,
        "far from zero": 1e9 + rng.normal(size=(500, 3)),
        "tiny": 1e-60 * rng.normal(size=(500, 3)),
        "log-normal": rng.lognormal(size=(500, 8)),
        "Student's t": rng.standard_t(3, size=(500, 8)),
        "one-hot": sparse.csr_array(np.eye(300)[rng.integers(300, size=500)]),
        "counts": sparse.csr_array(counts.astype(float)),
        "TF-IDF": TfidfTransformer().fit_transform(counts),
        "mostly empty": np.eye(400)[rng.integers(400, size=500), :20],
    }


TABLES = tables()


@pytest.mark.parametrize("name", TABLES)
def test_gamma_is_near_scikit_learns_on_ordinary_data(name):
    table = TABLES[name]
    dense = table.toarray() if sparse.issparse(table) else table
    model = IncrementalSVC().fit(table, np.arange(len(dense)) % 2)
    assert model.gamma_ == pytest.approx(1 / (dense.shape[1] * dense.var()), rel=GRID_ROUNDING)


def test_standardised_features_get_svcs_own_model():
    standard = (X - X.mean(axis=0)) / X.std(axis=0)
    ours = IncrementalSVC(tol=1e-9).fit(standard, Y).decision_function(X_TEST)
    np.testing.assert_allclose(ours, SVC(tol=1e-9).fit(standard, Y).decision_function(X_TEST), atol=1e-5)


def test_a_stream_seldom_changes_gamma():
    model = IncrementalSVC()
    gammas = [model.partial_fit(DIGITS_X[[row]], DIGITS.y[[row]]).gamma_ for row in range(400)]
    assert np.count_nonzero(np.diff(gammas)) < 20


def test_hovering_at_a_step_of_gamma_costs_no_refits(monkeypatch):
    at_boundary = X / X.std() * 2 ** (1 / 64) * (1 - 1e-4)  # the variance is just under half a step above 1
    model = IncrementalSVC(tol=1e-8).fit(at_boundary, Y)
    outward = 1.5 * X_TEST[np.linalg.norm(X_TEST, axis=1) > 2.5]  # each of these raises the variance past it
    model.partial_fit(outward[:1], [0], sample_ids=[0]).forget(0)

    batch_solver = Mock(wraps=ensemble.solve_machine)
    monkeypatch.setattr(ensemble, "solve_machine", batch_solver)
    for row in range(1, 40):
        below = model.gamma_
        model.partial_fit(outward[[row]], [row % 2], sample_ids=[row])
        assert model.gamma_ < below
        model.forget(row)
    assert batch_solver.call_count == 0

    assert_equals_a_fresh_fit(model, at_boundary, Y, X_TEST, within=1e-5)
    assert outward[39, 0].tobytes() not in pickle.dumps(model)
    model.partial_fit(outward[:1], [0])
    assert_equals_a_fresh_fit(model, np.vstack([at_boundary, outward[:1]]), np.append(Y, 0), X_TEST, within=1e-5)
