import copy

import foolbox
import numpy as np
import pytest
import torch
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
from ecoc_lit.robustness.masking import other_views
from ecoc_lit.robustness.report import MaskedGradientWarning

IMAGES, TEST_IMAGES, LABELS, TEST_LABELS = digits_split(flat=False)
X, Y = torch.tensor(TEST_IMAGES[:150]), torch.tensor(TEST_LABELS[:150])
pytestmark = pytest.mark.filterwarnings("error::ecoc_lit.robustness.report.MaskedGradientWarning")


@pytest.fixture(scope="module", params=["one-hot", "MUTE"])
def net(request):
    net = make_network("small", (1, 8, 8), 10, random_state=0)
    net = net if request.param == "one-hot" else CodedNetwork(net, design_mute(10, n_hot=4, random_state=0))
    train_network(net, IMAGES, LABELS, epochs=4, random_state=0)
    return net


def attacked(net, condition="worst_case", epsilons=(0.1,), **options):
    report = evaluate_robustness(net, X, Y, epsilons=epsilons, corruptions={}, random_state=0, **options)
    return report.accuracy[report.condition == condition].tolist()


def for_foolbox(net):
    """In double precision: in single, foolbox's cross-entropy rounds part of its gradient away."""
    return foolbox.PyTorchModel(copy.deepcopy(net).double(), (0, 1), "cpu")


def test_fgsm_agrees_with_foolbox(net):
    _, theirs, fooled = foolbox.attacks.FGSM()(for_foolbox(net), X.double(), Y, epsilons=0.1)
    assert torch.isclose(fgsm(Victim(net), X, Y, 0.1), theirs.float(), atol=1e-6).float().mean() > 0.995
    assert attacked(net, "fgsm", worst_case=False) == pytest.approx([1 - fooled.float().mean().item()], abs=0.01)


def test_pgd_agrees_with_foolbox_and_the_worst_case_is_no_weaker(net):
    attack = foolbox.attacks.LinfPGD(rel_stepsize=0.1, steps=30, random_start=False)
    _, _, fooled = attack(for_foolbox(net), X.double(), Y, epsilons=0.1)
    ours = pgd(Victim(net), X, Y, 0.1, steps=30, start=X, stride=0.1, momentum=0, shrink=False)
    assert (ours.broken != fooled).sum() <= 1 and 0.1 < fooled.float().mean() < 0.9
    assert attacked(net)[0] <= 1 - fooled.float().mean() + 1e-6


@pytest.mark.parametrize("factor", [1e3, 1e-3])
def test_scaling_the_logits_does_not_raise_the_worst_case(net, factor):
    scaled = copy.deepcopy(net)
    for parameter in getattr(scaled, "backbone", scaled)[-1].parameters():
        parameter.data *= factor
    assert attacked(scaled)[0] <= attacked(net)[0]


def test_budgets_of_zero_and_one(net):
    assert attacked(net, epsilons=[1, 0]) == [*attacked(net, "clean", epsilons=[]), 0]


def test_the_network_is_left_as_it_was(net):
    net = copy.deepcopy(net).train()
    layers = getattr(net, "backbone", net)
    layers[4].eval()
    layers[0].weight.grad = torch.ones_like(layers[0].weight)
    before, modes, generator = (
        copy.deepcopy(net.state_dict()),
        [m.training for m in net.modules()],
        torch.get_rng_state(),
    )
    with pytest.raises(ValueError, match=r"range \[0, 1\]"):
        evaluate_robustness(net, (X - X.mean()) / X.std(), Y)
    with torch.inference_mode():
        assert attacked(net)[0] < 0.9
    assert [m.training for m in net.modules()] == modes and torch.equal(generator, torch.get_rng_state())
    assert all(torch.equal(value, net.state_dict()[name]) for name, value in before.items())
    assert (layers[0].weight.grad == 1).all() and layers[-1].weight.grad is None and layers[3].weight.is_contiguous()


