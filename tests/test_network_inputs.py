"""Shape and scale follow a rule, and never the values in one batch."""

import numpy as np
import onnxruntime
import pytest
import torch
from networks import IMAGES, LABELS, TEST_IMAGES, TEST_LABELS, Pairs, accuracy, clean_accuracy, coded_mlp, mlp
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms

from ecoc_lit import Augment, DeepECOCClassifier, Normalize, corrupt, run_network, train_network

BYTES = (255 * IMAGES).round().astype(np.uint8)
QUICK = {"epochs": 4, "learning_rate": 0.03, "random_state": 0}


def as_seen(images):
    return run_network(nn.Identity(), images)


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ((5, 8, 4, 4), (5, 8, 4, 4)),
        ((5, 64, 1, 1), (5, 64, 1, 1)),
        ((5, 16, 3, 3), (5, 16, 3, 3)),
        ((5, 3, 9, 4), (5, 3, 9, 4)),
        ((5, 8, 9, 3), (5, 3, 8, 9)),
        ((5, 8, 9, 1), (5, 1, 8, 9)),
        ((5, 8, 9), (5, 1, 8, 9)),
        ((5, 3, 2, 8, 3), (5, 3, 2, 8, 3)),
    ],
)
def test_the_shape_decides_the_layout(given, seen):
    assert as_seen(np.zeros(given)).shape == seen


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", ">i4", "int64"])
def test_a_dark_image_has_one_scale_alone_and_beside_a_bright_one(dtype):
    pair = np.stack([np.eye(8), 255 * np.eye(8)]).astype(dtype)
    assert torch.equal(as_seen(pair[:1]), as_seen(pair)[:1])
    assert as_seen(pair).amax((1, 2, 3)).tolist() == pytest.approx([1 / 255, 1])
    np.testing.assert_array_equal(corrupt(pair[:1], "negative"), corrupt(pair, "negative")[:1])


def test_booleans_are_black_and_white_and_rows_are_never_rescaled():
    assert as_seen(np.eye(8, dtype=bool)[None]).max() == 1
    assert as_seen(np.array([[200, 3]], np.uint8)).tolist() == [[200, 3]]


@pytest.mark.parametrize(
    "use",
    [
        lambda images: train_network(mlp(), images, LABELS),
        lambda images: train_network(mlp(), Pairs(images, LABELS)),
        lambda images: run_network(mlp(), images),
        lambda images: clean_accuracy(mlp(), images, LABELS),
        lambda images: DeepECOCClassifier().fit(images, LABELS),
    ],
)
def test_bytes_that_were_cast_to_floats_are_refused(use):
    with pytest.raises(ValueError, match="divide them by 255"):
        use(BYTES.astype(np.float32))


def test_a_training_set_of_integer_masks_is_refused():
    with pytest.raises(ValueError, match="give them as bool"):
        train_network(mlp(), (IMAGES > 0.5).astype(int), LABELS)


def test_normalised_batches_train_as_well_with_a_little_jitter():
    losses = []
    for jitter in (1e-9, 0.01):
        normalised = (IMAGES - 0.45) / 0.22
        losses.append(train_network(mlp(), normalised, LABELS, augment=Augment(jitter=jitter), **QUICK).loss)
    np.testing.assert_allclose(*losses, rtol=0.05)


def test_no_augmentation_clips_a_normalised_batch():
    batch = torch.tensor((IMAGES[:50] - 0.45) / 0.22)
    changed = Augment(shift=1, flip=True, rotate=1, zoom=0.01, jitter=0.01)(batch)
    assert (changed.amin((1, 2, 3)) < -1.5).all() and (changed.amax((1, 2, 3)) > 1.5).all()


def test_normalize_equals_torchvisions():
    images = torch.rand(4, 3, 5, 3)
    statistics = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    torch.testing.assert_close(Normalize(*statistics)(images), transforms.Normalize(*statistics)(images))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_normalised_coded_network_exports_to_onnx(tmp_path):
    net = nn.Sequential(Normalize(0.3, 0.4), coded_mlp())
    train_network(net, IMAGES, LABELS, **QUICK)
    any_batch_size = ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(net, (torch.tensor(IMAGES[:2]),), tmp_path / "net.onnx", dynamic_shapes=any_batch_size)
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    (scores,) = session.run(None, {session.get_inputs()[0].name: TEST_IMAGES})
    np.testing.assert_allclose(scores, run_network(net, TEST_IMAGES), atol=1e-3)
    assert accuracy(net) > 0.85


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_a_traced_coded_network_takes_any_batch_size():
    net = coded_mlp()
    traced = torch.jit.trace(net, torch.tensor(IMAGES[:2]))
    torch.testing.assert_close(run_network(traced, TEST_IMAGES), run_network(net, TEST_IMAGES))


def test_a_loader_may_give_dictionaries():
    rows = [{"pixel_values": image, "labels": label} for image, label in zip(IMAGES, LABELS, strict=True)]
    net = mlp()
    train_network(net, DataLoader(rows, 128, shuffle=True), **QUICK)
    assert clean_accuracy(net, TEST_IMAGES, TEST_LABELS) > 0.85


def test_a_palette_image_is_read_as_its_colours():
    picture = Image.new("P", (8, 8), 1)
    picture.putpalette([0, 0, 0, 255, 0, 0])
    red_is_class_0 = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert clean_accuracy(red_is_class_0, Pairs([picture] * 2, [0, 0])) == 1
