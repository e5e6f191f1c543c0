"""Files written by every released format version still open. They were made from every fifth Iris row."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.svm import SVC

from ecoc_lit import DeepECOCClassifier, IncrementalSVC, MuteCode, load_dataset
from ecoc_lit.common.storage import FORMAT_VERSION

SAVED, IRIS = Path(__file__).parent / "saved", load_dataset("iris")
VERSIONS = range(1, FORMAT_VERSION + 1)
KINDS = {"svc": IncrementalSVC, "deep": DeepECOCClassifier, "mute": MuteCode}


@pytest.mark.parametrize("version", VERSIONS)
def test_an_svm_can_still_forget(version):
    model = IncrementalSVC.load(SAVED / f"svc-{version}.npz").forget(29)
    oracle = SVC(gamma=model.gamma_, tol=1e-9, decision_function_shape="ovo").fit(IRIS.X[:145:5], IRIS.y[:145:5])
    np.testing.assert_allclose(model.column_scores(IRIS.X), oracle.decision_function(IRIS.X), atol=1e-5)
    assert model.classes_.tolist() == IRIS.class_names.tolist()


@pytest.mark.parametrize(
    ("version", "n_stacks", "expected"), [(1, 1, [0.0017, 0.678, 0.3203]), (2, 2, [0.0203, 0.2762, 0.7036])]
)
def test_a_deep_ecoc_and_its_copy_in_todays_format(version, n_stacks, expected, tmp_path):
    DeepECOCClassifier.load(SAVED / f"deep-{version}.npz").save(tmp_path / "again")
    for model in map(DeepECOCClassifier.load, [SAVED / f"deep-{version}.npz", tmp_path / "again"]):
        np.testing.assert_allclose(model.predict_proba(IRIS.X[[77]]), [expected], atol=2e-4)
        assert len(model.module_[1]) == n_stacks


@pytest.mark.parametrize("version", VERSIONS)
def test_a_mute_code(version):
    code = MuteCode.load(SAVED / f"mute-{version}.npz")
    assert (code.codewords.tolist(), code.objective) == (
        [[1, 0, 0, 0, 1, 1], [0, 0, 1, 1, 0, 1], [1, 1, 1, 0, 0, 0], [0, 1, 0, 1, 1, 0]],
        48.0,
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_byte_is_noticed_or_harmless(kind, tmp_path):
    whole, rng = (SAVED / f"{kind}-1.npz").read_bytes(), np.random.default_rng(0)
    KINDS[kind].load(SAVED / f"{kind}-1.npz").save(tmp_path / "expected")
    for position in rng.integers(len(whole), size=150):
        (tmp_path / "damaged").write_bytes(whole[:position] + bytes([whole[position] ^ 255]) + whole[position + 1 :])
        try:
            KINDS[kind].load(tmp_path / "damaged").save(tmp_path / "found")
        except ValueError as error:
            assert "damaged" in str(error)
        else:
            assert (tmp_path / "found").read_bytes() == (tmp_path / "expected").read_bytes()


def test_a_file_of_another_kind_is_named():
    with pytest.raises(ValueError, match="holds a saved MuteCode"):
        IncrementalSVC.load(SAVED / "mute-1.npz")
