"""Typed, validated settings. docs/configuration.md describes each one."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from dgl_dgcnhn.errors import UserError, first_line

Settings = dict[str, Any]  # by dotted key, such as "train.lr"
Norm = Literal["left", "symmetric", "right"]
Mixing = Literal["attention", "average", "learned"]
Loss = Literal["bpr", "softmax"]
Kernel = Literal["auto", "fused", "stock"]
Precision = Literal["float32", "bfloat16"]

NORMS: tuple[Norm, ...] = ("left", "symmetric", "right")


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [word.strip(" '\"") for word in value.strip("[]").split(",") if word.strip()]
    return [value] if isinstance(value, int) else value


Listed = BeforeValidator(_as_list)
Count = Annotated[int, Field(ge=1, lt=2**31)]
Share = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataConfig(Section):
    validation: Share = 0.1
    test: Share = 0.1
    split: Literal["random", "time", "leave_last"] = "random"
    seed: Seed = 0
    format: Literal["auto", "table", "adjacency", "parquet", "jsonl"] = "auto"
    user_column: str | None = None
    item_column: str | None = None
    time_column: str | None = None
    rating_column: str | None = None
    columns: Annotated[tuple[str, ...], Listed] | None = None
    delimiter: str | None = None
    quoted: bool = True
    encoding: str = "utf-8"
    time_format: str | None = None
    min_rating: float | None = None
    k_core: Annotated[int, Field(ge=0)] = 0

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
    dim: Count = 64
    norms: Annotated[tuple[Norm, ...], Listed, Field(min_length=1)] = ("left", "symmetric")
    mixing: Mixing = "attention"
    residual: bool = True
    holistic: bool = True
    left_bias: float = 0.0

    @field_validator("norms", mode="before")
    @classmethod
    def _spell_out(cls, norms: Any) -> Any:
        norms = _as_list(norms)
        return ["symmetric" if n == "sym" else n for n in norms] if isinstance(norms, list | tuple) else norms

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
    batch_size: Count = 131_072
    lr: Annotated[float, Field(ge=0)] = 0.004
    schedule: Literal["constant", "cosine"] = "cosine"
    beta2: Share = 0.95
    damping: Share = 0.0
    l2: Annotated[float, Field(ge=0)] | None = None
    loss: Loss = "bpr"
    negatives: Count | None = None
    seed: Seed = 0
    eval_every: Count = 10
    patience: Annotated[int, Field(ge=0)] = 5
    checkpoint_every: Count = 50
    checkpoint_minutes: Annotated[float, Field(gt=0)] = 10.0


class EvalConfig(Section):
    k: Annotated[tuple[Count, ...], Listed, Field(min_length=1)] = (10, 20, 50)
    monitor: Annotated[str, Field(pattern=r"^(recall|ndcg)@[1-9][0-9]*$")] = "recall@20"

    @property
    def monitor_k(self) -> int:
        return int(self.monitor.partition("@")[2])


class RuntimeConfig(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernel: Kernel = "auto"
    parallel: Literal["ddp", "sharded"] = "ddp"
    precision: Precision = "float32"
    backend: Literal["auto", "nccl", "gloo"] = "auto"
    recompute: bool = False
    cuda_graph: bool = True
    threads: Count | None = None
    memory_limit_gib: Annotated[float, Field(gt=0)] | None = None
    tensorboard: bool = False


class Config(Section):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    runtime: RuntimeConfig = RuntimeConfig()

    @property
    def l2(self) -> float:
        """`train.l2`, or a value that keeps up with the gradients, which residual layers and more negatives amplify."""
        if self.train.l2 is not None:
            return self.train.l2
        with_one_negative = 0.03 * 3 ** ((self.model.layers - 8) / 2) if self.model.residual else 1e-4
        return with_one_negative * self.negatives**0.9

    @property
    def negatives(self) -> int:
        return self.train.negatives or (1 if self.train.loss == "bpr" else 32)

    def settings(self) -> Settings:
        return _flatten(self.model_dump(mode="json"))

    def resolved(self) -> "Config":
        """With the automatic values written out, so that a stored run doesn't depend on a release's defaults."""
        return make_config(self.settings() | {"train.l2": self.l2, "train.negatives": self.negatives})

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Settings:
    flat: Settings = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{key}.")
        elif not (value is None and not prefix and key in Config.model_fields):
            flat[f"{prefix}{key}"] = value
    return flat


def check_key(key: str) -> None:
    known = list(Config().settings())
    if key not in known:
        same_name = [other for other in known if other.partition(".")[2] == key.rpartition(".")[2]]
        nearest = same_name or difflib.get_close_matches(key, known, n=1, cutoff=0)
        raise UserError(f"There is no setting {key!r}. Did you mean {' or '.join(nearest)}?")


def make_config(settings: Settings) -> Config:
    tree: dict[str, Settings] = {}
    for key, value in settings.items():
        check_key(key)
        section, _, name = key.partition(".")
        tree.setdefault(section, {})[name] = value
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        fault = error.errors()[0]
        reason = fault["msg"].removeprefix("Value error, ")
        if len(fault["loc"]) < 2:
            raise UserError(f"{reason}.") from None
        key = ".".join(map(str, fault["loc"][:2]))
        raise UserError(f"{key} can't be {fault['input']!r}: {reason[0].lower()}{reason[1:]}.") from None


def parse_assignments(assignments: Iterable[str]) -> Settings:
    """Values stay text until validation, so that a column named `no` or `007` is not taken for something else."""
    settings: Settings = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"{assignment!r} has no value. Write KEY=VALUE, such as train.lr=0.01.")
        settings[key.strip()] = None if value == "null" else value
    return settings


def gather_settings(file: str | Path | None, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Only what the user stated: a YAML file's values, then `overrides`, nested or dotted."""
    tree: Any = {}
    if file is not None:
        try:
            tree = yaml.safe_load(Path(file).read_bytes()) or {}
        except OSError as error:
            raise UserError(f"Can't open the config {file}: {first_line(error)}. Check the path.") from None
        except yaml.YAMLError as error:
            raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())[:200]}. Correct it.") from None
        if not isinstance(tree, dict):
            raise UserError(f"{file} holds no settings. Write sections such as `train: {{lr: 0.01}}`.")
    settings = _flatten(tree) | _flatten(overrides or {})
    for key in settings:
        check_key(key)
    return settings
