"""Reads the events or pairs that come with a request."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.common.settings import Settings
from dgl_dgcnhn.data.ids import number
from dgl_dgcnhn.data.later import later_config
from dgl_dgcnhn.data.reading import Reading
from dgl_dgcnhn.data.sources import read_events
from dgl_dgcnhn.data.ties import places_in_time
from dgl_dgcnhn.errors import NoEvents, UserError
from dgl_dgcnhn.recommender.model.lookup import as_text, listed
from dgl_dgcnhn.recommender.model.stored import StoredModel

EventColumns = dict[str, Any]

_EVERY_ROW = {
    "data.min_rating": None,
    "data.weight_column": None,
    "data.event_weights": None,
    "data.negative_feedback": False,
    "data.target_event": None,
}
_COLUMNS = {"item": "item", "type": "event_type", "time": "time"}  # by the keys of an event
_ROLES = ("user", "item", "time", "rating", "quantity", "weight", "event", "step", "history")


def _read(data: Any, model: StoredModel, stated: Settings, as_events: bool, with_seconds: bool = False) -> EventColumns:
    config = later_config(model.run.config.settings(), model.run.summary, stated)
    in_time_order = with_seconds or (as_events and model.config.data.wants_order)
    reading = Reading()
    try:
        table = read_events(data, config.model_copy(update={"wants_times": in_time_order}), reading)
    except NoEvents:
        return {"user": [], "item": []}
    if in_time_order and len(table):
        places = places_in_time(table, number(table["user"])[0], *number(table["item"]), config, reading)
        table = table.take(np.argsort(places))
    reading.warn()
    return dict(zip(table.column_names, table.columns, strict=True))


def _described(users: list[Any], events: list[Any], model: StoredModel, as_events: bool) -> EventColumns:
    """Returns events of which some are dicts, read as the rows of a log."""
    events = [event if isinstance(event, Mapping) else {"item": event} for event in events]
    keys = {key for event in events for key in event} | {"item"}
    if unknown := sorted(map(str, keys - _COLUMNS.keys())):
        raise UserError(f"An event has no {unknown[0][:80]!r}. Give it an item, and if you like a type and a time.")
    columns = {"user": pa.array(range(len(users)))}  # the empty id of `fold_in` would be a missing one
    for key in keys:
        if any(event.get(key) is None for event in events):
            raise UserError(
                f"An event lacks its {key}. Give one for each event{'' if key == 'item' else ', or for none'}."
            )
        columns[_COLUMNS[key]] = as_text(listed([event[key] for event in events]))
    stated: Settings = {f"data.{role}_column": None for role in _ROLES} | {
        "data.min_rating": None,
        "data.forgotten": (),
        "data.ties": "file",
    }
    if "type" not in keys:
        stated["data.event_weights"] = None
    found = _read(pa.table(columns), model, stated if as_events else stated | _EVERY_ROW, as_events)
    return found | {"user": [users[int(row)] for row in listed(found["user"])]}


def read_pairs(data: Any, model: StoredModel, as_events: bool, with_seconds: bool = False) -> EventColumns:
    """Returns the columns `user` and `item`, from anything that is DATA, or from a dict of each user's items or events.

    Events mean what those of the model's own log did, and may have a `weight`, a TYPE and a CHANGE. If the model reads
    their order, they are oldest first.
    """
    if not isinstance(data, Mapping):
        return _read(data, model, {} if as_events else _EVERY_ROW, as_events, with_seconds)
    by_user = [(user, [some] if isinstance(some, Mapping) else listed(some)) for user, some in data.items()]
    users = [user for user, some in by_user for _ in some]
    events = [event for _, some in by_user for event in some]
    if any(isinstance(event, Mapping) for event in events):
        return _described(users, events, model, as_events)
    return {"user": users, "item": events}
