"""Timing, data and table printing for the benchmarks. Run them on a quiet machine."""

import os
import platform
import time
from collections.abc import Callable
from importlib.metadata import version

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import MinMaxScaler

from ecoc_lit import load_dataset


def seconds(work: Callable[[], object], budget: float = 2.0, most: int = 15) -> float:
    """Median wall time of up to `most` runs, stopping once `budget` seconds are spent."""
    times: list[float] = []
    while len(times) < most and sum(times) < budget:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def split(name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """`X, X_test, y, y_test` scaled to [0, 1]: a quarter held out, or for MNIST 10,000 and 2,500 rows."""
    data = load_dataset(name)
    X = data.X.reshape(len(data.X), -1).astype(np.float64)
    sizes = {"train_size": 10_000, "test_size": 2_500} if name == "mnist" else {}
    X, X_test, y, y_test = train_test_split(np.nan_to_num(X), data.y, stratify=data.y, random_state=0, **sizes)
    if data.X.dtype == np.uint8:
        return X / 255, X_test / 255, y, y_test
    scaler = MinMaxScaler().fit(X)
    return scaler.transform(X), scaler.transform(X_test), y, y_test


def duration(value: float) -> str:
    return f"{value:.3g} s" if value >= 1 else f"{value * 1000:.3g} ms"


def versus(ours: float, *peers: float) -> str:
    """Our time, and how many times longer each peer takes."""
    return f"{duration(ours)} ({'; '.join(f'{peer / ours:,.1f}x' for peer in peers)})"


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|" + "---|" * len(titles))


def describe_machine(*packages: str) -> None:
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {versions}")
