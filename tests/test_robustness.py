import copy
import inspect
from unittest import mock

import foolbox
import numpy as np
import pytest
import torch
from scipy import optimize, stats
from sklearn.dummy import DummyClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ecoc_lit import (
    CodedNetwork,
    DeepECOCClassifier,
    compare_robustness,
    corrupt,
    design_mute,
    evaluate_robustness,
    make_network,
    train_network,
)
from ecoc_lit.common.datasets import digits_split
from ecoc_lit.robustness.attacks import Victim, fgsm, pgd
from ecoc_lit.robustness.looking_inside import count_bit_errors
from ecoc_lit.robustness.masking import useful_surrogates
from ecoc_lit.robustness.report import MaskedGradientWarning, judge_images, wilson_interval
from ecoc_lit.robustness.searches import square_search
from ecoc_lit.robustness.worst_case import AttackEnsemble

IMAGES, TEST_IMAGES, LABELS, TEST_LABELS = digits_split(flat=False)
X = torch.tensor(TEST_IMAGES[:150])
Y = torch.tensor(TEST_LABELS[:150])
pytestmark = pytest.mark.filterwarnings("error::ecoc_lit.robustness.report.MaskedGradientWarning")


class Preprocessed(nn.Sequential):
    """Layers that run after a function of the images."""

    def __init__(self, function, *layers):
        super().__init__(*layers)
        self.function = function

    def forward(self, x):
        return super().forward(self.function(x))


def trained(net):
    train_network(net, IMAGES, LABELS, epochs=4, random_state=0)
    return net


@pytest.fixture(scope="module")
def one_hot():
    return trained(make_network("small", (1, 8, 8), 10, random_state=0))


@pytest.fixture(scope="module")
def mute():
    backbone = make_network("small", (1, 8, 8), 10, random_state=0)
    return trained(CodedNetwork(backbone, design_mute(10, n_hot=4, random_state=0)))


