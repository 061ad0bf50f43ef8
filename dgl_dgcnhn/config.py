"""Typed, validated settings. `make docs` copies the text below each into docs/configuration.md.

Those of a term of the blend are in its own file, under terms/.
"""

import difflib
import hashlib
import re
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializeAsAny,
    ValidationError,
    create_model,
    field_validator,
    model_validator,
)

from dgl_dgcnhn.errors import UserError

Settings = dict[str, Any]  # by dotted key, such as "train.lr"
Norm = Literal["left", "symmetric", "right"]
Mixing = Literal["attention", "average", "learned"]
Loss = Literal["bpr", "softmax"]
Kernel = Literal["auto", "fused", "stock"]
Precision = Literal["float32", "bfloat16"]

IN_MEMORY = "<a table in memory>"  # what the settings store for a DataFrame
TABLES = ("data.item_features", "data.user_features")  # the settings that name one
NORMS: tuple[Norm, ...] = ("left", "symmetric", "right")


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [word.strip(" '\"") for word in value.strip("[]").split(",") if word.strip()]
    return [value] if isinstance(value, int) else value


def _as_mapping(value: Any) -> Any:
    if not isinstance(value, str):
        return {str(name): weight for name, weight in value.items()} if isinstance(value, Mapping) else value
    entries = [re.fullmatch(r"(.+?)\s*[:=]\s*([^:=]+)", entry) for entry in _as_list(value.strip("{}"))]
    if not all(entries):
        raise ValueError("write each type with its weight, as in view:1,cart:3,purchase:5")
    return {entry[1].strip("'\""): entry[2] for entry in entries if entry}


