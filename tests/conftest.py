import os

import matplotlib.pyplot as plt
import pytest
import torch
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import MinMaxScaler

from ecoc_lit.common.datasets import cache_folder, load_dataset

plt.switch_backend("agg")


def pytest_configure(config):
    if config.getoption("numprocesses"):  # the workers inherit this: each has one core
        os.environ["OMP_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def cached():
    """Loads a set from the data cache, or skips the test if it is not there."""

    def load(name):
        if not (cache_folder() / f"{name}.npz").exists():
            pytest.skip(f"{name} is not in the data cache; load_dataset({name!r}) puts it there")
        return load_dataset(name)

    return load


@pytest.fixture(scope="session")
def table_split(cached):
    """A cached table as `X_train, X_test, y_train, y_test`, scaled to [0, 1] on the training part."""

    def split(name):
        data = cached(name)
        X, X_test, y, y_test = train_test_split(data.X, data.y, stratify=data.y, random_state=0)
        scaler = MinMaxScaler().fit(X)
        return scaler.transform(X), scaler.transform(X_test), y, y_test

    return split
