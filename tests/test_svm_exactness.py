"""After any operations, IncrementalSVC equals a fresh fit of the rows that remain: its own, and LIBSVM's."""

import pickle
import warnings
from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.svm import SVC

from ecoc_lit import IncrementalSVC, load_dataset
from ecoc_lit.svm import ensemble

pytestmark = pytest.mark.filterwarnings("error:.*did not reach tol", "ignore:Solver terminated early")


def kernel_matrix(model, X):
    """By scikit-learn, so that the oracles share no code with the model."""
    settings = {"gamma": model.gamma_, "degree": model.degree, "coef0": model.coef0}
    return pairwise_kernels(X, metric=model.kernel, filter_params=True, **settings)


def hinge_loss(signs, scores):
    return np.maximum(1 - signs * scores, 0)


def balanced(weights, y):
    """The weights, rescaled so that every class has the same total."""
    per_class = weights.sum() / len(np.unique(y))
    class_totals = np.array([weights[y == label].sum() for label in y])
    return weights * (per_class / class_totals)


class Libsvm:
    """LIBSVM's solution of one column, from the kernel matrix of the rows that the column uses."""

    def __init__(self, K, signs, C, weights):
        self.K = K
        self.signs = signs
        self.bounds = C * weights
        self.svc = SVC(C=C, kernel="precomputed", tol=1e-7, max_iter=10**6).fit(K, signs, weights)
        self.converged = self.svc.fit_status_ == 0
        coef = np.zeros(len(signs))
        coef[self.svc.support_] = self.svc.dual_coef_[0]
        self.alpha = np.abs(coef)
        self.dual_objective = self.alpha.sum() - coef @ K @ coef / 2

    def bias_correction(self):
        """What LIBSVM would add to its bias if it did not take a coefficient of 1e-17 for a margin row."""
        share = self.alpha / self.bounds
        on_margin = (share > 1e-12) & (share < 1 - 1e-12)
        if on_margin.any():
            return 0
        at_zero = share < 0.5
        can_rise = np.where(self.signs > 0, at_zero, ~at_zero)
        gradient = self.signs - self.svc.decision_function(self.K)
        return (gradient[can_rise].max() + gradient[~can_rise].min()) / 2

    def scores(self, K):
        return self.svc.decision_function(K) + self.bias_correction()

    def own_error(self):
        """How far its margin rows are from the margin."""
        on_margin = (self.alpha > 1e-9) & (self.alpha < self.bounds - 1e-9)
        errors = np.abs(self.scores(self.K) - self.signs)
        return errors[on_margin].max(initial=0)


def assert_matches_libsvm(model, X, y, weights=None, scores_within=2e-3):
    """Checks optimality by the duality gap, then compares with LIBSVM, whose single precision limits the match."""
    if weights is None:
        weights = np.ones(len(y))
    counted = weights > 0
    X = X[counted]
    y = y[counted]
    weights = weights[counted]
    assert model.classes_.tolist() == np.unique(y).tolist()
    assert model.kkt_violation() < 1e-6
    if len(model.classes_) < 2:
        return
    if model.class_weight == "balanced":
        weights = balanced(weights, y)

    support, coef, _ = model.expansion()
    K = kernel_matrix(model, X)
    K_support = kernel_matrix(model, support)
    codewords = model.code_[np.searchsorted(model.classes_, y)]
    for signs, a, scores in zip(codewords.T, coef.toarray(), model.column_scores(X).T, strict=True):
        used = signs != 0
        half_w_squared = a @ K_support @ a / 2
        dual = np.abs(a).sum() - half_w_squared
        primal = half_w_squared + model.C * weights[used] @ hinge_loss(signs[used], scores[used])
        assert abs(a.sum()) < 1e-9 * max(np.abs(a).max(), 1)
        assert primal == pytest.approx(dual, rel=1e-6, abs=1e-7 * model.C * len(y))  # proves optimality by itself

        libsvm = Libsvm(K[np.ix_(used, used)], signs[used], model.C, weights[used])
        if not libsvm.converged:
            assert dual >= libsvm.dual_objective * (1 - 1e-5)
            continue
        assert dual == pytest.approx(libsvm.dual_objective, rel=1e-5, abs=1e-9)
        # An ill-conditioned kernel magnifies LIBSVM's own error in the scores of the other rows.
        allowance = scores_within + 100 * libsvm.own_error()
        np.testing.assert_allclose(scores, libsvm.scores(K[:, used]), atol=allowance, rtol=1e-3)


