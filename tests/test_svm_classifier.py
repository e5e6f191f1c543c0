import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.svm import SVC

from ecoc_lit import IncrementalSVC, load_dataset, make_code, summarize_code
from ecoc_lit.svm import classifier, ensemble

IRIS = load_dataset("iris")
X, Y, IDS = IRIS.X, np.array(["a", "b", "c"])[IRIS.y], np.arange(150)


def with_names(X):
    return pd.DataFrame(X, columns=list("wxyz"))


def wide_and_sparse(X):
    return sparse.csr_array(np.pad(X, [(0, 0), (0, 200)]))


def fresh_scores(model, rows):
    fresh = IncrementalSVC(**model.get_params() | {"gamma": model.gamma_, "code": model.code_, "n_bits": None})
    return fresh.fit(X[rows], Y[rows]).column_scores(X)


@pytest.mark.parametrize("code", ["ovo", "ova", "dense", "sparse", "forest"])
def test_classes_come_and_go_and_forgotten_values_are_in_no_byte(code, tmp_path):
    marked = X + np.random.default_rng(0).normal(0, 1e-9, X.shape)  # makes every value unique
    model, held = IncrementalSVC(code=code, tol=1e-9, random_state=0), Y != "a"
    model.fit(marked[held], Y[held], sample_ids=[f"id{i}!" for i in IDS[held]])
    model.partial_fit(marked[~held], Y[~held], sample_ids=[f"id{i}!" for i in IDS[~held]])
    held[:] = True
    for gone in ([], IDS[65:135:7], IDS[Y == "b"]):
        model.forget([f"id{i}!" for i in gone if held[i]])
        held[gone] = False
        assert model.classes_.tolist() == sorted(set(Y[held]))
        np.testing.assert_allclose(model.column_scores(X), fresh_scores(model, held), atol=1e-5)
        assert (model.classes_[model.predict_proba(X[held]).argmax(axis=1)] == Y[held]).mean() > 0.9
        model.save(tmp_path / "model")
        for stored in (pickle.dumps(model), (tmp_path / "model").read_bytes()):
            assert [value.tobytes() in stored for value in marked[:, 0]] == held.tolist()
            assert [f"id{i}!".encode() in stored for i in IDS] == held.tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.partial_fit(np.vstack([X[:3], [1, 1, 1, np.nan]]), Y[:4]), "NaN"),
        (lambda m: m.partial_fit(np.vstack([X[:3], X[3] * 1e20]), ["a", "a", "new", "a"]), "poly kernel overflows"),
        (lambda m: m.fit(X * 1e20, Y), "poly kernel overflows"),
        (lambda m: m.partial_fit(X[:2], Y[:2], sample_ids=[500, 3]), "id 3 from sample_ids="),
        (lambda m: m.partial_fit(X[:2], Y[:2], sample_ids=[500, 500]), "500 is repeated in sample_ids"),
        (lambda m: m.partial_fit(X[:2], Y[:2], sample_ids=[500]), "1 sample_ids for 2 rows"),
        (lambda m: m.partial_fit(X[:2], Y[:2], sample_weight=[1, -1]), "negative"),
        (lambda m: m.partial_fit(X[:2, :3], Y[:2]), "3 features"),
        (lambda m: m.partial_fit(X[:2], [1, 2]), "cannot mix"),
        (lambda m: m.forget([3, 999]), "no row has the id 999; rows get ids from sample_ids="),
        (lambda m: m.forget("3"), "no row has the id '3'"),
        (lambda m: m.forget([3, 3]), "repeated"),
        (lambda m: m.move_C(-1), "C must be"),
    ],
)
def test_a_failed_update_changes_nothing(call, message):
    model = IncrementalSVC(kernel="poly", degree=30, gamma=0.01).fit(X, Y, sample_ids=IDS).forget(70)
    before = pickle.dumps(copy.deepcopy(model))
    with pytest.raises(ValueError, match=message):
        call(model)
    assert pickle.dumps(copy.deepcopy(model)) == before


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.partial_fit(X[[70]] + 0.5, ["c"], sample_ids=[200]),
        lambda m: m.forget([77, 83]),
        lambda m: m.move_C(3),
    ],
)
def test_ctrl_c_after_the_solvers_have_run_changes_nothing(call, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = IncrementalSVC(tol=1e-9).fit(X, Y, sample_ids=IDS).forget(72)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ensemble, "warn_unconverged", interrupt)
        call(model)
    assert model.C == 1
    model.forget(77).partial_fit(X[[72]], Y[[72]], sample_ids=[200])
    np.testing.assert_allclose(model.column_scores(X), fresh_scores(model, IDS != 77), atol=1e-6)


def test_rows_without_ids_cannot_be_forgotten_by_position():
    with pytest.raises(ValueError, match="sample_ids="):
        IncrementalSVC().fit(X, Y).forget(0)


def test_a_model_of_one_class_or_none():
    model = IncrementalSVC().partial_fit(X[:2], Y[:2], sample_ids=[0, 1])
    assert model.predict(X[-1:]).tolist() == ["a"] and model.predict_proba(X[:1]).tolist() == [[1]]
    with pytest.raises(NotFittedError):
        model.forget([0, 1]).predict(X)
    assert model.partial_fit(X[50:], IRIS.y[50:]).score(X[50:], IRIS.y[50:]) > 0.9


def test_the_model_does_not_share_memory_with_its_input_or_its_copies():
    rows = X.copy()
    model = IncrementalSVC(tol=1e-9).fit(rows[:140], Y[:140])
    rows[:] = 0
    twin = copy.copy(model.partial_fit(X[[140]], Y[[140]]))
    model.partial_fit(X[141:], Y[141:])
    twin.partial_fit(X[:9] + 1, Y[-9:])
    np.testing.assert_allclose(model.move_C(2).column_scores(X), fresh_scores(model, IDS), atol=1e-6)


