"""A checkpoint resumes the run that wrote it, and no other."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import HADAMARD, IMAGES, LABELS, WORDS, Pairs, coded_mlp, mlp, same_weights
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from ecoc_lit import Augment, CodedNetwork, Normalize, load_dataset, train_network
from ecoc_lit.common.storage import FORMAT_VERSION

X = IMAGES[:200]
Y = LABELS[:200]


class HandWritten(nn.Module):
    def __init__(self, activation=F.relu):
        super().__init__()
        self.first, _, self.last = mlp()[1:]
        self.activation = activation  # which printing the network does not show

    def forward(self, x):
        return self.last(self.activation(self.first(x.flatten(1))))


class WithRate(HandWritten):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        return super().forward(F.dropout(x, self.rate, self.training))


def noise_of(size):
    return lambda x: x + size * torch.randn_like(x)


def fold(start):
    sampler = SubsetRandomSampler(list(range(start, start + 100)))
    return {"images": DataLoader(Pairs(X, Y), 50, sampler=sampler), "labels": None}


def with_frozen_layer(seed=0):
    net = mlp(seed=seed)
    net[1].requires_grad_(False)
    return net


def tensors(images):
    return {"images": TensorDataset(torch.tensor(images), torch.tensor(Y)), "labels": None}


def pairs(images):
    return {"images": Pairs(images, Y), "labels": None}


def loader(images):
    return {"images": DataLoader(Pairs(images, Y), 50), "labels": None}


# Each is (what the first run has, what the second has instead, the word that the refusal uses).
CHANGES = {
    "learn": ({"net": coded_mlp}, {"net": lambda: coded_mlp(learn="classes")}, "network"),
    "code": ({"net": coded_mlp}, {"net": lambda: coded_mlp(HADAMARD[::-1])}, "network"),
    "activation layer": ({}, {"net": lambda: mlp(activation=nn.GELU)}, "network"),
    "activation function": ({"net": HandWritten}, {"net": lambda: HandWritten(F.gelu)}, "network code"),
    "normalisation": (
        {"net": lambda: mlp().insert(0, Normalize(0, 1))},
        {"net": lambda: mlp().insert(0, Normalize(0, 2))},
        "network",
    ),
    "freezing": ({}, {"net": with_frozen_layer}, "network"),
    "frozen weights": ({"net": with_frozen_layer}, {"net": lambda: with_frozen_layer(seed=1)}, "network"),
    "a layer's own rate": ({"net": lambda: WithRate(0.1)}, {"net": lambda: WithRate(0.5)}, "network"),
    "fold": (fold(0), fold(100), "data"),
    "closure": ({"augment": noise_of(0.01)}, {"augment": noise_of(0.5)}, "augment"),
    "operator": ({"augment": lambda x: x + 0.5}, {"augment": lambda x: x * 0.5}, "augment"),
    "NumPy seed": ({"random_state": np.int64(0)}, {"random_state": np.int64(1)}, "random_state"),
    "labels": ({}, {"labels": np.roll(Y, 1)}, "data"),
    "names": ({"labels": WORDS[Y]}, {"labels": np.char.upper(WORDS[Y])}, "classes"),
    "TensorDataset": (tensors(X), tensors(1 - X), "data"),
    "Dataset": (pairs(X), pairs(1 - X), "data"),
    "DataLoader": (loader(X), loader(1 - X), "data"),
    "batch size": ({}, {"batch_size": 20}, "data"),
    "validation": ({"validation": (X[:20], Y[:20])}, {"validation": (X[20:40], Y[20:40])}, "validation"),
    "Augment": ({"augment": Augment(shift=1)}, {"augment": Augment(shift=2)}, "augment"),
    "function": ({"augment": lambda x: x.flip(2)}, {"augment": lambda x: x.flip(3)}, "augment"),
    "precision": ({}, {"mixed_precision": True}, "mixed_precision"),
    "with an attack": ({}, {"adversarial": 0.1}, "adversarial"),
    "without the attack": ({"adversarial": 0.1}, {}, "adversarial"),
    "budget": ({"adversarial": 0.1}, {"adversarial": 0.2}, "adversarial"),
    "norm": ({"adversarial": 0.1}, {"adversarial": 0.1, "norm": "l2"}, "adversarial"),
    "attack steps": ({"adversarial": 0.1}, {"adversarial": 0.1, "attack_steps": 3}, "adversarial"),
    "length of the ramp": (
        {"adversarial": 0.1, "schedule": "constant"},
        {"adversarial": 0.1, "schedule": "constant", "epochs": 3},
        "epochs.*no adversarial training",
    ),
    "epochs": ({}, {"epochs": 3}, "epochs.*schedule='constant'"),
}


@pytest.mark.parametrize(("first", "second", "word"), CHANGES.values(), ids=CHANGES)
def test_the_same_run_resumes_and_another_is_refused(first, second, word, tmp_path):
    path = tmp_path / "run"

    def arguments(changes):
        job = {"net": mlp, "images": X, "labels": Y, "epochs": 2, "checkpoint": path} | changes
        return job | {"net": job["net"]()}

    history = train_network(**arguments(first))
    saved = path.read_bytes()
    assert train_network(**arguments(first)).equals(history)  # with no seed, only a resumed run could be equal

    other = arguments(second)
    with pytest.raises(ValueError, match=f"a run with different {word}"):
        train_network(**other)
    assert same_weights(other["net"], arguments(second)["net"])
    assert path.read_bytes() == saved


class Noisy(Pairs):
    def __init__(self, noise):
        super().__init__(X, Y)
        self.noise = noise

    def __getitem__(self, i):
        return self.images[i] + np.float32(0.1 * self.noise()), self.labels[i]


@pytest.mark.parametrize("noise", [lambda: torch.rand(()).item(), np.random.default_rng().random])
def test_a_dataset_that_augments_itself_is_still_the_same_dataset(noise, tmp_path):
    first, second = (train_network(mlp(), Noisy(noise), epochs=1, checkpoint=tmp_path / "run") for _ in range(2))
    assert first.equals(second)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_finished_run_at_a_constant_rate_can_be_extended(optimizer, tmp_path):
    options = {"schedule": "constant", "optimizer": optimizer, "random_state": 0}
    unbroken = mlp()
    expected = train_network(unbroken, X, WORDS[Y], epochs=4, **options)

    net = mlp()
    train_network(net, X, WORDS[Y], epochs=3, checkpoint=tmp_path / "run", **options)
    assert train_network(net, X, WORDS[Y], epochs=4, checkpoint=tmp_path / "run", **options).equals(expected)
    assert same_weights(net, unbroken)
    with pytest.raises(ValueError, match="already done 4 epochs"):
        train_network(net, X, WORDS[Y], epochs=2, checkpoint=tmp_path / "run", **options)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_checkpoint_resumes_only_its_own_run(version, tmp_path):
    """Each file holds two epochs of this run, as that format's release wrote them."""
    iris = load_dataset("iris")
    code = [[1, 1, 0], [0, 1, 1], [1, 0, 1]]

    def train(code=code, labels=iris.y, **changes):
        torch.manual_seed(0)
        net = CodedNetwork(nn.Linear(4, 3), code, learn="bits")
        options = {"epochs": 3, "batch_size": 50, "schedule": "constant", "random_state": 0}
        return train_network(net, iris.X, labels, **options | changes)

    path = shutil.copy(Path(__file__).parent / f"saved/checkpoint-{version}.npz", tmp_path)
    for change in [{"code": code[::-1]}, {"labels": iris.y[::-1]}, {"random_state": 1}, {"learning_rate": 0.1}]:
        with pytest.raises(ValueError, match="a run with different"):
            train(checkpoint=path, **change)
    np.testing.assert_allclose(train(checkpoint=path).loss, train().loss, rtol=1e-5)
