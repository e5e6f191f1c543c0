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

if __name__ == "__main__":
    n_images, epsilons = int(sys.argv[1]) if sys.argv[1:] else 1000, [float(e) for e in sys.argv[2:]] or [0.1]
    data, device = load_dataset("mnist"), pick_device()
    images, labels = data.X[~data.is_test], data.y[~data.is_test]
    x, y = (torch.tensor(a[data.is_test][:n_images], device=device) for a in (data.X, data.y))
    weights = confusion_to_weights(class_confusion(images, labels, random_state=0), kind="error")
    nets = {
        "one-hot": make_network("lenet", (1, 28, 28), 10, random_state=0),
        "Hadamard-63": CodedNetwork(
            make_network("lenet", (1, 28, 28), 63, random_state=0), make_code("hadamard", 10, n_bits=63, random_state=0)
        ),
        "MUTE, 4 hot": CodedNetwork(
            make_network("lenet", (1, 28, 28), 10, random_state=0), design_mute(weights, n_hot=4, random_state=0)
        ),
    }
    describe_machine("torch")
    print(torch.cuda.get_device_name() if device.type == "cuda" else "CPU", f"{n_images:,} images")
    header("Network", "Budget", "Clean", "FGSM", "Worst case", "AutoAttack", "Our time", "AutoAttack's time")
    for name, net in nets.items():
        train_network(net.to(device), images, labels, random_state=0)
        for epsilon in epsilons:
            start = time.perf_counter()
            report = (
                evaluate_robustness(net, x, y, epsilons=epsilon, random_state=0).groupby("condition").accuracy.first()
            )
            ours, start = time.perf_counter() - start, time.perf_counter()
            suite = AutoAttack(net, norm="Linf", eps=epsilon, version="standard", seed=0, device=device)
            attacked, _ = suite.run_standard_evaluation(x / 255, y, batch_size=n_images)
            theirs, accuracy = time.perf_counter() - start, (net(attacked).argmax(1) == y).float().mean()
            figures = (f"{value:.3f}" for value in (*report[["clean", "fgsm", "worst_case"]], accuracy))
            row(name, epsilon, *figures, f"{ours:.1f} s", f"{theirs:.1f} s ({theirs / ours:.0f}x)")
