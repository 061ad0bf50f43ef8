"""One device's kernels and steps, against float64 algebra and Python's own integers."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.dataset import read_dataset
from dgl_dgcnhn.data.settings import DataConfig
from dgl_dgcnhn.trainer.doctor import dense
from dgl_dgcnhn.trainer.doctor.check import (
    KERNEL_TOLERANCE,
    Bench,
    Finding,
    Mismatch,
    NotApplicable,
    relative_error,
    within,
)
from dgl_dgcnhn.trainer.graph.partition import Partitioner
from dgl_dgcnhn.trainer.graph.relation import Adjacency
from dgl_dgcnhn.trainer.graph.shard import ByNodeType
from dgl_dgcnhn.trainer.kernels.choice import batch_kernels
from dgl_dgcnhn.trainer.network.losses import Batch, batch_loss
from dgl_dgcnhn.trainer.recipe import LogSize
from dgl_dgcnhn.trainer.training.local_model import LocalModel
from dgl_dgcnhn.trainer.training.replay import replays_steps
from dgl_dgcnhn.trainer.training.sampler import Sampler
from dgl_dgcnhn.trainer.training.trainer import Trainer
from dgl_dgcnhn.trainer.validation.topk import kernel_equals_a_sort

USERS = 90
ITEMS = 150
DIM = 64
LAYERS = 3
STEPS = 6  # on a GPU, the last three are replayed

_STEP_TOLERANCE = 1e-3  # Adam divides by the gradient's size, which magnifies the rounding of the smallest ones
_FLOAT64 = "float64"


def _likes() -> np.ndarray:
    """Returns a matrix of users x items with a hub of each type, whose sums a GPU makes in chunks."""
    likes = np.random.default_rng(0).random((USERS, ITEMS)) < 0.06
    likes[0, 1:] = True
    likes[1:, 0] = True
    return likes


def _links() -> torch.Tensor:
    links = torch.zeros(USERS + ITEMS, USERS + ITEMS, dtype=torch.float64)
    links[:USERS, USERS:] = torch.from_numpy(_likes())
    return links + links.T


def _model(bench: Bench, settings: Settings) -> LocalModel:
    dataset = read_dataset(csr_array(_likes()), DataConfig(validation=0, test=0))
    config = bench.config({"model.layers": LAYERS, "model.dim": DIM} | settings)
    return LocalModel(Partitioner(dataset, 1).part(0), config, bench.world)


def _by_id(model: LocalModel, rows: ByNodeType) -> torch.Tensor:
    """Returns the users' and then the items' rows, in the order of the dense matrix."""
    return torch.cat([rows[ntype][np.argsort(nodes.ids)] for ntype, nodes in model.part.nodes.items()])


def layers(bench: Bench, settings: Settings, in_halves: bool = False) -> Finding:
    """Checks the network's output and gradient. `in_halves` takes the kernels of column ranks, in a group of one."""
    if settings.get("runtime.kernel") != "stock":
        bench.require_fused_kernels()
    model = _model(bench, settings)
    for relation in model.shard.relations.values() if in_halves else ():
        relation.columns = model.columns
    generator = torch.Generator().manual_seed(0)
    # Large values, or the attention would stay at one half and its gradient would go unchecked.
    base = {ntype: torch.randn(rows.shape, generator=generator) for ntype, rows in model.layer_zero().items()}
    base = {ntype: rows.to(bench.device).requires_grad_() for ntype, rows in base.items()}
    output = _by_id(model, model.network(model.shard, base))
    upstream = torch.randn(output.shape, generator=generator)
    gradient = dict(zip(base, torch.autograd.grad(output, list(base.values()), upstream.to(bench.device)), strict=True))

    config = model.config
    exact = _by_id(model, base).detach().cpu().double().requires_grad_()
    expected = dense.network(_links(), exact, LAYERS, config.model.is_hybrid, not config.train.attention_gradient)
    (expected_gradient,) = torch.autograd.grad(expected, exact, upstream.double())
    errors = {
        "output": relative_error(output, expected),
        "gradient": relative_error(_by_id(model, gradient), expected_gradient),
    }
    return within(KERNEL_TOLERANCE[config.runtime.precision], errors, _FLOAT64)


def batch_scores(bench: Bench) -> Finding:
    generator = torch.Generator().manual_seed(0)
    tables = [torch.randn(rows, DIM, generator=generator) for rows in (USERS, ITEMS)]
    users = torch.randint(USERS, (3 * USERS,), generator=generator, dtype=torch.int32)
    items = torch.randint(ITEMS, (len(users), 5), generator=generator, dtype=torch.int32)
    norms = [torch.rand(len(table), 1, generator=generator) for table in tables]

    ours = [x.clone().to(bench.device).requires_grad_() for x in (*tables, *norms)]
    final, of_layer_zero = ({"user": user, "item": item} for user, item in (ours[:2], ours[2:]))
    batch = Batch(users.to(bench.device), items.to(bench.device), positives=2, rivals=3)
    loss = batch_loss(final, of_layer_zero, [batch], 2.0, kernel=bench.config().runtime.kernel)

    user_rows, item_rows, user_norms, item_norms = exact = [x.double().requires_grad_() for x in (*tables, *norms)]
    scores = (user_rows[users, None] * item_rows[items]).sum(2)
    fit = F.softplus(scores[:, None, 2:] - scores[:, :2, None]).mean((1, 2))
    penalty = user_norms[users] + item_norms[items[:, :2]].mean(1) + item_norms[items[:, 2:]].mean(1)
    found = torch.autograd.grad(loss, ours)
    expected = torch.autograd.grad(fit.sum() + penalty.sum(), exact)
    errors = {
        "gradient": relative_error(torch.cat(found[:2]), torch.cat(expected[:2])),
        "penalty": relative_error(torch.cat(found[2:]), torch.cat(expected[2:])),
    }
    return within(KERNEL_TOLERANCE["float32"], errors, _FLOAT64)


