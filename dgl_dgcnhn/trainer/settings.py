"""The settings of a training."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from dgl_dgcnhn.common.settings import (
    LARGEST,
    Configuration,
    Count,
    Fraction,
    Listed,
    Proportion,
    Section,
    Seed,
    Settings,
    Size,
    in_short,
)
from dgl_dgcnhn.data.settings import TABLES, DataConfig

Norm = Literal["left", "symmetric", "right"]
Mixing = Literal["attention", "average", "learned"]
Loss = Literal["bpr", "softmax"]
Schedule = Literal["constant", "cosine", "trapezoid"]
Kernel = Literal["auto", "fused", "stock"]
Precision = Literal["float32", "bfloat16"]
NORMS: tuple[Norm, ...] = ("left", "symmetric", "right")


class ModelConfig(Section):
    layers: Annotated[int, Field(ge=0, le=1000)] = 8
    """0 is matrix factorization. Unless it is stated, [a log with large hubs](training.md#hubs) gets fewer.
    Up to 1000, though with the residual, scores overflow float32 at about 70"""
    dim: Count = 64
    """any width; a CPU computes 8, 16 or a multiple of 32 of the columns that it holds, and a GPU a multiple of 8"""
    norms: Annotated[tuple[Norm, ...], Listed, Field(min_length=1)] = ("left", "symmetric")
    """any subset of `left`, `symmetric` and `right`"""
    mixing: Mixing = "attention"
    """`attention`, `average`, or `learned`: `W1 leaky_relu(W2 (agg * (1 + h)))` with weights for each layer"""
    residual: bool = True
    """add a layer's input to its output"""
    holistic: bool = True
    """score with the mean of all layers, not the last"""
    left_bias: Annotated[float, Field(ge=-LARGEST, le=LARGEST)] = 0.0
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
    epochs: Count | None = None
    """an epoch draws as many positives as there are training pairs. Where a default is empty, the value is
    [chosen from the log and the depth](training.md#the-automatic-settings)"""
    steps_per_epoch: Count | None = None
    """the number of batches into which an epoch is cut"""
    batch_size: Count | None = None
    """the positives of a step, over all ranks. Stating it gives the defaults of [plain
    minibatches](training.md#a-stated-batch-size)"""
    positives: Count | None = None
    """the items of one user in a slot of the batch"""
    rivals: Count | None = None
    """the sampled negatives in a slot. Each is the hardest of `train.negatives` draws"""
    lr: Size | None = None
    """Adam's learning rate"""
    schedule: Schedule | None = None
    """`trapezoid` keeps the rate for a fifth of the steps, then lowers it evenly to zero; `cosine`; or `constant`"""
    schedule_epochs: Count | None = None
    """the length of the schedule, if training is to end before it does"""
    beta1: Proportion | None = None
    """Adam's first decay rate"""
    beta2: Proportion | None = None
    """Adam's second decay rate. Early gradients are far larger than later ones, and the usual 0.999 remembers them
    for a whole short run"""
    damping: Proportion | None = None
    """from 0 to below 1. [Speeds up](training.md#damping) models with layers"""
    l2: Size | None = None
    """the L2 penalty on the batch's layer-0 rows"""
    loss: Loss = "bpr"
    """`bpr`, or `softmax`: cross entropy on dot products, over a positive and a rival's negatives"""
    negatives: Count | None = None
    """the draws for each rival. `bpr` takes the highest-scoring one, and draws 1 by default; `softmax` takes all, and
    draws 32"""
    attention_gradient: bool = True
    """`false` holds the attention's weights constant in backward: a faster step, and memory that doesn't grow with
    depth, for up to 1% of recall. See [Training](training.md#holding-the-attention-constant)"""
    user_power: Annotated[float, Field(ge=0, le=1)] = 0.0
    """a user is drawn in proportion to this power of its degree, rounded to a whole number; 1 draws pairs alike"""
    strength: Fraction = 0.0
    """a user's items are drawn in proportion to this power of their strength"""
    seed: Seed = 0
    """the seed of the initial values and the draws"""
    eval_every: Count | None = None
    """epochs between validations"""
    patience: Annotated[int, Field(ge=0)] = 5
    """validations without a better score before stopping; 0 never stops"""
    checkpoint_every: Count = 50
    """epochs between checkpoints"""
    checkpoint_minutes: Annotated[float, Field(gt=0)] = 10.0
    """the longest time between checkpoints"""


class ValidationConfig(Section):
    k: Annotated[tuple[Count, ...], Listed, Field(min_length=1)] = (10, 20, 50)
    """list lengths for the test metrics"""
    monitor: Annotated[str, Field(pattern=r"^(recall|ndcg)@[1-9][0-9]{0,8}$")] = "recall@20"
    """`recall@K` or `ndcg@K`; picks the best epoch"""
    validation_users: Annotated[int, Field(ge=0)] = 32_768
    """past this many, validation during training ranks a fixed sample of users; 0 ranks all. The test ranks all"""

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
    gpu_tile: Annotated[Literal[256, 512, 1024, 2048], BeforeValidator(int)] = 512
    """the values that a program of a GPU's kernel works on. [`doctor --full`](doctor.md) times the `gpu_*` settings"""
    gpu_registers: Annotated[int, Field(ge=0, le=255)] = 64
    """the registers of a thread of those kernels, and more for larger tiles or rows; 0 leaves it to the compiler"""
    gpu_row_order: Literal["stored", "length"] = "stored"
    """in which a GPU sums the rows: `stored` keeps neighbours in its cache, and `length` evens out a program's work"""
    threads: Annotated[int, Field(ge=1, le=4096)] | None = None
    """for each rank; by default its share of the cores"""
    memory_limit_gib: Annotated[float, Field(gt=0, le=LARGEST)] | None = None
    """for each rank; replaces the measured free memory in the check before training"""
    timeout_minutes: Annotated[float, Field(ge=0.01, le=1e5)] = 5.0
    """how long a rank waits for one that is gone or stuck. Rank 0 may take longer over work that it does alone, such
    as partitioning, as long as its process answers"""
    tensorboard: bool = False
    """log to `RUN/tensorboard`; needs the `tensorboard` extra"""


class TrainerConfig(Configuration):
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    eval: ValidationConfig = ValidationConfig()
    runtime: RuntimeConfig = RuntimeConfig()

    @model_validator(mode="after")
    def _learned_weights_can_learn(self) -> Self:
        if self.model.mixing == "learned" and not self.train.attention_gradient:
            raise ValueError("model.mixing=learned learns through the attention. Use train.attention_gradient=true")
        return self

    @property
    def negatives(self) -> int:
        return self.train.negatives or (1 if self.train.loss == "bpr" else 32)


def without_runtime(settings: Settings) -> Settings:
    """Returns those that decide the result."""
    return {key: value for key, value in settings.items() if not key.startswith("runtime.")}


def deciding(settings: Settings) -> Settings:
    """Returns those that a continued job must repeat. A table may move, since the fingerprint covers it."""
    moved = {key: "a table" for key in TABLES if settings.get(key)}
    return {key: in_short(value) for key, value in without_runtime(settings).items()} | moved
