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
from ecoc_lit.mute.network import DECODERS, decode_logits


def some_weights(n_classes: int, seed: int) -> np.ndarray:
    """Even seeds: from the distances between random points. Odd seeds: independent and uniform."""
    rng = np.random.default_rng(seed)
    if seed % 2:
        upper = np.triu(rng.random((n_classes, n_classes)), k=1)
        return upper + upper.T
    points = rng.normal(size=(n_classes, 4))
    return confusion_to_weights(((points[:, None] - points) ** 2).sum(axis=2), kind="error")


def timed(design, **options):
    start = time.perf_counter()
    return design(**options), time.perf_counter() - start


def sizes() -> None:
    for n in (10, 26):
        design_mute(some_weights(n, 0), n_hot=n // 3)  # loads the compiled code
    header(
        "Classes / bits / hot",
        "Time",
        "Peak memory",
        "Minimum distance",
        "Objective",
        "Upper bound",
        "narrow, 10x the time",
    )
    for n, n_bits, n_hot in [(10, 10, 4), (26, 26, 8), (50, 50, 10), (50, 50, 20), (100, 100, 25), (1000, 128, 64)]:
        design = partial(design_mute, some_weights(n, 100), n_bits=n_bits, n_hot=n_hot, random_state=0)
        code, spent = timed(design)
        tracemalloc.start()
        design()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        narrow = design(method="narrow", effort=1e6, time_limit=10 * spent)
        figures = (f"{value:,.1f}" for value in (code.objective, code.upper_bound))
        row(
            f"{n} / {n_bits} / {n_hot}",
            duration(spent),
            f"{peak / 1e6:.0f} MB",
            code.min_distance,
            *figures,
            f"{narrow.objective:,.1f} (distance {narrow.min_distance})",
        )


def ilp() -> None:
    header("Weights", "auto", "60 s of ilp")
    for seed in range(100, 120):
        design = partial(design_mute, some_weights(10, seed), n_hot=4, random_state=0)
        row(seed, f"{design().objective:.4f}", f"{design(method='ilp', effort=1e6, time_limit=60).objective:.4f}")


@torch.no_grad()
def decoding() -> None:
    net, codewords = (
        make_network("resnet20", (3, 32, 32), 10).eval(),
        torch.tensor(design_mute(10, n_hot=4).codewords).float(),
    )
    header("Batch", "ResNet-20", *DECODERS)
    for batch in (1, 256):
        x = torch.rand(batch, 3, 32, 32)
        logits, forward = net(x), seconds(partial(net, x), most=200)
        times = (seconds(lambda d=d, z=logits: decode_logits(z, codewords, d).argmax(1), most=2000) for d in DECODERS)
        row(batch, duration(forward), *(f"{spent / (forward + spent):.2%}" for spent in times))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sizes, ilp, decoding)}
    if len(sys.argv) != 2 or sys.argv[1] not in parts:
        sys.exit(__doc__)
    describe_machine("numba", "ortools", "torch")
    parts[sys.argv[1]]()