@pytest.mark.parametrize("decoder", ["likelihood", "top_k", "xor"])
def test_the_chosen_decoder_is_the_judge_and_is_named(net, decoder):
    if not isinstance(net, CodedNetwork):
        with pytest.raises(ValueError, match="needs a CodedNetwork"):
            evaluate_robustness(net, X, Y, decoder="xor")
        return
    report = evaluate_robustness(net, X, Y, epsilons=0.1, decoder=decoder, random_state=0).set_index(
        ["condition", "strength"]
    )
    assert set(report.decoder) == {decoder}
    assert report.correct["blur", 1] == (net.predict(corrupt(X, "blur", 1), decoder) == Y).sum()
    assert report.correct["worst_case", 0.1] <= report.correct["fgsm", 0.1]


@pytest.mark.parametrize("mask", [lambda x: (16 * x).round() / 16, torch.Tensor.detach])
def test_masked_gradients_are_reported(net, mask):
    class Masked(nn.Sequential):
        def forward(self, x):
            return super().forward(mask(x))

    with pytest.warns(MaskedGradientWarning, match="exactly zero"):
        attacked(Masked(net), effort=0.3)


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
    class Masked(nn.Sequential):
        def forward(self, x):
            return super().forward(mask(x))

    torch.manual_seed(0)
    side = mask(X).shape[-1]
    linear = Masked(nn.Conv2d(1, 10, side), nn.Flatten())
    train_network(linear, IMAGES, LABELS, epochs=10, learning_rate=0.03, random_state=0)
    weights = nn.functional.adaptive_avg_pool2d(linear[0].weight.detach(), 8)
    corners = ((X + 0.1 * (weights[k] - weights[Y]).sign()).clamp(0, 1) for k in range(10))
    truth = torch.stack([linear(corner).argmax(1) == Y for corner in corners]).all(0).float().mean().item()
    with pytest.warns(MaskedGradientWarning):
        assert attacked(linear) == pytest.approx([truth])
    assert 0.05 < truth < 0.9 and not linear[0]._forward_pre_hooks


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_an_honest_network_is_not_attacked_twice(net):
    standardised = nn.Sequential(nn.BatchNorm2d(1, affine=False), net).eval()
    for each in (net, standardised, nn.Sequential(nn.Upsample(4), nn.Upsample(8), torch.jit.trace(net, X))):
        assert not list(other_views(Victim(each), X, Y))


def test_arrays_bytes_and_loaders_give_one_report(net):
    as_bytes, options = (X * 255).round().byte(), {"worst_case": False, "batch_size": 64, "random_state": 0}
    expected = evaluate_robustness(net, as_bytes / 255, Y, **options)
    assert evaluate_robustness(net, as_bytes.numpy()[:, 0], Y.tolist(), **options).equals(expected)
    assert evaluate_robustness(net, DataLoader(TensorDataset(as_bytes, Y), 64), **options).equals(expected)


def test_a_model_does_not_differ_from_itself(net):
    report = compare_robustness({"a": net, "b": [net, net]}, X, Y, worst_case=False, random_state=0)
    assert not report[report.model == "b"].filter(like="difference").any(axis=None)


def test_deep_ecoc_as_a_module_and_as_an_estimator():
    model = DeepECOCClassifier(epochs=5, random_state=0).fit(IMAGES, LABELS)
    as_module, as_estimator = (
        evaluate_robustness(m, X, Y, epsilons=0.2, random_state=0) for m in (model.module_, model)
    )
    np.testing.assert_allclose(as_module.accuracy[:6], as_estimator.accuracy, atol=0.01)
    assert as_module.accuracy.iloc[-1] < 0.5


@pytest.mark.parametrize("shape", [(4, 1, 8, 8), (4, 3, 28, 28), (4, 28, 28), (4, 8, 8, 3), (4, 1, 1, 2)])
@pytest.mark.parametrize("form", [np.float32, np.float64, lambda x: (255 * x).astype(np.uint8), torch.tensor])
@pytest.mark.parametrize(("name", "strength"), [("negative", 1), ("blur", 2), ("salt_pepper", 0.9)])
def test_corruptions_keep_shape_type_and_range_and_repeat(shape, form, name, strength):
    images = form(np.random.default_rng(0).random(shape))
    changed, again = (corrupt(images, name, strength, random_state=0) for _ in range(2))
    assert (type(changed), changed.shape, changed.dtype) == (type(images), images.shape, images.dtype)
    assert 0 <= changed.min() and changed.max() <= (255 if images.max() > 1 else 1)
    assert (changed == again).all() and (changed != images).any()
