"""Every public function at a usual size, and at ten times the rows, classes or features: python benchmarks/scaling.py

The data are made up, and nothing was tuned on them. Name some functions to time only those.
"""

import sys
import tempfile
import tracemalloc
import warnings
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from harness import describe_machine, duration, header, row, seconds
from matplotlib.axes import Axes
from PIL import Image
from scipy.special import expit
from sklearn.linear_model import RidgeClassifier

import ecoc_lit as ec


class Size(NamedTuple):
    n_rows: int = 1000
    n_classes: int = 10
    side: int = 8  # Of the square images


SIZES = {
    "Usual": Size(),
    "10x rows": Size(n_rows=10_000),
    "10x classes": Size(n_classes=100),
    "10x features": Size(side=25),
}
TRAINING_EXAMPLES = 20_000  # the network sees this many at every size


class Inputs:
    """Noisy copies of one pattern for each class, as square images and as rows, and models trained on them."""

    def __init__(self, size: Size, folder: Path) -> None:
        n_rows, n_classes, side = size
        self.n_classes = n_classes
        self.folder = folder
        rng = np.random.default_rng(0)

        self.y = np.arange(n_rows) % n_classes
        contrast = 0.6 / side  # keeps the classes equally far apart at every image size
        patterns = 0.5 + contrast * rng.normal(size=(n_classes, 1, side, side))
        noise = 0.15 * rng.normal(size=(n_rows, 1, side, side))
        self.images = (patterns[self.y] + noise).clip(0, 1).astype(np.float32)
        self.X = self.images.reshape(n_rows, -1).astype(float)
        self.few_images = self.images[::20]
        self.few_y = self.y[::20]

        self.code = ec.make_code("dense", n_classes, random_state=0)
        self.n_bits = self.code.shape[1]
        self.scores = self.code[self.y] + rng.normal(size=(n_rows, self.n_bits))
        self.counts = rng.poisson(2, (n_classes, n_classes)) + 100 * np.eye(n_classes)
        self.weights = ec.confusion_to_weights(self.counts, kind="counts")

    @cached_property
    def svc(self) -> ec.IncrementalSVC:
        return ec.IncrementalSVC().fit(self.X, self.y, sample_ids=range(len(self.y)))

    @cached_property
    def ecoc(self) -> ec.ECOCClassifier:
        return ec.ECOCClassifier(RidgeClassifier(), code=self.code).fit(self.X, self.y)

    @cached_property
    def deep(self) -> ec.DeepECOCClassifier:
        return ec.DeepECOCClassifier(epochs=1, random_state=0).fit(self.X, self.y)

    @cached_property
    def net(self) -> ec.CodedNetwork:
        backbone = ec.make_network("small", self.images.shape[1:], self.n_bits, random_state=0)
        net = ec.CodedNetwork(backbone, self.code)
        ec.train_network(net, self.images, self.y, epochs=TRAINING_EXAMPLES // len(self.y), random_state=0)
        return net

    @cached_property
    def pictures(self) -> Path:
        """The images as PNG files, in one folder for each class."""
        root = self.folder / "pictures"
        for i, image in enumerate(self.images):
            class_folder = root / str(self.y[i])
            class_folder.mkdir(parents=True, exist_ok=True)
            pixels = (255 * image[0]).astype(np.uint8)
            Image.fromarray(pixels).save(class_folder / f"{i}.png")
        return root

    def uniform_probabilities(self) -> np.ndarray:
        return np.full((len(self.y), self.n_classes), 1 / self.n_classes)

    def reload(self, model: ec.IncrementalSVC | ec.DeepECOCClassifier) -> None:
        model.save(self.folder / "model")
        type(model).load(self.folder / "model")


def drawn(ax: Axes) -> None:
    ax.figure.canvas.draw()
    plt.close(ax.figure)


Job = Callable[[Inputs], object]

JOBS: dict[str, Job] = {
    "make_code": lambda d: ec.make_code("dense", d.n_classes),
    "summarize_code": lambda d: ec.summarize_code(d.code),
    "learn_code": lambda d: ec.learn_code("decoc", d.X, d.y),
    "decode": lambda d: ec.decode(d.scores, d.code),
    "couple": lambda d: ec.couple(expit(d.scores), d.code),
    "ECOCClassifier fit": lambda d: ec.ECOCClassifier(RidgeClassifier(), code=d.code).fit(d.X, d.y),
    "ECOCClassifier predict": lambda d: d.ecoc.predict(d.X),
    "IncrementalSVC fit": lambda d: ec.IncrementalSVC().fit(d.X, d.y),
    "IncrementalSVC predict": lambda d: d.svc.predict(d.X),
    "IncrementalSVC predict_proba": lambda d: d.svc.predict_proba(d.X),
    "IncrementalSVC forget and add": lambda d: d.svc.forget(0).partial_fit(d.X[:1], d.y[:1], sample_ids=[0]),
    "IncrementalSVC move_C": lambda d: d.svc.move_C(2 if d.svc.C == 1 else 1),
    "IncrementalSVC leave_one_out": lambda d: d.svc.leave_one_out(),
    "IncrementalSVC save and load": lambda d: d.reload(d.svc),
    "DeepECOCClassifier fit, 1 epoch": lambda d: ec.DeepECOCClassifier(epochs=1, random_state=0).fit(d.X, d.y),
    "DeepECOCClassifier predict": lambda d: d.deep.predict(d.X),
    "DeepECOCClassifier save and load": lambda d: d.reload(d.deep),
    "add_ecoc_head, 1 epoch": lambda d: ec.add_ecoc_head(d.net.backbone[:-1], d.images, d.y, head=d.deep),
    "make_network": lambda d: ec.make_network("small", d.images.shape[1:], d.n_classes),
    "train_network, 1 epoch with Augment": lambda d: ec.train_network(
        d.net, d.images, d.y, epochs=1, augment=ec.Augment(jitter=0.1)
    ),
    "CodedNetwork predict": lambda d: d.net.predict(d.images),
    "class_confusion": lambda d: ec.class_confusion(d.images, d.y),
    "confusion_to_weights": lambda d: ec.confusion_to_weights(d.counts, kind="counts"),
    "design_mute": lambda d: ec.design_mute(d.weights),
    "corrupt": lambda d: ec.corrupt(d.images, "blur"),
    "evaluate_robustness, 1 image in 20": lambda d: ec.evaluate_robustness(
        d.net, d.few_images, d.few_y, epsilons=[0.01]
    ),
    "compare_robustness, no attacks": lambda d: ec.compare_robustness(
        {"a": d.net, "b": d.net}, d.few_images, d.few_y, epsilons=[]
    ),
    "load_image_folder": lambda d: ec.load_image_folder(d.pictures),
    "plot_code": lambda d: drawn(ec.plot_code(d.code)),
    "plot_weights": lambda d: drawn(ec.plot_weights(d.weights)),
    "plot_reliability": lambda d: drawn(ec.plot_reliability(d.uniform_probabilities(), d.y)),
    "plot_bit_errors": lambda d: drawn(ec.plot_bit_errors(d.net, d.images, d.y)),
    "plot_gallery": lambda d: drawn(ec.plot_gallery(d.net, d.images, d.y)),
    "plot_features": lambda d: drawn(ec.plot_features(d.net, d.images, d.y)),
}


def measure(job: Job, inputs: Inputs) -> str:
    """The time, and the peak of the memory that NumPy and Python allocate."""
    job(inputs)  # trains what the job needs, and warms it up
    spent = seconds(lambda: job(inputs), budget=0.3, most=5)
    tracemalloc.start()
    job(inputs)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return f"{duration(spent)}, {peak / 1e6:.0f} MB"


def main(wanted: list[str]) -> None:
    """Time the jobs whose names contain any of `wanted`, or all of them if it is empty."""
    plt.switch_backend("agg")
    warnings.simplefilter("ignore", UserWarning)
    describe_machine("torch", "scikit-learn")
    header("Call", *SIZES)
    with tempfile.TemporaryDirectory() as scratch:
        all_inputs = []
        for size in SIZES.values():
            folder = Path(tempfile.mkdtemp(dir=scratch))
            all_inputs.append(Inputs(size, folder))
        for name, job in JOBS.items():
            if not wanted or any(part in name for part in wanted):
                cells = [measure(job, inputs) for inputs in all_inputs]
                row(name, *cells)


if __name__ == "__main__":
    main(sys.argv[1:])
