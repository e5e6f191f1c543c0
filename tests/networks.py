"""Small data and networks that the tests of the torch half share."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from ecoc_lit import CodedNetwork, evaluate_robustness, make_code, make_network, run_network
from ecoc_lit.common.datasets import digits_split
from ecoc_lit.nets.seeding import seeded

IMAGES, TEST_IMAGES, LABELS, TEST_LABELS = digits_split(flat=False)
WORDS = np.array("zero one two three four five six seven eight nine".split())  # not in sorted order
HADAMARD = make_code("hadamard", 10, random_state=0)  # 15 bits


def small_cnn(side=8, n_outputs=10):
    return make_network("small", (1, side, side), n_outputs, random_state=0).insert(-1, nn.Dropout(0.1))


def mlp(n_outputs=10, activation=nn.ReLU, seed=0):
    with seeded(seed):
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), activation(), nn.Linear(32, n_outputs))


def coded_mlp(code=HADAMARD, **options):
    return CodedNetwork(mlp(15), code, **options)


def accuracy(net):
    return (run_network(net, TEST_IMAGES).argmax(1).numpy() == TEST_LABELS).mean()


def clean_accuracy(net, images, labels=None):
    """The accuracy that the package itself reports."""
    return evaluate_robustness(net, images, labels, epsilons=[], corruptions={}).accuracy[0]


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


class Pairs(Dataset):
    def __init__(self, images, labels):
        self.images = images
        self.labels = labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        return self.images[i], self.labels[i]
