"""The cache, and the download code against stand-ins for OpenML and torchvision's servers."""

import bz2
import gzip
import hashlib
import io
import json
import pickle
import struct
import tarfile
from pathlib import Path
from urllib.error import URLError
from urllib.response import addinfourl

import numpy as np
import pytest
import torchvision
from sklearn.datasets import _openml

from ecoc_lit import load_dataset


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise URLError("no network")

    monkeypatch.setenv("ECOC_LIT_DATA", str(tmp_path / "cache"))
    monkeypatch.setattr(_openml, "urlopen", offline)
    monkeypatch.setattr(_openml.time, "sleep", lambda _: None)
    return tmp_path / "cache"


@pytest.mark.filterwarnings("ignore:A network error")
def test_offline_it_says_what_to_do(cache):
    assert load_dataset("wine").X.shape == (178, 13)
    with pytest.raises(OSError, match="copy letter.npz into"):
        load_dataset("letter")
    with pytest.raises(FileNotFoundError, match="kaggle.com"):
        load_dataset("Icons-50")


def as_arff(columns, rows):
    attributes = [f"@attribute {name} {kind}" for name, kind in columns.items()]
    return "\n".join(["@relation set", *attributes, "@data", *rows]).encode()


def describe_set(number, arff):
    return {
        "id": number,
        "name": "set",
        "version": "1",
        "status": "active",
        "format": "ARFF",
        "description": "",
        "url": f"https://stand.in/download/{number}",
        "md5_checksum": hashlib.md5(arff).hexdigest(),
    }


def describe_column(index, name, kind):
    return {
        "index": str(index),
        "name": name,
        "data_type": "nominal" if "{" in kind else kind,
        "is_target": str(name == "class").lower(),
        "is_ignore": "false",
        "is_row_identifier": "false",
        "number_of_missing_values": "0",
    }


@pytest.fixture
def openml(monkeypatch):
    """Answers scikit-learn's requests for the sets put in the returned dictionary, as OpenML's REST API does."""
    sets = {}

    def respond(request):
        _, route, number = request.full_url.rsplit("/", 2)
        columns, rows = sets[int(number)]
        arff = as_arff(columns, rows)
        features = [describe_column(i, name, kind) for i, (name, kind) in enumerate(columns.items())]
        answers = {
            "data": {"data_set_description": describe_set(number, arff)},
            "features": {"data_features": {"feature": features}},
        }
        body = arff if route == "download" else json.dumps(answers.get(route, {})).encode()
        return addinfourl(io.BytesIO(gzip.compress(body)), {"Content-Encoding": "gzip"}, request.full_url)

    monkeypatch.setattr(_openml, "urlopen", respond)
    return sets


def test_openml_is_asked_once_and_its_columns_are_tidied(openml):
    columns = {"Speaker": "{x,y,z}", "Sex": "{m,f}", "F0": "numeric", "class": "{hid,hId,had}"}
    openml[307] = columns, ["x,m,0.5,hid", "y,f,1,hId", "z,m,2,had", "x,m,3,hid"]
    openml[35] = {"itching": "{0,1,2,3}", "age": "numeric", "class": "{1,2}"}, ["0,20,1", "3,?,2", "1,3,2"]
    load_dataset("vowel")
    del openml[307]
    vowel = load_dataset("vowel")
    assert vowel.X.tolist() == [[0.5], [1], [2], [3]]
    assert vowel.groups.tolist() == [0, 1, 2, 0]
    assert vowel.class_names[vowel.y].tolist() == ["hid", "hId", "had", "hid"]
    np.testing.assert_array_equal(load_dataset("dermatology").X, [[0, 20], [3, np.nan], [1, 3]])


def test_a_cache_that_cannot_be_written_costs_only_a_warning(openml, cache):
    cache.write_text("a file, where the folder should be")
    openml[41] = {"sodium": "numeric", "class": "{a,b}"}, ["1,a", "2,b"]
    with pytest.warns(UserWarning, match="could not keep glass.npz.*ECOC_LIT_DATA"):
        assert load_dataset("glass").X.tolist() == [[1], [2]]


def test_a_download_that_is_garbled_says_what_to_do(monkeypatch, cache):
    def garbled(request):
        return addinfourl(io.BytesIO(b"<html>Sign in to this network"), {}, request.full_url)

    monkeypatch.setattr(_openml, "urlopen", garbled)
    with pytest.raises(OSError, match="check the network"):
        load_dataset("glass")
    assert not cache.exists()


def test_cifar_through_torchvisions_own_reader(monkeypatch):
    pixels = np.arange(3072).astype(np.uint8)
    names = [f"class {k}" for k in range(10)]
    batches = [f"data_batch_{k}" for k in range(1, 6)]

    def download(url, root, filename, *_, **__):
        with tarfile.open(Path(root) / filename, "w:gz") as archive:
            for name in [*batches, "test_batch", "batches.meta"]:
                body = pickle.dumps({"data": pixels[None], "labels": [7], "label_names": names})
                member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
                member.size = len(body)
                archive.addfile(member, io.BytesIO(body))

    monkeypatch.setattr(torchvision.datasets.utils, "download_url", download)
    monkeypatch.setattr(torchvision.datasets.utils, "check_md5", lambda *_: True)
    cifar = load_dataset("CIFAR-10")
    np.testing.assert_array_equal(cifar.X, np.tile(pixels.reshape(3, 32, 32), (6, 1, 1, 1)))
    assert cifar.class_names[cifar.y].tolist() == ["class 7"] * 6
    assert cifar.is_test.tolist() == [False] * 5 + [True]


def test_mnist_through_torchvisions_own_reader(monkeypatch):
    def download(url, root, filename, *_, **__):
        n_images = 3 if "train" in url else 2
        shape = (n_images, 28, 28) if "images" in url else (n_images,)
        magic_number = 0x800 + len(shape)  # bytes, in this many dimensions
        header = struct.pack(f">{1 + len(shape)}I", magic_number, *shape)
        (Path(root) / filename).write_bytes(gzip.compress(header + bytes([7]) * int(np.prod(shape))))

    monkeypatch.setattr(torchvision.datasets.utils, "download_url", download)
    mnist = load_dataset("MNIST")
    assert mnist.X.shape == (5, 1, 28, 28)
    assert mnist.X.dtype == np.uint8
    assert mnist.y.tolist() == [7] * 5
    assert mnist.is_test.tolist() == [False] * 3 + [True] * 2


def test_usps_through_torchvisions_own_reader(monkeypatch):
    def download(url, root, filename, **_):
        line = "4 " + " ".join(f"{i}:1" for i in range(1, 257))  # labels count from 1
        (Path(root) / filename).write_bytes(bz2.compress(line.encode()))

    monkeypatch.setattr(torchvision.datasets.usps, "download_url", download)
    usps = load_dataset("usps")
    assert usps.X.shape == (2, 1, 16, 16)
    assert usps.X.max() == 255
    assert usps.class_names[usps.y].tolist() == ["3", "3"]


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
