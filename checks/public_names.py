"""Call every public name once, with nothing but the package's own dependencies. Run it in an empty folder."""

import warnings
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image
from sklearn.tree import DecisionTreeClassifier

import ecoc_lit


class Recording:
    """The package, noting which names have been used."""

    used: set[str] = set()

    def __getattr__(self, name):
        self.used.add(name)
        return getattr(ecoc_lit, name)


matplotlib.use("agg")
ec = Recording()
matplotlib.rcParams.update(ec.book_style())
warnings.simplefilter("error", ec.MaskedGradientWarning)
warnings.simplefilter("error", ec.ImageFolderWarning)
digits = ec.load_dataset("digits")
images = digits.X[:300]
y = digits.y[:300]
X = images.reshape(300, 64)

matrix = ec.make_code("hadamard", 10, random_state=0)
assert ec.summarize_code(matrix).errors_corrected == 3 and ec.decode(matrix, matrix).tolist() == list(range(10))
assert ec.couple((1 + 0.9 * matrix) / 2, matrix).argmax(axis=1).tolist() == list(range(10))
assert ec.ECOCClassifier(DecisionTreeClassifier(), code=ec.learn_code("decoc", X, y)).fit(X, y).score(X, y) == 1

svc = ec.IncrementalSVC().fit(X[:290], y[:290]).partial_fit(X[290:], y[290:], sample_ids=range(10)).forget(3).move_C(5)
assert svc.relabel(4, y[0]).forget(3, missing="ignore").sample_ids_[-1] == 9
assert len(ec.label_issues(svc)) == len(svc.sample_ids_)
assert ec.novelty_scores(svc, 1 - X).min() > ec.novelty_scores(svc, X).max()
assert ec.prediction_sets(svc, X, coverage=0.95).any(axis=1).mean() > 0.9
assert len(ec.influential_rows(svc, X[:2], top=3)) == 6
head = ec.DeepECOCClassifier(epochs=20, random_state=0)
for model in (svc, head.fit(X, y)):
    model.save("model.npz")
    assert type(model).load("model.npz").score(X, y) > 0.9

weights = ec.confusion_to_weights(ec.class_confusion(images, y), kind="error")
ec.design_mute(weights, n_hot=4, method="narrow", effort=0.2).save("code.npz")
code = ec.MuteCode.load("code.npz")
net = ec.CodedNetwork(ec.make_network("small", (1, 8, 8), 10), code)
history = ec.train_network(net, images, y, epochs=15, batch_size=32, augment=ec.Augment(jitter=0.1))
assert (ec.run_network(net, images).argmax(1).numpy() == y).mean() > 0.8
assert ec.run_network(ec.Normalize(0.5, 0.5), images).min() == -1
with_head = ec.add_ecoc_head(net.backbone[:-1], images, y, head=head)
few = images[:30], y[:30]
assert ec.evaluate_robustness(net, *few, epsilons=[0.1], effort=0.1).accuracy[0] > 0.8
report = ec.compare_robustness({"coded": net, "head": with_head}, *few, epsilons=[0.1], worst_case=False)

plots = [
    ec.plot_code(matrix),
    ec.plot_reliability(svc.predict_proba(X), y),
    ec.plot_history(history),
    ec.plot_weights(weights),
    ec.plot_robustness(report),
    ec.plot_budgets(report),
    ec.plot_gallery(net, *few, n_images=2),
    ec.plot_bit_errors(net, ec.corrupt(images, "blur"), y),
    ec.plot_features(net, *few),
]
for ax in plots:
    ax.figure.savefig("plot.png")

for name in "ab":
    Path("pictures", name).mkdir(parents=True)
    Image.fromarray(np.eye(9, dtype=np.uint8)).save(Path("pictures", name, "0.png"))
assert ec.load_image_folder("pictures").class_names.tolist() == ["a", "b"]
assert len(ec.reproduce("cifar-lbp", "smoke", "results")) == len(ec.read_results("results/cifar-lbp-smoke.csv"))

assert ec.used == set(ecoc_lit.__all__), f"not called: {set(ecoc_lit.__all__) - ec.used}"
print(f"{len(ec.used)} public names work, from {Path(ecoc_lit.__file__).parent}")
