import math
import tracemalloc

import numpy as np
import pytest

from ecoc_lit import learn_code, make_code, summarize_code
from ecoc_lit.ecoc.coding import n_splits

NAMES = ["ovo", "ova", "dense", "sparse", "exhaustive", "ternary", "ordinal", "hadamard"]


def assert_valid(code):
    """Checks a code with plain Python sets, independently of `check_code`."""
    assert code.dtype == np.int8
    assert set(code.flat) <= {-1, 0, 1}
    rows = [tuple(row) for row in code.tolist()]
    assert len(rows) >= 2
    assert len(set(rows)) == len(rows)
    assert all(any(row) for row in rows)
    columns = {tuple(column) for column in code.T.tolist()}
    mirror_images = {tuple(column) for column in (-code).T.tolist()}
    assert len(columns) == code.shape[1]
    assert columns.isdisjoint(mirror_images)
    assert all(1 in column and -1 in column for column in columns)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("n_classes", range(2, 10))
def test_every_design_is_valid_and_repeatable(name, n_classes):
    code = make_code(name, n_classes, random_state=1)
    assert_valid(code)
    assert len(code) == n_classes
    np.testing.assert_array_equal(code, make_code(name, n_classes, random_state=1))


@pytest.mark.parametrize("name", ["dense", "sparse", "hadamard"])
def test_random_codes_for_three_classes(name):
    for seed in range(500):
        assert_valid(make_code(name, 3, random_state=seed))


@pytest.mark.parametrize("name", ["dense", "sparse"])
def test_every_allowed_length_works(name):
    for n_classes in (2, 3, 4, 5, 8, 16, 33):
        least = math.ceil(math.log2(n_classes))
        most = n_splits(n_classes, zeros=name == "sparse")
        longest_tried = min(most, 150)
        near_the_bounds = np.clip([least, least + 1, most - 1, most], least, longest_tried)
        for n_bits in set(near_the_bounds.tolist()):
            code = make_code(name, n_classes, n_bits=n_bits, random_state=n_bits)
            assert code.shape == (n_classes, n_bits)
            assert_valid(code)


def draw_code(n_classes, n_bits, symbols, rng):
    """Random columns that have both signs and do not repeat or mirror each other."""
    columns = np.empty((0, n_classes), np.float32)
    while len(columns) < n_bits:
        drawn = symbols[rng.integers(len(symbols), size=(2 * n_bits, n_classes))]
        has_both_signs = (drawn.max(axis=1) > 0) & (drawn.min(axis=1) < 0)
        columns = np.vstack([columns, drawn[has_both_signs]])
        if n_classes < 20:  # with more, repeats are too rare to matter
            in_base_three = columns @ 3.0 ** np.arange(n_classes)  # a mirror image gives the negative number
            _, firsts = np.unique(np.abs(in_base_three), return_index=True)
            columns = columns[np.sort(firsts)]
    return columns[:n_bits].T


def best_of_draws(n_classes, n_bits, zeros, n_draws=10_000):
    """The usual recipe: the largest minimum distance among many random codes."""
    rng = np.random.default_rng(0)
    symbols = np.array([1, -1, 0, 0] if zeros else [1, -1], np.float32)
    pairs = np.triu_indices(n_classes, k=1)
    best = 0
    for _ in range(n_draws):
        code = draw_code(n_classes, n_bits, symbols, rng)
        products = (code @ code.T)[pairs]
        best = max(best, (n_bits - products.max()) / 2)
    return best


SLOW_CLASS_COUNTS = [pytest.param(n_classes, marks=pytest.mark.slow) for n_classes in (4, 7, 8, 26, 100)]


@pytest.mark.parametrize("name", ["dense", "sparse"])
@pytest.mark.parametrize("n_classes", [5, 6, 10, *SLOW_CLASS_COUNTS])
def test_random_codes_match_the_best_of_ten_thousand_draws(name, n_classes):
    codes = [make_code(name, n_classes, random_state=seed) for seed in range(10)]
    our_worst = min(summarize_code(code).min_row_distance for code in codes)
    n_bits = codes[0].shape[1]
    assert our_worst >= best_of_draws(n_classes, n_bits, zeros=name == "sparse")


@pytest.mark.parametrize("n_bits", [40, 128, 300])
def test_ninety_classes_do_not_overflow(n_bits):
    code = make_code("dense", 90, n_bits=n_bits, random_state=0)
    assert_valid(code)
    differing_bits = (code[:, None] != code[None]).sum(axis=2)
    closest = differing_bits[np.triu_indices(90, k=1)].min()
    assert summarize_code(code).min_row_distance == closest
    assert closest >= 0.35 * n_bits


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("dense", 5), {"n_bits": 2}, "at least 3 bits"),
        (("dense", 4), {"n_bits": 8}, "at most 7 bits"),
        (("dense", 50), {"n_bits": 10**9}, "limit"),
        (("exhaustive", 26), {}, "'dense' code needs only 48"),
        (("ternary", 9000), {}, "'dense' code"),
        (("ovo", 1000), {}, "'dense' code"),
        (("ova", 10**9), {}, "limit"),
        (("ovo", 4), {"n_bits": 5}, "has 6 bits"),
        (("hadamard", 10), {"n_bits": 20}, "from 15"),
        (("dense", 1), {}, "at least 2"),
        (("decoc", 5), {}, "learned from data"),
        (("dens", 5), {}, "unknown code 'dens'"),
    ],
)
def test_impossible_requests_are_refused_before_allocating(arguments, options, message):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            make_code(*arguments, **options)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10**6


@pytest.mark.parametrize("name", ["decoc", "forest"])
@pytest.mark.parametrize("n_classes", [2, 3, 4, 12])
@pytest.mark.parametrize("spread", [0, 1])
def test_tree_codes_separate_every_pair_even_of_identical_classes(name, n_classes, spread):
    y = np.arange(5 * n_classes) % n_classes
    X = spread * np.random.default_rng(0).normal(size=(len(y), 3))
    code = learn_code(name, X, y, random_state=0)
    assert_valid(code)
    assert summarize_code(code).separation >= 1
    n_trees = 3 if name == "forest" else 1
    nodes_per_tree = n_classes - 1
    assert nodes_per_tree <= code.shape[1] <= n_trees * nodes_per_tree
