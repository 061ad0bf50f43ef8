"""Jobs small enough for Triton's interpreter."""

from dgl_dgcnhn.data.demo import planted_pairs

# One step an epoch. On one rank, steps 4 and later are replays.
TINY = {"model.layers": 2, "model.dim": 8, "train.epochs": 6, "train.batch_size": 128, "train.lr": 0.02}
TINY |= {"train.eval_every": 3, "train.checkpoint_every": 1, "train.schedule": "constant", "eval.k": "3,20"}
CPU, GPU = {"runtime.device": "cpu"}, {"runtime.device": "cuda"}


def write_events(folder):
    pairs = zip(*planted_pairs(users=24, items=30, draws=150, tastes=2), strict=True)
    (folder / "train.csv").write_text("user,item\n" + "".join(f"u{user},i{item}\n" for user, item in pairs))
    (folder / "test.csv").write_text("user,item\ncold,i1\n" + "".join(f"u{n},i{n}\n" for n in range(24)))
    return folder
