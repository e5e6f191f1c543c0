"""After any sequence of operations, IncrementalSVC equals a fresh LIBSVM fit of the rows that remain."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.svm import SVC

from ecoc_lit import IncrementalSVC, load_dataset
from ecoc_lit.svm import ensemble

pytestmark = pytest.mark.filterwarnings("error:.*did not reach tol", "ignore:Solver terminated early")


def rounding_shift(oracle, scores, signs, bounds):
    """What LIBSVM would add to its bias if it did not take a coefficient of 1e-17 for a margin row."""
    share = np.zeros(len(signs))
    share[oracle.support_] = np.abs(oracle.dual_coef_[0]) / bounds[oracle.support_]
    if ((share > 1e-12) & (share < 1 - 1e-12)).any():
        return 0
    can_rise = (share < 0.5) == (signs > 0)
    return ((signs - scores)[can_rise].max() + (signs - scores)[~can_rise].min()) / 2


def assert_matches_libsvm(model, X, y, weights=None, scores_within=2e-3):
    """Checks optimality by the duality gap, then compares with LIBSVM, whose single precision limits the match."""
    weights = np.ones(len(y)) if weights is None else weights
    X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
    assert model.classes_.tolist() == sorted(set(y.tolist()))
    assert model.kkt_violation() < 1e-6
    if len(model.classes_) < 2:
        return
    if model.class_weight == "balanced":
        weights = weights * [weights.sum() / len(model.classes_) / weights[y == label].sum() for label in y]
    kernel = {"gamma": model.gamma_, "degree": model.degree, "coef0": model.coef0}
    K, scores = pairwise_kernels(X, metric=model.kernel, filter_params=True, **kernel), model.column_scores(X)
    support, coef, _ = model.expansion()
    K_support = pairwise_kernels(support, metric=model.kernel, filter_params=True, **kernel)
    for column, a, found in zip(model.code_.T, coef.toarray(), scores.T, strict=True):
        signs = column[np.searchsorted(model.classes_, y)]
        used = signs != 0
        K_used = K[np.ix_(used, used)]
        oracle = SVC(C=model.C, kernel="precomputed", tol=1e-7, max_iter=10**6).fit(K_used, signs[used], weights[used])
        b = oracle.dual_coef_[0]
        expected = np.abs(b).sum() - b @ K_used[np.ix_(oracle.support_, oracle.support_)] @ b / 2
        dual = np.abs(a).sum() - a @ K_support @ a / 2
        primal = a @ K_support @ a / 2 + model.C * weights[used] @ np.maximum(1 - signs[used] * found[used], 0)
        assert abs(a.sum()) < 1e-9 * max(np.abs(a).max(), 1)
        assert primal == pytest.approx(dual, rel=1e-6, abs=1e-7 * model.C * len(y))  # proves optimality by itself
        if oracle.fit_status_:  # LIBSVM ran out of iterations
            assert dual >= expected * (1 - 1e-5)
            continue
        assert dual == pytest.approx(expected, rel=1e-5, abs=1e-9)  # LIBSVM's kernel is single precision
        expected = oracle.decision_function(K[:, used])
        expected += rounding_shift(oracle, expected[used], signs[used], model.C * weights[used])
        on_margin = oracle.support_[(np.abs(b) > 1e-9) & (np.abs(b) < model.C * weights[used][oracle.support_] - 1e-9)]
        oracles_error = np.abs(expected[used] - signs[used])[on_margin].max(initial=0)
        # An ill-conditioned kernel magnifies that error in the scores of the other rows.
        np.testing.assert_allclose(found, expected, atol=scores_within + 100 * oracles_error, rtol=1e-3)


class Shadow:
    """Applies random operations to a model, and keeps its own list of the rows that should remain."""

    def __init__(self, seed, **settings):
        self.rng = rng = np.random.default_rng(seed)
        self.on_lattice, self.weighted, self.held, self.next_id = rng.random() < 0.5, rng.random() < 0.4, {}, 0
        drawn = {
            "kernel": str(rng.choice(["linear", "rbf", "rbf", "poly"])),
            "gamma": [0.5, "scale"][rng.integers(2)],
            "C": float(rng.choice([0.01, 1, 30])),
            "code": str(rng.choice(["ovo", "ovo", "ova", "dense", "sparse", "decoc", "hadamard", "ordinal"])),
            "class_weight": [None, None, None, "balanced"][rng.integers(4)],
        }
        self.model = IncrementalSVC(tol=1e-8, degree=2, coef0=1, random_state=0, **drawn | settings)

    def add(self, n, method="partial_fit", n_classes=4):
        y = self.rng.integers(n_classes, size=n)
        X = self.rng.normal(size=(n, 2)) + 1.5 * np.column_stack([y % 2, y // 2])
        X = X.round() if self.on_lattice else X  # many repeated rows, with equal and with opposite labels
        weights = self.rng.choice([0, 0.5, 1, 3], n, p=[0.1, 0.3, 0.3, 0.3]) if self.weighted else np.ones(n)
        ids = range(self.next_id, self.next_id + n)
        getattr(self.model, method)(X, y, sample_weight=weights, sample_ids=ids)
        self.held = (self.held if method == "partial_fit" else {}) | dict(
            zip(ids, zip(X, y, weights, strict=True), strict=True)
        )
        self.next_id += n

    def forget(self, ids):
        self.model.forget(ids)
        for i in ids:
            del self.held[i]

    def forget_some(self, n):
        self.forget(self.rng.permutation(list(self.held))[:n].astype(int).tolist())

    def step(self):
        match self.rng.choice(9, p=[0.3, 0.12, 0.3, 0.08, 0.05, 0.05, 0.05, 0.02, 0.03]) if self.held else 0:
            case 0:
                self.add(1)
            case 1:
                self.add(self.rng.integers(2, 25), n_classes=self.rng.integers(2, 6))
            case 2:
                self.forget_some(1)
            case 3:
                self.forget_some(self.rng.integers(2, 12))
            case 4:
                label = self.rng.integers(5)
                self.forget([i for i, (_, y, _) in self.held.items() if y == label])
            case 5:
                self.model.move_C(float(self.rng.choice([0.01, 0.3, 1, 30])))
            case 6:
                self.model = pickle.loads(pickle.dumps(self.model))
            case 7:
                self.add(30, "fit")
            case 8:
                self.forget_some(len(self.held))

    def check(self):
        if self.held:
            assert_matches_libsvm(self.model, *map(np.array, zip(*self.held.values(), strict=True)))
        else:
            assert len(self.model.classes_) == 0


@pytest.mark.parametrize("seed", [*range(25), *(pytest.param(s, marks=pytest.mark.slow) for s in range(25, 250))])
def test_any_mix_of_operations(seed):
    shadow = Shadow(seed)
    for step in range(60):
        shadow.step()
        if step % 4 == 3:
            shadow.check()


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("on_lattice", [False, True])
@pytest.mark.parametrize("n_updates", [600, pytest.param(10_000, marks=pytest.mark.slow)])
def test_single_updates_stay_exact_and_on_the_path(kernel, on_lattice, n_updates, monkeypatch):
    shadow = Shadow(1, kernel=kernel, gamma=0.5, C=10, code="ovo", class_weight=None)
    shadow.on_lattice, fallbacks, solve = on_lattice, [], ensemble.solve_machine
    shadow.add(200, "fit")
    monkeypatch.setattr(ensemble, "solve_machine", lambda *arguments: fallbacks.append(1) or solve(*arguments))
    for _ in range(n_updates // 2):
        shadow.add(1)
        shadow.forget_some(1)
    shadow.check()
    assert len(fallbacks) <= n_updates // 200


def test_iris_sorted_by_class_one_row_at_a_time():
    iris, model = load_dataset("iris"), IncrementalSVC(tol=1e-8)
    for row, label in zip(iris.X, iris.y, strict=True):
        model.partial_fit([row], [label])
    assert model.gamma_ == pytest.approx(1 / (4 * iris.X.var()))
    assert_matches_libsvm(model, iris.X, iris.y, scores_within=1e-5)


@pytest.mark.parametrize("batch", [1, 60])
def test_every_coefficient_at_its_limit(batch):
    X, y = np.random.default_rng(0).normal(size=(60, 3)), np.arange(60) % 2
    model = IncrementalSVC(C=0.01, gamma=0.3, tol=1e-8)
    for start in range(0, 60, batch):
        model.partial_fit(X[start : start + batch], y[start : start + batch])
    np.testing.assert_allclose(np.abs(model.expansion()[1].toarray()), np.full((1, 60), 0.01))
    assert_matches_libsvm(model, X, y, scores_within=1e-6)


def duality_gap(model, X, y):
    """Relative gap between the primal and the dual of a linear one-column model; 0 only at the optimum."""
    support, coef, _ = model.expansion()
    half_w_squared = ((coef @ support) ** 2).sum() / 2
    primal = half_w_squared + model.C * np.maximum(1 - (2 * y - 1) * model.decision_function(X), 0).sum()
    return 1 - (abs(coef).sum() - half_w_squared) / primal


@pytest.mark.parametrize("C", [1e-8, 1, 1e3])
def test_unscaled_features_under_a_linear_kernel(C):
    wine = load_dataset("wine")
    X, y = wine.X[:, [0, 1, 4, 12]], (wine.y == 1).astype(int)
    model = IncrementalSVC(kernel="linear", C=C, tol=1e-4).fit(X[:170], y[:170], sample_ids=range(170))
    for i in range(170, 178):
        model.partial_fit(X[[i]], y[[i]]).forget(i - 170)
    assert model.kkt_violation() < 2e-4
    assert abs(duality_gap(model, X[8:], y[8:])) < 1e-3


@pytest.mark.parametrize("C", [1e-10, 1e4, 1e8])
def test_extreme_C_on_overlapping_classes(C):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(150, 2)), rng.integers(2, size=150)
    model = IncrementalSVC(C=C, gamma=1).fit(X[:140], y[:140], sample_ids=range(140))
    for i in range(140, 150):
        model.partial_fit(X[[i]], y[[i]]).forget(i - 140)
    assert model.kkt_violation() < 1e-3


def test_an_unreachable_tolerance_is_not_silent():
    rng = np.random.default_rng(0)
    X, y = 1e6 * rng.normal(size=(60, 2)), rng.integers(2, size=60)
    with pytest.warns(UserWarning, match="did not reach tol"):
        IncrementalSVC(kernel="linear", C=1e8, tol=1e-10).fit(X, y)


@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly"])
def test_truly_sparse_rows(kernel):
    X = sparse.random_array((120, 400), density=0.02, format="csr", rng=0)
    y, model = np.arange(120) % 3, IncrementalSVC(kernel=kernel, gamma=0.5, coef0=1, tol=1e-8)
    model.fit(X[:100], y[:100], sample_ids=range(100))
    for i in range(100, 120):
        model.partial_fit(X[[i]] if i % 2 else X[[i]].toarray(), y[[i]]).forget(i - 100)
    assert sparse.issparse(model.expansion()[0])
    assert_matches_libsvm(model, X[20:].toarray(), y[20:], scores_within=1e-5)


@pytest.mark.parametrize("code", ["ovo", "dense", "sparse"])
@pytest.mark.parametrize("cache_size", [0.05, 1024])
def test_single_precision_and_small_caches_stay_within_tol(code, cache_size):
    digits = load_dataset("digits")
    X, y = digits.X.reshape(-1, 64), digits.y % 5
    model = IncrementalSVC(C=10, code=code, cache_size=cache_size, random_state=0)
    model.fit(X[:1500], y[:1500], sample_ids=range(1500)).partial_fit(X[1500:], y[1500:]).forget([0, 1])
    exact = IncrementalSVC(C=10, code=model.code_, gamma=model.gamma_, tol=1e-9).fit(X[2:], y[2:])
    assert model.kkt_violation() < model.tol
    np.testing.assert_allclose(model.column_scores(X), exact.column_scores(X), atol=5e-3)


@pytest.mark.parametrize(
    "settings",
    [{}, {"C": 0.01}, {"kernel": "linear"}, {"code": "ova", "decoder": "llw"}, {"class_weight": "balanced"}],
    ids=str,
)
def test_leave_one_out_equals_refitting(settings):
    rng = np.random.default_rng(0)
    y = np.append(np.arange(45) % 3, 3)  # the last class has a single row
    X = rng.normal(size=(46, 2)) + y[:, None]
    model = IncrementalSVC(gamma=0.5, tol=1e-9, **settings).fit(X, y, sample_ids=range(46)).forget(0)
    before, X, y = model.column_scores(X[1:]), X[1:], y[1:]
    refits = [IncrementalSVC(**model.get_params()).fit(np.delete(X, i, 0), np.delete(y, i)) for i in range(45)]
    np.testing.assert_array_equal(model.leave_one_out(), [m.predict(X[[i]])[0] for i, m in enumerate(refits)])
    np.testing.assert_array_equal(model.column_scores(X), before)


@pytest.mark.slow
def test_letter_with_its_repeated_rows(table_split):
    X, X_test, y, _ = table_split("letter")
    model = IncrementalSVC(C=10, tol=1e-6).fit(X, y, sample_ids=range(len(y)))
    for i in range(100):
        model.partial_fit(X[[i]], [y[i] if i % 2 else (y[i] + 1) % 26])
    X, y = np.vstack([X, X[:100]]), np.append(y, np.where(np.arange(100) % 2, y[:100], (y[:100] + 1) % 26))
    oracle = SVC(C=10, gamma=model.gamma_, tol=1e-6, decision_function_shape="ovo").fit(X, y)
    assert model.kkt_violation() < 1e-6
    np.testing.assert_allclose(model.column_scores(X_test[:500]), oracle.decision_function(X_test[:500]), atol=1e-3)
