"""The cache, and the download code against stand-ins for OpenML and torchvision's servers."""

import bz2
import gzip
import struct
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pandas as pd
import pytest
import torchvision
from sklearn import datasets

from ecoc_lit import load_dataset


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise URLError("no network")

    monkeypatch.setenv("ECOC_LIT_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets, "fetch_openml", offline)
    return tmp_path / "cache"


def test_offline_it_says_what_to_do(cache):
    assert load_dataset("wine").X.shape == (178, 13)
    with pytest.raises(OSError, match="copy letter.npz into"):
        load_dataset("letter")
    with pytest.raises(FileNotFoundError, match="kaggle.com"):
        load_dataset("Icons-50")


def test_openml_is_asked_once_and_its_columns_are_tidied(monkeypatch):
    requests = []
    frames = {
        307: pd.DataFrame(
            {"Speaker": pd.Categorical(list("xyzx")), "Sex": pd.Categorical(list("mfmm")), "F0": [0.5, 1, 2, 3]}
        ),
        35: pd.DataFrame({"itching": pd.Categorical(list("0313")), "age": [20, np.nan, 3, 4]}),
    }

    def fetch(*, data_id, **_):
        requests.append(data_id)
        return frames[data_id], pd.Series(pd.Categorical(["hid", "hId", "had", "hid"]))

    monkeypatch.setattr(datasets, "fetch_openml", fetch)
    vowel, _ = load_dataset("vowel"), load_dataset("vowel")
    assert vowel.X.tolist() == [[0.5], [1], [2], [3]] and vowel.groups.tolist() == [0, 1, 2, 0]
    assert vowel.class_names[vowel.y].tolist() == ["hid", "hId", "had", "hid"]
    np.testing.assert_array_equal(load_dataset("dermatology").X, [[0, 20], [3, np.nan], [1, 3], [3, 4]])
    assert requests == [307, 35]


def test_mnist_through_torchvisions_own_reader(monkeypatch):
    def download(url, root, filename, *_, **__):
        shape = (3 if "train" in url else 2, *[28, 28] * ("images" in url))
        header = struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape)
        (Path(root) / filename).write_bytes(gzip.compress(header + bytes([7]) * int(np.prod(shape))))

    monkeypatch.setattr(torchvision.datasets.utils, "download_url", download)
    mnist = load_dataset("MNIST")
    assert (mnist.X.shape, mnist.X.dtype, mnist.y.tolist()) == ((5, 1, 28, 28), np.uint8, [7] * 5)
    assert mnist.is_test.tolist() == [False] * 3 + [True] * 2


def test_usps_through_torchvisions_own_reader(monkeypatch):
    def download(url, root, filename, **_):
        (Path(root) / filename).write_bytes(bz2.compress(("4 " + " ".join(f"{i}:1" for i in range(1, 257))).encode()))

    monkeypatch.setattr(torchvision.datasets.usps, "download_url", download)
    usps = load_dataset("usps")
    assert (usps.X.shape, usps.X.max(), usps.class_names[usps.y].tolist()) == ((2, 1, 16, 16), 255, ["3", "3"])


def test_a_set_of_your_own_and_damaged_files(cache):
    cache.mkdir()
    np.savez(cache / "Mine.npz", X=np.eye(2), y=[1, 0], class_names=["a", "b"], depth=[5, 6])
    assert load_dataset("Mine").depth.tolist() == [5, 6]
    (cache / "letter.npz").write_bytes((cache / "Mine.npz").read_bytes()[:-40])
    np.savez(cache / "glass.npz", X=np.eye(2), y=[1, 2], class_names=["a", "b"])
    np.savez(cache / "yeast.npz", X=np.eye(2))
    for name, cause in [("letter", "is damaged"), ("glass", "one index"), ("yeast", "lacks class_names, y")]:
        with pytest.raises(ValueError, match=f"{name}.npz.*{cause}.*delete it"):
            load_dataset(name)
