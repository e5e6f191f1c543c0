import tracemalloc

import numpy as np
import pytest

from ecoc_lit import learn_code, make_code, summarize_code
from ecoc_lit.ecoc.coding import n_splits

NAMES = ["ovo", "ova", "dense", "sparse", "exhaustive", "ternary", "ordinal", "hadamard"]


def assert_valid(code):
    """Checks a code with plain Python sets, independently of `check_code`."""
    rows, columns = list(map(tuple, code.tolist())), list(map(tuple, code.T.tolist()))
    assert code.dtype == np.int8 and set(code.flat) <= {-1, 0, 1}
    assert len(set(rows)) == len(rows) and all(map(any, rows))
    assert all(1 in column and -1 in column for column in columns)
    assert len({max(column, tuple(-v for v in column)) for column in columns}) == len(columns)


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
        most = n_splits(n_classes, name == "sparse")
        least = int(np.ceil(np.log2(n_classes)))
        for n_bits in {least, min(least + 1, most), min(max(most - 1, least), 150), min(most, 150)}:
            code = make_code(name, n_classes, n_bits=n_bits, random_state=n_bits)
            assert code.shape == (n_classes, n_bits)
            assert_valid(code)


def best_of_draws(n_classes, n_bits, zeros, n_draws=10_000):
    """The usual recipe: draw columns until they are usable, and keep the best of many codes."""
    rng, best, (first, second) = np.random.default_rng(0), 0, np.triu_indices(n_classes, k=1)
    symbols = np.array([1, -1, 0, 0] if zeros else [1, -1], np.float32)
    for _ in range(n_draws):
        columns = np.empty((0, n_classes), np.float32)
        while len(columns) < n_bits:
            drawn = symbols[rng.integers(len(symbols), size=(2 * n_bits, n_classes))]
            columns = np.vstack([columns, drawn[(drawn.max(1) > 0) & (drawn.min(1) < 0)]])
            if n_classes < 20:  # with more, repeats are too rare to matter
                keys = np.abs(columns @ 3.0 ** np.arange(n_classes))
                columns = columns[np.sort(np.unique(keys, return_index=True)[1])]
        best = max(best, (n_bits - (columns[:n_bits].T @ columns[:n_bits])[first, second].max()) / 2)
    return best


@pytest.mark.parametrize("name", ["dense", "sparse"])
@pytest.mark.parametrize(
    "n_classes", [5, 6, 10, *(pytest.param(k, marks=pytest.mark.slow) for k in (4, 7, 8, 26, 100))]
)
def test_random_codes_match_the_best_of_ten_thousand_draws(name, n_classes):
    codes = [make_code(name, n_classes, random_state=seed) for seed in range(10)]
    assert min(summarize_code(code).min_row_distance for code in codes) >= best_of_draws(
        *codes[0].shape, name == "sparse"
    )


@pytest.mark.parametrize("n_bits", [40, 128, 300])
def test_ninety_classes_do_not_overflow(n_bits):
    code = make_code("dense", 90, n_bits=n_bits, random_state=0)
    assert_valid(code)
    differing = (code[:, None] != code[None]).sum(axis=2)[np.triu_indices(90, k=1)]
    assert summarize_code(code).min_row_distance == differing.min() >= 0.35 * n_bits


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
    with pytest.raises(ValueError, match=message):
        make_code(*arguments, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


@pytest.mark.parametrize("name", ["decoc", "forest"])
@pytest.mark.parametrize("n_classes", [2, 3, 4, 12])
@pytest.mark.parametrize("spread", [0, 1])
def test_tree_codes_separate_every_pair_even_of_identical_classes(name, n_classes, spread):
    y = np.arange(5 * n_classes) % n_classes
    code = learn_code(name, spread * np.random.default_rng(0).normal(size=(len(y), 3)), y, random_state=0)
    assert_valid(code)
    assert summarize_code(code).separation >= 1
    assert n_classes - 1 <= code.shape[1] <= (3 if name == "forest" else 1) * (n_classes - 1)
