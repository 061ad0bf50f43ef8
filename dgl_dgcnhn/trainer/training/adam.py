"""torch's fused Adam, with its state by name."""

import torch
from torch.optim.adam import adam


class Adam:
    """It calls the function, since torch's class imports torch's compiler, which takes as long as torch itself."""

    def __init__(
        self, weights: dict[str, torch.Tensor], betas: tuple[float, float], device: torch.device, decay: float = 0,
        epsilon: float = 1e-8,
    ) -> None:  # fmt: skip
        self._decay = decay
        self._epsilon = epsilon
        self._weights = weights
        self._betas = betas
        self.moments = {name: (torch.zeros_like(x), torch.zeros_like(x)) for name, x in weights.items()}
        # On the device, so that a replayed step sees new values.
        self.rate = torch.zeros((), device=device)
        self._steps = {name: torch.zeros((), device=device) for name in weights}

    def restore(self, name: str, steps: int, first: torch.Tensor, second: torch.Tensor) -> None:
        self._steps[name].fill_(steps)
        self.moments[name] = first, second

    @torch.no_grad()
    def step(self) -> None:
        """Updates the weights, and drops their gradients."""
        gradients = {name: x.grad for name, x in self._weights.items() if x.grad is not None}
        adam(
            params=[self._weights[name] for name in gradients],
            grads=list(gradients.values()),
            exp_avgs=[self.moments[name][0] for name in gradients],
            exp_avg_sqs=[self.moments[name][1] for name in gradients],
            max_exp_avg_sqs=[],
            state_steps=[self._steps[name] for name in gradients],
            fused=True,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=self.rate,
            weight_decay=self._decay,
            decoupled_weight_decay=bool(self._decay),
            eps=self._epsilon,
            maximize=False,
        )
        for weight in self._weights.values():
            weight.grad = None
