"""The training loop, on the CPU and, where there is one, on a CUDA device."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from networks import IMAGES, LABELS, TEST_IMAGES, TEST_LABELS, accuracy, same_weights, small_cnn
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from ecoc_lit import (
    Augment,
    CodedNetwork,
    DeepECOCClassifier,
    class_confusion,
    evaluate_robustness,
    make_code,
    make_network,
    train_network,
)
from ecoc_lit.nets import training
from ecoc_lit.nets.architectures import ARCHITECTURES
from ecoc_lit.nets.checkpoints import Checkpoint
from ecoc_lit.nets.cuda_graphs import RecordedStep

LARGE = nn.functional.interpolate(torch.tensor(IMAGES[:400]), 16)
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@each_device
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_it_learns_and_hands_the_network_back_on_its_own_device(device, optimizer):
    net = small_cnn()
    history = train_network(net, IMAGES, LABELS, epochs=4, optimizer=optimizer, device=device, random_state=0)
    assert accuracy(net) > 0.9 and len(history) == 4 and not net.training
    assert all(p.is_cpu and p.grad is None and p.is_contiguous() for p in net.parameters())


@each_device
def test_a_seed_repeats_the_run_and_leaves_the_global_generator_alone(device):
    nets = [small_cnn(16) for _ in range(3)]
    state = torch.get_rng_state()
    augment = Augment(shift=1, flip=True, rotate=5, jitter=0.1)
    for net, seed in zip(nets, [1, 1, 2], strict=True):
        train_network(net, LARGE, LABELS[:400], epochs=3, augment=augment, device=device, random_state=seed)
    assert same_weights(nets[0], nets[1]) and not same_weights(nets[0], nets[2])
    assert torch.equal(state, torch.get_rng_state())


@each_device
@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "plain_sgd"])
def test_a_checkpoint_resumes_to_the_same_result(device, optimizer, tmp_path, monkeypatch):
    options = {
        "epochs": 4,
        "batch_size": 50,
        "optimizer": optimizer,
        "augment": Augment(shift=1),
        "device": device,
        "random_state": 0,
    }
    options |= {"validation": (LARGE[:50], LABELS[:50]), "patience": 3, "cuda_graph": "auto"}
    unbroken = small_cnn(16)
    expected = train_network(unbroken, LARGE, LABELS[:400], **options)
    save = Checkpoint.save

    def save_then_stop(checkpoint, progress):
        save(checkpoint, progress)
        if len(progress.history) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_then_stop)
    net = small_cnn(16)
    with pytest.raises(KeyboardInterrupt):
        train_network(net, LARGE, LABELS[:400], checkpoint=tmp_path / "run", **options)
    assert same_weights(net, small_cnn(16))
    assert train_network(net, LARGE, LABELS[:400], checkpoint=tmp_path / "run", **options).equals(expected)
    assert same_weights(net, unbroken)
    with pytest.raises(ValueError, match="different data"):
        train_network(net, LARGE, LABELS[1:401], checkpoint=tmp_path / "run", **options)


class Pictures(Dataset):
    def __len__(self):
        return len(LABELS)

    def __getitem__(self, i):
        return Image.fromarray((IMAGES[i, 0] * 255).astype(np.uint8)), LABELS[i]


@each_device
@pytest.mark.parametrize(
    "data", [Pictures(), DataLoader(TensorDataset(torch.tensor(IMAGES), torch.tensor(LABELS)), 100, shuffle=True)]
)
def test_datasets_and_loaders(device, data):
    net = small_cnn()
    history = train_network(net, data, epochs=4, validation=data, device=device, random_state=0)
    assert accuracy(net) > 0.95 and history.validation_accuracy.iloc[-1] > 0.95


def test_a_dataset_never_ends_on_a_batch_of_one():
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 10), nn.BatchNorm1d(10))
    history = train_network(net, TensorDataset(torch.tensor(IMAGES[:129]), torch.tensor(LABELS[:129])), epochs=9)
    assert history.loss.iloc[-1] < history.loss.iloc[0]


class HandWritten(nn.Module):
    """Reshapes with `view`, counts its calls in Python and has a frozen layer."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 8, 3).requires_grad_(False)
        self.head = nn.Linear(288, 10)
        self.calls = 0

    def forward(self, x):
        self.calls += self.training
        return self.head(self.conv(x).relu().view(len(x), -1))


