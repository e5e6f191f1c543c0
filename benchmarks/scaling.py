"""Every public function at a usual size, and at ten times the rows, classes or features: python benchmarks/scaling.py

The data are made up, and nothing was tuned on them. Name some functions to time only those.
"""

import sys
import tempfile
import tracemalloc
import warnings
from functools import cached_property
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from harness import describe_machine, duration, header, row, seconds
from PIL import Image
from sklearn.linear_model import RidgeClassifier

import ecoc_lit as ec

SIZES = {
    "Usual": (1000, 10, 8),
    "10x rows": (10_000, 10, 8),
    "10x classes": (1000, 100, 8),
    "10x features": (1000, 10, 25),
}


class Inputs:
    """Noisy copies of one pattern for each class, as square images and as rows, and models trained on them."""

    def __init__(self, n_rows: int, n_classes: int, side: int, folder: Path) -> None:
        rng, self.n_classes, self.folder = np.random.default_rng(0), n_classes, folder
        self.y, patterns = np.arange(n_rows) % n_classes, rng.normal(size=(n_classes, 1, side, side))
        images = 0.5 + 0.6 / side * patterns[self.y] + 0.15 * rng.normal(size=(n_rows, 1, side, side))
        self.images = images.clip(0, 1).astype(np.float32)
        self.X, self.code = (
            self.images.reshape(n_rows, -1).astype(float),
            ec.make_code("dense", n_classes, random_state=0),
        )
        self.scores = self.code[self.y] + rng.normal(size=(n_rows, self.code.shape[1]))
        self.counts = rng.poisson(2, (n_classes, n_classes)) + 100 * np.eye(n_classes)
        self.weights, self.few = ec.confusion_to_weights(self.counts, kind="counts"), (self.images[::20], self.y[::20])

    @cached_property
    def svc(self):
        return ec.IncrementalSVC().fit(self.X, self.y, sample_ids=range(len(self.y)))

    @cached_property
    def ecoc(self):
        return ec.ECOCClassifier(RidgeClassifier(), code=self.code).fit(self.X, self.y)

    @cached_property
    def deep(self):
        return ec.DeepECOCClassifier(epochs=1, random_state=0).fit(self.X, self.y)

    @cached_property
    def net(self):
        net = ec.CodedNetwork(
            ec.make_network("small", self.images.shape[1:], self.code.shape[1], random_state=0), self.code
        )
        ec.train_network(net, self.images, self.y, epochs=20_000 // len(self.y), random_state=0)
        return net

    @cached_property
    def pictures(self):
        for i, (image, label) in enumerate(zip(self.images, self.y, strict=True)):
            (folder := self.folder / "pictures" / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * image[0]).astype(np.uint8)).save(folder / f"{i}.png")
        return self.folder / "pictures"

    def reload(self, model):
        model.save(self.folder / "model")
        type(model).load(self.folder / "model")


def drawn(ax) -> None:
    ax.figure.canvas.draw()
    plt.close(ax.figure)


JOBS = {
    "make_code": lambda d: ec.make_code("dense", d.n_classes),
    "summarize_code": lambda d: ec.summarize_code(d.code),
    "learn_code": lambda d: ec.learn_code("decoc", d.X, d.y),
    "decode": lambda d: ec.decode(d.scores, d.code),
    "couple": lambda d: ec.couple(1 / (1 + np.exp(-d.scores)), d.code),
    "ECOCClassifier fit": lambda d: ec.ECOCClassifier(RidgeClassifier(), code=d.code).fit(d.X, d.y),
    "ECOCClassifier predict": lambda d: d.ecoc.predict(d.X),
    "IncrementalSVC fit": lambda d: ec.IncrementalSVC().fit(d.X, d.y),
    "IncrementalSVC predict": lambda d: d.svc.predict(d.X),
    "IncrementalSVC predict_proba": lambda d: d.svc.predict_proba(d.X),
    "IncrementalSVC forget and add": lambda d: d.svc.forget(0).partial_fit(d.X[:1], d.y[:1], sample_ids=[0]),
    "IncrementalSVC move_C": lambda d: d.svc.move_C(3 - d.svc.C),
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
    "evaluate_robustness, 1 image in 20": lambda d: ec.evaluate_robustness(d.net, *d.few, epsilons=[0.01]),
    "compare_robustness, no attacks": lambda d: ec.compare_robustness({"a": d.net, "b": d.net}, *d.few, epsilons=[]),
    "load_image_folder": lambda d: ec.load_image_folder(d.pictures),
    "plot_code": lambda d: drawn(ec.plot_code(d.code)),
    "plot_weights": lambda d: drawn(ec.plot_weights(d.weights)),
    "plot_reliability": lambda d: drawn(ec.plot_reliability(np.full((len(d.y), d.n_classes), 1 / d.n_classes), d.y)),
    "plot_bit_errors": lambda d: drawn(ec.plot_bit_errors(d.net, d.images, d.y)),
    "plot_gallery": lambda d: drawn(ec.plot_gallery(d.net, d.images, d.y)),
    "plot_features": lambda d: drawn(ec.plot_features(d.net, d.images, d.y)),
}


def measure(job, inputs: Inputs) -> str:
    """The time, and the peak of the memory that NumPy and Python allocate."""
    job(inputs)  # trains what the job needs, and warms it up
    spent = seconds(lambda: job(inputs), budget=0.3, most=5)
    tracemalloc.start()
    job(inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{duration(spent)}, {peak / 1e6:.0f} MB"


if __name__ == "__main__":
    plt.switch_backend("agg")
    warnings.simplefilter("ignore", UserWarning)
    describe_machine("torch", "scikit-learn")
    header("Call", *SIZES)
    with tempfile.TemporaryDirectory() as scratch:
        inputs = [Inputs(*size, Path(tempfile.mkdtemp(dir=scratch))) for size in SIZES.values()]
        for name, job in JOBS.items():
            if not sys.argv[1:] or any(part in name for part in sys.argv[1:]):
                row(name, *(measure(job, each) for each in inputs))
