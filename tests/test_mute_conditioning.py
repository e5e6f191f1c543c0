"""The default codes are well conditioned, at any size and by any method."""

import itertools
import math

import numpy as np
import pytest

from ecoc_lit import MuteCode, design_mute
from ecoc_lit.mute.conditioning import conditioning
from ecoc_lit.mute.objective import Task, distances, min_distance, random_words
from ecoc_lit.mute.repair import hadamard_words, nearly_one_hot, spread

METHODS = ["auto", "ilp", "narrow", "shuffle"]
FLOOR = 0.25 - 1e-6


def clustered_weights(n, seed=0):
    """Classes that are points in a plane: weights of low rank, which flatten a code the most."""
    points = np.random.default_rng(seed).normal(size=(n, 2))
    return np.exp(-((points[:, None] - points) ** 2).sum(axis=2)) - np.eye(n)


def ratio_by_svd(codewords):
    """The conditioning of a code, or of a stack of codes."""
    values = np.linalg.svd(codewords - codewords.mean(axis=-2, keepdims=True), compute_uv=False)
    rank = min(codewords.shape[-2:]) - 1
    return values[..., rank - 1] / values[..., 0]


def assert_conditioned(code, weights, n_bits, n_hot, floor=FLOOR):
    assert code.codewords.shape == (len(weights), n_bits)
    assert set(code.codewords.flat) == {0, 1}
    assert (code.codewords.sum(axis=1) == n_hot).all()
    assert code.min_distance >= 2
    assert code.conditioning == pytest.approx(ratio_by_svd(code.codewords), abs=1e-6)
    assert code.conditioning >= floor
    assert code.objective == pytest.approx(Task(weights, n_bits, n_hot).objective(code.codewords))
    assert code.objective == pytest.approx(code.history[-1])
    assert (np.diff(code.history) >= 0).all()


def every_code(n, n_bits, n_hot):
    """The order of the bits is immaterial, so the first class always has the first word."""
    words = np.array([word for word in itertools.product([0, 1], repeat=n_bits) if sum(word) == n_hot], np.int8)
    other_words = itertools.permutations(range(1, len(words)), n - 1)
    return words[np.array([(0, *rest) for rest in other_words])]


@pytest.mark.parametrize(("n", "n_bits", "n_hot"), [(3, 4, 2), (4, 4, 2), (4, 6, 3), (5, 5, 2), (5, 6, 4), (6, 5, 3)])
def test_against_the_best_well_conditioned_code(n, n_bits, n_hot):
    codes = every_code(n, n_bits, n_hot)
    codes = codes[ratio_by_svd(codes) >= FLOOR]
    first, second = np.triu_indices(n, k=1)
    apart = (codes[:, first] != codes[:, second]).sum(axis=2)
    for seed in range(3):
        weights = clustered_weights(n, seed)
        values = len(first) * apart.min(axis=1) + apart @ weights[first, second]
        for method in METHODS:
            code = design_mute(weights, n_bits=n_bits, n_hot=n_hot, method=method, random_state=seed)
            assert_conditioned(code, weights, n_bits, n_hot)
            assert code.objective <= values.max() + 1e-9 <= code.upper_bound + 2e-9
            if method == "auto":
                assert code.objective == pytest.approx(values.max(), rel=0.01)
                assert code.min_distance == apart.min(axis=1).max()


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_singular_only_when_asked(method):
    weights = clustered_weights(10)
    options = {"n_hot": 4, "method": method, "effort": 0.2, "random_state": 0}
    plain = design_mute(weights, conditioned=False, **options)
    code = design_mute(weights, **options)
    assert plain.conditioning < 0.1
    assert_conditioned(code, weights, 10, 4)
    assert code.min_distance == plain.min_distance == 4
    assert code.objective > 0.95 * plain.objective
    assert_conditioned(design_mute(weights, time_limit=1e-6, **options), weights, 10, 4)


