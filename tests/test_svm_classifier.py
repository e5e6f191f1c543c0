import copy
import pickle
import uuid
from functools import partial
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.svm import SVC

from ecoc_lit import IncrementalSVC, load_dataset, make_code, summarize_code
from ecoc_lit.svm import ensemble, state

IRIS = load_dataset("iris")
X = IRIS.X
Y = np.array(["a", "b", "c"])[IRIS.y]
IDS = np.arange(150)

assert_close = partial(np.testing.assert_allclose, equal_nan=False)


def with_names(X):
    return pd.DataFrame(X, columns=list("wxyz"))


def wide_and_sparse(X):
    return sparse.csr_array(np.pad(X, [(0, 0), (0, 200)]))


def assert_equals_a_fresh_fit(model, rows, atol=1e-6):
    """The model's promise: it scores as a fit of these Iris rows with its code does."""
    fresh = clone(model).set_params(code=model.code_, n_bits=None)
    fresh.fit(X[rows], Y[rows])
    assert_close(model.column_scores(X), fresh.column_scores(X), atol=atol)


@pytest.mark.parametrize("code", ["ovo", "ova", "dense", "sparse", "forest"])
def test_classes_come_and_go_and_forgotten_values_are_in_no_byte(code, tmp_path):
    marked = X + np.random.default_rng(0).normal(0, 1e-9, X.shape)  # makes every value unique
    ids = np.array([f"id{i}!" for i in IDS])
    is_a = Y == "a"
    model = IncrementalSVC(code=code, tol=1e-9, random_state=0)
    model.fit(marked[~is_a], Y[~is_a], sample_ids=ids[~is_a])
    model.partial_fit(marked[is_a], Y[is_a], sample_ids=ids[is_a])

    held = np.ones(150, bool)
    no_rows = np.zeros(150, bool)
    some_rows = np.isin(IDS, range(65, 135, 7))
    for leaving in (no_rows, some_rows, Y == "b"):
        model.forget(ids[leaving & held])
        held[leaving] = False
        assert model.classes_.tolist() == sorted(set(Y[held]))
        assert_equals_a_fresh_fit(model, held, atol=1e-5)
        most_probable = model.classes_[model.predict_proba(X[held]).argmax(axis=1)]
        assert (most_probable == Y[held]).mean() > 0.9

        model.save(tmp_path / "model")
        for stored in (pickle.dumps(model), (tmp_path / "model").read_bytes()):
            assert [value.tobytes() in stored for value in marked[:, 0]] == held.tolist()
            assert [sample_id.encode() in stored for sample_id in ids] == held.tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.partial_fit(np.vstack([X[:3], [1, 1, 1, np.nan]]), Y[:4]), "contains NaN"),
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
        (lambda m: m.fit(X[:, :2], Y, sample_ids=set(range(150))), "a set, which has no order"),
        (lambda m: m.partial_fit(X[:2], Y[:2], sample_ids={"p", "q"}), "a set, which has no order"),
        (lambda m: m.forget(3, missing="skip"), "unknown missing 'skip'"),
        (lambda m: m.forget([4, "3"], missing="ignore"), "but one has the id 3"),
        (lambda m: m.relabel([3, 999], "b"), "no row has the id 999"),
        (lambda m: m.relabel([3, 4], ["b"]), "1 labels for 2 sample_ids"),
        (lambda m: m.relabel([3, 3], ["b", "c"]), "repeated"),
        (lambda m: m.relabel({3, 4}, ["b", "c"]), "a set, which has no order"),
        (lambda m: m.relabel(3, 1), "cannot mix"),
        (lambda m: m.relabel([3, 4], ["b", None]), "missing"),
    ],
)
def test_a_failed_update_changes_nothing(call, message):
    model = IncrementalSVC(kernel="poly", degree=30, gamma=0.01).fit(X, Y, sample_ids=IDS)
    model.forget(70)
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
        lambda m: m.relabel([77, 83], "new"),
    ],
)
def test_ctrl_c_after_the_solvers_have_run_changes_nothing(call, monkeypatch):
    model = IncrementalSVC(tol=1e-9).fit(X, Y, sample_ids=IDS)
    model.forget(72)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ensemble, "warn_unconverged", Mock(side_effect=KeyboardInterrupt))
        call(model)

    assert model.C == 1
    model.forget(77)
    model.partial_fit(X[[72]], Y[[72]], sample_ids=[200])
    assert_equals_a_fresh_fit(model, IDS != 77)


