"""All that is known of earlier format versions. Readers pass what they find through here, and see today's form."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from dgl_dgcnhn.common.settings import Settings, flatten, nested
from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.storage.locations import Location

# By setting: the version that brought it, and the value that does what was done before.
_BEFORE: dict[str, tuple[int, Any]] = {
    "eval.validation_users": (2, 0),
    "data.negative_feedback": (3, False),
    "data.ties": (4, "file"),
    "data.flag_columns": (4, []),
    "data.step_column": (4, "none"),
    "data.history_column": (4, "none"),
}
_RETIRED = ("data.join_float_ids",)
# Version 1 has only a user's whole history, in which training and validation pairs can't be told apart.
HISTORY_FOR_TRAINING_PAIRS = "seen"


def without_retired(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key not in _RETIRED}


def whole_settings(stored: Settings, version: int = 1) -> Settings:
    """Returns stored settings with those that their release lacked, at the values that mean what it did."""
    return without_retired(stored) | {
        key: x for key, (since, x) in _BEFORE.items() if since > version and key not in stored
    }


def _plan(plan: dict[str, Any], version: int) -> dict[str, Any]:
    """Before version 4, each stage of a `fit` stored only the settings that it chose."""
    costs = plan["costs"]
    costs |= {"terms": costs.get("neighbours", 0.0), "fine_tuning": costs.get("going_on", 0.0)}
    plan["stated"] = whole_settings(plan["stated"], version)
    so_far: Settings = {}
    plan["terms"] = plan.get("neighbours")
    for stage in ("terms", "encoder"):
        if (chosen := plan.get(stage)) is not None:
            so_far = plan[stage] = so_far | {f"blend.{key}": value for key, value in chosen.items()}
            so_far |= {"blend.sequence": 1.0} if chosen and stage == "encoder" else {}
    for trial in plan["trials"]:
        trial["settings"] = so_far | trial["settings"]
    for stage, before in (("attributes", "best"), ("ranker", "chosen"), ("final_ranker", "chosen")):
        if plan.get(stage) is not None:
            plan[stage] = plan[before] | plan[stage]
    return {key: value for key, value in plan.items() if value is not None or key in ("minutes", "most_trials")}


def record(kind: str, content: dict[str, Any]) -> dict[str, Any]:
    """Returns a JSON document of the class of that name, as today's release would have written it."""
    version = content["format_version"]
    if kind in ("RunInfo", "Identity"):  # `publish` writes old settings under a new version
        content["settings"] = whole_settings(content["settings"])
    elif kind == "Manifest":
        settings = whole_settings(flatten({"data": content["data"]}))
        content |= {"data": nested(settings)["data"], "has_counts": version > 1}
    elif kind in ("Plan", "StageResult") and version < 4:
        return _plan(content, version)
    return content


def companions_folder(model: Location, run: Location) -> Location:
    """Returns where a model's ids, history and run.json are. Version 1 has no copies in the model's own folder."""
    return model if (model / "run.json").exists() else run


def model_id(stored: str | None, fingerprint: str) -> str:
    """A model of version 1 has no id, so that of its data stands in."""
    return stored or fingerprint[:16]


def id_covers_files(contents: Mapping[str, str]) -> bool:
    """Before version 3, a model listed no contents, and two with other raw ids could have one id."""
    return bool(contents)


def trained_at(stored: str | None, written_at: float) -> float:
    """Returns Unix seconds. Before version 4, the time at which the model's folder was written stands in."""
    return datetime.fromisoformat(stored).timestamp() if stored else written_at


def index_files(pieces: list[Location], folder: Location) -> list[Location]:
    """Version 3 lists no pieces, and has its index among rank 0's rows."""
    return pieces or [folder / "rows-0.arrow"]


def trial_of_tune(chosen: Settings, searched: Settings) -> Settings:
    """Before version 4, a trial's settings had its best epoch, but not the length of the schedule that led there."""
    length = max(int(searched.get(key) or 0) for key in ("train.epochs", "train.schedule_epochs"))
    return {"train.schedule_epochs": length or None} | chosen


def refuse_a_journal(search: Location) -> None:
    """Version 1 kept the trials of `tune` in Optuna's journal. New ones would be numbered like its refits."""
    if (search / "trials.log").exists() and not (search / "trials.json").exists():
        raise UserError(
            f"{search} holds a search of format version 1, which can't be continued. Its runs still work. "
            f"To search on from its result, use --config {search / 'best.yaml'} with another --out."
        )
