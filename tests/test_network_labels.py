"""A label keeps its meaning through training, saving, wrapping and evaluation."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from networks import (
    HADAMARD,
    IMAGES,
    LABELS,
    TEST_IMAGES,
    TEST_LABELS,
    WORDS,
    Pairs,
    accuracy,
    clean_accuracy,
    coded_mlp,
    mlp,
    same_weights,
)
from PIL import Image
from sklearn.metrics import confusion_matrix
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset, default_collate
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from ecoc_lit import (
    CodedNetwork,
    DeepECOCClassifier,
    Normalize,
    add_ecoc_head,
    class_confusion,
    evaluate_robustness,
    load_image_folder,
    make_network,
    plot_bit_errors,
    plot_gallery,
    run_network,
    train_network,
)
from ecoc_lit.common.storage import FORMAT_VERSION

NAMED_CODE = pd.DataFrame(HADAMARD, index=WORDS)
QUICK = {"epochs": 6, "learning_rate": 0.03, "random_state": 0}


def trained(net, labels=WORDS[LABELS]):
    train_network(net, IMAGES, labels, **QUICK)
    return net


@pytest.fixture(scope="module")
def coded():
    net = trained(coded_mlp(NAMED_CODE))
    assert accuracy(net) > 0.85  # its outputs follow the code's rows
    return net


@pytest.fixture(scope="module")
def plain():
    return trained(mlp())


def through_a_file(state, folder):
    torch.save(state, folder / "weights.pt")
    return torch.load(folder / "weights.pt", weights_only=True)


@pytest.mark.parametrize("keeps_metadata", [True, False])
def test_a_coded_networks_labels_travel_in_its_state_dict(coded, keeps_metadata, tmp_path):
    state = through_a_file(coded.state_dict(), tmp_path)
    again = CodedNetwork(mlp(15, seed=1), np.eye(10, 15))
    again.load_state_dict(state if keeps_metadata else {name: value.cpu() for name, value in state.items()})
    assert again.classes.tolist() == WORDS.tolist()
    assert clean_accuracy(again, TEST_IMAGES, WORDS[TEST_LABELS]) == accuracy(coded)


def test_loading_an_unnamed_code_removes_the_old_names():
    net = coded_mlp(NAMED_CODE)
    net.load_state_dict(coded_mlp().state_dict())
    assert net.classes is None


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_state_dict_loads(version):
    state = torch.load(Path(__file__).parent / f"saved/network-{version}.pt")
    net = CodedNetwork(nn.Linear(2, 3), pd.DataFrame(np.eye(3), index=["c", "a", "b"]))
    net.load_state_dict(state)
    assert net.codewords.tolist() == [[1, 1, 0], [0, 1, 1], [1, 0, 1]]
    assert net.classes.tolist() == ["c", "a", "b"]


def test_a_plain_networks_labels_travel_too(tmp_path):
    def new_net():
        return nn.Sequential(Normalize(0.3, 0.4), make_network("small", (1, 8, 8), 10))

    net = new_net()
    train_network(net, IMAGES[:500], WORDS[LABELS[:500]], epochs=3, batch_size=32)
    again = new_net()
    again.load_state_dict(through_a_file(net.state_dict(), tmp_path))
    assert clean_accuracy(again, TEST_IMAGES, WORDS[TEST_LABELS]) > 0.8


def test_a_network_that_cannot_receive_the_names_refuses_text_until_it_is_told(plain):
    again = mlp()
    again.load_state_dict(plain.state_dict())
    with pytest.raises(ValueError, match="set net.classes"):
        clean_accuracy(again, TEST_IMAGES, WORDS[TEST_LABELS])
    again.classes = sorted(WORDS)
    assert clean_accuracy(again, TEST_IMAGES, WORDS[TEST_LABELS]) > 0.9


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_has_names_of_its_own(coded, duplicate):
    twin = duplicate(coded)
    twin.load_state_dict(coded_mlp(NAMED_CODE.set_axis(list("abcdefghij"))).state_dict())
    assert (twin.classes[0], coded.classes[0]) == ("a", "zero")


class ByKeyword(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return {"logits": self.model(x=images)}


WRAPPERS = {
    "DataParallel": nn.DataParallel,
    "compile": lambda net: torch.compile(net, backend="eager"),
    "Sequential": lambda net: nn.Sequential(Normalize(0, 1), net),
    "softmax": lambda net: nn.Sequential(net, nn.Softmax(1)),
    "hand-written": ByKeyword,
    "nested": lambda net: nn.DataParallel(nn.Sequential(nn.Identity(), nn.DataParallel(net))),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_coded_network_trains_and_is_judged_as_it_is_bare(coded, wrap):
    inner = coded_mlp(NAMED_CODE)
    wrapped = trained(wrap(inner))
    assert same_weights(inner, coded)

    few = (TEST_IMAGES[:40], WORDS[TEST_LABELS[:40]])
    options = {"epsilons": [0.05], "corruptions": {}, "decoder": "xor", "effort": 0.1, "random_state": 0}
    assert evaluate_robustness(wrapped, *few, **options).equals(evaluate_robustness(coded, *few, **options))
    assert plot_bit_errors(wrapped, *few).patches


def test_a_coded_network_under_a_new_head_gives_features_and_not_its_loss():
    net = trained(nn.Sequential(coded_mlp(), nn.Linear(10, 2)), LABELS % 2)
    assert clean_accuracy(net, TEST_IMAGES, TEST_LABELS % 2) > 0.85


def test_a_test_set_may_lack_a_class(plain):
    kept = TEST_LABELS != 8  # "eight" sorts first
    names = WORDS[TEST_LABELS[kept]]
    expected = (np.sort(WORDS)[run_network(plain, TEST_IMAGES[kept]).argmax(1)] == names).mean()
    assert expected > 0.9
    for examples in [(TEST_IMAGES[kept], names), (TEST_IMAGES[kept], pd.Series(names, dtype="category"))]:
        assert clean_accuracy(plain, *examples) == expected
    assert clean_accuracy(plain, Pairs(TEST_IMAGES[kept], names.tolist())) == expected


@pytest.mark.parametrize(
    "use",
    [
        clean_accuracy,
        plot_gallery,
        lambda net, images, labels: class_confusion(images, labels, model=net),
        lambda net, images, labels: train_network(net, images, labels),
        lambda net, images, labels: train_network(net, IMAGES, WORDS[LABELS], validation=(images, labels)),
    ],
)
def test_a_renamed_class_is_named_in_the_error(plain, use):
    renamed = np.where(TEST_LABELS == 0, "nought", WORDS[TEST_LABELS])
    with pytest.raises(ValueError, match="'nought' is not among"):
        use(plain, TEST_IMAGES, renamed)


def test_a_dataset_of_text_labels_in_batches_that_lack_classes():
    net = mlp()
    validation = (TEST_IMAGES[:3], WORDS[TEST_LABELS[:3]])
    train_network(net, Pairs(IMAGES, WORDS[LABELS].tolist()), epochs=2, batch_size=8, validation=validation)
    assert net.classes.tolist() == sorted(WORDS)
    assert clean_accuracy(net, TEST_IMAGES, WORDS[TEST_LABELS]) > 0.8


def test_a_failed_run_names_nothing():
    net = mlp()
    with pytest.raises(FloatingPointError):
        train_network(net, IMAGES, WORDS[LABELS], optimizer="plain_sgd", learning_rate=1e30)
    assert not hasattr(net, "classes")


def test_a_network_can_be_given_new_classes(plain):
    net = copy.deepcopy(plain)
    net[-1] = nn.Linear(32, 2)  # the ten names no longer fit
    trained(net, np.array(["even", "odd"])[LABELS % 2])
    net.classes = None
    trained(net, np.array(["low", "high"])[LABELS // 5])
    assert net.classes.tolist() == ["high", "low"]


def test_an_attribute_that_counts_the_classes_is_left_alone():
    net = mlp()
    net.classes = 10
    trained(net)
    assert net.classes == 10
    assert clean_accuracy(net, TEST_IMAGES[:5], WORDS[TEST_LABELS[:5]]) > 0.7


def test_confusion_follows_the_sorted_labels_whatever_the_codes_order(coded):
    predicted = coded.predict(TEST_IMAGES)
    by_name = class_confusion(TEST_IMAGES, WORDS[TEST_LABELS], model=coded)
    np.testing.assert_array_equal(by_name, confusion_matrix(WORDS[TEST_LABELS], WORDS[predicted]))
    by_number = class_confusion(TEST_IMAGES, TEST_LABELS, model=coded)
    np.testing.assert_array_equal(by_number, confusion_matrix(TEST_LABELS, predicted))


def test_a_deep_ecocs_network_knows_its_labels(tmp_path):
    model = DeepECOCClassifier(epochs=2, n_layers=1, n_bins=0, random_state=0).fit(IMAGES, WORDS[LABELS])
    model.save(tmp_path / "model")
    few = (TEST_IMAGES[:5], WORDS[TEST_LABELS[:5]])
    assert clean_accuracy(DeepECOCClassifier.load(tmp_path / "model").module_, *few) == model.score(*few) > 0.7


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A training folder of three digits, and a test folder that lacks the first of them."""
    roots = []
    for images, labels, digits in [(IMAGES, LABELS, [1, 2, 0]), (TEST_IMAGES, TEST_LABELS, [2, 0])]:
        root = tmp_path_factory.mktemp("pictures")
        for digit in digits:
            (root / WORDS[digit]).mkdir()
            for i, image in enumerate(images[labels == digit][:30]):
                Image.fromarray((255 * image[0]).astype(np.uint8)).save(root / WORDS[digit] / f"{i}.png")
        roots.append(root)
    return roots


