"""Test and time the package on one CUDA card: python checks/gpu.py [tests] [deep] [training]

With no arguments it runs all three parts. It needs pytest and pytest-xdist, and not OR-Tools. MNIST and CIFAR-10 come
from the data cache, and are downloaded if they are not there.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from ecoc_lit import DeepECOCClassifier, load_dataset

ROOT = Path(__file__).resolve().parents[1]
LARGEST_GAP = 0.02  # in accuracy between devices, which draw different random numbers from one seed


def cuda_tests() -> bool:
    files = ["tests/test_training.py", "tests/test_devices.py"]
    return subprocess.call([sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "cuda", *files], cwd=ROOT) == 0


def fit_and_time(name: str, n_rows: int, device: str) -> tuple[float, float]:
    """The seconds that a default fit takes, and its accuracy on rows that it has not seen."""
    data = load_dataset(name)
    start = time.perf_counter()
    model = DeepECOCClassifier(device=device, random_state=0).fit(data.X[:n_rows], data.y[:n_rows])
    seconds = time.perf_counter() - start
    return seconds, model.score(data.X[n_rows:][-10_000:], data.y[n_rows:][-10_000:])


def deep_ecoc() -> bool:
    digits = load_dataset("digits")
    for device in ("cpu", "cuda"):  # compiles the SVMs and loads the libraries
        DeepECOCClassifier(epochs=2, device=device).fit(digits.X, digits.y)
    print(f"\nDeepECOC's default fit, pre-training included. The CPU has {torch.get_num_threads()} threads.\n")
    print("| Set | CPU | GPU | Accuracy: CPU, GPU |\n|---|---|---|---|")
    gaps = []
    for name, n_rows in [("digits", 1400), ("mnist", 10_000)]:
        cpu_seconds, cpu_accuracy = fit_and_time(name, n_rows, "cpu")
        gpu_seconds, gpu_accuracy = fit_and_time(name, n_rows, "cuda")
        times = f"{cpu_seconds:.1f} s | {gpu_seconds:.1f} s ({cpu_seconds / gpu_seconds:.1f}x)"
        print(f"| {name}, {n_rows:,} rows | {times} | {cpu_accuracy:.4f}, {gpu_accuracy:.4f} |", flush=True)
        gaps.append(abs(cpu_accuracy - gpu_accuracy))
    return max(gaps) <= LARGEST_GAP


def training_speed() -> bool:
    return subprocess.call([sys.executable, "benchmarks/training.py", "10000", "10"], cwd=ROOT) == 0


PARTS = {"tests": cuda_tests, "deep": deep_ecoc, "training": training_speed}


def main(names: list[str]) -> int | str:
    if set(names) - set(PARTS):
        return __doc__
    if not torch.cuda.is_available():
        return "This check needs a CUDA device, and torch sees none."
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {os.cpu_count()} cores", flush=True)
    failed = [name for name in names or PARTS if not PARTS[name]()]
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