def test_rows_without_ids_cannot_be_forgotten_by_position():
    model = IncrementalSVC().fit(X, Y)
    with pytest.raises(ValueError, match="no row has the id 0; rows get ids from sample_ids="):
        model.forget(0)


def test_a_model_of_one_class_or_none():
    model = IncrementalSVC().partial_fit(X[:2], Y[:2], sample_ids=[0, 1])
    assert model.predict(X[-1:]).tolist() == ["a"]
    assert model.predict_proba(X[:1]).tolist() == [[1]]

    model.forget([0, 1])
    with pytest.raises(NotFittedError):
        model.predict(X)

    model.partial_fit(X[50:], IRIS.y[50:])  # with no class left, the labels may change their type
    assert model.score(X[50:], IRIS.y[50:]) > 0.9


def test_the_model_does_not_share_memory_with_its_input_or_its_copies():
    rows = X.copy()
    model = IncrementalSVC(tol=1e-9).fit(rows[:140], Y[:140])
    rows[:] = 0
    model.partial_fit(X[[140]], Y[[140]])

    twin = copy.copy(model)
    model.partial_fit(X[141:], Y[141:])
    twin.partial_fit(X[:9] + 1, Y[-9:])
    assert_equals_a_fresh_fit(model.move_C(2), IDS)
    assert_equals_a_fresh_fit(copy.deepcopy(model), IDS)  # a deep copy has no caches, so it reads the table of rows


@pytest.mark.parametrize("class_weight", [{"b": 5, "c": 0.2}, "balanced"])
def test_class_weights_are_libsvms(class_weight):
    libsvm = SVC(gamma=0.1, class_weight=class_weight, tol=1e-9, decision_function_shape="ovo").fit(X[:120], Y[:120])
    model = IncrementalSVC(gamma=0.1, class_weight=class_weight, tol=1e-9).fit(X[:120], Y[:120])
    assert_close(model.column_scores(X), libsvm.decision_function(X), atol=1e-4)


@pytest.mark.parametrize(
    "change", [{"C": 7}, {"gamma": 2.0}, {"kernel": "linear"}, {"code": "ova"}, {"class_weight": {"b": 3}}]
)
def test_a_changed_setting_takes_effect_at_the_next_update(change):
    model = IncrementalSVC(gamma=0.5, tol=1e-9).fit(X[:140], Y[:140])
    model.set_params(**change)
    model.partial_fit(X[140:], Y[140:])
    fresh = clone(model).fit(X, Y)
    assert_close(model.column_scores(X), fresh.column_scores(X), atol=1e-6)


def test_a_random_code_grown_class_by_class_still_corrects_errors():
    rng = np.random.default_rng(0)
    model = IncrementalSVC(code="dense", random_state=0)
    for label in rng.permutation(12):
        model.partial_fit(rng.normal(size=(5, 2)) + label, [label] * 5)
    assert model.code_.shape == (12, 36)
    assert summarize_code(model.code_).errors_corrected >= 3


def test_a_bare_matrix_in_a_stream_is_labelled_by_classes():
    code = make_code("ternary", 3)
    model = IncrementalSVC(code=code)
    model.partial_fit(X[100:], Y[100:], classes=["a", "b", "c"])
    model.partial_fit(X[:50], Y[:50])
    model.partial_fit(X[50:100], Y[50:100])
    np.testing.assert_array_equal(model.code_, code)


def test_the_temperature_is_fitted_once_for_each_set_of_rows(monkeypatch):
    calibrate = Mock(return_value=1.0)
    monkeypatch.setattr(state, "left_out_temperature", calibrate)
    model = IncrementalSVC().fit(X[::2], Y[::2], sample_ids=range(75))
    model.predict_proba(X)
    model.predict_proba(X)
    assert calibrate.call_count == 1

    model.partial_fit(X[:1], Y[:1]).predict_proba(X)
    assert calibrate.call_count == 2

    model.forget(0).predict_proba(X)
    assert calibrate.call_count == 3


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
@pytest.mark.parametrize("form", [with_names, wide_and_sparse])
def test_a_loaded_model_carries_on_like_the_original(settings, form, tmp_path):
    model = IncrementalSVC(tol=1e-9, **settings)
    model.fit(form(X[::2]), pd.Series(Y[::2]), sample_ids=[*range(74), "last"])
    probabilities = model.predict_proba(form(X))
    model.save(tmp_path / "model.svc")
    loaded = IncrementalSVC.load(tmp_path / "model.svc")
    assert_close(loaded.predict_proba(form(X)), probabilities, atol=1e-9)

    for each in (model, loaded):
        each.forget([30, "last"])
        each.partial_fit(form(X[1::2]), Y[1::2])
        each.move_C(5)
    assert_close(loaded.column_scores(form(X)), model.column_scores(form(X)), atol=1e-5)