def assert_meets_kkt(model, X, within):
    assert np.isfinite(model.column_scores(X)).all()  # a NaN is not counted as a violation
    assert model.kkt_violation() < within


class Example(NamedTuple):
    x: np.ndarray
    label: int
    weight: float


WILD_VALUES = [-9999, 1e6, 1.7e9, -3e15, 1e20]
PROBES = np.random.default_rng(0).normal(0.75, 1.5, size=(40, 2))
OPERATION_CHANCES = {
    "add one": 0.26,
    "add several": 0.12,
    "relabel": 0.08,
    "forget one": 0.26,
    "forget several": 0.08,
    "forget a class": 0.05,
    "move C": 0.05,
    "pickle": 0.05,
    "fit again": 0.02,
    "forget all": 0.03,
}


class Shadow:
    """Applies random operations to a model, and keeps its own list of the rows that should remain."""

    def __init__(self, seed, **settings):
        self.rng = np.random.default_rng(seed)
        self.on_lattice = self.rng.random() < 0.5
        self.weighted = self.rng.random() < 0.4
        self.held = {}  # Examples by id
        self.next_id = 0
        drawn = {
            "kernel": self.pick(["linear", "rbf", "rbf", "poly"]),
            "gamma": self.pick([0.5, "scale"]),
            "C": self.pick([0.01, 1.0, 30.0]),
            "code": self.pick(["ovo", "ovo", "ova", "dense", "sparse", "decoc", "hadamard", "ordinal"]),
            "class_weight": self.pick([None, None, None, "balanced"]),
        }
        self.model = IncrementalSVC(tol=1e-8, degree=2, coef0=1, random_state=0, **(drawn | settings))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def add(self, n, n_classes=4, afresh=False, wild=False):
        y = self.rng.integers(n_classes, size=n)
        class_centres = 1.5 * np.column_stack([y % 2, y // 2])
        X = class_centres + self.rng.normal(size=(n, 2))
        if self.on_lattice:  # many repeated rows, with equal and with opposite labels
            X = X.round()
        if wild:
            X[:, self.rng.integers(2)] = self.pick(WILD_VALUES)
        weights = np.ones(n)
        if self.weighted:
            weights = self.rng.choice([0, 0.5, 1, 3], n, p=[0.1, 0.3, 0.3, 0.3])
        ids = range(self.next_id, self.next_id + n)
        self.next_id += n

        if afresh:
            self.model.fit(X, y, sample_weight=weights, sample_ids=ids)
            self.held.clear()
        else:
            self.model.partial_fit(X, y, sample_weight=weights, sample_ids=ids)
        for i, x, label, weight in zip(ids, X, y, weights, strict=True):
            self.held[i] = Example(x, label, weight)
        return list(ids)

    def relabel_some(self, n):
        ids = self.rng.permutation(list(self.held))[:n].tolist()
        labels = self.rng.integers(5, size=len(ids))
        self.model.relabel(ids, labels)
        for i, label in zip(ids, labels, strict=True):
            self.held[i] = self.held[i]._replace(label=label)

    def forget(self, ids):
        self.model.forget(ids)
        for i in ids:
            del self.held[i]

    def forget_some(self, n):
        shuffled_ids = self.rng.permutation(list(self.held))
        self.forget(shuffled_ids[:n].tolist())

    def step(self):
        operation = "add one"
        if self.held:
            operation = self.rng.choice(list(OPERATION_CHANCES), p=list(OPERATION_CHANCES.values()))
        match operation:
            case "add one":
                self.add(1)
            case "add several":
                self.add(self.rng.integers(2, 25), n_classes=self.rng.integers(2, 6))
            case "relabel":
                self.relabel_some(self.rng.integers(1, 4))
            case "forget one":
                self.forget_some(1)
            case "forget several":
                self.forget_some(self.rng.integers(2, 12))
            case "forget a class":
                label = self.rng.integers(5)
                self.forget([i for i, example in self.held.items() if example.label == label])
            case "move C":
                self.model.move_C(self.pick([0.01, 0.3, 1.0, 30.0]))
            case "pickle":
                self.model = pickle.loads(pickle.dumps(self.model))
            case "fit again":
                self.add(30, afresh=True)
            case "forget all":
                self.forget_some(len(self.held))
            case _:
                pytest.fail(f"no such operation: {operation}")

    def rows(self):
        """`X`, `y` and the weights."""
        return [np.array(column) for column in zip(*self.held.values(), strict=True)]

    def check_against_libsvm(self):
        assert self.model.sample_ids_.tolist() == list(self.held)
        if not self.held:
            assert len(self.model.classes_) == 0
            return
        assert_matches_libsvm(self.model, *self.rows())

    def check_against_a_fresh_fit(self, within):
        """The fresh model gets the rows in another order, and no hint of the model's gamma."""
        if len(self.model.classes_) < 2:
            return
        order = self.rng.permutation(len(self.held))
        fresh = clone(self.model)
        if self.model.code in ("dense", "sparse", "decoc", "hadamard"):  # these remember how they were made
            fresh.set_params(code=self.model.code_)
        fresh.fit(*(column[order] for column in self.rows()))
        assert self.model.gamma_ == fresh.gamma_
        assert self.model.classes_.tolist() == fresh.classes_.tolist()
        np.testing.assert_allclose(
            self.model.column_scores(PROBES), fresh.column_scores(PROBES), atol=within, rtol=within, equal_nan=False
        )
        np.testing.assert_allclose(
            self.model.predict_proba(PROBES), fresh.predict_proba(PROBES), atol=10 * within, equal_nan=False
        )


QUICK_SEEDS = list(range(25))
SLOW_SEEDS = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(25, 250)]


@pytest.mark.parametrize("seed", QUICK_SEEDS + SLOW_SEEDS)
def test_any_mix_of_operations(seed):
    shadow = Shadow(seed)
    for _ in range(15):
        for _ in range(4):
            shadow.step()
        shadow.check_against_libsvm()


@pytest.mark.parametrize("seed", QUICK_SEEDS[:12] + SLOW_SEEDS)
def test_the_default_model_is_a_function_of_its_rows(seed):
    shadow = Shadow(seed, kernel="rbf", gamma="scale", C=1.0, code="ovo", class_weight=None)
    shadow.add(shadow.pick([1, 2, 5, 40]), n_classes=shadow.pick([1, 4]), wild=seed % 2 == 0)  # an odd first batch
    for _ in range(8):
        shadow.add(shadow.pick([1, 1, 2]), wild=shadow.rng.random() < 0.4)
        for _ in range(6):
            shadow.step()
        shadow.check_against_a_fresh_fit(within=1e-4)


@pytest.mark.parametrize("seed", QUICK_SEEDS[:12] + SLOW_SEEDS)
def test_wild_rows_leave_no_trace_under_any_settings(seed):
    shadow = Shadow(seed)
    for _ in range(3):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # some kernels cannot be solved while these are held
            wild_ids = shadow.add(shadow.pick([1, 2]), wild=True)
            shadow.add(20)
            shadow.add(1)
            shadow.forget(wild_ids[1:])
        shadow.forget(wild_ids[:1])
        shadow.check_against_libsvm()
        shadow.check_against_a_fresh_fit(within=1e-4)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("on_lattice", [False, True])
@pytest.mark.parametrize("n_updates", [600, pytest.param(10_000, marks=pytest.mark.slow)])
def test_single_updates_stay_exact_and_on_the_path(kernel, on_lattice, n_updates, monkeypatch):
    batch_solver = Mock(wraps=ensemble.solve_machine)
    monkeypatch.setattr(ensemble, "solve_machine", batch_solver)
    shadow = Shadow(1, kernel=kernel, gamma=0.5, C=10, code="ovo", class_weight=None)
    shadow.on_lattice = on_lattice
    shadow.add(200, afresh=True)
    assert batch_solver.called  # so a fallback to it would be counted
    batch_solver.reset_mock()

    for _ in range(n_updates // 2):
        shadow.add(1)
        shadow.forget_some(1)
    shadow.check_against_libsvm()
    assert batch_solver.call_count <= n_updates // 200


def test_iris_sorted_by_class_one_row_at_a_time():
    iris = load_dataset("iris")
    model = IncrementalSVC(tol=1e-8)
    for row, label in zip(iris.X, iris.y, strict=True):
        model.partial_fit([row], [label])
    assert model.gamma_ == IncrementalSVC().fit(iris.X, iris.y).gamma_
    assert_matches_libsvm(model, iris.X, iris.y, scores_within=1e-5)


@pytest.mark.parametrize("batch", [1, 60])
def test_every_coefficient_at_its_limit(batch):
    X = np.random.default_rng(0).normal(size=(60, 3))
    y = np.arange(60) % 2
    model = IncrementalSVC(C=0.01, gamma=0.3, tol=1e-8)
    for start in range(0, 60, batch):
        model.partial_fit(X[start : start + batch], y[start : start + batch])
    _, coef, _ = model.expansion()
    np.testing.assert_allclose(np.abs(coef.toarray()), np.full((1, 60), 0.01))
    assert_matches_libsvm(model, X, y, scores_within=1e-6)


def slide_window(model, X, y, width):
    """Fit the first `width` rows, then add each later row and forget the oldest."""
    model.fit(X[:width], y[:width], sample_ids=range(width))
    for i in range(width, len(y)):
        model.partial_fit(X[[i]], y[[i]])
        model.forget(i - width)


def duality_gap(model, X, y):
    """Relative gap between the primal and the dual of a linear one-column model; 0 only at the optimum."""
    support, coef, _ = model.expansion()
    w = coef @ support
    half_w_squared = (w**2).sum() / 2
    slack = hinge_loss(2 * y - 1, model.decision_function(X))
    primal = half_w_squared + model.C * slack.sum()
    dual = abs(coef).sum() - half_w_squared
    return 1 - dual / primal


@pytest.mark.parametrize("C", [1e-8, 1, 1e3])
def test_unscaled_features_under_a_linear_kernel(C):
    wine = load_dataset("wine")
    X = wine.X[:, [0, 1, 4, 12]]
    y = (wine.y == 1).astype(int)
    model = IncrementalSVC(kernel="linear", C=C, tol=1e-4)
    slide_window(model, X, y, width=170)
    assert_meets_kkt(model, X, within=2e-4)
    assert abs(duality_gap(model, X[-170:], y[-170:])) < 1e-3


@pytest.mark.parametrize("C", [1e-10, 1e4, 1e8])
def test_extreme_C_on_overlapping_classes(C):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 2))
    y = rng.integers(2, size=150)
    model = IncrementalSVC(C=C, gamma=1)
    slide_window(model, X, y, width=140)
    assert_meets_kkt(model, X, within=1e-3)


