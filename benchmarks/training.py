"""train_network beside the usual torchvision recipe: python benchmarks/training.py [CIFAR_IMAGES [EPOCHS]]

Both train the same network from the same weights with the same optimiser, schedule and batch size. Times cover the
whole call. The later rows take away one speed-up at a time.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from harness import describe_machine, header, row
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from ecoc_lit import Augment, load_dataset, make_network, run_network, train_network
from ecoc_lit.nets.devices import pick_device
from ecoc_lit.nets.steps import SCHEDULES

DEVICE = pick_device()
ON_CUDA = DEVICE.type == "cuda"
WARM_UP_IMAGES = 640


class Pictures(Dataset):
    """Serves PIL images through a transform, as torchvision's own data sets do."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, transform: Callable) -> None:
        self.images = np.ascontiguousarray(images.transpose(0, 2, 3, 1).squeeze())
        self.labels = labels
        self.transform = transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, i: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[i])), int(self.labels[i])


def usual_recipe(
    net: nn.Module, images: np.ndarray, labels: np.ndarray, *, epochs: int, augment: Augment | None, workers: int
) -> None:
    changes = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()] if augment else []
    pictures = Pictures(images, labels, transforms.Compose([*changes, transforms.ToTensor()]))
    loader = DataLoader(pictures, 128, True, num_workers=workers, persistent_workers=workers > 0, pin_memory=ON_CUDA)
    optimizer = torch.optim.AdamW(net.to(DEVICE).parameters(), 3e-3)
    n_steps = epochs * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: SCHEDULES["cosine"]((step + 0.5) / n_steps))
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            scores = net(x.to(DEVICE, non_blocking=True))
            nn.functional.cross_entropy(scores, y.to(DEVICE, non_blocking=True)).backward()
            optimizer.step()
            schedule.step()
    net.cpu()


def recipes() -> dict[str, Callable]:
    worker_counts = [min(8, os.cpu_count() or 1)] if ON_CUDA else [0, os.cpu_count()]
    found = {f"usual recipe, {n} workers": partial(usual_recipe, workers=n) for n in worker_counts}
    ours = partial(train_network, cuda_graph="auto", random_state=0)
    found["train_network"] = ours
    if ON_CUDA:
        found["without CUDA graphs"] = partial(ours, cuda_graph=False)
    found["without mixed precision"] = partial(ours, mixed_precision=False)
    return found


def compare(network: str, dataset: str, n_images: int, epochs: int, augment: Augment | None) -> None:
    data = load_dataset(dataset)
    images = data.X[~data.is_test][:n_images]
    labels = data.y[~data.is_test][:n_images]
    job = f"{network}, {epochs} x {len(labels):,} {dataset} images"
    new_net = partial(make_network, network, images.shape[1:], 10, random_state=0)
    usual_rate = 0.0
    for title, train in recipes().items():
        train(new_net(), images[:WARM_UP_IMAGES], labels[:WARM_UP_IMAGES], epochs=1, augment=augment)
        net = new_net()
        start = time.perf_counter()
        train(net, images, labels, epochs=epochs, augment=augment)
        rate = epochs * len(labels) / (time.perf_counter() - start)

        is_usual = title.startswith("usual")
        if is_usual:
            usual_rate = max(usual_rate, rate)
        speed = f"{rate:,.0f}" if is_usual else f"{rate:,.0f} ({rate / usual_rate:.1f}x)"
        predicted = run_network(net, data.X[data.is_test], DEVICE).argmax(1).numpy()
        row(job, title, speed, f"{(predicted == data.y[data.is_test]).mean():.4f}")


def main(n_cifar_images: int, epochs: int) -> None:
    describe_machine("torch", "torchvision")
    print(torch.cuda.get_device_name() if ON_CUDA else "CPU")
    header("Job", "Recipe", "Images a second", "Test accuracy")
    compare("lenet", "mnist", 60_000, epochs, None)
    compare("resnet20", "cifar10", n_cifar_images, epochs, Augment(shift=4, flip=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar_images", type=int, nargs="?", default=10_000)
    parser.add_argument("epochs", type=int, nargs="?", default=3)
    arguments = parser.parse_args()
    main(arguments.cifar_images, arguments.epochs)
