import itertools
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torchvision.models import resnet18

from ecoc_lit import (
    CodedNetwork,
    DeepECOCClassifier,
    MuteCode,
    class_confusion,
    confusion_to_weights,
    design_mute,
    load_dataset,
    make_network,
    train_network,
)
from ecoc_lit.common.datasets import digits_split
from ecoc_lit.mute.objective import Task, distance_bound, objective_bounds

METHODS = ["auto", "ilp", "narrow", "shuffle"]


def random_weights(n, seed=0, scale=1):
    upper = np.triu(np.random.default_rng(seed).random((n, n)) ** 3, k=1) * scale
    return upper + upper.T


def objective(weights, codewords):
    """Equation 1 for a stack of codes, written out."""
    first, second = np.triu_indices(len(weights), k=1)
    apart = (codewords[..., first, :] != codewords[..., second, :]).sum(axis=-1)
    return len(first) * apart.min(axis=-1) + apart @ weights[first, second]


def assert_sound(code, weights, n_bits, n_hot):
    assert code.codewords.shape == (len(weights), n_bits)
    assert set(code.codewords.flat) == {0, 1}
    assert (code.codewords.sum(axis=1) == n_hot).all()
    assert len(np.unique(code.codewords, axis=0)) == len(weights)
    assert code.objective == pytest.approx(objective(weights, code.codewords))
    assert code.objective == pytest.approx(code.history[-1])
    assert (np.diff(code.history) >= 0).all()
    assert code.objective <= code.upper_bound < np.inf


def best_by_brute_force(weights, n_bits, n_hot):
    words = np.array([word for word in itertools.product([0, 1], repeat=n_bits) if sum(word) == n_hot], np.int8)
    # The order of the bits is immaterial, so the first class may as well have the first word.
    other_words = itertools.permutations(range(1, len(words)), len(weights) - 1)
    choices = np.array([(0, *rest) for rest in other_words])
    return objective(weights, words[choices]).max()


@pytest.mark.parametrize(
    ("n", "n_bits", "n_hot"), [(2, 2, 1), (3, 5, 2), (4, 6, 3), (5, 5, 2), (5, 6, 2), (6, 4, 2), (4, 7, 5)]
)
@pytest.mark.parametrize(("seed", "scale"), [(0, 1), (1, 1), (2, 30)])
def test_against_brute_force(n, n_bits, n_hot, seed, scale):
    weights = random_weights(n, seed, scale)
    best = best_by_brute_force(weights, n_bits, n_hot)
    for method in METHODS:
        code = design_mute(weights, n_bits=n_bits, n_hot=n_hot, method=method, conditioned=False, random_state=seed)
        assert_sound(code, weights, n_bits, n_hot)
        assert code.upper_bound >= best - 1e-9
        if method == "ilp":
            assert code.is_optimal
        if method == "auto" or code.is_optimal:
            assert code.objective == pytest.approx(best)


def test_the_bound_holds_with_no_search_to_raise_it():
    """`upper_bound` is never below the objective found, which would hide a bound that is too low."""
    for n, n_bits, n_hot in [(3, 5, 2), (4, 6, 3), (5, 5, 2), (4, 7, 5)]:
        equal = 1 - np.eye(n)  # for which the bound can be met
        for weights in (equal, random_weights(n), random_weights(n, seed=2, scale=30)):
            bound = max(objective_bounds(Task(weights, n_bits, n_hot)).values())
            assert bound >= best_by_brute_force(weights, n_bits, n_hot) - 1e-9


KNOWN_SIZES = [
    (10, 4, 4, 30),
    (10, 6, 4, 5),
    (10, 6, 5, 6),
    (11, 6, 5, 11),
    (16, 6, 4, 20),
    (12, 6, 6, 22),
    (16, 8, 8, 30),
]
KNOWN_LARGE = [(16, 6, 6, 112), (24, 8, 8, 759), (50, 4, 3, 400), (50, 4, 4, 4900), (50, 6, 4, 200)]


