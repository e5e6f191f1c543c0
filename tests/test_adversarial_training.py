"""`train_network(..., adversarial=budget)`."""

import numpy as np
import pytest
import torch
from networks import IMAGES, LABELS, TEST_IMAGES, TEST_LABELS, Pairs, accuracy, coded_mlp, mlp, same_weights, small_cnn
from scipy.special import expit
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from ecoc_lit import Augment, Normalize, evaluate_robustness, make_network, train_network
from ecoc_lit.nets.checkpoints import Checkpoint

X = IMAGES[:200]
Y = LABELS[:200]
LARGE = F.interpolate(torch.tensor(X), 16)
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def worst_case(net, budget, norm):
    options = {"epsilons": budget, "norm": norm, "corruptions": {}, "effort": 0.3, "random_state": 0}
    return evaluate_robustness(net, TEST_IMAGES[:150], TEST_LABELS[:150], **options).accuracy.iloc[-1]


@pytest.mark.parametrize(("norm", "steps"), [("linf", 3), ("l2", 30)])  # PGD only converges on a round ball
def test_a_linear_model_learns_as_robust_logistic_regression_does(norm, steps):
    """Away from black and white, the worst image lowers the margin by the budget times the weights' dual norm."""
    rng = np.random.default_rng(0)
    rows = rng.uniform(0.3, 0.7, (60, 5))
    labels = (rows[:, 0] > rows[:, 1]).astype(int)
    signs = 2 * labels - 1
    start = rng.normal(size=5)

    weights = start.copy()
    for epoch in range(12):
        budget = 0.1 * min((epoch + 0.5) / 4, 1)
        dual_gradient = np.sign(weights) if norm == "linf" else weights / np.linalg.norm(weights)
        margin_gradients = signs[:, None] * rows - budget * dual_gradient
        weights += (expit(-margin_gradients @ weights) @ margin_gradients) / len(rows)

    net = nn.Linear(5, 1, bias=False)
    net.weight.data = torch.tensor(start[None], dtype=torch.float32)
    options = {"optimizer": "plain_sgd", "learning_rate": 1, "schedule": "constant", "random_state": 0}
    history = train_network(net, rows, labels, epochs=12, adversarial=0.1, norm=norm, attack_steps=steps, **options)
    np.testing.assert_allclose(net.weight.detach()[0], weights, atol=1e-5)
    np.testing.assert_allclose(history.budget, [0.025, 0.05, 0.075] + [0.1] * 9)


@each_device
@pytest.mark.parametrize(("make", "norm", "budget"), [(mlp, "linf", 0.15), (coded_mlp, "linf", 0.15), (mlp, "l2", 0.7)])
def test_it_raises_the_worst_case(device, make, norm, budget):
    plain = make()
    defended = make()
    options = {"epochs": 20, "learning_rate": 0.03, "device": device, "random_state": 0}
    train_network(plain, IMAGES, LABELS, **options)
    train_network(defended, IMAGES, LABELS, adversarial=budget, norm=norm, attack_steps=3, **options)
    assert accuracy(defended) > 0.88
    assert worst_case(defended, budget, norm) > worst_case(plain, budget, norm) + 0.1


def test_a_budget_of_zero_is_ordinary_training():
    nets = [mlp(), mlp()]
    for net, budget in zip(nets, [None, 0], strict=True):
        train_network(net, X, Y, epochs=1, adversarial=budget, random_state=0)
    assert same_weights(*nets)


def test_the_augmented_batch_is_attacked_and_the_attack_runs_in_evaluation_mode():
    augmented = []
    learned_from = []
    attack_modes = []

    def augment(batch):
        augmented.append(1 - batch)
        return augmented[-1]

    def watch(net, inputs):
        if net.training:
            learned_from.append(inputs[0])
            assert net[-2].training and not net[1].training
        elif inputs[0].requires_grad:
            attack_modes.append({module.training for module in net.modules()})

    net = small_cnn()
    net[1].requires_grad_(False)
    net.register_forward_pre_hook(watch)
    train_network(net, X, Y, epochs=3, batch_size=100, augment=augment, adversarial=0.1, attack_steps=2)

    changes = [(x - clean).abs().max().item() for x, clean in zip(learned_from, augmented, strict=True)]
    assert changes == pytest.approx([0.025, 0.075, 0.1, 0.1, 0.1, 0.1], abs=1e-6)
    assert all(0 <= x.min() and x.max() <= 1 for x in learned_from)
    assert attack_modes == [{False}] * 12
    assert net[1].num_batches_tracked == 0
    assert net[4].num_batches_tracked == 6


def test_the_attack_climbs_a_wrapped_networks_own_loss():
    class DislikesLight(nn.Sequential):
        def loss(self, x, labels):
            if self.training:
                self.last_batch = x
            return x.mul_(2).mean() + 0 * self(x).sum()  # and it edits its input

    inner = DislikesLight(*mlp())
    grey = np.full_like(X, 0.5)
    train_network(nn.Sequential(Normalize(0, 2), inner), grey, Y, epochs=2, adversarial=0.1)
    np.testing.assert_allclose(inner.last_batch, 0.6, atol=1e-6)


@pytest.mark.parametrize("make", [mlp, coded_mlp])
def test_bytes_streams_and_soft_labels_are_attacked_alike(make):
    as_bytes = torch.tensor(255 * X).byte()
    labels = torch.tensor(Y)
    losses = []
    for images, targets in [(as_bytes, labels), (as_bytes / 255, F.one_hot(labels).float())]:
        loader = DataLoader(TensorDataset(images, targets), 50)
        losses.append(train_network(make(), loader, epochs=2, adversarial=0.1, random_state=0).loss)
    np.testing.assert_allclose(*losses, rtol=1e-3)


