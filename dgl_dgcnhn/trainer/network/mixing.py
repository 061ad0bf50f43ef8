"""How a layer combines its aggregates, in plain torch. Needs no DGL."""

from collections.abc import Callable

import torch
from torch import nn

from dgl_dgcnhn.trainer.settings import ModelConfig

RowMeans = Callable[[torch.Tensor], torch.Tensor]


def row_means(table: torch.Tensor) -> torch.Tensor:
    return table.mean(1, keepdim=True)


class Mixer(nn.Module):
    """`h' = h + sum over the normalizations of weight * aggregate`, where the weights are a softmax of

    attention: z = mean(aggregate * (1 + h))
    learned:   z = W1 leaky_relu(W2 (aggregate * (1 + h)))
    average:   z = 0
    """

    def __init__(self, config: ModelConfig, exact: bool = True) -> None:
        """Unless it is `exact`, backward holds the weights constant."""
        super().__init__()
        self.config = config
        self.exact = exact
        self.is_average = config.mixing == "average" or len(config.norms) == 1
        self.scorer = None
        if config.mixing == "learned" and not self.is_average:
            hidden = nn.Linear(config.dim, config.dim, bias=False)
            out = nn.Linear(config.dim, 1, bias=False)
            self.scorer = nn.Sequential(hidden, nn.LeakyReLU(), out)

    def _held(self, weights: torch.Tensor) -> torch.Tensor:
        return weights if self.exact else weights.detach()

    def weights(self, aggregates: list[torch.Tensor], h: torch.Tensor, mean: RowMeans = row_means) -> torch.Tensor:
        """[nodes, normalizations], where they are not a plain average's."""
        gate = 1 + h
        z = [mean(x * gate) if self.scorer is None else self.scorer(x * gate) for x in aggregates]
        z[0] = z[0] + self.config.left_bias
        return self._held(torch.cat(z, 1).softmax(1))

    def forward(self, aggregates: list[torch.Tensor], h: torch.Tensor, mean: RowMeans = row_means) -> torch.Tensor:
        if self.is_average:
            out = sum(aggregates[1:], aggregates[0]) / len(aggregates)
        elif len(aggregates) == 2 and self.scorer is None:
            # A softmax of two is a sigmoid of their difference, which takes fewer passes over the rows.
            diff = aggregates[0] - aggregates[1]
            weight = torch.sigmoid(mean(diff * (1 + h)) + self.config.left_bias)
            out = torch.addcmul(aggregates[1], self._held(weight), diff)
        else:
            terms = [w * x for w, x in zip(self.weights(aggregates, h, mean).split(1, 1), aggregates, strict=True)]
            out = sum(terms[1:], terms[0])
        return h + out if self.config.residual else out