@each_device
def test_a_hand_written_network_runs_as_written(device):
    net = HandWritten()
    before = copy.deepcopy(net)
    train_network(net, IMAGES, LABELS, epochs=2, device=device, cuda_graph="auto")
    assert net.calls == 22 and same_weights(net.conv, before.conv) and not same_weights(net.head, before.head)


@each_device
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": LABELS + 1}, ValueError, "from 0 to 9; got 10"),
        ({"labels": LABELS[1:]}, ValueError, "1346 labels"),
        ({"labels": np.eye(10)[LABELS]}, ValueError, "argmax"),
        ({"images": IMAGES.repeat(3, axis=1)}, ValueError, r"shape \(3, 8, 8\)"),
        (
            {"images": np.where(np.arange(1347)[:, None, None, None] == 9, np.nan, IMAGES)},
            ValueError,
            "example 9 holds NaN",
        ),
        ({"patience": 2}, ValueError, "validation"),
        ({"optimizer": "plain_sgd", "learning_rate": 1e30}, FloatingPointError, "lower learning_rate"),
    ],
)
def test_a_failure_names_its_cause_and_changes_nothing(device, change, error, message):
    net = small_cnn()
    with pytest.raises(error, match=message):
        train_network(net, **{"images": IMAGES, "labels": LABELS, "epochs": 2, "device": device} | change)
    assert same_weights(net, small_cnn()) and net.training


def test_an_absent_device_is_named():
    with pytest.raises(ValueError, match="no usable cuda:99"):
        train_network(small_cnn(), IMAGES, LABELS, device="cuda:99")


@pytest.mark.cuda
@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_recorded_step_equals_an_ordinary_one(name, optimizer, monkeypatch):
    steps = []
    make_step = training._make_step

    def make_and_keep_step(*arguments):
        steps.append(make_step(*arguments))
        return steps[-1]

    monkeypatch.setattr(training, "_make_step", make_and_keep_step)
    nets = [
        CodedNetwork(make_network(name, (1, 16, 16), 15, random_state=0), make_code("hadamard", 10, random_state=0))
        for _ in range(2)
    ]
    for net, record in zip(nets, ["auto", False], strict=True):
        train_network(
            net,
            LARGE,
            LABELS[:400],
            epochs=3,
            optimizer=optimizer,
            augment=Augment(shift=1),
            cuda_graph=record,
            random_state=0,
        )
    assert isinstance(steps[0], RecordedStep) and steps[0].graph is not None and not isinstance(steps[1], RecordedStep)
    assert same_weights(*nets)


@pytest.mark.cuda
def test_a_model_trained_on_a_gpu_loads_without_one(tmp_path):
    model = DeepECOCClassifier(device="cuda", denoise=0.1, random_state=0).fit(IMAGES, LABELS)
    assert model.score(TEST_IMAGES, TEST_LABELS) > 0.97
    model.save(tmp_path / "model")
    program = (
        "import os, sys; os.environ['CUDA_VISIBLE_DEVICES'] = ''; import ecoc_lit; "
        "print(*ecoc_lit.DeepECOCClassifier.load(sys.argv[1]).predict(ecoc_lit.load_dataset('digits').X[:10]))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "model"], text=True).split() == list(
        "0123456789"
    )


@pytest.mark.cuda
def test_confusion_and_robustness_agree_across_devices():
    errors = [class_confusion(IMAGES, LABELS, device=device, random_state=0) for device in ("cpu", "cuda")]
    np.testing.assert_allclose(*errors, rtol=0.05)
    net = CodedNetwork(make_network("small", (1, 8, 8), 15, random_state=0), make_code("hadamard", 10, random_state=0))
    train_network(net, IMAGES, LABELS, random_state=0)
    on_cpu, on_gpu, again = (
        evaluate_robustness(net, TEST_IMAGES, TEST_LABELS, device=d, random_state=0) for d in ("cpu", "cuda", "cuda")
    )
    np.testing.assert_allclose(on_cpu.accuracy, on_gpu.accuracy, atol=0.03)
    assert on_gpu.equals(again) and net.codewords.is_cpu