_LARGEST = 1e38  # float32 ends a little above it
Listed = BeforeValidator(_as_list)
Count = Annotated[int, Field(ge=1, lt=2**31)]
Share = Annotated[float, Field(ge=0, lt=1)]
Weight = Annotated[float, Field(ge=0, le=1e9)]
SignedWeight = Annotated[float, Field(ge=-1e9, le=1e9)]
Penalty = Annotated[float, Field(gt=0, le=1e9)]
HalfLife = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[float, Field(ge=0, le=_LARGEST)]
Power = Annotated[float, Field(ge=-2, le=2)]
TableName = Annotated[str, BeforeValidator(lambda x: str(x) if isinstance(x, Path) else x)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataConfig(Section):
    validation: Share = 0.1
    """share held out of train; with 0, the last epoch is kept"""
    test: Share = 0.1
    """share held out for test"""
    split: Literal["random", "time", "leave_last"] = "random"
    """`random`, `time` or `leave_last`"""
    seed: Seed = 0
    """of the random split"""
    format: Literal["auto", "table", "adjacency", "parquet", "jsonl"] = "auto"
    """`table`, `adjacency`, `parquet` or `jsonl`; `auto` recognizes it"""
    user_column: str | None = None
    """the user column's name, if it is not a usual one"""
    item_column: str | None = None
    """likewise for the item"""
    time_column: str | None = None
    """likewise for the time. As for the roles below, `none` reads no such column"""
    step_column: str | None = None
    """likewise for a number that puts [events of one time](data.md#equal-times) in order"""
    history_column: str | None = None
    """likewise for a list of the user's [earlier items](data.md#nested-and-listed-ids)"""
    event_column: str | None = None
    """likewise for the [event type](data.md#event-types-and-flags)"""
    flag_columns: Annotated[tuple[str, ...], Listed] | None = None
    """the [0/1 columns](data.md#event-types-and-flags) that say whether a row is a like; `[]` reads none"""
    rating_column: str | None = None
    """likewise for the rating"""
    quantity_column: str | None = None
    """likewise for the quantity, which is below 0 for [a return](data.md#dislikes-and-returns)"""
    basket_column: str | None = None
    """likewise for the order or invoice, which makes [baskets](shop.md#bought-together)"""
    weight_column: str | None = None
    """a column of [strengths](signals.md#strength), such as play counts or quantities"""
    event_weights: Annotated[dict[str, SignedWeight], BeforeValidator(_as_mapping), Field(min_length=1)] | None = None
    """the weight of each event type, as in `view:1,cart:3,purchase:5`, which multiplies that strength. One below 0 is
    a dislike, and other types are dropped"""
    item_features: TableName | None = None
    """a table of [the items' categories, tags, text and numbers](signals.md#item-features); or a DataFrame"""
    item_id_column: str | None = None
    """that table's column of ids, or `index`; by default the one that has the log's items"""
    user_features: TableName | None = None
    """a table of [the users' attributes](signals.md#users-attributes), such as age or country; or a DataFrame"""
    user_id_column: str | None = None
    """likewise, that table's column of ids"""
    allow_unknown: bool = False
    """take those tables, or the log of `evaluate`, although [their ids mostly fail to
    join](data.md#ids-across-files)"""
    literal_ids: bool = False
    """take ids as they stand, although they look like lists or all have quote marks around them"""
    decimal: Literal[".", ","] | None = None
    """the decimal mark, for a column in which no number shows what `1,201` means"""
    columns: Annotated[tuple[str, ...], Listed] | None = None
    """names for the columns of a file without a header"""
    delimiter: str | None = None
    """characters, `tab` or `space`; recognized by default"""
    quoted: bool = True
    """whether `"` encloses CSV values"""
    escape: Literal["auto", "double", "backslash"] = "auto"
    """how a quote mark is written inside a quoted value: `double` or `backslash`. Stating it turns off the check for
    stray quote marks"""
    encoding: str = "utf-8"
    """a Python codec name"""
    time_format: str | None = None
    """as for `strptime`; recognized by default"""
    ties: Literal["auto", "file", "reversed", "none"] = "auto"
    """the order of a user's [events of one time](data.md#equal-times): `file`, `reversed` or `none`"""
    min_rating: float | None = None
    """a lower rating is a dislike; by default, one below the middle of its scale"""
    negative_feedback: bool = True
    """`false` knows no [dislikes or returns](data.md#dislikes-and-returns): each row is a like, but for those under
    `data.min_rating` or with a weight below 0, which are only dropped"""
    k_core: Annotated[int, Field(ge=0)] = 0
    """drop users and items until each has this many interactions"""
    forgotten: Annotated[tuple[str, ...], Listed] = ()
    """digests of the users whose rows are dropped; [`forget`](shop.md#forgetting-a-user) adds to them"""
    # No settings of their own: `Config` fills them in from the blend.
    repeats: bool = Field(default=False, exclude=True)
    wants_times: bool = Field(default=False, exclude=True)
    wants_order: bool = Field(default=False, exclude=True)
    # Nor this: what an earlier log showed of its ratings and dates, which a short one may not.
    conventions: dict[str, Any] = Field(default_factory=dict, exclude=True)
    is_later: bool = Field(default=False, exclude=True)  # than the log of a run, which has settled how to read it

    @property
    def uses_times(self) -> bool:
        return self.split != "random" or self.wants_times

    @property
    def has_weights(self) -> bool:
        return self.weight_column is not None or self.event_weights is not None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError("use a Python codec name, such as utf-8, utf-16 or cp1252") from None
        return name


class ModelConfig(Section):
    layers: Annotated[int, Field(ge=0, le=1000)] = 8
    """0 is matrix factorization. Up to 1000, though with the residual, scores overflow float32 at about 70"""
    dim: Count = 64
    """any width; a CPU computes 8, 16 or a multiple of 32 of the columns that it holds"""
    norms: Annotated[tuple[Norm, ...], Listed, Field(min_length=1)] = ("left", "symmetric")
    """any subset of `left`, `symmetric` and `right`"""
    mixing: Mixing = "attention"
    """`attention`, `average`, or `learned`: `W1 leaky_relu(W2 (agg * (1 + h)))` with weights for each layer"""
    residual: bool = True
    """add a layer's input to its output"""
    holistic: bool = True
    """score with the mean of all layers, not the last"""
    left_bias: Annotated[float, Field(ge=-_LARGEST, le=_LARGEST)] = 0.0
    """added to left normalization's attention score; more gives more diverse lists"""

    @property
    def is_hybrid(self) -> bool:
        """Whether a layer is the paper's, for which there is a kernel of its own."""
        return self.norms == ("left", "symmetric") and self.mixing == "attention"

    @field_validator("norms")
    @classmethod
    def _in_fixed_order(cls, norms: tuple[Norm, ...]) -> tuple[Norm, ...]:
        return tuple(norm for norm in NORMS if norm in norms)

    @model_validator(mode="after")
    def _bias_has_an_effect(self) -> Self:
        if self.left_bias and (self.mixing == "average" or "left" not in self.norms or len(self.norms) == 1):
            raise ValueError("model.left_bias needs attention between left and another normalization; set it to 0")
        return self


class TrainConfig(Section):
    epochs: Count = 200
    """an epoch draws as many slots as there are training pairs"""
    batch_size: Count = 131_072
    """over all ranks. Every step propagates the whole graph, so large batches are nearly free"""
    lr: Size = 0.004
    """Adam's rate"""
    schedule: Literal["constant", "cosine"] = "cosine"
    """`cosine` decays it to zero; or `constant`"""
    schedule_epochs: Count | None = None
    """the length of the cosine, if training is to end before it does"""
    beta2: Share = 0.95
    """Adam's second decay rate. Early gradients are far larger than later ones, and the usual 0.999 remembers them
    for a whole short run"""
    damping: Share = 0.0
    """from 0 to below 1. Speeds up deep residual models: see [Training](training.md#fewer-steps-for-deep-models)"""
    l2: Size | None = None
    """on the batch's layer-0 rows; by default it follows the depth and the negatives"""
    loss: Loss = "bpr"
    """`bpr`, or `softmax`: cross entropy on dot products, over a slot's positive and negatives"""
    negatives: Count | None = None
    """drawn for each slot. `bpr` takes the highest-scoring one, and draws 1 by default; `softmax` takes all, and
    draws 32"""
    attention_gradient: bool = True
    """`false` holds the attention's weights constant in backward: a faster step, and memory that doesn't grow with
    depth, for up to 1% of recall. See [Training](training.md#holding-the-attention-constant)"""
    user_power: Annotated[float, Field(ge=0, le=1)] = 0.0
    """a user is drawn in proportion to this power of its degree, rounded to a whole number; 1 draws pairs alike"""
    strength: Fraction = 0.0
    """a user's items are drawn in proportion to this power of their strength"""
    seed: Seed = 0
    """of the initial values and the draws"""
    eval_every: Count = 10
    """epochs between validations"""
    patience: Annotated[int, Field(ge=0)] = 5
    """validations without a better score before stopping; 0 never stops"""
    checkpoint_every: Count = 50
    """epochs between checkpoints"""
    checkpoint_minutes: Annotated[float, Field(gt=0)] = 10.0
    """the longest time between checkpoints"""


class BlendConfig(Section):
    """The settings that all terms share. Each term adds its own in a subclass, and a config's blend has them all."""

    cold: Literal["popular", "recent"] = "popular"
    """what a user without training interactions gets: the items with the most of them, or by the recent count"""
    history_half_life: HalfLife | None = None
    """the half-life of a user's items in the neighbour and profile scores; by default they don't fade"""
    history_recency: Fraction = 1.0
    """in those scores, an item counts by this power of the number of the user's events since it last had it"""
    strength: Fraction = 0.0
    """in those scores, a user's items count by this power of their strength"""
    repeats: bool = False
    """a list may hold items that its user has, and [a repeated event](signals.md#repeats) is split and scored"""
    new_only: Annotated[dict[str, SignedWeight], BeforeValidator(_as_mapping)] | None = None
    """with repeats, other weights for the lists of `--new-only`, as in `neighbours:2,trend:0.5`"""

    @model_validator(mode="after")
    def _scores_something(self) -> Self:
        if not any(term.is_on(self) for term in _terms()):
            raise ValueError("Every weight of the blend is 0. Set blend.embeddings or blend.neighbours")
        weights = [name for term in _terms() for name in term.weights]
        if unknown := [name for name in self.new_only or () if name not in weights]:
            raise ValueError(f"blend.new_only has no weight {unknown[0]!r}. Name some of {', '.join(weights)}")
        return self

    def widest(self) -> Self:
        """Returns it with every term on that some list needs."""
        return self.model_copy(update={name: x for name, x in (self.new_only or {}).items() if not getattr(self, name)})

    def needing_times(self) -> list[str]:
        """Returns the settings that are on, and need a log with times."""
        names = [*(name for term in _terms() for name in term.needs_times), "history_half_life"]
        return [name for name in names if getattr(self.widest(), name)] + ["cold=recent"] * (self.cold == "recent")

    def needing_order(self) -> list[str]:
        """Returns the settings that are on, and read each user's events in turn."""
        names = [name for term in _terms() for name in term.needs_order if getattr(self.widest(), name)]
        return names + ["history_recency"] * (self.history_recency < 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return make_blend, (dict(self),)  # its class is made anew in each process


def _terms() -> Any:
    """Returns the registered terms. They build on this module, so it finds them only when a config is made."""
    return import_module("dgl_dgcnhn.terms").TERMS


@cache
def blend_of_all_terms() -> type[BlendConfig]:
    return create_model("Blend", __base__=tuple(term.Settings for term in reversed(_terms())))


def make_blend(settings: Settings) -> Any:
    """Returns a blend from its settings without their prefix."""
    return blend_of_all_terms().model_validate(settings)


class EvalConfig(Section):
    k: Annotated[tuple[Count, ...], Listed, Field(min_length=1)] = (10, 20, 50)
    """list lengths for the test metrics"""
    monitor: Annotated[str, Field(pattern=r"^(recall|ndcg)@[1-9][0-9]{0,8}$")] = "recall@20"
    """`recall@K` or `ndcg@K`; picks the best epoch"""
    validation_users: Annotated[int, Field(ge=0)] = 32_768
    """past this many, validation during training ranks a fixed sample of users; 0 ranks all. The test ranks all"""
    index_items: Annotated[int, Field(ge=0)] = 150_000
    """from this many items on, a model has [an approximate index](serving.md#big-catalogues); 0 never"""
    by_index: bool = False
    """on a CPU, rank through that index in validation, the test and `evaluate`. That is quicker for very many users,
    but the metrics are approximate, and each rank holds all items' vectors"""

    @property
    def monitor_k(self) -> int:
        return int(self.monitor.partition("@")[2])

    @property
    def all_k(self) -> tuple[int, ...]:
        return *self.k, self.monitor_k


class RuntimeConfig(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`cpu` or `cuda`; `auto` takes a GPU if there is one, and fails if that one [can't be used](doctor.md)"""
    kernel: Kernel = "auto"
    """`fused`, which `auto` always picks, or `stock`, which needs no Triton on a GPU"""
    parallel: Literal["auto", "ddp", "sharded"] = "auto"
    """`ddp` or `sharded`, across the parts. `auto` is `ddp` on given parts, and on raw data what
    [the cost model](scaling.md) prefers"""
    column_ranks: Count | Literal["auto"] = "auto"
    """the ranks that share out the columns of each part, so that ranks = parts x this. `auto` follows from given
    parts; on raw data it is 1 if `runtime.parallel` names a mode, and else what the cost model prefers"""
    precision: Precision = "float32"
    """`bfloat16` halves what crosses an edge and a halo. Parameters, sums and the batch's item rows stay float32.
    Rank counts then agree up to bfloat16 rounding. `stock` only rounds its messages, and gains no speed"""
    backend: Literal["auto", "nccl", "gloo"] = "auto"
    """`nccl` or `gloo`; `auto` takes NCCL when each rank has its own GPU"""
    recompute: bool = False
    """recompute activations in backward; their memory then grows with the square root of the depth"""
    cuda_graph: bool = True
    """on a single GPU, replay the step as a CUDA graph"""
    threads: Annotated[int, Field(ge=1, le=4096)] | None = None
    """for each rank; by default its share of the cores"""
    memory_limit_gib: Annotated[float, Field(gt=0, le=_LARGEST)] | None = None
    """for each rank; replaces the measured free memory in the check before training"""
    timeout_minutes: Annotated[float, Field(ge=0.01, le=1e5)] = 5.0
    """how long a rank waits for one that is gone or stuck. Rank 0 may take longer over work that it does alone, such
    as partitioning, as long as its process answers"""
    tensorboard: bool = False
    """log to `RUN/tensorboard`; needs the `tensorboard` extra"""


_SEAL = re.compile(r"^(tree_sizes|digest)=.*$", re.MULTILINE)


def sealed(trees: str) -> str:
    """Returns LightGBM's text with a digest in place of its table of offsets. Its parser may crash on damaged text."""
    digest = hashlib.sha256(" ".join(_SEAL.sub("", trees).split()).encode()).hexdigest()[:16]
    return _SEAL.sub(f"digest={digest}", trees)


class RankerConfig(Section):
    candidates: Annotated[int, Field(ge=0, le=1000)] = 100
    """how many of the blend's best items [the ranker](ranker.md) puts into a new order; 0 turns it off"""
    trees: str | None = None
    """in LightGBM's text format. `fit` learns them, and keeps them if they win"""

    @field_validator("trees")
    @classmethod
    def _as_fit_wrote_them(cls, trees: str | None) -> str | None:
        if trees is not None and (not _SEAL.search(trees) or sealed(trees).split() != trees.split()):
            raise ValueError("they are not as `fit` wrote them. Copy them whole from its config.yaml, or drop them")
        return trees

    @property
    def inputs(self) -> list[str]:
        """The names of what the trees read; none if the ranker is off."""
        names = re.search(r"^feature_names=(.*)$", self.trees or "", re.MULTILINE)
        return names[1].split() if names and self.candidates else []

    @property
    def is_timed(self) -> bool:
        return "history_age" in self.inputs


class _Dumper(yaml.SafeDumper):
    """It writes a text of several lines as they stand."""


_Dumper.add_representer(
    str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)
)


def in_short(value: Any) -> Any:
    """Returns a setting's value as a message or a table shows it."""
    seal = isinstance(value, str) and _SEAL.search(value)
    return f"trees of {seal[0]}" if seal else value


class Config(Section):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    blend: Annotated[SerializeAsAny[BlendConfig], BeforeValidator(make_blend)] = Field(
        default_factory=lambda: make_blend({})
    )
    eval: EvalConfig = EvalConfig()
    runtime: RuntimeConfig = RuntimeConfig()
    ranker: RankerConfig = RankerConfig()  # last, since its trees are long

    @model_validator(mode="after")
    def _learned_weights_can_learn(self) -> Self:
        if self.model.mixing == "learned" and not self.train.attention_gradient:
            raise ValueError("model.mixing=learned learns through the attention. Use train.attention_gradient=true")
        return self

    @model_validator(mode="after")
    def _terms_have_their_tables(self) -> Self:
        if dict(self.blend)["attributes"] and self.data.user_features is None:
            raise ValueError("blend.attributes weighs the users' attributes. Name their table with data.user_features")
        if dict(self.blend)["profile"] and self.data.item_features is None:
            raise ValueError("blend.profile compares the items' features. Name their table with data.item_features")
        return self

    @property
    def l2(self) -> float:
        """`train.l2`, or a value that keeps up with the gradients, which residual layers and more negatives amplify."""
        if self.train.l2 is not None:
            return self.train.l2
        with_one_negative = 0.03 * 3 ** ((self.model.layers - 8) / 2) if self.model.residual else 1e-4
        return min(with_one_negative * self.negatives**0.9, _LARGEST)

    @property
    def negatives(self) -> int:
        return self.train.negatives or (1 if self.train.loss == "bpr" else 32)

    def settings(self) -> Settings:
        return flatten(self.model_dump(mode="json"))

    def resolved(self) -> "Config":
        """With the automatic values written out, so that a stored run doesn't depend on a release's defaults."""
        return make_config(self.settings() | {"train.l2": self.l2, "train.negatives": self.negatives})

    def to_yaml(self) -> str:
        return yaml.dump(self.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and not prefix and "." not in str(key):
            flat |= flatten(value, f"{prefix}{key}.")
        elif not (value is None and not prefix and key in Config.model_fields):
            flat[f"{prefix}{key}"] = value
    return flat


_RETIRED = ("data.join_float_ids",)  # which stored runs, parts and their config.yaml name


def current(settings: Settings) -> Settings:
    """Returns the settings without those that earlier releases stored, and that no longer decide anything."""
    return {key: value for key, value in settings.items() if key not in _RETIRED}


def as_stored(settings: Settings) -> Settings:
    """Returns a stored run's settings, with those off that its release didn't have and that are now on by default."""
    off = {"data.negative_feedback": False, "data.ties": "file", "data.flag_columns": []}
    return off | dict.fromkeys(("data.step_column", "data.history_column"), "none") | settings


@cache
def _keys() -> list[str]:
    return list(Config().settings())


def check_key(key: str) -> None:
    if key not in _keys():
        same_name = [other for other in _keys() if other.partition(".")[2] == key.rpartition(".")[2]]
        nearest = same_name or difflib.get_close_matches(key, _keys(), n=1, cutoff=0)
        raise UserError(f"There is no setting {key!r}. Did you mean {' or '.join(nearest)}?")


def make_config(settings: Settings) -> Config:
    tree: dict[str, Settings] = {}
    for key, value in current(settings).items():
        check_key(key)
        section, _, name = key.partition(".")
        tree.setdefault(section, {})[name] = value
    if settings.get("data.user_features") is not None:
        tree.setdefault("blend", {}).setdefault("attributes", 1.0)
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ").replace(f"1{'0' * 38}", "1e38")
        if len(fault["loc"]) < 2:
            raise UserError(f"{reason}.") from None
        key = ".".join(map(str, fault["loc"][:2]))
        value = "these" if key == "ranker.trees" else repr(fault["input"])
        raise UserError(f"{key} can't be {value}: {reason[0].lower()}{reason[1:]}.") from None
    blend = config.blend
    asked = {"repeats": blend.repeats, "wants_order": bool(blend.needing_order()) or config.ranker.is_timed}
    asked["wants_times"] = blend.repeats or asked["wants_order"] or bool(blend.needing_times())
    return config.model_copy(update={"data": config.data.model_copy(update=asked)})