def test_a_loaded_model_keeps_its_feature_names_and_its_temperature(tmp_path, monkeypatch):
    model = IncrementalSVC().fit(with_names(X), Y)
    probabilities = model.predict_proba(with_names(X))
    model.save(tmp_path / "model")

    monkeypatch.setattr(state, "left_out_temperature", Mock(side_effect=AssertionError("fitted again")))
    loaded = IncrementalSVC.load(tmp_path / "model")
    assert loaded.feature_names_in_.tolist() == list("wxyz")
    assert_close(loaded.predict_proba(with_names(X)), probabilities, atol=1e-9)


def test_a_class_weight_raised_from_zero_brings_its_rows_back():
    model = IncrementalSVC(class_weight={"a": 0}, tol=1e-9).fit(X, Y)
    model.set_params(class_weight=None)
    assert_equals_a_fresh_fit(model.move_C(1), IDS)


def test_a_changed_setting_renews_the_temperature():
    model = IncrementalSVC(gamma=0.5, tol=1e-9).fit(X[:149], Y[:149])
    model.predict_proba(X)
    model.set_params(C=1000)
    model.predict_proba(X)  # the machines are still those of the old C
    model.partial_fit(X[149:], Y[149:])
    fresh = clone(model).fit(X, Y)
    assert_close(model.predict_proba(X), fresh.predict_proba(X), atol=1e-4)


def test_a_changed_code_that_has_yet_to_take_effect_survives_saving(tmp_path):
    model = IncrementalSVC().fit(X, Y)
    model.set_params(code="ova")
    model.save(tmp_path / "model")
    loaded = IncrementalSVC.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.code_, make_code("ovo", 3))
    np.testing.assert_array_equal(loaded.move_C(1).code_, make_code("ova", 3))


def test_sample_ids_follow_the_order_of_arrival(tmp_path):
    key = uuid.UUID(int=7)
    model = IncrementalSVC().fit(X[48:52], Y[48:52], sample_ids=[5, "five", key, str(uuid.UUID(int=8))])
    model.partial_fit(X[:1], Y[:1]).partial_fit(X[:1], Y[:1], sample_weight=[0], sample_ids=[1])
    model.relabel(5, "b").forget("five")
    model.save(tmp_path / "model")
    for each in (model, IncrementalSVC.load(tmp_path / "model"), copy.deepcopy(model)):
        assert each.sample_ids_.tolist() == [5, key, str(uuid.UUID(int=8)), None, 1]
        with pytest.raises(ValueError, match="give it in that type"):
            each.forget(str(key), missing="ignore")
        assert key not in each.forget(key).sample_ids_


def test_a_retried_request_is_harmless():
    model = IncrementalSVC(tol=1e-9).fit(X, Y, sample_ids=IDS)
    model.forget({70, 77})
    model.forget([70, 83, 83, 999], missing="ignore")
    model.forget(83, missing="ignore")
    remaining = np.delete(IDS, [70, 77, 83])
    assert model.sample_ids_.tolist() == remaining.tolist()
    assert_equals_a_fresh_fit(model, remaining)


@pytest.mark.parametrize("form", [with_names, wide_and_sparse])
@pytest.mark.parametrize(
    ("ids", "labels"), [(70, "c"), ([70, 3], ["a", "new"]), (IDS[:50], "b"), (IDS, Y[::-1]), ([], [])]
)
def test_relabelling_equals_a_fit_with_the_new_labels(ids, labels, form):
    weights = 1 + IDS % 3
    model = IncrementalSVC(tol=1e-9).fit(form(X), Y, weights, sample_ids=IDS)
    model.relabel(ids, labels)

    corrected = Y.astype(object)
    corrected[ids] = labels
    fresh = clone(model).fit(form(X), corrected, weights)
    assert model.classes_.tolist() == fresh.classes_.tolist()
    assert model.sample_ids_.tolist() == IDS.tolist()
    assert_close(model.predict_proba(form(X)), fresh.predict_proba(form(X)), atol=1e-5)
    np.testing.assert_array_equal(model.leave_one_out(), fresh.leave_one_out())


@pytest.mark.parametrize(("dtype", "kind"), [("Int64", "i"), ("UInt8", "u"), ("boolean", "b")])
def test_nullable_labels_keep_their_type(dtype, kind):
    y = pd.Series(IRIS.y[:100], dtype=dtype)
    model = IncrementalSVC().fit(X[:99], y[:99], sample_ids=range(99))
    model.partial_fit(X[99:100], y[99:]).relabel([0], y[:1])
    assert model.predict(X[:100]).dtype.kind == kind
    assert model.predict(X[:100]).tolist() == y.tolist()


