import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning
from torch import nn

from ecoc_lit import (
    DeepECOCClassifier,
    add_ecoc_head,
    class_confusion,
    evaluate_robustness,
    load_dataset,
    make_code,
    train_network,
)
from ecoc_lit.common.datasets import digits_split
from ecoc_lit.deep.stacking import LayerPlan, pretrain
from ecoc_lit.ecoc.designs import LEARNED_CODES
from ecoc_lit.nets.inference import run_network

IMAGES, TEST_IMAGES, LABELS, TEST_LABELS = digits_split(flat=False)
IRIS = load_dataset("iris")


def quick(**settings):
    return DeepECOCClassifier(**{"width": 32, "epochs": 10, "random_state": 0} | settings)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("code", ["ovo", "ova", "dense", "sparse", *LEARNED_CODES])
def test_before_fine_tuning_each_layer_is_the_sigmoid_of_its_svms(kernel, code):
    z = IMAGES[:300].reshape(-1, 64)
    stack = pretrain(z, LABELS[:300], [LayerPlan(code, 20, kernel, max_rows=150)] * 2, centre=False, random_state=0)
    for block, models, matrix in zip(stack.network, stack.models, stack.codes, strict=False):
        expected, z = (
            np.hstack([model.transform(z) for model in models])[:, : matrix.shape[1]],
            run_network(block, z).numpy(),
        )
        np.testing.assert_allclose(z, expected, atol=1e-4)
        assert kernel == "linear" or len(block[2].centres) <= 155


def test_chosen_widths_and_a_kernel_layer_that_is_fine_tuned_too():
    settings = {
        "code": ["dense", "sparse", make_code("ova", 10).tolist()],
        "width": [505, 225, 22],
        "kernel": ["rbf", "linear", "linear"],
    }
    before, after = (quick(**settings, epochs=epochs, max_rows=200).fit(IMAGES, LABELS) for epochs in (0, 3))
    assert [code.shape[1] for code in after.codes_] == [505, 225, 22] and after.transform(IMAGES).shape == (1347, 22)
    assert all((p != q).any() for p, q in zip(before.module_.parameters(), after.module_.parameters(), strict=True))


@pytest.mark.parametrize("n_classes", [2, 300])
def test_two_classes_and_hundreds(n_classes):
    rng, y = np.random.default_rng(0), np.arange(1800) % n_classes
    X = 3 * rng.normal(size=(n_classes, 12))[y] + rng.normal(size=(1800, 12))
    model = DeepECOCClassifier(epochs=30, random_state=0).fit(X[:1500], y[:1500])
    assert model.score(X[1500:], y[1500:]) > 0.9 and min(code.shape[1] for code in model.codes_) >= 96


def test_it_scales_its_own_inputs():
    wild = IRIS.X * [1e-9, 1, 1e6, 1] + [0, 1.7e9, 0, 0]
    np.testing.assert_allclose(
        quick().fit(wild, IRIS.y).predict_proba(wild), quick().fit(IRIS.X, IRIS.y).predict_proba(IRIS.X), atol=0.1
    )


@pytest.mark.parametrize(
    ("shape", "n_bins", "n_stacks"),
    [((60, 128), "auto", 2), ((60, 129), "auto", 1), ((5001, 2), "auto", 1), ((60, 129), 2, 2), ((60, 4), 0, 1)],
)
def test_small_tables_get_a_second_stack_and_the_mean_of_their_probabilities(shape, n_bins, n_stacks):
    X = np.random.default_rng(0).normal(size=shape)
    model = quick(n_bins=n_bins, epochs=1).fit(X, X[:, 0] > 0)
    scaling, committee = model.module_
    each = [run_network(nn.Sequential(scaling, member), X).softmax(1).numpy() for member in committee]
    assert len(each) == n_stacks
    np.testing.assert_allclose(model.predict_proba(X), np.mean(each, axis=0), atol=1e-5)


def blobs(n_rows, n_features, gap):
    y = np.arange(n_rows) % 2
    return np.random.default_rng(0).normal(size=(n_rows, n_features)) + gap * y[:, None], y


