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
    defaults = {"width": 32, "epochs": 10, "random_state": 0}
    return DeepECOCClassifier(**(defaults | settings))


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("code", ["ovo", "ova", "dense", "sparse", *LEARNED_CODES])
def test_before_fine_tuning_each_layer_is_the_sigmoid_of_its_svms(kernel, code):
    z = IMAGES[:300].reshape(-1, 64)
    plans = [LayerPlan(code, 20, kernel, max_rows=150)] * 2
    stack = pretrain(z, LABELS[:300], plans, centre=False, random_state=0)
    blocks = stack.network[:-1]
    assert len(blocks) == 2
    for block, models, matrix in zip(blocks, stack.models, stack.codes, strict=True):
        by_svms = np.hstack([model.transform(z) for model in models])
        z = run_network(block, z).numpy()
        width = matrix.shape[1]
        np.testing.assert_allclose(z, by_svms[:, :width], atol=1e-4, equal_nan=False)
        if kernel == "rbf":
            _, _, scores, _ = block
            assert len(scores.centres) <= 155  # max_rows, with each class's share rounded


def test_chosen_widths_and_a_kernel_layer_that_is_fine_tuned_too():
    settings = {
        "code": ["dense", "sparse", make_code("ova", 10).tolist()],
        "width": [505, 225, 22],
        "kernel": ["rbf", "linear", "linear"],
    }
    before = quick(**settings, epochs=0, max_rows=100).fit(IMAGES[:200], LABELS[:200])
    after = quick(**settings, epochs=3, max_rows=100).fit(IMAGES[:200], LABELS[:200])
    assert [code.shape[1] for code in after.codes_] == [505, 225, 22]
    assert after.transform(IMAGES).shape == (len(IMAGES), 22)
    for name, start in before.module_.named_parameters():
        change = after.module_.get_parameter(name) - start
        assert change.abs().max() > 0, name


@pytest.mark.parametrize("n_classes", [2, 300])
def test_two_classes_and_hundreds(n_classes):
    rng = np.random.default_rng(0)
    y = np.arange(1800) % n_classes
    centres = 3 * rng.normal(size=(n_classes, 12))
    X = centres[y] + rng.normal(size=(1800, 12))
    model = DeepECOCClassifier(epochs=30, random_state=0).fit(X[:1500], y[:1500])
    assert model.score(X[1500:], y[1500:]) > 0.9
    assert min(code.shape[1] for code in model.codes_) >= 96


def test_it_scales_its_own_inputs():
    wild = IRIS.X * [1e-9, 1, 1e6, 1] + [0, 1.7e9, 0, 0]
    on_wild = quick().fit(wild, IRIS.y)
    on_plain = quick().fit(IRIS.X, IRIS.y)
    assert on_wild.score(wild, IRIS.y) > 0.9
    np.testing.assert_allclose(on_wild.predict_proba(wild), on_plain.predict_proba(IRIS.X), atol=0.1, equal_nan=False)


@pytest.mark.parametrize(
    ("shape", "n_bins", "n_stacks"),
    [((60, 128), "auto", 2), ((60, 129), "auto", 1), ((5001, 2), "auto", 1), ((60, 129), 2, 2), ((60, 4), 0, 1)],
)
def test_small_tables_get_a_second_stack_and_the_mean_of_their_probabilities(shape, n_bins, n_stacks):
    X = np.random.default_rng(0).normal(size=shape)
    model = quick(n_bins=n_bins, epochs=1).fit(X, X[:, 0] > 0)
    scaling, committee = model.module_
    assert len(committee) == n_stacks
    scaled = run_network(scaling, X)
    by_member = [run_network(member, scaled).softmax(1).numpy() for member in committee]
    np.testing.assert_allclose(model.predict_proba(X), np.mean(by_member, axis=0), atol=1e-5, equal_nan=False)


def blobs(n_rows, n_features, gap):
    y = np.arange(n_rows) % 2
    noise = np.random.default_rng(0).normal(size=(n_rows, n_features))
    return noise + gap * y[:, None], y


def corruption_rate(model):
    _, committee = model.module_
    first_stack = committee[0]
    return first_stack[0].rate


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
def test_adversarial_training_is_for_wide_data_with_room_between_the_classes(data, settings, nudge, tmp_path):
    model = quick(epochs=1, **settings).fit(*blobs(*data))
    model.save(tmp_path / "model")
    loaded = DeepECOCClassifier.load(tmp_path / "model")
    assert model.nudge_ == loaded.nudge_ == nudge
    assert corruption_rate(loaded) == corruption_rate(model)


