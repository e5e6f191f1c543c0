"""Banking77 (Casanueva et al. 2020, CC BY 4.0) as sentence embeddings.

Needs `banking77.npz` in the data cache, with the sentences as `X`, and `y`, `class_names` and `is_test`.
The first call downloads the model, and keeps the embeddings beside that file.
"""

import joblib
import numpy as np
import torch
from torch.nn import functional as F
from transformers import AutoModel, AutoTokenizer

from ecoc_lit import load_dataset
from ecoc_lit.common.datasets import cache_folder

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 128


@joblib.Memory(cache_folder(), verbose=0).cache
def embed(sentences: list[str]) -> np.ndarray:
    """One unit vector for each sentence: the mean of its tokens' vectors."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModel.from_pretrained(MODEL)
    embeddings = np.zeros((len(sentences), model.config.hidden_size), dtype=np.float32)
    shortest_first = np.argsort([len(sentence) for sentence in sentences])  # so that a batch needs little padding
    for start in range(0, len(sentences), BATCH_SIZE):
        rows = shortest_first[start : start + BATCH_SIZE]
        tokens = tokenizer([sentences[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
        with torch.no_grad():
            vectors = model(**tokens).last_hidden_state
        total = (vectors * tokens["attention_mask"][..., None]).sum(1)
        embeddings[rows] = F.normalize(total).numpy()
    return embeddings


def banking77() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """`X, X_test, y, y_test`, by the set's own split."""
    data = load_dataset("banking77")
    X = embed(data.X.tolist())
    is_test = data.is_test.astype(bool)
    return X[~is_test], X[is_test], data.y[~is_test], data.y[is_test]