NAMES = np.array(["ann", "bartholomew", "cy"])
TERNARY = make_code("ternary", 3)


@pytest.mark.parametrize("code", ["ovo", TERNARY, pd.DataFrame(TERNARY[::-1], index=NAMES[::-1])], ids=type)
def test_a_forgotten_class_leaves_no_label_in_the_file(code, tmp_path):
    model = IncrementalSVC(code=code, tol=1e-9).fit(X, NAMES[IRIS.y], sample_ids=IDS)
    first_code = model.code_
    model.forget(IDS[50:100]).save(tmp_path / "model")
    assert b"bartholomew" not in (tmp_path / "model").read_bytes()
    assert b"<U11" not in (tmp_path / "model").read_bytes()  # nor its length
    if not isinstance(code, pd.DataFrame):  # there it is a parameter, which a pickle must keep
        assert b"bartholomew" not in pickle.dumps(model)

    loaded = IncrementalSVC.load(tmp_path / "model")
    assert_close(loaded.column_scores(X), model.column_scores(X), atol=1e-9)
    for each in (model, loaded):
        each.partial_fit(X[50:100], NAMES[IRIS.y[50:100]])
        np.testing.assert_array_equal(each.code_, first_code)  # the class has its own codeword back

    model.forget(IDS[:50]).forget(IDS[100:]).save(tmp_path / "model")
    loaded = IncrementalSVC.load(tmp_path / "model")
    for rows in (IDS[:50], IDS[100:]):
        loaded.partial_fit(X[rows], NAMES[IRIS.y[rows]])
    assert loaded.score(X, NAMES[IRIS.y]) > 0.9


SVC_ATTRIBUTES = ["support_", "support_vectors_", "n_support_", "dual_coef_", "intercept_"]


@pytest.mark.parametrize("n_classes", [2, 3, 5])
@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly"])
def test_the_fitted_attributes_are_svcs_after_edits(kernel, n_classes):
    rng = np.random.default_rng(0)
    y = rng.integers(n_classes, size=80)
    rows = rng.normal(size=(80, 3)) + 2 * rng.normal(size=(n_classes, 3))[y]
    settings = {"kernel": kernel, "gamma": 0.2, "coef0": 1, "tol": 1e-9}
    model = IncrementalSVC(**settings).fit(rows[:70], np.roll(y, 1)[:70], sample_ids=range(70))
    model.partial_fit(rows[70:], y[70:]).relabel(range(69, 39, -1), y[69:39:-1]).forget(range(5))
    model.relabel(range(5, 40), y[5:40])

    libsvm = SVC(**settings).fit(rows[5:], y[5:])
    assert hasattr(model, "coef_") == (kernel == "linear")
    for name in SVC_ATTRIBUTES + ["coef_"] * (kernel == "linear"):
        assert_close(getattr(model, name), getattr(libsvm, name), atol=1e-3, strict=True, err_msg=name)


def test_the_fitted_attributes_under_other_codes_give_the_scores():
    for code, rows in [("ova", IDS), (np.array([[-1], [1]]), IDS[50:]), ("ova", IDS[50:])]:
        model = IncrementalSVC(kernel="linear", code=code).fit(X[rows], Y[rows])
        scores = model.column_scores(X) if len(model.classes_) > 2 else model.decision_function(X)[:, np.newaxis]
        assert_close(X @ model.coef_.T + model.intercept_, scores, atol=1e-9)
        assert_close(model.dual_coef_ @ model.support_vectors_, model.coef_, atol=1e-9)


def test_an_unfitted_model_has_no_fitted_attributes():
    for name in [*SVC_ATTRIBUTES, "coef_", "classes_", "sample_ids_", "gamma_", "n_features_in_"]:
        assert not hasattr(IncrementalSVC(kernel="linear"), name)


@pytest.mark.parametrize("form", [np.asarray, with_names, wide_and_sparse])
@pytest.mark.parametrize("selector", [partial(RFE, n_features_to_select=2, step=0.5), SelectFromModel])
def test_feature_selectors_choose_svcs_features(selector, form):
    ours = selector(IncrementalSVC(kernel="linear")).fit(form(X), Y)
    dense = form(X).toarray() if form is wide_and_sparse else X
    theirs = selector(SVC(kernel="linear")).fit(dense, Y)
    np.testing.assert_array_equal(ours.get_support(), theirs.get_support())