def test_the_budget_reaches_the_training_loop():
    # A narrow table's corruption does not depend on the budget, so only the adversarial rows can raise the loss.
    plain = quick(nudge=0, epochs=1).fit(IRIS.X, IRIS.y)
    adversarial = quick(nudge=0.5, epochs=1).fit(IRIS.X, IRIS.y)
    assert adversarial.history_.loss[1] > plain.history_.loss[1] + 0.05


def test_a_budget_far_past_the_boundary_does_not_stop_learning():
    X, y = blobs(600, 200, 0.4)
    model = quick(nudge=1, epochs=100).fit(X[:300], y[:300])
    assert model.score(X[300:], y[300:]) > 0.9


@pytest.mark.slow
def test_usps_reaches_its_target(cached):
    usps = cached("usps")
    model = DeepECOCClassifier(random_state=7).fit(usps.X[~usps.is_test], usps.y[~usps.is_test])
    assert model.score(usps.X[usps.is_test], usps.y[usps.is_test]) >= 0.955


@pytest.mark.parametrize("optimizer", ["sgd", "plain_sgd"])
def test_another_optimiser_does_not_get_adamws_weight_decay(optimizer):
    model = quick(optimizer=optimizer, epochs=30).fit(IMAGES, LABELS)
    assert model.score(TEST_IMAGES, TEST_LABELS) > 0.95


def test_a_network_that_fine_tuning_has_killed_says_so():
    model = DeepECOCClassifier.paper(optimizer="adamw", learning_rate=1, epochs=30, random_state=0)
    with pytest.warns(ConvergenceWarning, match="same scores") as caught:
        model.fit(IRIS.X, IRIS.y)
    assert caught.pop(ConvergenceWarning).filename == __file__


def test_early_stopping():
    noise = np.random.default_rng(0).integers(3, size=150)
    history = quick(epochs=500, patience=5).fit(IRIS.X, noise).history_
    assert len(history) < 100
    assert len(history) == history.validation_loss.idxmin() + 5


BYTES = (IMAGES[:300] * 255).astype(np.uint8)
LAYOUTS = {
    "bytes": BYTES,
    "integers": BYTES.astype(int),
    "colour, channels last": BYTES.repeat(3, axis=1).transpose(0, 2, 3, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_estimator_its_module_and_the_reports_read_bytes_alike(layout):
    images = LAYOUTS[layout]
    y = LABELS[:300]
    on_images = quick().fit(images, y)
    on_rows = quick().fit(images.reshape(300, -1), y)
    np.testing.assert_array_equal(run_network(on_images.module_, images).argmax(1), on_images.predict(images))
    for model in (on_images, on_rows):
        assert class_confusion(images, y, model=model).trace() > 285
        assert evaluate_robustness(model, images, y, corruptions={}).accuracy[0] > 0.95
    with pytest.raises(ValueError, match="fitted on flat rows"):
        on_rows.predict(images)


@pytest.mark.parametrize(
    "model",
    [quick(), quick(kernel=["rbf", "linear", "rbf"], code=make_code("ova", 3)), DeepECOCClassifier.paper(epochs=2)],
)
def test_saving(model, tmp_path):
    frame = pd.DataFrame(IRIS.X, columns=list("abcd"))
    names = pd.Series(IRIS.class_names[IRIS.y])
    model.fit(frame, names).save(tmp_path / "model")
    loaded = DeepECOCClassifier.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict_proba(frame), model.predict_proba(frame), rtol=0, atol=0, equal_nan=False)
    assert loaded.predict(frame).tolist() == model.predict(frame).tolist()
    assert loaded.feature_names_in_.tolist() == list("abcd")
    assert repr(loaded.module_) == repr(model.module_)
    pd.testing.assert_frame_equal(loaded.history_, model.history_)


def test_a_head_keeps_its_labels_through_fine_tuning():
    labels = 10 * LABELS + 5
    net = add_ecoc_head(nn.Conv2d(1, 4, 3), IMAGES, labels, head=quick())
    train_network(net, IMAGES, labels, epochs=1, learning_rate=1e-4)
    predicted = net.classes[run_network(net, TEST_IMAGES).argmax(1)]
    assert np.mean(predicted == 10 * TEST_LABELS + 5) > 0.9
