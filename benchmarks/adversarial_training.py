"""PGD training on MNIST, one-hot and MUTE: OMP_NUM_THREADS=1 python benchmarks/adversarial_training.py [FOLDER]

The trained networks are kept in FOLDER, if one is given. `attacks.py defended --folder FOLDER` then holds them to
AutoAttack. The settings were chosen on the last 5,000 training images, which no network here learns from.
"""

import argparse
import time
from pathlib import Path

import torch
from harness import describe_machine, header, row

from ecoc_lit import (
    Augment,
    CodedNetwork,
    class_confusion,
    confusion_to_weights,
    design_mute,
    evaluate_robustness,
    load_dataset,
    make_network,
    train_network,
)

N_TRAINING_IMAGES = 55_000
RECIPE = {
    "adversarial": 0.33,  # A tenth more than 0.3, because the attack in training is weaker than the one that judges
    "epochs": 20,
    "augment": Augment(shift=1),  # This and the weight decay carry more of the robustness over to new images
    "weight_decay": 0.1,
}


def mnist():
    """`images, test_images, labels, test_labels`."""
    data = load_dataset("mnist")
    images = data.X[~data.is_test][:N_TRAINING_IMAGES]
    labels = data.y[~data.is_test][:N_TRAINING_IMAGES]
    return images, data.X[data.is_test], labels, data.y[data.is_test]


def mute_code(images, labels):
    weights = confusion_to_weights(class_confusion(images, labels, random_state=0), kind="error")
    return design_mute(weights, n_hot=4, random_state=0)


def defended_network(name, images, labels, folder=None):
    """The "one-hot" or the "MUTE" network, and the processor seconds that its training took."""
    net = make_network("strided", (1, 28, 28), 10, random_state=0)
    if name == "MUTE":
        net = CodedNetwork(net, mute_code(images, labels))
    path = None if folder is None else folder / f"{name}.pt"
    if path is not None and path.exists():
        saved = torch.load(path)
        net.load_state_dict(saved["weights"])
        return net.eval(), saved["seconds"]

    start = time.process_time()
    train_network(net, images, labels, random_state=0, **RECIPE)
    seconds = time.process_time() - start
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"weights": net.state_dict(), "seconds": seconds}, path)
    return net, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    folder = parser.parse_args().folder
    images, test_images, labels, test_labels = mnist()

    describe_machine("torch")
    header("Network", "Training time", "Clean, 10,000 images")
    for name in ("one-hot", "MUTE"):
        net, seconds = defended_network(name, images, labels, folder)
        clean = evaluate_robustness(net, test_images, test_labels, epsilons=[], corruptions={})
        row(name, f"{seconds / 60:.1f} min", f"{clean.accuracy[0]:.4f}")