@each_device
def test_mixed_precision_keeps_a_small_budget_exact(device):
    seen = []
    net = make_network("strided", (3, 16, 16), 10, random_state=0)
    net.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0].detach(), output.dtype)))
    grey = torch.full((20, 3, 16, 16), 0.7)  # where bfloat16's numbers are 1 / 256 apart
    train_network(net, grey, Y[:20], epochs=3, adversarial=1 / 255, mixed_precision=True, device=device)
    assert {dtype for _, dtype in seen[-8:]} == {torch.bfloat16}
    last_batch, _ = seen[-1]
    assert (last_batch - 0.7).abs().max().item() == pytest.approx(1 / 255, rel=1e-4)


@each_device
def test_a_seed_repeats_the_run_and_a_checkpoint_resumes_it(device, tmp_path, monkeypatch):
    options = {"epochs": 4, "adversarial": 0.1, "attack_steps": 2, "augment": Augment(shift=1), "random_state": 0}
    options |= {"validation": (LARGE[:20], Y[:20]), "patience": 3, "device": device, "cuda_graph": "auto"}
    state = torch.get_rng_state()
    unbroken = small_cnn(16)
    expected = train_network(unbroken, LARGE[:60], Y[:60], **options)
    assert torch.equal(state, torch.get_rng_state())
    save = Checkpoint.save

    def save_then_stop(checkpoint, progress):
        save(checkpoint, progress)
        if len(progress.history) == 1:  # while the budget is still growing
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_then_stop)
    net = small_cnn(16)
    with pytest.raises(KeyboardInterrupt):
        train_network(net, LARGE[:60], Y[:60], checkpoint=tmp_path / "run", **options)
    assert train_network(net, LARGE[:60], Y[:60], checkpoint=tmp_path / "run", **options).equals(expected)
    assert same_weights(net, unbroken)


def test_validation_is_under_attack_and_patience_waits_for_the_whole_budget():
    net = mlp()
    wrong_labels = (Y + 1) % 10  # so the validation loss is least at the start
    options = {"epochs": 30, "learning_rate": 0.03, "adversarial": 0.05, "random_state": 0}
    history = train_network(net, X, Y, validation=(X, wrong_labels), patience=2, **options)
    assert history.validation_loss.idxmin() < 5
    assert len(history) == history.validation_loss.loc[10:].idxmin() + 2 < 30

    net = mlp()
    last = train_network(net, X, Y, validation=(TEST_IMAGES[:150], TEST_LABELS[:150]), **options).iloc[-1]
    scores = net(torch.tensor(TEST_IMAGES[:150]))
    labels = torch.tensor(TEST_LABELS[:150])
    assert last.validation_accuracy == pytest.approx((scores.argmax(1) == labels).float().mean().item())
    assert last.validation_adversarial_accuracy == pytest.approx(worst_case(net, 0.05, "linf"), abs=0.03)
    assert last.validation_loss > 1.5 * F.cross_entropy(scores, labels)


def with_one_bright_image():
    images = X.copy()
    images[150] *= 2
    return images


FAILURES = {
    "negative": ({"adversarial": -0.1}, "adversarial must be a number of at least 0"),
    "NaN": ({"adversarial": np.nan}, "adversarial must be a number"),
    "text": ({"adversarial": "8/255"}, "adversarial must be a number"),
    "True": ({"adversarial": True}, "adversarial is a budget"),
    "bytes": ({"adversarial": 8}, "give 8 / 255"),
    "norm": ({"norm": "l1"}, "choose from linf, l2"),
    "steps": ({"attack_steps": 0}, "attack_steps must be a whole number"),
    "standardised": ({"images": (X - 0.3) / 0.4}, r"adversarial training must .* \[0, 1\].*first layer"),
    "one image": ({"images": with_one_bright_image()}, "adversarial training must .* from 0 to 2"),
    "one streamed image": ({"images": Pairs(with_one_bright_image(), Y), "labels": None}, "from 0 to 2"),
    "augmentation": ({"augment": lambda x: x - 0.5}, "after any augmentation, .* from -0.5 to 0.5"),
    "validation": ({"validation": (2 * X, Y)}, "validation images must"),
}


@pytest.mark.parametrize(("change", "message"), FAILURES.values(), ids=FAILURES)
def test_a_failure_names_its_cause_and_changes_nothing(change, message):
    net = mlp()
    with pytest.raises(ValueError, match=message):
        train_network(net, **{"images": X, "labels": Y, "epochs": 1, "adversarial": 0.1} | change)
    assert same_weights(net, mlp())
    assert all(module.training for module in net.modules())


@pytest.mark.parametrize("mask", [torch.round, torch.Tensor.detach])
def test_a_network_with_no_gradient_to_climb_is_refused(mask):
    net = mlp()
    net.register_forward_pre_hook(lambda _, inputs: mask(inputs[0]))
    with pytest.raises(ValueError, match="needs the gradient"):
        train_network(net, X, Y, adversarial=0.1)
    assert same_weights(net, mlp())


def test_a_last_layer_that_starts_at_zero_is_not_taken_for_one():
    net = mlp()
    nn.init.zeros_(net[-1].weight)
    history = train_network(net, X, Y, epochs=3, batch_size=200, adversarial=0.01, learning_rate=0.03, random_state=0)
    assert history.loss.is_monotonic_decreasing


@pytest.mark.cuda
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_a_recorded_step_follows_the_ramp(norm):
    nets = [small_cnn(16), small_cnn(16)]
    for net, record in zip(nets, [True, False], strict=True):
        train_network(
            net, LARGE, Y, epochs=6, batch_size=20, adversarial=0.1, norm=norm, cuda_graph=record, random_state=0
        )
    assert same_weights(*nets)
