import tracemalloc

import numpy as np
import pytest
from scipy import optimize, special, stats

from ecoc_lit import couple, decode, make_code, summarize_code
from ecoc_lit.ecoc.decoding import DECODERS, Decoder, count_hits

MATLAB_LOSSES = {
    "hamming": lambda u: (1 - np.sign(u)) / 2,
    "linear": lambda u: (1 - u) / 2,
    "hinge": lambda u: np.maximum(0, 1 - u) / 2,
    "exponential": lambda u: np.exp(-u) / 2,
    "logit": lambda u: np.log(1 + np.exp(-u)) / (2 * np.log(2)),
    "binodeviance": lambda u: np.log(1 + np.exp(-2 * u)) / (2 * np.log(2)),
    "quadratic": lambda u: (1 - u) ** 2 / 2,
}


@pytest.mark.parametrize(("name", "n_classes"), [("dense", 6), ("sparse", 8), ("ovo", 25), ("ova", 4), ("ordinal", 5)])
def test_coupling_is_as_good_as_a_general_optimiser(name, n_classes):
    code = make_code(name, n_classes, random_state=0)
    rng = np.random.default_rng(0)
    sizes = rng.uniform(1, 9, code.shape[1])

    def divergence(p, r):
        predicted = p @ (code > 0) / (p @ (code != 0))
        return sizes @ (special.rel_entr(r, predicted) + special.rel_entr(1 - r, 1 - predicted))

    def divergence_of_logits(logits, r):
        return divergence(special.softmax(logits), r)

    column_probabilities = rng.uniform(0.02, 0.98, (4, code.shape[1]))
    coupled = couple(column_probabilities, code, sizes)
    for r, found in zip(column_probabilities, coupled, strict=True):
        best = optimize.minimize(divergence_of_logits, np.zeros(n_classes), args=(r,))
        assert divergence(found, r) < best.fun + 1e-3


def by_definition(name, f, code):
    """One example's distances, written straight from each rule's formula."""
    x = np.sign(f)
    u = code * f
    used = code != 0
    a = (u > 0).sum(1)
    e = (u < 0).sum(1)
    beta = stats.beta(a + 1, e + 1)
    hamming = np.abs(x - code).sum(1) / 2
    between_codewords = np.abs(code[:, None] - code).sum(2) / 2
    rules = {}
    for loss_name, loss in MATLAB_LOSSES.items():
        rules[loss_name] = loss(u).mean(1)
        rules[f"mean_{loss_name}"] = (used * loss(u)).sum(1) / used.sum(1)
    rules |= {
        "hamming": hamming,
        "inverse_hamming": -np.linalg.inv(between_codewords) @ hamming,
        "euclidean": np.sqrt(((x - code) ** 2).sum(1)),
        "attenuated_euclidean": np.sqrt((used * (x - code) ** 2).sum(1)),
        "laplacian": (a + e + 2) / (a + 1),
        "beta_density": 1 - beta.ppf(np.maximum(0, beta.cdf(a / (a + e)) - 1 / 3)),
        "llw": (-u).sum(1) / used.sum(1),
        "elw": (used * np.exp(-u)).sum(1) / used.sum(1),
        "soft_vote": (used / (1 + np.exp(6 * u + 3))).sum(1),
    }
    rules["ecoc_one"] = rules["attenuated_euclidean"]
    return rules[name]


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("design", ["ovo", "dense", "sparse"])
def test_each_rule_equals_its_definition(name, design):
    code = make_code(design, 6, random_state=0)
    scores = np.random.default_rng(0).normal(size=(8, code.shape[1]))
    scores[0, :2] = 0
    distances = -Decoder(code, name)(scores)
    expected = [by_definition(name, f, code) for f in scores]
    np.testing.assert_allclose(distances, expected, atol=1e-9, equal_nan=False)


def test_loss_weighting_uses_each_classes_training_accuracy():
    rng = np.random.default_rng(0)
    code = make_code("sparse", 5, random_state=0)
    y = np.arange(100) % 5
    scores = code[y] + rng.normal(size=(100, code.shape[1]))
    is_right = np.sign(scores) == code[y]
    accuracy = np.array([is_right[y == k].mean(axis=0) for k in range(5)])
    weights = accuracy / accuracy.sum(axis=1, keepdims=True)
    expected = scores @ (weights * code).T
    decoder = Decoder.trained(code, "llw", lambda: count_hits(scores, y, code))
    np.testing.assert_allclose(decoder(scores), expected, atol=1e-8)
    np.testing.assert_array_equal(decode(scores, code, "llw", weights=accuracy), expected.argmax(axis=1))


