"""The settings of a model: those of its training, its blend and its ranker."""

import hashlib
import re
from typing import Annotated, Self

from pydantic import Field, PlainSerializer, PlainValidator, field_validator, model_validator

from dgl_dgcnhn.common.settings import Section, Settings
from dgl_dgcnhn.recommender.terms.blend import TERMS, Blend
from dgl_dgcnhn.trainer.settings import TrainerConfig, ValidationConfig

_SEAL = re.compile(r"^(tree_sizes|digest)=.*$", re.MULTILINE)


def sealed(trees: str) -> str:
    """Returns LightGBM's text with a digest in place of its table of offsets. Its parser may crash on damaged text."""
    digest = hashlib.sha256(" ".join(_SEAL.sub("", trees).split()).encode()).hexdigest()[:16]
    return _SEAL.sub(f"digest={digest}", trees)


class RankerConfig(Section):
    candidates: Annotated[int, Field(ge=0, le=1000)] = 100
    """how many of the blend's best items [the ranker](fit.md#the-ranker) puts into a new order; 0 turns it off"""
    trees: str | None = None
    """their file, such as the `ranker.trees.txt` of a run. `fit` learns them, and keeps them if they win"""

    @field_validator("trees")
    @classmethod
    def _as_fit_wrote_them(cls, trees: str | None) -> str | None:
        if trees is not None and (not _SEAL.search(trees) or sealed(trees).split() != trees.split()):
            raise ValueError("they are not as `fit` wrote them. Copy its ranker.trees.txt whole, or drop them")
        return trees

    @property
    def inputs(self) -> list[str]:
        """The names of what the trees read; none if the ranker is off."""
        names = re.search(r"^feature_names=(.*)$", self.trees or "", re.MULTILINE)
        return names[1].split() if names and self.candidates else []

    @property
    def is_timed(self) -> bool:
        return "history_age" in self.inputs


class EvalConfig(ValidationConfig):
    index_items: Annotated[int, Field(ge=0)] = 150_000
    """from this many items on, a model has [an approximate index](serving.md#big-catalogues); 0 never"""
    by_index: bool = False
    """on a CPU, rank through that index in validation, the test and `evaluate`. That is quicker for very many users,
    but the metrics are approximate, and each rank holds all items' vectors"""


class Config(TrainerConfig):
    eval: EvalConfig = EvalConfig()
    blend: Annotated[Blend, PlainValidator(Blend.of), PlainSerializer(Blend.settings)] = Field(
        default_factory=lambda: Blend.of({})
    )
    ranker: RankerConfig = RankerConfig()

    @model_validator(mode="after")
    def _terms_have_their_tables(self) -> Self:
        for table in ("item_features", "user_features"):
            if (names := self.blend.needing(table)) and getattr(self.data, table) is None:
                raise ValueError(f"blend.{names[0]} needs a table of the {table[:4]}s. Name it with data.{table}")
        return self

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """The data settings also learn what the blend needs of a log."""
        with_their_tables = [term for term in TERMS if term.is_on_with_its_table and settings.get(f"data.{term.needs}")]
        defaults = {term.weights[0]: 1.0 for term in with_their_tables}
        if settings.get("data.target_event") not in (None, "none"):
            defaults |= {name: weight for term in TERMS for name, weight in term.with_a_target.items()}
        config = super().of(in_blend(defaults) | settings)
        repeats = config.blend.repeats
        wants_order = bool(config.blend.needing("order")) or config.ranker.is_timed
        wants_times = repeats or wants_order or bool(config.blend.needing("times"))
        data = config.data.model_copy(
            update={"repeats": repeats, "wants_order": wants_order, "wants_times": wants_times}
        )
        return config.model_copy(update={"data": data})

    def without_ranker(self) -> Self:
        return self.model_copy(update={"ranker": RankerConfig()})


make_config = Config.of


def in_blend(settings: Settings) -> Settings:
    return {f"blend.{key}": value for key, value in settings.items()}
