"""Files written by every released format version still open. They were made from every fifth Iris row."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.svm import SVC

from ecoc_lit import DeepECOCClassifier, IncrementalSVC, MuteCode, load_dataset

SAVED, IRIS = Path(__file__).parent / "saved", load_dataset("iris")
KINDS = {"svc": IncrementalSVC, "deep": DeepECOCClassifier, "mute": MuteCode}


def test_an_svm_of_format_1_can_still_forget():
    model = IncrementalSVC.load(SAVED / "svc-1.npz").forget(29)
    oracle = SVC(gamma=model.gamma_, tol=1e-9, decision_function_shape="ovo").fit(IRIS.X[:145:5], IRIS.y[:145:5])
    np.testing.assert_allclose(model.column_scores(IRIS.X), oracle.decision_function(IRIS.X), atol=1e-5)
    assert model.classes_.tolist() == IRIS.class_names.tolist()


def test_a_deep_ecoc_of_format_1():
    probabilities = DeepECOCClassifier.load(SAVED / "deep-1.npz").predict_proba(IRIS.X[[77]])
    np.testing.assert_allclose(probabilities, [[0.0017, 0.678, 0.3203]], atol=2e-4)


def test_a_mute_code_of_format_1():
    code = MuteCode.load(SAVED / "mute-1.npz")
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