@pytest.mark.parametrize(
    ("data", "settings", "nudge"),
    [
        ((100, 129, 1), {}, 0.1),
        ((100, 128, 1), {}, 0),
        ((100, 129, 0), {}, 0),
        ((10_000, 129, 1), {}, 0.1),
        ((100, 129, 1), {"weight_decay": 0.1}, 0.1),
        ((100, 129, 1), {"nudge": 0}, 0),
        ((100, 129, 1), {"optimizer": "sgd"}, 0),
        ((100, 4, 1), {"nudge": 0.3, "patience": 2, "batch_size": 1}, 0.3),
    ],
)
def test_only_wide_data_with_room_between_the_classes_are_nudged(data, settings, nudge, tmp_path):
    model = quick(epochs=1, **settings).fit(*blobs(*data))
    model.save(tmp_path / "model")
    loaded = DeepECOCClassifier.load(tmp_path / "model")
    assert model.nudge_ == loaded.nudge_ == nudge
    assert loaded.module_[1][0][0].rate == model.module_[1][0][0].rate


def test_a_nudge_far_past_the_boundary_does_not_stop_learning():
    X, y = blobs(600, 200, 0.4)
    assert quick(nudge=1, epochs=100).fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.9


@pytest.mark.slow
def test_usps_reaches_its_target(cached):
    usps = cached("usps")
    model = DeepECOCClassifier(random_state=7).fit(usps.X[~usps.is_test], usps.y[~usps.is_test])
    assert model.score(usps.X[usps.is_test], usps.y[usps.is_test]) >= 0.955


@pytest.mark.parametrize("optimizer", ["sgd", "plain_sgd"])
def test_another_optimiser_does_not_get_adamws_weight_decay(optimizer):
    assert quick(optimizer=optimizer, epochs=30).fit(IMAGES, LABELS).score(TEST_IMAGES, TEST_LABELS) > 0.95


def test_a_network_that_fine_tuning_has_killed_says_so():
    with pytest.warns(ConvergenceWarning, match="same scores"):
        DeepECOCClassifier.paper(optimizer="adamw", learning_rate=1, epochs=30, random_state=0).fit(IRIS.X, IRIS.y)


def test_early_stopping():
    noise = np.random.default_rng(0).integers(3, size=150)
    assert len(quick(epochs=500, patience=5).fit(IRIS.X, noise).history_) < 100


@pytest.mark.parametrize(
    "layout", [lambda x: x, lambda x: x.astype(int), lambda x: x.repeat(3, axis=1).transpose(0, 2, 3, 1)]
)
def test_the_estimator_its_module_and_the_reports_read_bytes_alike(layout):
    images = layout((IMAGES[:300] * 255).astype(np.uint8))
    model, y = quick().fit(images, LABELS[:300]), LABELS[:300]
    np.testing.assert_array_equal(run_network(model.module_, images).argmax(1), model.predict(images))
    for each in (model, flat := quick().fit(images.reshape(300, -1), y)):
        assert class_confusion(images, y, model=each).trace() > 285
        assert evaluate_robustness(each, images, y, corruptions={}).accuracy[0] > 0.95
    with pytest.raises(ValueError, match="fitted on flat rows"):
        flat.predict(images)


@pytest.mark.parametrize(
    "model",
    [quick(), quick(kernel=["rbf", "linear", "rbf"], code=make_code("ova", 3)), DeepECOCClassifier.paper(epochs=2)],
)
def test_saving(model, tmp_path):
    frame = pd.DataFrame(IRIS.X, columns=list("abcd"))
    model.fit(frame, pd.Series(IRIS.class_names[IRIS.y])).save(tmp_path / "model")
    loaded = DeepECOCClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(frame), model.predict_proba(frame))
    assert loaded.predict(frame).tolist() == model.predict(frame).tolist() and repr(loaded.module_) == repr(
        model.module_
    )
    pd.testing.assert_frame_equal(loaded.history_, model.history_)


def test_a_head_keeps_its_labels_through_fine_tuning():
    labels = 10 * LABELS + 5
    net = add_ecoc_head(nn.Conv2d(1, 4, 3), IMAGES, labels, head=quick())
    train_network(net, IMAGES, labels, epochs=1, learning_rate=1e-4)
    assert (net.classes[run_network(net, TEST_IMAGES).argmax(1)] == 10 * TEST_LABELS + 5).mean() > 0.9
