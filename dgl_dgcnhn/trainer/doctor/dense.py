"""The model as dense float64 algebra, from its equations. `links` is the square 0/1 matrix of all nodes."""

import torch
import torch.nn.functional as F


def layer(links: torch.Tensor, h: torch.Tensor, attention: bool = True, held: bool = False) -> torch.Tensor:
    """Returns one layer's output. With `held`, no gradient passes through the attention."""
    degree = links.sum(1, keepdim=True).clamp(min=1)
    left = links / degree @ h
    symmetric = links / (degree * degree.T).sqrt() @ h
    aggregates = torch.stack([left, symmetric])
    scores = (aggregates * (1 + h)).mean(2, keepdim=True) * attention
    weights = (scores.detach() if held else scores).softmax(0)
    return h + (weights * aggregates).sum(0)


def network(links: torch.Tensor, h: torch.Tensor, layers: int, attention: bool, held: bool) -> torch.Tensor:
    """Returns the mean of layers 0 to `layers`."""
    outputs = [h]
    for _ in range(layers):
        outputs.append(layer(links, outputs[-1], attention, held))
    return torch.stack(outputs).mean(0)


def bpr(final: torch.Tensor, base: torch.Tensor, triples: torch.Tensor, l2: float) -> torch.Tensor:
    """Returns the mean loss of [slots, 3] rows: a user, a positive and a negative."""
    user, positive, negative = final[triples].unbind(1)
    fit = F.softplus((user * (negative - positive)).sum(1))
    return (fit + l2 / 2 * base[triples].square().sum((1, 2))).mean()