@pytest.mark.parametrize(("n_bits", "distance", "n_hot", "n_words"), KNOWN_SIZES + KNOWN_LARGE)
def test_the_bound_allows_every_known_code(n_bits, distance, n_hot, n_words):
    assert distance_bound(n_words, n_bits, n_hot) >= distance


@pytest.mark.parametrize(("n_bits", "distance", "n_hot", "n_words"), KNOWN_SIZES)
def test_the_search_finds_the_largest_known_small_codes(n_bits, distance, n_hot, n_words):
    assert design_mute(n_words, n_bits=n_bits, n_hot=n_hot, random_state=0).min_distance == distance


@pytest.mark.parametrize(
    ("n", "n_bits", "n_hot", "distance"),
    [
        (10, 10, 4, 4),
        (26, 26, 8, 10),
        (50, 50, 10, 14),
        (50, 50, 20, 22),
        (100, 100, 25, 36),
        pytest.param(1000, 128, 64, 56, marks=pytest.mark.slow),
    ],
)
def test_minimum_distances(n, n_bits, n_hot, distance):
    weights = random_weights(n)
    code = design_mute(weights, n_bits=n_bits, n_hot=n_hot, random_state=1)
    assert_sound(code, weights, n_bits, n_hot)
    assert code.min_distance >= distance
    assert code.conditioning >= (0.25 if n <= 50 else 0.1)


@pytest.mark.parametrize(
    ("n", "n_bits", "n_hot"), [(2, 64, 1), (3, 3, 2), (20, 6, 3), (7, 65, 64), (12, 200, 100), (70, 9, 4), (33, 33, 1)]
)
def test_odd_shapes(n, n_bits, n_hot):
    weights = random_weights(n)
    code = design_mute(weights, n_bits=n_bits, n_hot=n_hot, effort=0.2, random_state=0)
    assert_sound(code, weights, n_bits, n_hot)


@pytest.mark.parametrize("method", METHODS)
def test_a_seed_repeats_and_a_tiny_time_limit_still_gives_a_code(method):
    weights = random_weights(10)
    design = partial(design_mute, weights, n_hot=4, method=method, effort=0.05, random_state=3)
    code = design()
    np.testing.assert_array_equal(design().codewords, code.codewords)
    hurried = design(time_limit=1e-6)
    assert_sound(hurried, weights, 10, 4)
    assert hurried.objective < code.objective


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        (10, {"n_bits": 5, "n_hot": 1}, "n_bits=5, n_hot=2 would work"),
        (10, {"n_hot": 10}, "n_bits=10, n_hot=9 would work"),
        (10, {"n_hot": 11}, "n_bits=10, n_hot=9 would work"),
        (10**6, {}, "classes is past the limit"),
        (10, {"n_bits": 5000}, "bits is past the limit"),
        (1001, {"method": "narrow"}, "narrow convergence's limit"),
        (1, {}, "at least 2"),
        (500, {"method": "ilp"}, "use method='auto'"),
        (np.arange(9).reshape(3, 3), {}, "confusion_to_weights"),
        (-np.ones((3, 3)), {}, "negative"),
        (np.ones((3, 2)), {}, "square"),
    ],
)
def test_impossible_requests(weights, options, message):
    with pytest.raises(ValueError, match=message):
        design_mute(weights, **options)


def test_labels_travel_from_a_crosstab_to_a_network(tmp_path):
    truth = pd.Series(["dog"] * 100 + ["cat"] * 10 + ["ant"] * 10)
    guess = pd.Series(["dog"] * 105 + ["ant"] * 15)
    weights = confusion_to_weights(pd.crosstab(truth, guess).iloc[::-1], kind="counts")  # "cat" is never predicted
    assert weights.loc["cat"].to_dict() == {"dog": 1, "cat": 0, "ant": 1}
    design_mute(weights, n_bits=6, random_state=0).save(tmp_path / "code")
    code = MuteCode.load(tmp_path / "code")
    assert code.classes.tolist() == ["dog", "cat", "ant"]
    rows = pd.get_dummies(truth).to_numpy(float)
    net = CodedNetwork(nn.Linear(3, 6), code)
    train_network(net, rows, truth, epochs=100, learning_rate=0.1, random_state=0)
    assert code.classes[net.predict(rows)].tolist() == truth.tolist()