def test_an_unreachable_tolerance_is_not_silent():
    rng = np.random.default_rng(0)
    X = 1e6 * rng.normal(size=(60, 2))
    y = rng.integers(2, size=60)
    with pytest.warns(UserWarning, match="did not reach tol"):
        model = IncrementalSVC(kernel="linear", C=1e8, tol=1e-10).fit(X, y)
    assert model.kkt_violation() > model.tol


def with_a_column(mean, spread, n_rows=1000, seed=0):
    """Four standard features that decide the label, then one of noise."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    y = X @ [1, -1, 0.5, 0] + rng.normal(0, 0.6, n_rows) > 0
    return np.column_stack([X, rng.normal(mean, spread, n_rows)]), y.astype(int)


def padded_and_sparse(X):
    return sparse.csr_array(np.pad(X, [(0, 0), (0, 200)]))


@pytest.mark.parametrize("form", [np.asarray, padded_and_sparse])
@pytest.mark.parametrize("spread", [1, 1e6])
def test_a_linear_model_with_a_column_far_from_zero(spread, form, tmp_path):
    X, y = with_a_column(-8e7, spread)
    model = IncrementalSVC(kernel="linear", tol=0.01).fit(form(X[:300]), y[:300], sample_ids=range(300))
    model.forget([0, 1]).save(tmp_path / "model")
    model = IncrementalSVC.load(tmp_path / "model").forget(2)
    assert model.kkt_violation() < model.tol

    # A column of spread 30 is already all but free of the penalty, and LIBSVM can still solve it.
    tame = X.copy()
    tame[:, 4] = (X[:, 4] + 8e7) * min(30 / spread, 1)
    expected = SVC(kernel="linear").fit(tame[3:300], y[3:300]).decision_function(tame)
    np.testing.assert_allclose(model.decision_function(form(X)), expected, atol=0.1)
    np.testing.assert_allclose(form(X) @ model.coef_[0] + model.intercept_, expected, atol=0.1)
    without_it = SVC(kernel="linear").fit(X[3:300, :4], y[3:300]).score(X[300:, :4], y[300:])
    assert model.score(form(X[300:]), y[300:]) == pytest.approx(without_it, abs=0.02)


def test_kkt_violation_shows_what_rounding_hides_from_the_solver():
    X, y = with_a_column(0, 1e9, n_rows=60)
    with pytest.warns(UserWarning, match="did not reach tol"):
        model = IncrementalSVC(kernel="linear").fit(X, y)
    assert model.kkt_violation() > model.tol


def test_the_path_gets_through_hundreds_of_ties():
    """A wide column defeats SMO, and the path starts where w is 0 and a whole class is on the margin."""
    X, y = with_a_column(0, 1e3, n_rows=1600, seed=2)
    y += X[:, 3] > 1
    model = IncrementalSVC(kernel="linear").fit((X - X.mean(axis=0))[:600], y[:600])
    assert model.kkt_violation() < model.tol


@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly"])
def test_truly_sparse_rows(kernel):
    X = sparse.random_array((120, 400), density=0.02, format="csr", rng=0)
    y = np.arange(120) % 3
    model = IncrementalSVC(kernel=kernel, gamma=0.5, coef0=1, tol=1e-8)
    model.fit(X[:100], y[:100], sample_ids=range(100))
    for i in range(100, 120):
        row = X[[i]]
        if i % 2 == 0:  # dense rows may join a sparse model
            row = row.toarray()
        model.partial_fit(row, y[[i]])
        model.forget(i - 100)
    support, _, _ = model.expansion()
    assert sparse.issparse(support)
    assert_matches_libsvm(model, X[20:].toarray(), y[20:], scores_within=1e-5)


@pytest.mark.parametrize("code", ["ovo", "dense", "sparse"])
def test_single_precision_and_small_caches_stay_within_tol(code):
    digits = load_dataset("digits")
    X = digits.X.reshape(-1, 64)
    y = digits.y % 5
    models = [IncrementalSVC(C=10, code=code, cache_size=size, random_state=0) for size in (0.05, 1024)]
    for model in models:
        model.fit(X[:1500], y[:1500], sample_ids=range(1500))
        model.partial_fit(X[1500:], y[1500:])
        model.forget([0, 1])

    exact = IncrementalSVC(C=10, code=models[0].code_, gamma=models[0].gamma_, tol=1e-9).fit(X[2:], y[2:])
    expected = exact.column_scores(X)
    for model in models:
        assert model.kkt_violation() < model.tol
        np.testing.assert_allclose(model.column_scores(X), expected, atol=5e-3, equal_nan=False)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gamma": 0.5},
        {"C": 0.01},
        {"kernel": "linear"},
        {"code": "ova", "decoder": "llw"},
        {"class_weight": "balanced"},
    ],
    ids=str,
)
def test_leave_one_out_equals_refitting(settings):
    rng = np.random.default_rng(0)
    y = np.append(np.arange(45) % 3, 3)  # the last class has a single row
    X = rng.normal(size=(46, 2)) + y[:, np.newaxis]
    model = IncrementalSVC(tol=1e-9, **settings).fit(X, y, sample_ids=range(46))
    model.forget(0).relabel(7, y[7])
    X = X[1:]
    y = y[1:]
    scores_before = model.column_scores(X)
    assert np.isfinite(scores_before).all()

    expected = []
    for i in range(len(y)):
        others = np.arange(len(y)) != i
        refit = IncrementalSVC(**model.get_params()).fit(X[others], y[others])
        expected.append(refit.predict(X[[i]])[0])
    np.testing.assert_array_equal(model.leave_one_out(), expected)
    np.testing.assert_array_equal(model.column_scores(X), scores_before)


@pytest.mark.slow
def test_letter_with_its_repeated_rows(table_split):
    X, X_test, y, _ = table_split("letter")
    model = IncrementalSVC(C=10, tol=1e-6).fit(X, y, sample_ids=range(len(y)))
    repeated_X = X[:100]
    repeated_y = y[:100].copy()
    repeated_y[::2] = (repeated_y[::2] + 1) % 26  # every other copy contradicts its original
    for row, label in zip(repeated_X, repeated_y, strict=True):
        model.partial_fit([row], [label])

    libsvm = SVC(C=10, gamma=model.gamma_, tol=1e-6, decision_function_shape="ovo")
    libsvm.fit(np.vstack([X, repeated_X]), np.append(y, repeated_y))
    assert model.kkt_violation() < 1e-6
    np.testing.assert_allclose(model.column_scores(X_test[:500]), libsvm.decision_function(X_test[:500]), atol=1e-3)
