"""design_mute beside the paper's methods: python benchmarks/mute.py PART

PART is sizes (a few minutes), ilp (twenty minutes) or decoding.
"""

import sys
import time
import tracemalloc
from functools import partial

import numpy as np
import torch
from harness import describe_machine, duration, header, row, seconds

from ecoc_lit import confusion_to_weights, design_mute, make_network
from ecoc_lit.mute.decoders import DECODERS, decode_logits


def some_weights(n_classes: int, seed: int) -> np.ndarray:
    """Even seeds: from the distances between random points. Odd seeds: independent and uniform."""
    rng = np.random.default_rng(seed)
    if seed % 2:
        upper = np.triu(rng.random((n_classes, n_classes)), k=1)
        return upper + upper.T
    points = rng.normal(size=(n_classes, 4))
    squared_distances = ((points[:, None] - points) ** 2).sum(axis=2)
    return confusion_to_weights(squared_distances, kind="error")


def peak_bytes(work) -> int:
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def sizes() -> None:
    for n in (10, 26):
        design_mute(some_weights(n, 0), n_hot=n // 3)  # loads the compiled code
    header(
        "Classes / bits / hot",
        "Time",
        "Peak memory",
        "Minimum distance",
        "Conditioning",
        "Objective",
        "Upper bound",
        "narrow, 10x the time",
    )
    for n, n_bits, n_hot in [(10, 10, 4), (26, 26, 8), (50, 50, 10), (50, 50, 20), (100, 100, 25), (1000, 128, 64)]:
        design = partial(design_mute, some_weights(n, 100), n_bits=n_bits, n_hot=n_hot, random_state=0)
        start = time.perf_counter()
        code = design()
        spent = time.perf_counter() - start
        peak = peak_bytes(design)
        narrow = design(method="narrow", effort=1e6, time_limit=10 * spent)
        row(
            f"{n} / {n_bits} / {n_hot}",
            duration(spent),
            f"{peak / 1e6:.0f} MB",
            code.min_distance,
            f"{code.conditioning:.2f}",
            f"{code.objective:,.1f}",
            f"{code.upper_bound:,.1f}",
            f"{narrow.objective:,.1f} (distance {narrow.min_distance})",
        )


def ilp() -> None:
    """The two searches on the plain objective, which is the one that the solver is given."""
    header("Weights", "auto", "60 s of ilp")
    for seed in range(100, 120):
        design = partial(design_mute, some_weights(10, seed), n_hot=4, conditioned=False, random_state=0)
        auto = design()
        solver = design(method="ilp", effort=1e6, time_limit=60)
        row(seed, f"{auto.objective:.4f}", f"{solver.objective:.4f}")


def predict(logits: torch.Tensor, codewords: torch.Tensor, decoder: str) -> torch.Tensor:
    return decode_logits(logits, codewords, decoder).argmax(1)


@torch.no_grad()
def decoding() -> None:
    net = make_network("resnet20", (3, 32, 32), 10).eval()
    codewords = torch.tensor(design_mute(10, n_hot=4).codewords).float()
    header("Batch", "ResNet-20", *DECODERS)
    for batch in (1, 256):
        x = torch.rand(batch, 3, 32, 32)
        logits = net(x)
        forward = seconds(partial(net, x), most=200)
        shares = []
        for decoder in DECODERS:
            spent = seconds(partial(predict, logits, codewords, decoder), most=2000)
            shares.append(f"{spent / (forward + spent):.2%}")
        row(batch, duration(forward), *shares)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sizes, ilp, decoding)}
    if len(sys.argv) != 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    describe_machine("numba", "ortools", "torch")
    parts[sys.argv[1]]()