def torchvision_folder(root):
    return ImageFolder(root, v2.Grayscale())


@pytest.mark.parametrize("n_outputs", [3, 12])
def test_torchvision_folders_are_matched_by_name(folders, n_outputs):
    training, test = map(torchvision_folder, folders)
    net = mlp(n_outputs)
    with pytest.raises(ValueError, match="numbers its own 2 classes"):
        clean_accuracy(net, test)
    train_network(net, training, batch_size=16, **QUICK)
    assert clean_accuracy(net, test) > 0.85
    assert clean_accuracy(net, Subset(test, range(20))) > 0.85
    assert class_confusion(test, model=net).sum(axis=1)[:3].tolist() == [0, 30, 30]


class Inverted(Dataset):
    """Someone's own wrapper, which changes the images twice and the labels not at all."""

    def __init__(self, pictures):
        self.pictures = pictures

    def __len__(self):
        return len(self.pictures)

    def __getitem__(self, i):
        image, label = self.pictures[i]
        return ~~np.array(image), label


def test_a_folders_names_survive_joining_and_wrapping(folders):
    training, test = map(torchvision_folder, folders)
    net = mlp(3)
    train_network(net, training + training, batch_size=16, **QUICK)
    with_tensor_labels = ImageFolder(folders[1], v2.Grayscale(), target_transform=torch.tensor)
    for dataset in (test + test, Inverted(test), with_tensor_labels):
        assert clean_accuracy(net, dataset) > 0.85
    with pytest.raises(ValueError, match="number their classes differently"):
        clean_accuracy(net, training + test)


