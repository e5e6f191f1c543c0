"""The losses of a coded network, against brute force and against one-hot training."""

import itertools

import numpy as np
import pytest
import torch
from networks import IMAGES, LABELS, TEST_IMAGES, TEST_LABELS, accuracy, mlp, small_cnn
from torch import nn

from ecoc_lit import CodedNetwork, design_mute, make_code, train_network


def random_code(rng, n_classes, n_bits):
    words = np.array(list(itertools.product([0, 1], repeat=n_bits)))
    return rng.permutation(words)[:n_classes]


@pytest.mark.parametrize("seed", range(5))
def test_each_loss_agrees_with_the_probabilities_of_whole_words(seed):
    rng = np.random.default_rng(seed)
    n_classes = rng.integers(2, 9)
    n_bits = rng.integers(3, 8)
    code = random_code(rng, n_classes, n_bits)
    logits = rng.normal(0, 3, (20, n_bits))
    labels = rng.integers(n_classes, size=20)

    beliefs = 1 / (1 + np.exp(-logits[:, None]))
    word_probabilities = np.where(code, beliefs, 1 - beliefs).prod(axis=2)
    true_word = word_probabilities[np.arange(20), labels]
    bits = -np.log(true_word).mean() / n_bits
    classes = -np.log(true_word / word_probabilities.sum(axis=1)).mean()
    mean_distance = np.mean([(a != b).sum() for a, b in itertools.combinations(code, 2)])
    expected = {"bits": bits, "classes": classes, "both": (bits + classes) / np.sqrt(mean_distance / 2)}

    for learn, value in expected.items():
        loss = CodedNetwork(nn.Identity(), code, learn=learn).loss(torch.tensor(logits), torch.tensor(labels))
        assert loss.item() == pytest.approx(value)


@pytest.mark.parametrize("n_bits", [15, 255])
def test_the_default_loss_learns_under_sgd_at_the_rate_of_a_one_hot_network(n_bits):
    one_hot = mlp(10)
    coded = CodedNetwork(mlp(n_bits), make_code("hadamard", 10, n_bits=n_bits, random_state=0))
    for net in (one_hot, coded):
        train_network(net, IMAGES, LABELS, epochs=10, optimizer="sgd", random_state=0)
    assert accuracy(coded) > accuracy(one_hot) - 0.01 > 0.85


def test_the_papers_decoders_work_under_the_default_loss():
    net = CodedNetwork(small_cnn(), design_mute(10, random_state=0))
    train_network(net, IMAGES, LABELS, epochs=15, batch_size=32, random_state=0)
    for decoder in ("likelihood", "top_k", "xor"):
        assert np.mean(net.predict(TEST_IMAGES, decoder) == TEST_LABELS) > 0.96
