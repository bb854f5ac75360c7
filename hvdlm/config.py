"""Every setting of a run, with its type, default and meaning."""

import math
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from hvdlm.errors import UserError


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _listed(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _weights(value: Any) -> Any:
    return value if value == "auto" else _listed(value)


def _sources(value: Any) -> Any:
    return [{"path": entry} if isinstance(entry, str) else entry for entry in _listed(value)]


def _switch(value: Any) -> Any:
    """Text such as `true` or `off` as a bool. A Literal does not convert by itself."""
    with suppress(ValidationError):
        return TypeAdapter(bool).validate_python(value)
    return value


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


def _int_if_whole(value: float) -> int | float:
    return int(value) if value == int(value) else value


PathName = Annotated[str, Field(min_length=1)]


class Source(Section):
    path: PathName
    weight: float = Field(default=1, gt=0, le=1e6)


class DataConfig(Section):
    train: Annotated[list[Source], BeforeValidator(_sources)] = Field(
        default=[],
        description="An .h5 file or a list; an entry may be {path: ..., weight: 3}. None: the built-in corpus.",
    )
    dev: Annotated[list[PathName], BeforeValidator(_listed)] = Field(
        default=[], description="An .h5 file or a list, whose first picks the best checkpoint."
    )
    epoch_split: int = Field(
        default=1, ge=1, description="Sub-epochs an epoch; each ends with evaluation and a checkpoint."
    )


class RopeScaling(Section):
    """Llama 3's: wavelengths beyond `original_max_len / low_freq_factor` are stretched by `factor`."""

    factor: float = Field(ge=1)
    low_freq_factor: float = Field(gt=0)
    high_freq_factor: float = Field(gt=0)
    original_max_len: int = Field(ge=1)


class ModelConfig(Section):
    layers: int = Field(default=4, ge=1, description="Transformer blocks.")
    dim: int = Field(default=128, ge=2, description="Model width.")
    heads: int = Field(default=4, ge=1, description="Attention heads; must divide dim, unless head_dim is set.")
    kv_heads: int | None = Field(
        default=None, ge=1, description="Heads of keys and values, each shared by a group of queries. null: heads."
    )
    head_dim: int | None = Field(default=None, ge=1, description="The width of one head. null: dim / heads.")
    ffn_dim: int = Field(default=344, ge=1, description="Hidden width of the feed-forward layer.")
    dropout: float = Field(default=0.0, ge=0, lt=1, description="On the embedding and on each residual branch.")
    max_len: int = Field(default=512, ge=2, description="Context length; longer sentences go in windows.")
    norm: Literal["rms", "layer"] = Field(default="rms", description="RMSNorm or LayerNorm, before each branch.")
    norm_eps: float = Field(default=1e-6, gt=0, description="Added to the variance in every norm.")
    position: Literal["rotary", "sinusoidal"] = Field(default="rotary", description="Position encoding.")
    rope_theta: float = Field(default=10_000.0, gt=1, description="The base of the rotary positions' wavelengths.")
    rope_scaling: RopeScaling | None = Field(
        default=None, description="Llama 3's: {factor, low_freq_factor, high_freq_factor, original_max_len}."
    )
    activation: Literal["swiglu", "relu"] = Field(default="swiglu", description="swiglu has three matrices, relu two.")
    qk_norm: bool = Field(default=True, description="RMSNorm on each head's queries and keys.")
    bias: bool = Field(default=False, description="Biases in the feed-forward and output layers.")
    ffn_bias: bool = Field(default=False, description="Biases in the feed-forward layers alone.")
    attention_bias: Literal["none", "qkv", "all"] = Field(default="none", description="all: on its output too.")
    embed_dim: int | None = Field(default=None, ge=2, description="A narrower embedding, projected up to dim.")
    tie_embeddings: bool = Field(default=False, description="Use the embedding as the output layer.")
    pretrained: bool = Field(default=False, description="Set by hvdlm-import: the model has learnt from running text.")

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.dim // self.heads

    def shape_difference(self, other: "ModelConfig") -> str | None:
        """The first setting that keeps the two from sharing weights."""
        ours, theirs = self._shape(), other._shape()
        for name, value in ours.items():
            if value != theirs[name]:
                return f"model.{name} is {value}, against {theirs[name]}"
        return None

    def _shape(self) -> dict[str, Any]:
        stated = self.model_dump(exclude={"dropout", "max_len", "pretrained"})
        return {**stated, "kv_heads": self.key_heads, "head_dim": self.head_width}


class TrainConfig(Section):
    epochs: Annotated[float, AfterValidator(_int_if_whole), PlainSerializer(_int_if_whole)] = Field(
        default=1, gt=0, le=1e9, description="Passes over the corpus. 0.25 is the first quarter of one."
    )
    batch_tokens: int = Field(default=2048, ge=1, description="Tokens in one step, over ALL ranks.")
    micro_batch_tokens: Annotated[int, Field(ge=1)] | Literal["auto"] | None = Field(
        default=None, description="Cap for one forward pass; the rest is accumulated. auto: the largest that fits."
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = Field(
        default="auto",
        description="auto: bf16 on GPUs that have it and fp16 on older ones; on a CPU, bf16 where it is faster.",
    )
    compile: bool | None = Field(
        default=None, description="Compile the blocks. null: on GPUs, and on a CPU where that is faster."
    )
    cuda_graphs: bool = Field(default=False, description="Replay each forward and backward pass as one CUDA graph.")
    activation_checkpointing: bool = Field(default=False, description="Recompute activations to save memory.")
    stop_after_steps: int | None = Field(
        default=None, ge=1, description="Save and leave at this step of the run; the schedule is unchanged."
    )
    max_minutes: float | None = Field(
        default=None, gt=0, description="Save and leave in time. SLURM_JOB_END_TIME does the same; the earlier counts."
    )
    max_skipped_steps: int = Field(default=20, ge=1, description="Give up after so many non-finite steps in a row.")

    @property
    def pass_cap(self) -> int | None:
        return None if self.micro_batch_tokens == "auto" else self.micro_batch_tokens


class OptimConfig(Section):
    name: Literal["adamw", "muon", "sgd"] = Field(
        default="muon",
        description="muon leaves the embedding, output and vectors to AdamW. With init_from and no lr: adamw.",
    )
    lr: float | None = Field(
        default=None,
        gt=0,
        description="Peak rate. null: 0.01 (128 / max(dim, 64)) ^ 0.8 for muon, "
        "0.004 (128 / max(dim, 128)) for adamw, and 1 for sgd. With init_from, a tenth of that.",
    )
    weight_decay: float | None = Field(
        default=None,
        ge=0,
        description="On matrices only; decoupled, except for sgd with momentum. null: 0.1, and 0 for sgd.",
    )
    beta1: float = Field(default=0.9, ge=0, lt=1, description="AdamW's first decay rate.")
    beta2: float = Field(default=0.98, ge=0, lt=1, description="AdamW's second decay rate.")
    momentum: float | None = Field(
        default=None, ge=0, lt=1, description="Of muon and sgd. null: 0.9 for muon, 0 for sgd."
    )
    clip: float | None = Field(default=1.0, ge=0, description="Largest gradient norm; null or 0 for no clipping.")
    schedule: Literal["linear", "cosine", "constant", "newbob", "wsd"] = Field(
        default="linear", description="The decay after the warm-up. A wsd run can be lengthened."
    )
    warmup: float = Field(
        default=0.03, ge=0, lt=1, description="The share of the run, not the steps, over which the rate rises."
    )
    cooldown: float = Field(default=0.2, gt=0, lt=1, description="For wsd: share of the run over which the rate falls.")
    average: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The model is a moving average of the weights, over about this share of the steps so far.",
    )
    newbob_factor: float = Field(default=0.8, gt=0, le=1, description="Multiplies the rate after a plateau.")
    newbob_threshold: float = Field(
        default=0.005, ge=0, lt=1, description="A plateau is a smaller relative gain in dev perplexity than this."
    )


class SyncConfig(Section):
    backend: Literal["auto", "horovod", "torch"] = Field(
        default="auto", description="auto: Horovod under horovodrun and mpirun, else torch.distributed."
    )
    reduce_type: Literal["grad", "param"] = Field(
        default="grad", description="Sum gradients every step, or average parameters now and then."
    )
    shard_optimizer: Annotated[Literal["auto", True, False], BeforeValidator(_switch)] = Field(
        default="auto",
        description="For grad: each rank keeps and updates only its part of the optimizer. auto: where that pays.",
    )
    grad_bits: Annotated[Literal[32, 16, 8, 4, 2, 1], BeforeValidator(_whole)] = Field(
        default=32, description="For grad: what gradients travel in. 16 is bfloat16, and fewer have error feedback."
    )
    sync_step: int = Field(default=50, ge=1, description="Steps between averages, for param.")
    period_growth: float | None = Field(
        default=0.1,
        gt=0,
        description="The period is at most this share of the steps so far. null: always sync_step.",
    )
    outer_lr: float = Field(default=1.0, gt=0, description="Multiplies the averaged change.")
    outer_momentum: float = Field(default=0.5, ge=0, lt=1, description="Nesterov momentum on the averaged change.")
    outer_stretch: bool = Field(
        default=False, description="Lengthen the averaged change to the size of one rank's, which averaging shrinks."
    )
    compress_bits: int | None = Field(
        default=None, ge=1, le=8, description="Send changes in 1, 2, 4 or 8 bits, with error feedback; for param."
    )
    overlap_steps: int = Field(
        default=0, ge=0, description="For param: steps that are trained while an average travels; at most the period."
    )
    relay: bool = Field(
        default=True,
        description="In 8 bits or fewer, each rank sums a part for all. false: one rounding, N / 2 times the bytes.",
    )
    rank_weights: Annotated[list[Annotated[float, Field(gt=0)]] | Literal["auto"], BeforeValidator(_weights)] = Field(
        default=[], description="Each rank's relative share of a step, such as [3, 1]. None: equal. auto: by speed."
    )
    timeout_seconds: float = Field(
        default=1800, ge=1, le=1e6, description="How long to wait for an absent or frozen rank."
    )


class CheckpointConfig(Section):
    every_minutes: float | None = Field(default=10, gt=0, description="Between checkpoints. null: by sub-epoch only.")
    every_host: bool = Field(default=False, description="Each host keeps the checkpoints, in its own run_dir.")
    keep_last: int = Field(default=2, ge=1, description="Newest checkpoints kept.")
    keep_best: int = Field(default=1, ge=0, description="Checkpoints with the best dev perplexity kept.")


class LogConfig(Section):
    every_steps: int = Field(default=20, ge=1, description="Between step records in metrics.jsonl.")
    tensorboard: bool = Field(default=True, description="Write RUN/tensorboard, where TensorBoard is installed.")
    profile: bool = Field(default=False, description="Write a profiler trace of a few steps to RUN/trace.json.")


class Config(Section):
    run_dir: PathName = Field(default="runs/demo", description="Holds the logs and checkpoints; resumed if it exists.")
    seed: int = Field(default=0, ge=0, lt=2**32, description="Of the weights, the data order and dropout.")
    init_from: PathName | None = Field(default=None, description="A run or checkpoint to fine-tune.")
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    sync: SyncConfig = SyncConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()

    @model_validator(mode="after")
    def _settle_optimizer(self) -> "Config":
        """Fill in what depends on other settings, so that a stored config does not depend on today's defaults."""
        name, dim = self.optim.name, self.model.dim
        # Muon's is fitted to widths from 64 to 512; see docs/benchmarks.md.
        rates = {"muon": 0.01 * (128 / max(dim, 64)) ** 0.8, "adamw": 0.004 * 128 / max(dim, 128), "sgd": 1.0}
        caution = 0.1 if self.init_from else 1
        usual = {
            "lr": caution * rates[name],
            "weight_decay": 0.0 if name == "sgd" else 0.1,
            "momentum": 0.9 if name == "muon" else 0.0,
        }
        unset = {key: value for key, value in usual.items() if getattr(self.optim, key) is None}
        object.__setattr__(self, "optim", self.optim.model_copy(update=unset))
        return self

    @property
    def sub_epochs(self) -> int:
        """Of the whole run. The last may be cut short."""
        return math.ceil(Fraction(str(self.train.epochs)) * self.data.epoch_split)

    def check(self) -> None:
        """Refuse settings that are valid alone but not together."""
        model = self.model
        if model.layers > 10_000:
            raise UserError(f"model.layers={model.layers} is more than any memory holds; check it for a typo")
        if model.head_dim is None and model.dim % model.heads:
            raise UserError(f"model.heads={model.heads} does not divide model.dim={model.dim}; change one of them")
        if model.heads % model.key_heads:
            raise UserError(f"model.kv_heads={model.kv_heads} does not divide model.heads={model.heads}; change one")
        if model.position == "rotary" and model.head_width % 2:
            raise UserError("rotary positions need an even model.head_dim, or model.dim / model.heads; change one")
        if model.position == "sinusoidal" and (model.embed_dim or model.dim) % 2:
            raise UserError("sinusoidal positions need an even model.embed_dim or model.dim; change it")
        if model.rope_scaling and model.rope_scaling.high_freq_factor <= model.rope_scaling.low_freq_factor:
            raise UserError("model.rope_scaling needs a high_freq_factor above its low_freq_factor; raise it")
        if model.tie_embeddings and model.embed_dim not in (None, model.dim):
            raise UserError("model.tie_embeddings needs a full-width embedding; set model.embed_dim=null")
        if self.sync.compress_bits not in (None, 1, 2, 4, 8):
            raise UserError(f"sync.compress_bits={self.sync.compress_bits} is not one of 1, 2, 4, 8 and null")
        if self.sync.reduce_type == "grad" and self.sync.grad_bits < 16 and self.sync.shard_optimizer is True:
            raise UserError(
                f"sync.grad_bits={self.sync.grad_bits} gains little with a sharded optimizer, whose new weights travel "
                "in 32 bits; set sync.shard_optimizer=false, or sync.grad_bits=16"
            )
        if self.optim.average and self.sync.reduce_type == "param":
            raise UserError(
                "optim.average needs the same weights on all ranks after each step; set optim.average=null, or "
                "sync.reduce_type=grad (on a slow link, with sync.grad_bits=1)"
            )
        if self.train.cuda_graphs and self.sync.rank_weights == "auto":
            raise UserError(
                "a CUDA graph has one size, and sync.rank_weights=auto changes it; state the weights instead"
            )
        if self.optim.schedule == "newbob" and self.data.train and not self.data.dev:
            raise UserError("optim.schedule=newbob follows the dev perplexity; set data.dev")


def keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its pydantic field."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def flatten(config: Config) -> dict[str, Any]:
    """The settings by dotted key, as plain JSON values."""
    flat = {}
    for name, value in config.model_dump(mode="json").items():
        flat.update({f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value})
    return flat
