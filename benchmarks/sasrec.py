"""RecTools' SASRec, for `next_item.py`: `sasrec.py PAST HISTORIES LISTS MINUTES`. The first three are CSV files.

It runs in an environment of its own, since RecTools needs an older NumPy, and so imports nothing of ours.
"""

import sys
from datetime import timedelta
from typing import Any

import pandas as pd
from pytorch_lightning import Callback, Trainer
from rectools.dataset import Dataset
from rectools.models import SASRecModel

_MOST_EPOCHS = 30


def _dataset(events: pd.DataFrame) -> Any:
    """The rows are in turn."""
    columns = {"user_id": events["user"].to_numpy(), "item_id": events["item"].to_numpy(), "weight": 1.0}
    return Dataset.construct(pd.DataFrame(columns | {"datetime": pd.to_datetime(range(len(events)), unit="s")}))


class _Decay(Callback):
    """Takes the rate to 0 over the second half of the time or the epochs, as our encoder's does."""

    def __init__(self, rate: float) -> None:
        self._rate = rate

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        (timer,) = (each for each in trainer.callbacks if hasattr(each, "time_remaining"))
        by_time = timer.time_remaining() / (timer.time_remaining() + timer.time_elapsed())
        by_epochs = 1 - trainer.global_step / trainer.num_training_batches / _MOST_EPOCHS
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = self._rate * max(0, min(1, 2 * by_time, 2 * by_epochs))


def main(past_file: str, histories_file: str, lists_file: str, minutes: str) -> None:
    past = pd.read_csv(past_file)
    histories = pd.read_csv(histories_file)
    rate = 0.005

    def trainer() -> Any:
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        time = timedelta(minutes=float(minutes))
        return Trainer(max_epochs=_MOST_EPOCHS, max_time=time, callbacks=[_Decay(rate)], accelerator="cpu", **quiet)

    model = SASRecModel(
        n_factors=64,
        n_blocks=1,
        n_heads=2,
        dropout_rate=0.4 if len(past) / past["item"].nunique() < 100 else 0.1,
        session_max_len=min(50, int(past.groupby("user").size().quantile(0.95))),
        loss="softmax",
        lr=rate,
        batch_size=128,
        get_trainer_func=trainer,
    )
    model.fit(_dataset(past))
    lists = model.recommend(
        histories["user"].unique(), _dataset(histories), k=10, filter_viewed=True, on_unsupported_targets="ignore"
    )
    lists.rename(columns={"user_id": "user", "item_id": "item"}).to_csv(lists_file)
    print(f"SASRec trained for {model.fit_trainer.current_epoch} epochs.", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