def test_the_weights_follow_their_formula():
    errors = np.array([[1, 2, 9, 9], [4, 2, 5, 9], [9, 9, 3, 5], [9, 9, 9, 1.0]])
    distances = np.array([[0, 1, 6, 8], [1, 0, 3, 7], [6, 3, 0, 2], [8, 7, 2, 0]])
    expected = np.maximum(1 - distances / 4.5, 0) - np.eye(4)
    np.testing.assert_allclose(confusion_to_weights(errors, kind="error"), expected)


def one_class_apart():
    errors = np.zeros((6, 6))
    errors[5, :5] = errors[:5, 5] = 1
    return errors


@pytest.mark.parametrize("errors", [np.ones((3, 3)), 1 - np.eye(2), one_class_apart()])
def test_degenerate_confusions_give_valid_weights(errors):
    weights = confusion_to_weights(errors, kind="error")
    assert ((weights >= 0) & (weights <= 1)).all()
    assert (weights == weights.T).all()
    assert not weights.diagonal().any()


def test_confusion_with_unequal_classes_text_labels_and_a_dataset():
    images, _, labels, _ = digits_split(flat=False)
    class_sizes = {0: 130, 3: 15, 9: 60, 7: 1}
    rows = np.concatenate([np.flatnonzero(labels == digit)[:size] for digit, size in class_sizes.items()])
    errors = class_confusion(images[rows], [f"digit {label}" for label in labels[rows]], random_state=0)
    assert errors.argmin(axis=1).tolist() == [0, 1, 2, 3]
    dataset = torch.utils.data.TensorDataset(torch.tensor(images[rows]), torch.tensor(labels[rows]))
    np.testing.assert_allclose(class_confusion(dataset, random_state=0), errors, rtol=1e-4)
    net = make_network("small", (1, 8, 8), 10)
    train_network(net, images, labels, epochs=1)
    counts = class_confusion(dataset, model=net)
    assert counts.sum(axis=1).tolist() == np.bincount(labels[rows]).tolist()
    assert counts.trace() == (net(dataset.tensors[0]).argmax(1) == dataset.tensors[1]).sum()


@pytest.mark.parametrize(("name", "pair"), [("mnist", ("4", "9")), ("cifar10", ("cat", "dog"))])
@pytest.mark.slow
def test_well_known_pairs_are_among_the_three_most_alike(name, pair, cached):
    data = cached(name)
    errors = class_confusion(data.X[~data.is_test], data.y[~data.is_test], random_state=0)
    weights = confusion_to_weights(errors, kind="error")
    i, j = (data.class_names.tolist().index(label) for label in pair)
    assert (np.triu(weights) > weights[i, j]).sum() < 3


def test_a_torchvision_model_in_one_line():
    code = design_mute(3, n_bits=6, random_state=0)
    net = CodedNetwork(resnet18(num_classes=code.n_bits), code).eval()
    x = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(net(x), net.bit_logits(x) @ torch.tensor(code.codewords).float().T)


def test_a_designed_code_works_in_chapter_three():
    code = design_mute(3, n_bits=6, random_state=0)
    iris = load_dataset("iris")
    assert DeepECOCClassifier(code=code, random_state=0).fit(iris.X, iris.y).score(iris.X, iris.y) > 0.95


@pytest.mark.slow
def test_mute_lenet_reaches_99_percent_on_mnist(cached):
    data = cached("mnist")
    images = data.X[~data.is_test]
    labels = data.y[~data.is_test]
    weights = confusion_to_weights(class_confusion(images, labels, random_state=0), kind="error")
    code = design_mute(weights, n_hot=4, random_state=0)
    net = CodedNetwork(make_network("lenet", (1, 28, 28), 10, random_state=0), code)
    train_network(net, images, labels, random_state=0)
    assert (net.predict(data.X[data.is_test]) == data.y[data.is_test]).mean() >= 0.99
