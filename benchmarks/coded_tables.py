"""A small MLP on two tables, with one-hot targets and with a default MUTE code. Measures accuracy, and not time."""

import numpy as np
from harness import header, row
from sentences import banking77
from sklearn.preprocessing import StandardScaler
from torch import nn

import ecoc_lit as ec
from ecoc_lit.nets.seeding import seeded

SEEDS = range(3)
N_HIDDEN = 256
EPOCHS = 30
LETTER_TRAINING_ROWS = 16_000  # the set's usual split


def letter() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    data = ec.load_dataset("letter")
    X, X_test = np.split(data.X, [LETTER_TRAINING_ROWS])
    y, y_test = np.split(data.y, [LETTER_TRAINING_ROWS])
    scaler = StandardScaler().fit(X)
    return scaler.transform(X), scaler.transform(X_test), y, y_test


def mlp(n_features: int, n_outputs: int, seed: int) -> nn.Module:
    with seeded(seed):
        return nn.Sequential(nn.Linear(n_features, N_HIDDEN), nn.ReLU(), nn.Linear(N_HIDDEN, n_outputs))


def accuracies(X: np.ndarray, X_test: np.ndarray, y: np.ndarray, y_test: np.ndarray, seed: int) -> list[float]:
    """Of one-hot, the default loss, and the paper's loss."""
    confusion = ec.class_confusion(X, y, random_state=seed)
    code = ec.design_mute(ec.confusion_to_weights(confusion, kind="error"), random_state=seed)
    n_features = X.shape[1]
    nets = [
        mlp(n_features, len(code.classes), seed),
        ec.CodedNetwork(mlp(n_features, code.n_bits, seed), code),
        ec.CodedNetwork(mlp(n_features, code.n_bits, seed), code, learn="bits"),
    ]
    found = []
    for net in nets:
        ec.train_network(net, X, y, epochs=EPOCHS, random_state=seed)
        predicted = ec.run_network(net, X_test).argmax(1).numpy()
        found.append(np.mean(predicted == y_test))
    return found


if __name__ == "__main__":
    header("Set", "One-hot", "MUTE", 'MUTE, `learn="bits"`')
    for name, load in [("Letter", letter), ("Banking77", banking77)]:
        split = load()
        means = np.mean([accuracies(*split, seed) for seed in SEEDS], axis=0)
        row(name, *(f"{mean:.3f}" for mean in means))
