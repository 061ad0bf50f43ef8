"""The model and its metrics as dense float64 algebra, from the equations. It shares no code with the package."""

import math

import numpy as np
import torch


def layer(
    links, h, norms=("left", "symmetric"), mixing="attention", residual=True, left_bias=0.0, weights=None, held=False
):
    """`links` is the square, symmetric 0/1 matrix of users and then items. `held` detaches the attention."""
    degree = links.sum(1).clamp(min=1)
    matrices = {
        "left": links / degree[:, None],
        "symmetric": links / (degree[:, None] * degree[None, :]).sqrt(),
        "right": links / degree[None, :],
    }
    aggregates = torch.stack([matrices[norm] @ h for norm in norms])
    evidence = aggregates + aggregates * h
    if mixing == "average" or len(norms) == 1:
        z = torch.zeros_like(evidence[..., :1])
    elif mixing == "learned":
        z = torch.nn.functional.leaky_relu(evidence @ weights[0].T) @ weights[1].T
    else:
        z = evidence.mean(2, keepdim=True)
    bias = torch.tensor([left_bias * (norm == "left") for norm in norms], dtype=h.dtype)
    mixed = (((z.detach() if held else z) + bias[:, None, None]).softmax(0) * aggregates).sum(0)
    return h + mixed if residual else mixed


def network(links, h, layers, holistic=True, weights=(), **variant):
    outputs = [h]
    for depth in range(layers):
        outputs.append(layer(links, outputs[-1], weights=weights[2 * depth : 2 * depth + 2], **variant))
    return torch.stack(outputs).mean(0) if holistic else outputs[-1]


def square(matrix):
    users, items = matrix.shape
    links = torch.zeros(users + items, users + items, dtype=torch.float64)
    links[:users, users:] = torch.tensor(matrix.toarray() if hasattr(matrix, "toarray") else matrix)
    return links + links.T


def relative_error(actual, expected):
    actual, expected = (torch.as_tensor(x).detach().cpu().double() for x in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def top_k(scores, hidden, k):
    return [
        [item for item in np.argsort(-row, kind="stable") if not mask[item]][:k]
        for row, mask in zip(scores, hidden, strict=True)
    ]


def metrics(lists, truth, k):
    recall, ndcg, counts = [], [], np.zeros(truth.shape[1])
    for listed, wanted in zip(lists, truth, strict=True):
        if wanted.any():
            places = [place for place, item in enumerate(listed[:k]) if wanted[item]]
            ideal = sum(1 / math.log2(place + 2) for place in range(min(k, wanted.sum())))
            recall.append(len(places) / wanted.sum())
            ndcg.append(sum(1 / math.log2(place + 2) for place in places) / ideal)
            counts[listed[:k]] += 1
    shares = counts[counts > 0] / counts.sum()
    values = np.mean(recall), np.mean(ndcg), len(shares) / len(counts), -(shares * np.log2(shares)).sum()
    return {f"{name}@{k}": value for name, value in zip(("recall", "ndcg", "coverage", "entropy"), values, strict=True)}


def ease(train, ridge):
    """Steck's closed form: source item x target item."""
    rows = np.asarray(train, np.float64)
    inverse = np.linalg.inv(rows.T @ rows + ridge * np.eye(rows.shape[1]))
    return np.eye(len(inverse)) - inverse / inverse.diagonal()