@pytest.mark.parametrize("class_weight", [{"b": 5, "c": 0.2}, "balanced"])
def test_class_weights_are_libsvms(class_weight):
    expected = (
        SVC(class_weight=class_weight, tol=1e-9, decision_function_shape="ovo")
        .fit(X[:120], Y[:120])
        .decision_function(X)
    )
    np.testing.assert_allclose(
        IncrementalSVC(class_weight=class_weight, tol=1e-9).fit(X[:120], Y[:120]).column_scores(X), expected, atol=1e-4
    )


@pytest.mark.parametrize(
    "change", [{"C": 7}, {"gamma": 2.0}, {"kernel": "linear"}, {"code": "ova"}, {"class_weight": {"b": 3}}]
)
def test_a_changed_setting_takes_effect_at_the_next_update(change):
    model = IncrementalSVC(gamma=0.5, tol=1e-9).fit(X[:140], Y[:140]).set_params(**change).partial_fit(X[140:], Y[140:])
    np.testing.assert_allclose(
        model.column_scores(X), IncrementalSVC(**model.get_params()).fit(X, Y).column_scores(X), atol=1e-6
    )


def test_a_stream_settles_gamma_at_a_thousand_rows():
    rng = np.random.default_rng(0)
    rows, model = rng.normal(size=(1200, 3)) * np.linspace(1, 3, 1200)[:, None], IncrementalSVC()
    for start in range(0, 1200, 100):
        model.partial_fit(rows[start : start + 100], rows[start : start + 100, 0] > 0)
    assert model.gamma_ == pytest.approx(1 / (3 * rows[:1000].var()))


def test_a_random_code_grown_class_by_class_still_corrects_errors():
    rng, model = np.random.default_rng(0), IncrementalSVC(code="dense", random_state=0)
    for label in rng.permutation(12):
        model.partial_fit(rng.normal(size=(5, 2)) + label, [label] * 5)
    assert model.code_.shape == (12, 36) and summarize_code(model.code_).errors_corrected >= 3


def test_a_bare_matrix_in_a_stream_is_labelled_by_classes():
    code = make_code("ternary", 3)
    model = IncrementalSVC(code=code).partial_fit(X[100:], Y[100:], classes=["a", "b", "c"])
    np.testing.assert_array_equal(model.partial_fit(X[:50], Y[:50]).partial_fit(X[50:100], Y[50:100]).code_, code)


def test_the_temperature_is_refitted_after_a_forget_or_a_tenth_more_rows(monkeypatch):
    fits = []
    monkeypatch.setattr(classifier, "_temperature", lambda *_: fits.append(1) or 1.0)
    model, counts = IncrementalSVC().fit(X[::2], Y[::2], sample_ids=range(75)), []
    for step in (
        lambda: None,
        lambda: model.partial_fit(X[:7], Y[:7]),
        lambda: model.partial_fit(X[:1], Y[:1]),
        lambda: model.forget(0),
    ):
        step()
        model.predict_proba(X)
        counts.append(len(fits))
    assert counts == [1, 1, 2, 3]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"code": "sparse", "random_state": 1, "decoder": "llw"},
        {"class_weight": {"a": 2}, "kernel": "poly"},
        {"code": pd.DataFrame([[1, 1], [-1, 0], [1, -1]], index=list("cab"))},
        {"code": make_code("ova", 3), "C": np.float32(2)},
    ],
)
@pytest.mark.parametrize(
    "form", [lambda X: pd.DataFrame(X, columns=list("wxyz")), lambda X: sparse.csr_array(np.pad(X, [(0, 0), (0, 200)]))]
)
def test_a_loaded_model_carries_on_like_the_original(settings, form, tmp_path):
    model = IncrementalSVC(tol=1e-9, **settings).fit(form(X[::2]), pd.Series(Y[::2]), sample_ids=[*range(74), "last"])
    model.predict_proba(form(X))
    model.save(tmp_path / "model.svc")
    loaded = IncrementalSVC.load(tmp_path / "model.svc")
    np.testing.assert_allclose(loaded.predict_proba(form(X)), model.predict_proba(form(X)), atol=1e-9)
    for each in (model, loaded):
        each.forget([30, "last"]).partial_fit(form(X[1::2]), Y[1::2]).move_C(5)
    np.testing.assert_allclose(loaded.column_scores(form(X)), model.column_scores(form(X)), atol=1e-5)


def test_a_class_weight_raised_from_zero_brings_its_rows_back():
    model = IncrementalSVC(class_weight={"a": 0}, tol=1e-9).fit(X, Y).set_params(class_weight=None).move_C(1)
    np.testing.assert_allclose(model.column_scores(X), fresh_scores(model, IDS), atol=1e-6)


def test_a_changed_setting_renews_the_temperature_and_survives_saving(tmp_path):
    model = IncrementalSVC(gamma=0.5, tol=1e-9).fit(X[:149], Y[:149])
    model.predict_proba(X)
    probabilities = model.set_params(C=1000).partial_fit(X[149:], Y[149:]).predict_proba(X)
    np.testing.assert_allclose(
        probabilities, IncrementalSVC(**model.get_params()).fit(X, Y).predict_proba(X), atol=1e-4
    )
    model.set_params(code="ova").save(tmp_path / "model")
    np.testing.assert_array_equal(IncrementalSVC.load(tmp_path / "model").move_C(1).code_, make_code("ova", 3))
