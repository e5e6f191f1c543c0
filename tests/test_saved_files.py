"""Files written by every released format version still open. They were made from every fifth Iris row."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.svm import SVC

from ecoc_lit import DeepECOCClassifier, IncrementalSVC, MuteCode, load_dataset
from ecoc_lit.common.storage import FORMAT_VERSION

SAVED = Path(__file__).parent / "saved"
IRIS = load_dataset("iris")
VERSIONS = range(1, FORMAT_VERSION + 1)
TWO_STACKS = [0.0203, 0.2762, 0.7036]  # the probabilities of row 77 under the models of versions 2 and 3
KINDS = {"svc": IncrementalSVC, "deep": DeepECOCClassifier, "mute": MuteCode}


@pytest.mark.parametrize("version", VERSIONS)
def test_an_svm_opens_with_its_scores_and_can_still_forget(version):
    model = IncrementalSVC.load(SAVED / f"svc-{version}.npz")
    saved_gamma = "scale" if version < 3 else clone(model).fit(IRIS.X[::5], IRIS.y[::5]).gamma_
    oracle = SVC(gamma=saved_gamma, tol=1e-9, decision_function_shape="ovo").fit(IRIS.X[::5], IRIS.y[::5])
    np.testing.assert_allclose(model.column_scores(IRIS.X), oracle.decision_function(IRIS.X), atol=1e-5)

    model.forget(29)  # the last of its 30 rows
    remaining = np.arange(0, 145, 5)
    assert model.gamma_ == clone(model).fit(IRIS.X[remaining], IRIS.y[remaining]).gamma_
    oracle = SVC(gamma=model.gamma_, tol=1e-9, decision_function_shape="ovo")
    oracle.fit(IRIS.X[remaining], IRIS.y[remaining])
    np.testing.assert_allclose(model.column_scores(IRIS.X), oracle.decision_function(IRIS.X), atol=1e-5)
    assert model.classes_.tolist() == IRIS.class_names.tolist()


@pytest.mark.parametrize(
    ("version", "n_stacks", "expected"), [(1, 1, [0.0017, 0.678, 0.3203]), (2, 2, TWO_STACKS), (3, 2, TWO_STACKS)]
)
def test_a_deep_ecoc_and_its_copy_in_todays_format(version, n_stacks, expected, tmp_path):
    original = DeepECOCClassifier.load(SAVED / f"deep-{version}.npz")
    original.save(tmp_path / "again")
    saved_again = DeepECOCClassifier.load(tmp_path / "again")
    for model in (original, saved_again):
        np.testing.assert_allclose(model.predict_proba(IRIS.X[[77]]), [expected], atol=2e-4)
        assert len(model.module_[1]) == n_stacks


@pytest.mark.parametrize("version", VERSIONS)
def test_a_mute_code(version):
    code = MuteCode.load(SAVED / f"mute-{version}.npz")
    assert code.codewords.tolist() == [[1, 0, 0, 0, 1, 1], [0, 0, 1, 1, 0, 1], [1, 1, 1, 0, 0, 0], [0, 1, 0, 1, 1, 0]]
    assert code.objective == 48.0


def with_flipped_byte(contents, position):
    flipped = bytearray(contents)
    flipped[position] ^= 0xFF
    return flipped


@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_byte_is_noticed_or_harmless(kind, tmp_path):
    def saved_bytes(model):
        model.save(tmp_path / "again")
        return (tmp_path / "again").read_bytes()

    fixture = SAVED / f"{kind}-1.npz"
    whole = fixture.read_bytes()
    expected = saved_bytes(KINDS[kind].load(fixture))
    path = tmp_path / "model"
    positions = np.random.default_rng(0).integers(len(whole), size=150)

    n_noticed = 0
    for position in positions:
        path.write_bytes(with_flipped_byte(whole, position))
        try:
            model = KINDS[kind].load(path)
        except ValueError as error:
            # A flip in the archive's table of contents can hide an array, and then no checksum fails.
            assert str(error).startswith((f"{path} is damaged", f"{path} is not a whole saved"))
            n_noticed += 1
        else:
            assert saved_bytes(model) == expected
    assert n_noticed > len(positions) / 2  # most bytes are under a checksum


def test_a_file_of_another_kind_is_named():
    with pytest.raises(ValueError, match="holds a saved MuteCode"):
        IncrementalSVC.load(SAVED / "mute-1.npz")


def test_a_released_linear_svm_keeps_its_answers_until_its_first_edit(tmp_path):
    """It has a labelled code, a fitted temperature and a column far from zero. The answers are that release's."""
    X = IRIS.X + [0, 0, 0, 2000]
    model = IncrementalSVC.load(SAVED / "svc-linear-2.npz")
    model.save(tmp_path / "again")
    for each in (model, IncrementalSVC.load(tmp_path / "again")):
        np.testing.assert_allclose(each.column_scores(X[[77]]), [[-0.0383203, -1.9180952, -0.8811729]], atol=1e-6)
        np.testing.assert_allclose(each.predict_proba(X[[77]]), [[0.0875251, 0.107877, 0.8045979]], atol=1e-6)

        each.forget(range(10, 20))
        remaining = np.flatnonzero(IRIS.y != 1)[::5]
        fresh = clone(each).fit(X[remaining], IRIS.class_names[IRIS.y[remaining]])
        np.testing.assert_allclose(each.predict_proba(X), fresh.predict_proba(X), atol=1e-5)
        each.save(tmp_path / "again")
        assert b"versicolor" not in (tmp_path / "again").read_bytes()


def test_a_released_svm_with_spoilt_residuals_is_mended_by_its_first_edit():
    """Its first row had a cell of 1.7e9, and was forgotten."""
    model = IncrementalSVC.load(SAVED / "svc-spoilt-2.npz")
    assert model.kkt_violation() > 0.1
    model.forget(29)
    fresh = clone(model).fit(IRIS.X[:145:5], IRIS.y[:145:5])
    np.testing.assert_allclose(model.column_scores(IRIS.X), fresh.column_scores(IRIS.X), atol=1e-6)


def test_an_array_that_claims_terabytes_is_refused_unread(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)})
    with zipfile.ZipFile(SAVED / "svc-2.npz") as sound, zipfile.ZipFile(tmp_path / "model", "w") as damaged:
        for name in sound.namelist():
            damaged.writestr(name, header.getvalue() + bytes(80) if name == "X.npy" else sound.read(name))
    with pytest.raises(ValueError, match="X.npy claims 8,000,000,000,000 bytes but holds 80"):
        IncrementalSVC.load(tmp_path / "model")