@pytest.mark.parametrize("seed", range(40))
def test_random_sizes(seed):
    rng = np.random.default_rng(seed)
    n_bits = int(rng.integers(2, 25))
    n_hot = int(rng.choice([1, n_bits - 1, n_bits // 2, rng.integers(1, n_bits), rng.integers(1, n_bits)]))
    wanted_classes = rng.choice([2, 3, n_bits, n_bits, n_bits + 1, 2 * n_bits])
    n = int(min(wanted_classes, math.comb(n_bits, n_hot)))
    weights = clustered_weights(n, seed) * rng.choice([0, 1, 1, 30])
    code = design_mute(weights, n_bits=n_bits, n_hot=n_hot, effort=0.2, random_state=seed)
    assert_conditioned(code, weights, n_bits, n_hot)


@pytest.mark.parametrize(
    ("n", "n_bits", "n_hot", "distance", "floor"),
    [
        (16, 16, 8, 8, FLOOR),
        (30, 30, 2, 2, FLOOR),
        (41, 41, 37, 2, FLOOR),  # distance gives way
        (128, 128, 64, 64, 0.07),
        (150, 128, 64, 64, 0.07),
    ],
)
def test_sizes_whose_farthest_words_are_singular(n, n_bits, n_hot, distance, floor):
    weights = clustered_weights(n)
    code = design_mute(weights, n_bits=n_bits, n_hot=n_hot, effort=0.2, random_state=0)
    assert_conditioned(code, weights, n_bits, n_hot, floor)
    assert code.min_distance >= distance


@pytest.mark.parametrize(("n", "n_hot"), [(10, 4), (26, 8)])
def test_the_weights_decide_who_gets_which_word(n, n_hot):
    weights = clustered_weights(n)
    apart = distances(design_mute(weights, n_hot=n_hot, random_state=0).codewords)
    rng = np.random.default_rng(0)
    orders = [rng.permutation(n) for _ in range(500)]
    assert (weights * apart).sum() > max((weights * apart[np.ix_(order, order)]).sum() for order in orders)


def test_a_well_conditioned_code_is_left_alone():
    options = {"n_bits": 8, "n_hot": 4, "effort": 0.2, "random_state": 0}
    plain = design_mute(clustered_weights(30), conditioned=False, **options)
    assert plain.conditioning >= FLOOR
    np.testing.assert_array_equal(design_mute(clustered_weights(30), **options).codewords, plain.codewords)


def test_spreading_keeps_the_distance_and_its_input():
    for seed in range(10):
        rng = np.random.RandomState(seed)
        words = random_words(20, 20, 8, rng)
        original = words.copy()
        spread_out = spread(words, min_distance(words), rng)
        np.testing.assert_array_equal(words, original)
        assert min_distance(spread_out) >= min_distance(words)
        assert conditioning(words) < FLOOR <= conditioning(spread_out)


def test_the_last_resort_has_full_rank():
    rng = np.random.RandomState(0)
    for n_bits in [*range(2, 14), 50]:
        for n_hot in range(1, n_bits):
            for n in {2, n_bits, min(n_bits + 2, math.comb(n_bits, n_hot))}:
                words = nearly_one_hot(n, n_bits, n_hot, rng)
                assert words.sum(axis=1).tolist() == [n_hot] * n
                assert min_distance(words) >= 2
                n_shared = min(n_hot, n_bits - n_hot) - 1
                has_room = n <= n_bits and n_bits >= 3 * n_shared
                assert ratio_by_svd(words) > (0.26 if has_room else 1e-3)


def test_hadamard_words_at_every_size_that_has_them():
    for n_bits in (2, 4, 8, 16):
        for n in range(2, 2 * n_bits - 1):
            words = hadamard_words(n, n_bits, n_bits // 2)
            assert words.sum(axis=1).tolist() == [n_bits // 2] * n
            assert min_distance(words) >= n_bits // 2
            assert ratio_by_svd(words) >= FLOOR
    for size in [(12, 12, 6), (8, 8, 3), (15, 8, 4)]:
        assert hadamard_words(*size) is None


def test_a_loaded_code_reports_its_conditioning(tmp_path):
    code = design_mute(clustered_weights(6), random_state=0)
    code.save(tmp_path / "code")
    assert MuteCode.load(tmp_path / "code").conditioning == code.conditioning >= FLOOR