def corrupted_codewords(code, rng, n=60):
    """Codewords with as many flips as the code promises to correct, half of them aimed at another class."""
    radius = summarize_code(code).errors_corrected
    y = rng.integers(len(code), size=n)
    rivals = (y + rng.integers(1, len(code), size=n)) % len(code)
    for_the_rival = np.where(code[rivals] != 0, code[rivals], 1)  # what the left-out bits say
    received = np.where(code[y] != 0, code[y], for_the_rival).astype(float)
    for i, (word, rival) in enumerate(zip(code[y], code[rivals], strict=True)):
        is_aimed = i % 2 == 1
        flippable = np.flatnonzero(word * rival < 0) if is_aimed else np.flatnonzero(word)
        received[i, rng.permutation(flippable)[:radius]] *= -1
    return received, y


@pytest.mark.parametrize("seed", range(30))
def test_any_errors_within_the_radius_are_corrected(seed):
    rng = np.random.default_rng(seed)
    design = ["dense", "hadamard", "exhaustive", "ova", "ordinal"][seed % 5]
    class_limit = 9 if design == "exhaustive" else 40
    code = make_code(design, rng.integers(3, class_limit), random_state=seed)
    received, y = corrupted_codewords(code, rng)
    for name in set(DECODERS) - {"inverse_hamming"}:
        np.testing.assert_array_equal(decode(received, code, name), y, err_msg=name)
    of_any_size = received * rng.lognormal(0, 4, received.shape)
    np.testing.assert_array_equal(decode(of_any_size, code, "hamming"), y)


@pytest.mark.parametrize("seed", range(12))
def test_errors_within_the_radius_are_corrected_whatever_the_left_out_bits_say(seed):
    rng = np.random.default_rng(seed)
    design = ["sparse", "ovo", "ternary"][seed % 3]
    code = make_code(design, rng.integers(3, 7), random_state=seed)
    received, y = corrupted_codewords(code, rng)
    for name in ("soft_vote", "attenuated_euclidean"):
        np.testing.assert_array_equal(decode(received, code, name), y, err_msg=name)


@pytest.mark.parametrize("size", [1e3, 1e300])
def test_one_huge_wrong_score(size):
    code = make_code("hadamard", 8, random_state=0)[:, :6]
    assert summarize_code(code).min_row_distance == 3
    for bit in range(6):
        scores = code.astype(float)
        scores[:, bit] *= -size
        for name in ("hamming", "soft_vote"):
            np.testing.assert_array_equal(decode(scores, code, name), np.arange(8))
        for name in DECODERS:
            assert np.isfinite(Decoder(code, name)(scores)).all(), name


@pytest.mark.parametrize("name", ["hamming", "soft_vote", "logit", "llw", "beta_density", "mean_exponential"])
def test_a_tie_goes_to_the_first_class_in_any_batch(name):
    code = make_code("dense", 12, n_bits=20, random_state=0)
    signs = np.random.default_rng(0).choice([-1, 1], (500, 20))
    agreement = signs @ code.T
    n_nearest = (agreement == agreement.max(axis=1, keepdims=True)).sum(axis=1)
    assert (n_nearest[:40] > 1).any()
    expected = agreement.argmax(axis=1)
    scores = 0.3 * signs
    np.testing.assert_array_equal(decode(scores, code, name), expected)
    one_at_a_time = [decode([row], code, name)[0] for row in scores[:40]]
    np.testing.assert_array_equal(one_at_a_time, expected[:40])


@pytest.mark.parametrize("name", ["soft_vote", "hamming", "beta_density", "elw"])
def test_memory_does_not_grow_as_rows_times_classes_times_bits(name):
    code = make_code("ovo", 60)
    y = np.arange(1000) % 60
    noise = np.random.default_rng(0).normal(size=(1000, code.shape[1]))
    scores = np.where(code[y] != 0, code[y], noise)
    tracemalloc.start()
    try:
        decoded = decode(scores, code, name)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(decoded, y)
    assert peak < scores.nbytes


def test_coupling_survives_certain_and_contradictory_columns():
    code = make_code("ovo", 4)
    probabilities = couple([[1, 1, 1, 0, 1, 0], [1, 0, 1, 1, 0, 1]], code)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert np.isfinite(probabilities).all()
    assert probabilities[0, 0] > 0.99