def _splitmix(state: int, *values: int) -> int:
    """Returns the hash behind a draw, in integers that can't overflow."""
    for value in values:
        state = (state + (value + 1) * 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return state


def sampler(bench: Bench) -> Finding:
    key = 2**62 + 12345
    step = 7
    slots = 300
    negatives = 3
    likes = _likes()
    expected = []
    for slot in range(slots):
        user = _splitmix(key, step, slot, 0) % USERS
        choices = [np.flatnonzero(likes[user]), *[np.flatnonzero(~likes[user])] * negatives]
        items = [some[_splitmix(key + 1, step, slot, draw) % len(some)] for draw, some in enumerate(choices)]
        expected.append([user, *items])

    def put(values: object, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=bench.device)

    kernels = batch_kernels(bench.device, bench.config().runtime.kernel)
    matrix = csr_array(likes)
    liked = Adjacency(put(matrix.indptr, torch.int64), put(matrix.indices))
    at_step = put(step, torch.int64)
    users = kernels.draw_from(key, at_step, put(range(USERS)), slots)
    all_slots = put(range(slots), torch.int64)
    drawn = kernels.draw_items(key + 1, at_step, all_slots, users, liked, put(range(ITEMS)), 1, negatives)
    wrong = np.any(torch.cat([users[:, None], drawn], 1).cpu().numpy() != expected, 1)
    if wrong.any():
        raise Mismatch(f"{wrong.sum()} of {slots} slots differ from the draws in exact integers")
    return Finding(f"{slots} slots equal the draws in exact integers")


def top_k(bench: Bench) -> Finding:
    bench.require_fused_kernels()
    for dim, k in ((DIM, 20), (DIM + 7, 50)):
        if not kernel_equals_a_sort(bench.device, dim, k):
            raise Mismatch(f"the lists of {k}, from {dim} columns, differ from a sort in float64")
    return Finding("the lists equal a sort in float64, ties included")


def _trainer(bench: Bench, captured: bool) -> Trainer:
    settings = {"train.batch_size": 2 * USERS, "train.epochs": STEPS, "train.l2": 0.1, "runtime.cuda_graph": captured}
    model = _model(bench, settings)
    return Trainer(model, LogSize(*model.part.shape, 2 * USERS))


def _take_steps(trainer: Trainer) -> tuple[list[float], torch.Tensor]:
    """Returns each step's loss, and the change of the weights over all of them."""
    model = trainer.model
    start = _by_id(model, model.layer_zero())
    losses = []
    for step in range(STEPS):
        trainer.step(step)
        losses.append(trainer.take_loss())
    return losses, _by_id(model, model.layer_zero()) - start


def training_steps(bench: Bench) -> Finding:
    trainer = _trainer(bench, captured=False)
    model = trainer.model
    start = _by_id(model, model.layer_zero()).cpu().double()
    losses, change = _take_steps(trainer)

    base = start.clone().requires_grad_()
    adam = torch.optim.Adam([base], betas=(trainer.recipe.beta1, trainer.recipe.beta2))
    batches = Sampler(model.part, model.config, trainer.recipe, bench.world)
    user_ids, item_ids = (torch.tensor(nodes.ids).long() for nodes in model.part.nodes.values())
    expected_losses = []
    for step in range(STEPS):
        batch = batches.draw(torch.tensor(step, device=bench.device))
        triples = torch.cat([user_ids[batch.users.cpu(), None], USERS + item_ids[batch.items.cpu()]], 1)
        final = dense.network(_links(), base, LAYERS, attention=True, held=False)
        loss = dense.bpr(final, base, triples, trainer.recipe.l2)
        adam.param_groups[0]["lr"] = trainer.rate(step)
        adam.zero_grad()
        loss.backward()
        adam.step()
        expected_losses.append(loss.item())
    errors = {"losses": relative_error(losses, expected_losses), "weights": relative_error(change, base - start)}
    return within(_STEP_TOLERANCE, errors, "Adam in float64")


def captured_step(bench: Bench) -> Finding:
    if not replays_steps(bench.config(), 1, bench.device):
        raise NotApplicable("only a GPU captures steps" if bench.device.type == "cpu" else "runtime.cuda_graph is off")
    losses, change = _take_steps(_trainer(bench, captured=True))
    eager_losses, eager_change = _take_steps(_trainer(bench, captured=False))
    errors = {"losses": relative_error(losses, eager_losses), "weights": relative_error(change, eager_change)}
    return within(_STEP_TOLERANCE, errors, "eager steps")
