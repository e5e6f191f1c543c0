"""train_network beside the usual torchvision recipe: python benchmarks/training.py [CIFAR_IMAGES [EPOCHS]]

Both train the same network from the same weights with the same optimiser, schedule and batch size. Times cover the
whole call. The later rows change one speed-up at a time.
"""

import os
import sys
import time
from functools import partial

import numpy as np
import torch
from harness import describe_machine, header, row
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from ecoc_lit import Augment, load_dataset, make_network, train_network
from ecoc_lit.nets.devices import pick_device
from ecoc_lit.nets.inference import run_network
from ecoc_lit.nets.steps import SCHEDULES

DEVICE = pick_device()


class Pictures(Dataset):
    """Serves PIL images through a transform, as torchvision's own data sets do."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, transform) -> None:
        self.images, self.labels = np.ascontiguousarray(images.transpose(0, 2, 3, 1).squeeze()), labels
        self.transform = transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, i: int):
        return self.transform(Image.fromarray(self.images[i])), int(self.labels[i])


def usual_recipe(net, images, labels, *, epochs: int, augment, workers: int) -> None:
    changes = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()] if augment else []
    pictures = Pictures(images, labels, transforms.Compose([*changes, transforms.ToTensor()]))
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": DEVICE.type == "cuda"}
    loader, optimizer = (
        DataLoader(pictures, 128, shuffle=True, **options),
        torch.optim.AdamW(net.to(DEVICE).parameters(), 3e-3),
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: SCHEDULES["cosine"]((t + 0.5) / epochs / len(loader))
    )
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(x.to(DEVICE, non_blocking=True)), y.to(DEVICE)).backward()
            optimizer.step()
            schedule.step()
    net.cpu()


def compare(name: str, dataset: str, n_images: int, epochs: int, augment: Augment | None) -> None:
    data = load_dataset(dataset)
    images, labels = data.X[~data.is_test][:n_images], data.y[~data.is_test][:n_images]
    workers = (8,) if DEVICE.type == "cuda" else (0, os.cpu_count())
    recipes = {f"usual recipe, {n} workers": partial(usual_recipe, workers=n) for n in workers}
    recipes["train_network"] = ours = partial(train_network, random_state=0)
    if DEVICE.type == "cuda":
        recipes["with CUDA graphs"] = partial(ours, cuda_graph="auto")
    recipes["without mixed precision"] = partial(ours, mixed_precision=False)
    for title, train in recipes.items():
        new_net = partial(make_network, name, images.shape[1:], 10, random_state=0)
        train(new_net(), images[:640], labels[:640], epochs=1, augment=augment)  # loads the libraries
        net, start = new_net(), time.perf_counter()
        train(net, images, labels, epochs=epochs, augment=augment)
        rate = epochs * len(labels) / (time.perf_counter() - start)
        accuracy = (run_network(net, data.X[data.is_test], DEVICE).argmax(1).numpy() == data.y[data.is_test]).mean()
        row(f"{name}, {epochs} x {len(labels):,} {dataset} images", title, f"{rate:,.0f}", f"{accuracy:.4f}")


if __name__ == "__main__":
    n_cifar, epochs = (int(value) for value in [*sys.argv[1:], *["10000", "3"][len(sys.argv) - 1 :]])
    describe_machine("torch", "torchvision")
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU")
    header("Job", "Recipe", "Images a second", "Test accuracy")
    compare("lenet", "mnist", 60_000, epochs, None)
    compare("resnet20", "cifar10", n_cifar, epochs, Augment(shift=4, flip=True))
