"""The worst-case attack beside AutoAttack's standard suite: OMP_NUM_THREADS=1 python benchmarks/attacks.py KIND

KIND is "ordinary", for three LeNets, or "defended", for the two networks of adversarial_training.py. It attacks the
first MNIST test images. AutoAttack reads the same class scores. Times are processor seconds, and ours is that of the
whole report, corruptions included. Needs the `bench` extra.
"""

import argparse
import time
from pathlib import Path

import torch
from adversarial_training import defended_network, mnist, mute_code
from harness import describe_machine, header, row
from pyautoattack import AutoAttack

from ecoc_lit import CodedNetwork, evaluate_robustness, make_code, make_network, train_network
from ecoc_lit.nets.devices import channels_last, pick_device

NAMES = {"ordinary": ["one-hot", "Hadamard-63", "MUTE"], "defended": ["one-hot", "MUTE"]}
BUDGETS = {"ordinary": {"linf": 0.1, "l2": 1.5}, "defended": {"linf": 0.3, "l2": 2.0}}
BATCH_SIZE = 500


def ordinary_network(name, images, labels):
    """A LeNet with one of three kinds of output code, trained with default settings."""
    net = make_network("lenet", (1, 28, 28), 63 if name == "Hadamard-63" else 10, random_state=0)
    if name == "Hadamard-63":
        net = CodedNetwork(net, make_code("hadamard", 10, n_bits=63, random_state=0))
    elif name == "MUTE":
        net = CodedNetwork(net, mute_code(images, labels))
    train_network(net, images, labels, random_state=0)
    return net


def run_ours(net, x, y, epsilon, norm):
    """The clean, FGSM and worst-case accuracies, and the seconds taken."""
    start = time.process_time()
    report = evaluate_robustness(net, x, y, epsilons=epsilon, norm=norm, batch_size=BATCH_SIZE, random_state=0)
    seconds = time.process_time() - start
    accuracies = report.set_index("condition").accuracy
    return accuracies[["clean", "fgsm", "worst_case"]].tolist(), seconds


def run_autoattack(net, x, y, epsilon, norm):
    """The accuracy on AutoAttack's adversarial examples, and the seconds taken."""
    x = x / 255
    start = time.process_time()
    suite = AutoAttack(net, norm=norm.capitalize(), eps=epsilon, version="standard", seed=0, device=x.device)
    with channels_last(net, x[:2]):  # the quicker layout, which our report uses too
        adversarial, _ = suite.run_standard_evaluation(x, y, batch_size=BATCH_SIZE)
    seconds = time.process_time() - start
    is_right = net(adversarial).argmax(1) == y
    return is_right.float().mean().item(), seconds


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=NAMES)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--norms", nargs="+", choices=["linf", "l2"], default=["linf", "l2"])
    parser.add_argument("--budget", type=float, help="in place of the usual one for this kind and norm")
    parser.add_argument("--only", choices=NAMES["ordinary"], help="attack just this network")
    parser.add_argument("--folder", type=Path, help="where the defended networks are kept")
    return parser.parse_args()


if __name__ == "__main__":
    options = parse_arguments()
    device = pick_device()
    images, test_images, labels, test_labels = mnist()
    x = torch.tensor(test_images[: options.images], device=device)
    y = torch.tensor(test_labels[: options.images], device=device)

    describe_machine("torch")
    print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU", f"{len(x):,} images")
    header("Network", "Norm", "Budget", "Clean", "FGSM", "Worst case", "AutoAttack", "Our time", "AutoAttack's time")
    for name in NAMES[options.kind]:
        if options.only not in (None, name):
            continue
        if options.kind == "defended":
            net, _ = defended_network(name, images, labels, options.folder)
        else:
            net = ordinary_network(name, images, labels)
        net.to(device).requires_grad_(False)
        for norm in options.norms:
            epsilon = options.budget or BUDGETS[options.kind][norm]
            our_accuracies, our_time = run_ours(net, x, y, epsilon, norm)
            their_accuracy, their_time = run_autoattack(net, x, y, epsilon, norm)
            figures = [f"{accuracy:.3f}" for accuracy in [*our_accuracies, their_accuracy]]
            times = [f"{our_time:.1f} s", f"{their_time:.0f} s ({their_time / our_time:.0f}x)"]
            row(name, norm, epsilon, *figures, *times)
