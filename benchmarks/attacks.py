"""The worst-case attack beside AutoAttack's standard suite: python benchmarks/attacks.py [IMAGES [EPSILON ...]]

Trains three LeNets on MNIST and attacks the first test images. AutoAttack reads the same class scores. Our time is
that of the whole report, corruptions included. Needs the `bench` extra.
"""

import sys
import time

import torch
from harness import describe_machine, header, row
from pyautoattack import AutoAttack

from ecoc_lit import (
    CodedNetwork,
    class_confusion,
    confusion_to_weights,
    design_mute,
    evaluate_robustness,
    load_dataset,
    make_code,
    make_network,
    train_network,
)
from ecoc_lit.nets.devices import pick_device


def make_networks(images, labels):
    """Untrained LeNets with three kinds of output code."""

    def lenet(n_outputs):
        return make_network("lenet", (1, 28, 28), n_outputs, random_state=0)

    hadamard = make_code("hadamard", 10, n_bits=63, random_state=0)
    weights = confusion_to_weights(class_confusion(images, labels, random_state=0), kind="error")
    mute = design_mute(weights, n_hot=4, conditioned=False, random_state=0)
    return {
        "one-hot": lenet(10),
        "Hadamard-63": CodedNetwork(lenet(63), hadamard),
        "MUTE, 4 hot": CodedNetwork(lenet(10), mute),
    }


def run_ours(net, x, y, epsilon):
    """The clean, FGSM and worst-case accuracies, and the seconds taken."""
    start = time.perf_counter()
    report = evaluate_robustness(net, x, y, epsilons=epsilon, random_state=0)
    seconds = time.perf_counter() - start
    accuracies = report.set_index("condition").accuracy
    return accuracies[["clean", "fgsm", "worst_case"]].tolist(), seconds


def run_autoattack(net, x, y, epsilon):
    """The accuracy on AutoAttack's adversarial examples, and the seconds taken."""
    start = time.perf_counter()
    suite = AutoAttack(net, norm="Linf", eps=epsilon, version="standard", seed=0, device=x.device)
    adversarial, _ = suite.run_standard_evaluation(x / 255, y, batch_size=len(x))
    seconds = time.perf_counter() - start
    is_right = net(adversarial).argmax(1) == y
    return is_right.float().mean().item(), seconds


if __name__ == "__main__":
    n_images = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    epsilons = [float(argument) for argument in sys.argv[2:]] or [0.1]
    device = pick_device()
    data = load_dataset("mnist")
    images = data.X[~data.is_test]
    labels = data.y[~data.is_test]
    x = torch.tensor(data.X[data.is_test][:n_images], device=device)
    y = torch.tensor(data.y[data.is_test][:n_images], device=device)
    nets = make_networks(images, labels)

    describe_machine("torch")
    print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU", f"{n_images:,} images")
    header("Network", "Budget", "Clean", "FGSM", "Worst case", "AutoAttack", "Our time", "AutoAttack's time")
    for name, net in nets.items():
        train_network(net.to(device), images, labels, random_state=0)
        for epsilon in epsilons:
            our_accuracies, our_time = run_ours(net, x, y, epsilon)
            their_accuracy, their_time = run_autoattack(net, x, y, epsilon)
            figures = [f"{accuracy:.3f}" for accuracy in [*our_accuracies, their_accuracy]]
            row(name, epsilon, *figures, f"{our_time:.1f} s", f"{their_time:.1f} s ({their_time / our_time:.0f}x)")