def test_names_may_be_set_on_a_wrapper_and_read_from_it():
    net = nn.DataParallel(mlp())
    net.classes = WORDS
    assert accuracy(trained(net)) > 0.85

    net = nn.Sequential(Normalize(0, 1), make_network("small", (1, 8, 8), 2))
    for names in (["a", "b"], ["c", "d"]):
        net.classes = None
        train_network(net, IMAGES[:2], names, epochs=1)
        assert net.classes.tolist() == net[1].classes.tolist() == names


def test_averaged_state_dicts_keep_their_names(coded):
    state = coded.state_dict()
    net = coded_mlp()
    net.load_state_dict({name: 0.9 * value + 0.1 * value for name, value in state.items()})
    assert net.classes.tolist() == WORDS.tolist()


def test_an_ecoc_head_keeps_a_folders_names(folders):
    training, test = map(torchvision_folder, folders)
    net = add_ecoc_head(nn.Flatten(), training, head=DeepECOCClassifier(epochs=2), random_state=0)
    assert net.classes.tolist() == ["one", "two", "zero"]
    assert clean_accuracy(net, test) > 0.9


@pytest.mark.filterwarnings("ignore:.*class")
def test_our_own_folders_are_matched_by_name_or_by_the_training_classes(folders):
    training = load_image_folder(folders[0], size=8)
    net = mlp(3)
    train_network(net, training.X, training.labels, batch_size=16, **QUICK)
    by_name = load_image_folder(folders[1], size=8)
    by_number = load_image_folder(folders[1], size=8, classes=training.class_names)
    assert clean_accuracy(net, by_name.X, by_name.labels) == clean_accuracy(net, by_number.X, by_number.y) > 0.85


@pytest.mark.parametrize("learn", ["both", "bits", "classes"])
@pytest.mark.parametrize("label", [-1, -100, 10, 0.5])
def test_the_coded_loss_refuses_a_label_that_is_no_class(learn, label):
    with pytest.raises(ValueError, match="from 0 to 9"):
        coded_mlp(learn=learn).loss(torch.tensor(IMAGES[:2]), torch.tensor([0, label]))


@pytest.mark.parametrize("learn", ["both", "bits", "classes"])
def test_the_coded_loss_of_a_blend_is_the_blend_of_the_losses(learn):
    net = coded_mlp(learn=learn)
    x = torch.tensor(IMAGES[:10])
    first = torch.tensor(LABELS[:10])
    second = first.roll(1)
    blend = 0.3 * F.one_hot(first, 10) + 0.7 * F.one_hot(second, 10)
    torch.testing.assert_close(net.loss(x, blend), 0.3 * net.loss(x, first) + 0.7 * net.loss(x, second))


@pytest.mark.parametrize("new_net", [mlp, coded_mlp])
def test_a_loader_that_mixes_its_labels_trains(new_net):
    mixup = v2.MixUp(alpha=0.2, num_classes=10)
    loader = DataLoader(Pairs(IMAGES, LABELS), 128, shuffle=True, collate_fn=lambda rows: mixup(*default_collate(rows)))
    net = new_net()
    train_network(net, loader, **QUICK)
    assert accuracy(net) > 0.8