@pytest.fixture(scope="module", params=["one_hot", "mute"])
def net(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def robust_accuracy(net):
    return accuracy_under("worst_case", net)


def accuracy_under(attack, net, **options):
    """At a budget of 0.1."""
    report = evaluate_robustness(net, X, Y, epsilons=0.1, corruptions={}, random_state=0, **options)
    return report.set_index("condition").accuracy[attack]


def layers_of(net):
    return net.backbone if isinstance(net, CodedNetwork) else net


def for_foolbox(net):
    """In double precision: in single, foolbox's cross-entropy rounds part of its gradient away."""
    return foolbox.PyTorchModel(copy.deepcopy(net).double(), (0, 1), "cpu")


def test_fgsm_agrees_with_foolbox(net):
    _, theirs, fooled = foolbox.attacks.FGSM()(for_foolbox(net), X.double(), Y, epsilons=0.1)
    ours = fgsm(Victim(net, X), X, Y, 0.1)
    same_pixels = torch.isclose(ours, theirs.float(), atol=1e-6)
    assert same_pixels.float().mean() > 0.995
    their_accuracy = 1 - fooled.float().mean().item()
    assert accuracy_under("fgsm", net, worst_case=False) == pytest.approx(their_accuracy, abs=0.01)


def test_pgd_agrees_with_foolbox_and_the_worst_case_is_no_weaker(net, robust_accuracy):
    attack = foolbox.attacks.LinfPGD(rel_stepsize=0.1, steps=30, random_start=False)
    _, _, fooled = attack(for_foolbox(net), X.double(), Y, epsilons=0.1)
    their_accuracy = 1 - fooled.float().mean().item()
    assert 0.1 < their_accuracy < 0.9

    ours = pgd(Victim(net, X), X, Y, 0.1, steps=30, start=X, step_size=0.1, momentum=0, decay=False)
    assert (ours.fooled != fooled).sum() <= 1
    assert robust_accuracy <= their_accuracy + 1e-6


def test_l2_attacks_agree_with_foolbox_or_are_stronger(net):
    _, theirs, _ = foolbox.attacks.FGM()(for_foolbox(net), X.double(), Y, epsilons=0.5)
    torch.testing.assert_close(fgsm(Victim(net, X), X, Y, 0.5, "l2"), theirs.float(), atol=2e-3, rtol=0)

    attack = foolbox.attacks.L2PGD(rel_stepsize=0.2, steps=20, random_start=False)
    _, _, fooled = attack(for_foolbox(net), X.double(), Y, epsilons=0.5)
    assert 0.1 < fooled.float().mean() < 0.9
    torch.manual_seed(0)
    ensemble = AttackEnsemble(Victim(net, X), X, Y, 0.5, effort=0.2, norm="l2")
    ensemble.run()
    found = ensemble.best
    assert found.fooled[fooled].all()
    assert torch.equal(found.fooled, net(found.images).argmax(1) != Y)
    assert (found.images - X).flatten(1).norm(dim=1).max() <= 0.5 + 1e-5
    assert 0 <= found.images.min() <= found.images.max() <= 1


def exact_l2_distance(image, weights, bias):
    """To the nearest image in [0, 1] with `weights @ image + bias >= 0`. By the KKT conditions, it is a clipped ray."""

    def along_ray(length):
        return np.clip(image + length * weights, 0, 1)

    def lead(length):
        return weights @ along_ray(length) + bias

    if lead(0) >= 0:
        return 0.0
    if lead(1e6) < 0:
        return np.inf
    return np.linalg.norm(along_ray(optimize.brentq(lead, 0, 1e6)) - image)


def test_a_linear_network_gets_its_true_worst_case_in_l2():
    torch.manual_seed(0)
    linear = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    train_network(linear, IMAGES, LABELS, epochs=10, learning_rate=0.03, random_state=0)
    weights, biases = (parameter.detach().double().numpy() for parameter in linear.parameters())
    distances = []
    for image, label in zip(X.flatten(1).numpy(), Y.tolist(), strict=True):
        rivals = [k for k in range(10) if k != label]
        distances.append(
            min(exact_l2_distance(image, weights[k] - weights[label], biases[k] - biases[label]) for k in rivals)
        )

    budgets = [0.3, 0.5, 0.7, 0.9]
    results = judge_images(linear, X, Y, epsilons=budgets, norm="l2", corruptions={}, random_state=0)
    for budget in budgets:
        truly_safe = np.array(distances) > budget
        assert 0 < truly_safe.mean() < 0.95
        np.testing.assert_array_equal(results["worst_case", budget], truly_safe)


class SoftThreshold(nn.Module):
    """Rises from 0 to 1 between two shades. They are its weights, so no surrogate gradient skips it."""

    def __init__(self, dark, light):
        super().__init__()
        self.shades = nn.Parameter(torch.tensor([dark, light]))

    def forward(self, x):
        dark, light = self.shades
        return ((x - dark) / (light - dark)).clamp(0, 1)


@pytest.mark.parametrize(("norm", "budget", "shades"), [("linf", 0.3, (0.29, 0.31)), ("l2", 2.0, (0.3, 0.6))])
def test_a_threshold_that_hides_the_gradient_is_seen_through(norm, budget, shades):
    """A black image is misread if nearly all of 8 chosen pixels get half way up the threshold, and no others do."""
    torch.manual_seed(0)
    is_chosen = torch.randperm(256) < 8
    linear = nn.Linear(256, 1)
    linear.weight.data = torch.where(is_chosen, 1.0, -1.0)[None]
    linear.bias.data.fill_(-3.7)
    net = nn.Sequential(SoftThreshold(*shades), nn.Flatten(), linear)
    assert net(np.mean(shades) * is_chosen.view(1, 1, 16, 16)) > 0

    black = torch.zeros(10, 1, 16, 16)
    options = {"epsilons": budget, "norm": norm, "corruptions": {}, "effort": 0.5, "random_state": 0}
    with pytest.warns(MaskedGradientWarning, match="exactly zero"):
        assert evaluate_robustness(net, black, [0] * 10, **options).accuracy.tolist() == [1, 1, 0]


def test_the_l2_search_needs_no_gradient(one_hot):
    sealed = Preprocessed(torch.Tensor.detach, one_hot)
    torch.manual_seed(0)
    found = square_search(Victim(sealed, X), X[:50], Y[:50], 1.5, norm="l2")
    assert found.fooled.float().mean() > 0.8
    assert (found.images - X[:50]).flatten(1).norm(dim=1).max() <= 1.5 + 1e-5


def test_each_norm_has_its_own_budgets(one_hot):
    report = evaluate_robustness(one_hot, X, Y, norm="l2", corruptions={}, worst_case=False)
    assert report.strength.tolist() == [0, 0.5, 1, 2]
    assert set(report.norm) == {"l2"}
    with pytest.raises(ValueError, match="give 2 / 255"):
        evaluate_robustness(one_hot, X, Y, epsilons=2)
    with pytest.raises(ValueError, match="unknown norm 'L1'"):
        compare_robustness({"a": one_hot}, X, Y, norm="L1")


@pytest.mark.parametrize("function", [evaluate_robustness, compare_robustness])
def test_every_option_is_spelled_out_and_passed_on(function, one_hot, monkeypatch):
    def options_of(function):
        parameters = inspect.signature(function).parameters.values()
        return {each.name: each.default for each in parameters if each.kind == each.KEYWORD_ONLY}

    assert options_of(function) == options_of(judge_images)

    judge = mock.Mock(return_value={("clean", 0.0): np.ones(3, bool)})
    monkeypatch.setattr(f"{function.__module__}.judge_images", judge)
    options = {name: object() for name in options_of(function)} | {"decoder": "likelihood", "random_state": 0}
    function(one_hot if function is evaluate_robustness else {"a": one_hot}, X, Y, **options)
    assert judge.call_args.kwargs == options | {"random_state": mock.ANY}


@pytest.mark.parametrize("factor", [1e3, 1e-3])
def test_scaling_the_logits_does_not_raise_the_worst_case(net, robust_accuracy, factor):
    scaled = copy.deepcopy(net)
    for parameter in layers_of(scaled)[-1].parameters():
        parameter.data *= factor
    assert 0 < accuracy_under("worst_case", scaled) <= robust_accuracy


def test_budgets_of_zero_and_one(net):
    report = evaluate_robustness(net, X, Y, epsilons=[1, 0], corruptions={}, random_state=0)
    n_right = (net(X).argmax(1) == Y).sum().item()
    assert report.correct[report.condition == "worst_case"].tolist() == [n_right, 0]


def test_the_network_is_left_as_it_was(net):
    net = copy.deepcopy(net).train()
    layers = layers_of(net)
    layers[4].eval()
    layers[0].weight.grad = torch.ones_like(layers[0].weight)
    state = copy.deepcopy(net.state_dict())
    modes = [module.training for module in net.modules()]
    generator_state = torch.get_rng_state()

    with pytest.raises(ValueError, match=r"range \[0, 1\]"):
        evaluate_robustness(net, (X - X.mean()) / X.std(), Y)
    with torch.inference_mode():
        assert accuracy_under("worst_case", net, effort=0.3) < 0.9

    assert [module.training for module in net.modules()] == modes
    assert torch.equal(torch.get_rng_state(), generator_state)
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert (layers[0].weight.grad == 1).all()
    assert layers[-1].weight.grad is None
    assert layers[3].weight.is_contiguous()


@pytest.mark.parametrize("decoder", ["likelihood", "top_k", "xor"])
def test_the_chosen_decoder_is_the_judge_and_is_named(mute, decoder):
    report = evaluate_robustness(mute, X, Y, epsilons=0.1, decoder=decoder, effort=0.3, random_state=0)
    assert set(report.decoder) == {decoder}
    correct = report.set_index(["condition", "strength"]).correct
    assert correct["worst_case", 0.1] <= correct["fgsm", 0.1]

    blurred = corrupt(X, "blur", 1)
    n_right = (mute.predict(blurred, decoder) == Y).sum().item()
    assert correct["blur", 1] == n_right
    right, wrong = count_bit_errors(mute, blurred, Y, decoder)
    assert right.sum() == n_right
    assert wrong.sum() == len(X) - n_right


def test_an_ordinary_network_has_no_decoders_and_no_bits(one_hot):
    with pytest.raises(ValueError, match="needs a CodedNetwork"):
        evaluate_robustness(one_hot, X, Y, decoder="xor")
    with pytest.raises(ValueError, match="only a CodedNetwork"):
        count_bit_errors(one_hot, X, Y)


@pytest.mark.parametrize("mask", [lambda x: (16 * x).round() / 16, torch.Tensor.detach], ids=["round", "detach"])
def test_masked_gradients_are_reported(net, mask):
    with pytest.warns(MaskedGradientWarning, match="exactly zero") as caught:
        accuracy_under("worst_case", Preprocessed(mask, net), effort=0.3)
    assert caught.pop(MaskedGradientWarning).filename == __file__


MASKS = {  # none ever lowers an output when a pixel rises
    "round": lambda x: (8 * x).round() / 8,
    "round in place": lambda x: (8 * x).round_() / 8,
    "floor": lambda x: torch.floor(8 * x) / 8,
    "sign": lambda x: (x - 0.3).sign() / 2 + 0.5,
    "threshold": lambda x: (x > 0.3).float(),
    "steep": lambda x: (1e4 * (x - 0.3)).sigmoid(),
    "bytes": lambda x: (255 * x).byte() / 255,
    "numpy": lambda x: torch.from_numpy(x.detach().numpy() ** 2),
    "resized": lambda x: x.detach().repeat_interleave(2, 2).repeat_interleave(2, 3),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_masked_linear_network_gets_its_true_worst_case(mask):
    torch.manual_seed(0)
    side = mask(X).shape[-1]
    convolution = nn.Conv2d(1, 10, side)
    linear = Preprocessed(mask, convolution, nn.Flatten())
    train_network(linear, IMAGES, LABELS, epochs=10, learning_rate=0.03, random_state=0)

    weights = nn.functional.adaptive_avg_pool2d(convolution.weight.detach(), 8)
    safe = torch.ones(len(X), dtype=torch.bool)
    for rival in range(10):
        direction = (weights[rival] - weights[Y]).sign()
        corner = (X + 0.1 * direction).clamp(0, 1)
        safe &= linear(corner).argmax(1) == Y
    truth = safe.float().mean().item()
    assert 0.05 < truth < 0.9

    with pytest.warns(MaskedGradientWarning):
        assert accuracy_under("worst_case", linear) == pytest.approx(truth)
    assert not convolution._forward_pre_hooks


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_an_honest_network_is_not_attacked_twice(net):
    standardised = nn.Sequential(nn.BatchNorm2d(1, affine=False), net).eval()
    resized_and_traced = nn.Sequential(nn.Upsample(4), nn.Upsample(8), torch.jit.trace(net, X))
    for each in (net, standardised, resized_and_traced):
        assert not list(useful_surrogates(Victim(each, X), X, Y))


def test_arrays_bytes_and_loaders_give_one_report(net):
    as_bytes = (X * 255).round().byte()
    options = {"worst_case": False, "batch_size": 64, "random_state": 0}
    expected = evaluate_robustness(net, as_bytes / 255, Y, **options)
    assert evaluate_robustness(net, as_bytes.numpy()[:, 0], Y.tolist(), **options).equals(expected)
    assert evaluate_robustness(net, DataLoader(TensorDataset(as_bytes, Y), 64), **options).equals(expected)


def test_a_model_does_not_differ_from_itself(net):
    report = compare_robustness({"a": net, "b": [net, net]}, X, Y, worst_case=False, random_state=0)
    differences = report.set_index("model")[["difference", "difference_low", "difference_high"]]
    assert differences.loc["a"].isna().all(axis=None)
    assert (differences.loc["b"] == 0).all(axis=None)


def test_a_difference_is_that_of_the_accuracies(one_hot, mute):
    report = compare_robustness({"a": one_hot, "b": mute}, X, Y, worst_case=False, decoder="xor", random_state=0)
    baseline = report[report.model == "a"]
    other = report[report.model == "b"]
    expected = other.accuracy.to_numpy() - baseline.accuracy.to_numpy()
    assert np.abs(expected).max() > 0.05
    np.testing.assert_allclose(other.difference, expected, atol=1e-12)
    assert set(baseline.decoder) == {"argmax"}
    assert set(other.decoder) == {"xor"}


def test_wilson_intervals_of_whole_and_fractional_counts():
    n = 49  # (1 / 49) * 49 is not 1 in floating point
    expected = [stats.binomtest(k, n).proportion_ci(method="wilson") for k in range(n + 1)]
    low, high = wilson_interval(np.arange(n + 1) / n, n)
    np.testing.assert_array_equal(np.column_stack([low, high]), expected)

    low_between, high_between = wilson_interval((np.arange(n) + 0.5) / n, n)
    for ends, between in [(low, low_between), (high, high_between)]:
        assert (ends[:-1] < between).all()
        assert (between < ends[1:]).all()


def test_an_estimator_refuses_a_label_that_it_does_not_know():
    model = DummyClassifier().fit(IMAGES.reshape(-1, 64), LABELS)
    with pytest.raises(ValueError, match="label 10 is not among"):
        evaluate_robustness(model, X, Y + 1)


def test_a_repeated_strength_is_counted_once(one_hot):
    twice = {"dim": (torch.mul, [0.5, 0.5])}
    report = evaluate_robustness(one_hot, X, Y, epsilons=[], corruptions=twice)
    assert report.correct.tolist()[1:] == [(one_hot(X * 0.5).argmax(1) == Y).sum()]


def test_deep_ecoc_as_a_module_and_as_an_estimator():
    model = DeepECOCClassifier(epochs=5, random_state=0).fit(IMAGES[:500], LABELS[:500])
    as_module = evaluate_robustness(model.module_, X, Y, epsilons=0.2, random_state=0)
    as_estimator = evaluate_robustness(model, X, Y, epsilons=0.2, random_state=0)
    np.testing.assert_allclose(as_module.accuracy[:6], as_estimator.accuracy, atol=0.01)
    accuracies = as_module.set_index("condition").accuracy
    assert accuracies["clean"] > 0.9
    assert accuracies["worst_case"] < 0.5


@pytest.mark.parametrize("shape", [(4, 1, 8, 8), (4, 3, 28, 28), (4, 28, 28), (4, 8, 8, 3), (4, 1, 1, 2)])
@pytest.mark.parametrize("form", [np.float32, np.float64, lambda x: (255 * x).astype(np.uint8), torch.tensor])
@pytest.mark.parametrize(("name", "strength"), [("negative", 1), ("blur", 2), ("salt_pepper", 0.9)])
def test_corruptions_keep_shape_type_and_range_and_repeat(shape, form, name, strength):
    images = form(np.random.default_rng(0).random(shape))
    changed = corrupt(images, name, strength, random_state=0)
    assert type(changed) is type(images)
    assert changed.shape == images.shape
    assert changed.dtype == images.dtype
    white = 255 if images.max() > 1 else 1
    assert 0 <= changed.min() <= changed.max() <= white
    assert (changed != images).any()
    assert (changed == corrupt(images, name, strength, random_state=0)).all()
