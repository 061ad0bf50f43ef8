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


def dense_loss(final, norms, users, items, positives, rivals, is_softmax, l2):
    """The gradient is of each positive against each rival. The reported value is of the nth against the nth."""
    liked, drawn = items[:, :positives], items[:, positives:].unflatten(1, (rivals, -1))
    of_positives = (final[users, None] * final[liked]).sum(2)
    of_negatives = (final[users, None, None] * final[drawn]).sum(3)
    if is_softmax:
        against = of_negatives.logsumexp(2)
    else:
        against, which = of_negatives.max(2)
        drawn = drawn.gather(2, which[..., None])
    pairs = -(of_positives[:, :, None] - against[:, None]).sigmoid().log()
    fit = pairs.mean((1, 2))
    fit = fit + (pairs.diagonal(0, 1, 2).mean(1) - fit).detach()
    return (fit + l2 / 2 * (norms[users] + norms[liked].mean(1) + norms[drawn].mean((1, 2)))).mean()


def training_errors(settings, device="cpu", steps=3, matrix=None):
    """The relative errors of the losses and of the weights' change, against dense Adam steps on the same batches."""
    matrix = awkward_matrix(30, 40) if matrix is None else matrix
    settings = {
        "model.layers": 2,
        "model.dim": 6,
        "train.l2": 0.1,
        "train.batch_size": 64,
        "train.epochs": 8,
    } | settings
    trainer = trainer_of(matrix, settings, device)
    ours, recipe = trainer.model, trainer.recipe
    start = by_id(ours, ours.layer_zero()).cpu().double()
    undamped = model_of(matrix, settings | {"train.damping": 0})
    free, links = by_id(undamped, undamped.layer_zero()).double().requires_grad_(), reference.square(matrix)
    optimizer = torch.optim.Adam([free], betas=(recipe.beta1, recipe.beta2), eps=recipe.epsilon)
    expected_losses, losses = [], []

    def dense_table():
        return free - recipe.damping * reference.layer(links, free, mixing="average", residual=False)

    user_id, item_id = (torch.tensor(ours.part.nodes[t].ids).long() for t in ("user", "item"))
    for step in range(steps):
        batch = trainer.sampler.draw(torch.tensor(step, device=device))
        users, items = user_id[batch.users.cpu()], len(matrix) + item_id[batch.items.cpu()]
        table = dense_table()
        final = reference.network(links, table, 2, held=not settings.get("train.attention_gradient", True))
        is_softmax = settings.get("train.loss") == "softmax"
        loss = dense_loss(final, table.square().sum(1), users, items, batch.positives, batch.rivals, is_softmax, 0.1)
        done = step / recipe.steps
        share = (1 + np.cos(np.pi * done)) / 2 if settings["train.batch_size"] else np.interp(done, [0.2, 1], [1, 0])
        optimizer.param_groups[0]["lr"] = recipe.lr * share
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected_losses.append(loss.item())
        trainer.step(step)
        losses.append(trainer.take_loss())
    moved = by_id(ours, ours.layer_zero()).cpu() - start
    return reference.relative_error(losses, expected_losses), reference.relative_error(moved, dense_table() - start)


def batches_by(kernels, sampler, step):
    """The same step's users and items, as each set of kernels draws them."""
    batches = []
    for sampler.kernels in kernels:
        batch = sampler.draw(torch.tensor(step))
        batches.append((batch.users.tolist(), batch.items.tolist()))
    return batches


def rival_gradients_error(kernels):
    """With scores that lie up to hundreds apart, where their exponentials would overflow."""
    spread = torch.tensor([0.1, 1, 30, 300]).repeat(10)[:, None]
    scores = spread * torch.randn(40, 12, generator=torch.Generator().manual_seed(0))
    exact = scores.double().requires_grad_()
    torch.nn.functional.softplus(exact[:, None, 5:] - exact[:, :5, None]).mean((1, 2)).sum().backward()
    return float((kernels.rival_gradients(scores, 5) - exact.grad).abs().max())
