"""What every set of kernels must pass: Numba, Triton on a GPU, and Triton under its interpreter."""

import numpy as np
import reference
import torch
from support import awkward_matrix, by_id, model_of, trainer_of


def network_errors(model, runtime=None, device="cpu", matrix=None, held=False, in_halves=False):
    """The relative errors of the output, the table's gradient and any dense weights' gradients."""
    matrix = awkward_matrix() if matrix is None else matrix
    model = {"layers": 3, "dim": 8} | model
    settings = {f"model.{k}": v for k, v in model.items()} | {f"runtime.{k}": v for k, v in (runtime or {}).items()}
    ours = model_of(matrix, settings | {"train.attention_gradient": not held}, device)
    for relation in ours.shard.relations.values() if in_halves else ():
        relation.columns = ours.columns  # the kernels of column ranks, in a group of one
    generator = torch.Generator().manual_seed(0)
    # Large values, or the attention would stay at one half and its gradient would go unchecked.
    base = {
        t: torch.randn(w.shape, generator=generator).to(device).requires_grad_() for t, w in ours.layer_zero().items()
    }
    out = by_id(ours, ours.network(ours.shard, base))
    upstream = torch.randn(out.shape, generator=generator)
    out.backward(upstream.to(device))

    exact = by_id(ours, base).detach().cpu().double().requires_grad_()
    dense = list(ours.network.parameters())
    weights = [weight.detach().cpu().double().requires_grad_() for weight in dense]
    variant = {key: value for key, value in model.items() if key != "dim"}
    expected = reference.network(reference.square(matrix), exact, weights=weights, held=held, **variant)
    expected.backward(upstream.double())
    pairs = [(out, expected), (by_id(ours, {t: x.grad for t, x in base.items()}), exact.grad)]
    if dense:
        pairs.append([torch.cat([w.grad.flatten() for w in group]) for group in (dense, weights)])
    return [reference.relative_error(*pair) for pair in pairs]


def training_errors(settings, device="cpu", steps=3, matrix=None):
    """The relative errors of the losses and of the weights' change, against dense Adam steps on the same batches."""
    matrix = awkward_matrix(30, 40) if matrix is None else matrix
    settings = {
        "model.layers": 2,
        "model.dim": 6,
        "train.l2": 0.1,
        "train.batch_size": 64,
        "train.epochs": 5,
    } | settings
    trainer = trainer_of(matrix, settings, device)
    ours = trainer.model
    start = by_id(ours, ours.layer_zero()).cpu().double()
    undamped = model_of(matrix, settings | {"train.damping": 0})
    free, links = by_id(undamped, undamped.layer_zero()).double().requires_grad_(), reference.square(matrix)
    optimizer, expected_losses, losses = torch.optim.Adam([free], betas=(0.9, 0.95)), [], []

    def dense_table():
        return free - settings.get("train.damping", 0) * reference.layer(links, free, mixing="average", residual=False)

    user_id, item_id = (torch.tensor(ours.part.nodes[t].ids).long() for t in ("user", "item"))
    for step in range(steps):
        batch = trainer._sampler.draw(torch.tensor(step, device=device))
        users, items = user_id[batch.users.cpu()], len(matrix) + item_id[batch.items.cpu()]
        table = dense_table()
        final = reference.network(links, table, 2, held=not settings.get("train.attention_gradient", True))
        norms = table.square().sum(1)
        scores = (final[users, None] * final[items]).sum(2)
        if settings.get("train.loss") == "softmax":
            fit, negative_norms = -scores.log_softmax(1)[:, 0], norms[items[:, 1:]].mean(1)
        else:
            rival, which = scores[:, 1:].max(1)
            fit, negative_norms = -(scores[:, 0] - rival).sigmoid().log(), norms[items[range(len(users)), 1 + which]]
        loss = (fit + 0.1 / 2 * (norms[users] + norms[items[:, 0]] + negative_norms)).mean()
        total_steps = 5 * np.ceil(matrix.sum() / len(users))
        optimizer.param_groups[0]["lr"] = ours.config.train.lr * (1 + np.cos(np.pi * step / total_steps)) / 2
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected_losses.append(loss.item())
        trainer.step(step)
        losses.append(trainer.take_loss())
    moved = by_id(ours, ours.layer_zero()).cpu() - start
    return reference.relative_error(losses, expected_losses), reference.relative_error(moved, dense_table() - start)
