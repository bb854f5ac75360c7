"""Every setting of a run, with its type, default, meaning and scope."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from fractions import Fraction
from functools import partial
from pathlib import Path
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
)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _listed(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _weights(value: Any) -> Any:
    return value if value == "auto" else _listed(value)


def _corpora(value: Any) -> Any:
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
HubName = Annotated[str, Field(pattern=r"^\w[\w.-]*(/[\w.-]+)?$")]
DtypeName = Literal["fp32", "bf16", "fp16"]


class KeyScope(Enum):
    """What a later start of the same run does with a key."""

    #: It says which run this is, so it may never change.
    FIXED = "fixed"
    #: It shapes the result. It is inherited, and may change as long as the run has steps left.
    RECIPE = "recipe"
    #: It says how the work is done. It is inherited, and may always change.
    INHERITED = "inherited"
    #: It holds for one start only.
    ONE_START = "one start"


def _key(
    scope: KeyScope, default: Any, description: str, per_host: bool = False, chosen: bool = False, **limits: Any
) -> Any:
    """A key that is `per_host` may differ between the ranks of a job.

    One that is `chosen` gets its value from `sizing` if it is left out or null, and its default is only a placeholder.
    """
    declared: dict[str, Any] = {"scope": scope.value, "per_host": per_host, "chosen": chosen}
    return Field(default=default, description=description, json_schema_extra=declared, **limits)


fixed, recipe, inherited, one_start = (partial(_key, scope) for scope in KeyScope)


class WeightedCorpus(Section):
    path: PathName
    weight: float = Field(default=1, gt=0, le=1e6)


class DataConfig(Section):
    train: Annotated[list[WeightedCorpus], BeforeValidator(_corpora)] = inherited(
        [],
        "An .h5 file, or a list of them. An entry may be {path: ..., weight: 3}. Without it, a run trains on the "
        "built-in corpus.",
        per_host=True,
    )
    dev: Annotated[list[PathName], BeforeValidator(_listed)] = inherited(
        [], "An .h5 file of held-out text, or a list of them. The first picks the best checkpoint.", per_host=True
    )
    epoch_split: int = fixed(
        1, "Sub-epochs per epoch. Each ends with an evaluation and a checkpoint.", chosen=True, ge=1
    )
    context: int = fixed(
        0, "Train on consecutive sentences of a document, up to this many tokens at a time. 256 is usual.", ge=0
    )


class RopeScaling(Section):
    """Llama 3's: wavelengths beyond `original_max_len / low_freq_factor` are stretched by `factor`."""

    factor: float = Field(ge=1)
    low_freq_factor: float = Field(gt=0)
    high_freq_factor: float = Field(gt=0)
    original_max_len: int = Field(ge=1)


class ModelConfig(Section):
    family: Literal["llama", "plus"] = fixed(
        "llama", "plus adds a table of bigrams and trigrams, and learns much faster. transformers cannot load it."
    )
    layers: int = fixed(4, "The number of transformer blocks.", chosen=True, ge=1)
    dim: int = fixed(128, "The width of the model.", chosen=True, ge=2)
    heads: int = fixed(
        4, "The number of attention heads. It must divide dim, unless head_dim is set.", chosen=True, ge=1
    )
    kv_heads: int | None = fixed(None, "Heads of keys and values, for grouped queries. null means heads.", ge=1)
    head_dim: int | None = fixed(None, "The width of one head. null means dim / heads.", ge=1)
    ffn_dim: int = fixed(344, "The hidden width of the feed-forward layer.", chosen=True, ge=1)
    dropout: float = fixed(0.0, "Dropout on the embedding and on each residual branch.", ge=0, lt=1)
    max_len: int = fixed(
        512, "The longest sequence, raised to data.context. Longer sentences are read in windows.", ge=2
    )
    norm: Literal["rms", "layer"] = fixed("rms", "RMSNorm or LayerNorm, before each branch.")
    norm_eps: float = fixed(1e-6, "This is added to the variance in every norm.", gt=0)
    position: Literal["rotary", "sinusoidal"] = fixed("rotary", "The position encoding.")
    rope_theta: float = fixed(10_000.0, "The base of the rotary positions' wavelengths.", gt=1)
    rope_scaling: RopeScaling | None = fixed(
        None, "Llama 3's scaling, as {factor, low_freq_factor, high_freq_factor, original_max_len}."
    )
    activation: Literal["swiglu", "relu"] = fixed("swiglu", "The feed-forward layer's activation.")
    qk_norm: bool = fixed(True, "Apply RMSNorm to each head's queries and keys.")
    bias: bool = fixed(False, "Add biases to the feed-forward and output layers.")
    ffn_bias: bool = fixed(False, "Add biases to the feed-forward layers alone.")
    attention_bias: Literal["none", "qkv", "all"] = fixed("none", "Biases in attention. all includes its output.")
    embed_dim: int | None = fixed(None, "The width of a narrower embedding, which is projected up to dim.", ge=2)
    tie_embeddings: bool = fixed(False, "Use the embedding as the output layer.")
    pretrained: bool = fixed(False, "hvdlm-import sets this for a model that has learnt from running text.")
    context: int = fixed(0, "hvdlm sets this to the data.context of the latest run that had one.", ge=0)
    source: HubName | None = fixed(None, "hvdlm-import sets this to the model's name on the hub, if it has one.")
    source_dtype: DtypeName = fixed("fp32", "hvdlm-import sets this to the type of the weights. Exports have it too.")
    block: str | None = fixed(None, "hvdlm.fit sets this to the name of your own block. It is never imported.")

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.dim // self.heads

    @property
    def known_context(self) -> int:
        """The most tokens of running text that it has learnt to read."""
        return min(self.context or self.max_len * self.pretrained, self.max_len)

    def shape_difference(self, other: "ModelConfig") -> str | None:
        """The first setting that keeps the two from sharing weights."""
        ours, theirs = self._shape(), other._shape()
        for name, value in ours.items():
            if value != theirs[name]:
                return f"model.{name} is {value}, against {theirs[name]}"
        return None

    def _shape(self) -> dict[str, Any]:
        stated = self.model_dump(exclude={"dropout", "max_len", "pretrained", "context", "source", "source_dtype"})
        return {**stated, "kv_heads": self.key_heads, "head_dim": self.head_width}


class LoraConfig(Section):
    rank: int = fixed(0, "With init_from, train adapters of this rank and freeze the rest. 16 is usual.", ge=0, le=4096)
    alpha: float = fixed(32, "An adapter's output is multiplied by alpha / rank.", gt=0)
    base_dtype: DtypeName = fixed("fp32", "The type of the frozen weights. If left out, it is that of init_from.")
    base_name: HubName | None = fixed(None, "The frozen model's name on the hub, for PEFT. It comes from init_from.")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class TrainConfig(Section):
    budget_minutes: float | None = fixed(
        None,
        "Choose what is left out for this time, and follow the clock, so that the run is finished when the time is up. "
        "The time of all its jobs counts.",
        gt=0,
        le=1e7,
    )
    epochs: Annotated[float, AfterValidator(_int_if_whole), PlainSerializer(_int_if_whole)] = recipe(
        1, "Passes over the corpus. 0.25 is the first quarter of one.", chosen=True, gt=0, le=1e9
    )
    batch_tokens: int = recipe(2048, "Tokens per step, counted over all ranks together.", chosen=True, ge=1)
    sampled_softmax: int = recipe(
        0,
        "Train with a softmax over this many ids, which are drawn anew in each step, and end on the whole one. 0 "
        "always takes the whole one, as a teacher and your own loss do. Perplexities are exact either way.",
        chosen=True,
        ge=0,
    )
    bigram_start: bool = fixed(
        False,
        "Start the embedding and the output layer as a bigram model of the text, and not at random. It does not apply "
        "with init_from, tied embeddings, model.embed_dim or sinusoidal positions.",
        chosen=True,
    )
    micro_batch_tokens: Annotated[int, Field(ge=1)] | Literal["auto"] | None = inherited(
        None,
        "The tokens in one forward pass, plus up to 8 if that saves a pass. The rest of a step is accumulated. auto "
        "takes the most that fit. So does null on a GPU, and on a CPU it takes at most 2,048.",
        per_host=True,
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = recipe(
        "auto",
        "auto means bf16 on GPUs that have it, and fp16 on older ones. On a CPU, it means bf16 where that is faster.",
        per_host=True,
    )
    compile: bool | None = inherited(
        None, "Compile the blocks. null compiles on GPUs, and on a CPU where that is faster.", per_host=True
    )
    cuda_graphs: bool | None = inherited(
        None, "Replay a whole step as a CUDA graph. null does so where a timing shows that it pays.", per_host=True
    )
    activation_checkpointing: bool = inherited(False, "Recompute activations to save memory.", per_host=True)
    stop_after_steps: int | None = one_start(
        None, "Save and stop at this step of the run. The schedule does not change.", ge=1
    )
    max_minutes: float | None = one_start(
        None, "Save and stop within this time. SLURM's time limit does the same.", per_host=True, gt=0
    )
    max_skipped_steps: int = inherited(20, "Give up after this many non-finite steps in a row.", ge=1)
    teacher: Annotated[list[PathName], BeforeValidator(_listed)] = recipe(
        [], "A model with the same tokenizer, or a list of them, whose mean distribution is learnt too.", per_host=True
    )
    teacher_weight: float = recipe(0.5, "The share of the loss that is on the teachers' distribution.", ge=0, le=1)
    loss: str | None = fixed(None, "hvdlm.fit sets this to the name of your own loss. It is never imported.")

    @property
    def needs_all_logits(self) -> bool:
        return bool(self.teacher or self.loss)

    def softmax_ids(self, vocab_size: int) -> int:
        """The ids in a step's softmax, until the run's last part."""
        return vocab_size if self.needs_all_logits else min(self.sampled_softmax or vocab_size, vocab_size)

    @property
    def pass_cap(self) -> int | None:
        return None if self.micro_batch_tokens == "auto" else self.micro_batch_tokens


class OptimConfig(Section):
    name: Literal["adamw", "muon", "sgd"] = fixed(
        "muon",
        "muon leaves the embedding, the output layer and vectors to AdamW, with higher rates for the first two. With "
        "init_from, the default is adamw.",
    )
    lr: float | None = recipe(
        None,
        "The peak learning rate. The chosen one is 1 for sgd, and a tenth of the usual one with init_from unless "
        "lora.rank is set.",
        chosen=True,
        gt=0,
    )
    weight_decay: float | None = recipe(
        None,
        "It applies to matrices, and is decoupled except for sgd with momentum. The chosen one is 0 for sgd.",
        chosen=True,
        ge=0,
    )
    beta1: float = recipe(0.9, "AdamW's first decay rate.", ge=0, lt=1)
    beta2: float = recipe(0.98, "AdamW's second decay rate.", ge=0, lt=1)
    momentum: float | None = recipe(None, "The chosen one is 0.9 for muon, and 0 for sgd.", chosen=True, ge=0, lt=1)
    clip: float | None = recipe(1.0, "The largest gradient norm. null or 0 turns clipping off.", ge=0)
    schedule: Literal["linear", "cosine", "constant", "newbob", "wsd"] = recipe(
        "linear", "How the rate falls after the warm-up. wsd suits runs that you may want to lengthen."
    )
    warmup: float = recipe(0.03, "The share of the run, not the steps, over which the rate rises.", ge=0, lt=1)
    cooldown: float = recipe(0.2, "For wsd, the share of the run over which the rate falls.", gt=0, lt=1)
    average: float | None = recipe(
        None,
        "Make the model a moving average of the weights, over about this share of the steps so far. At the end, the "
        "dev set may prefer the latest weights. null turns it off. If left out, it is chosen for repeated text.",
        gt=0,
        le=1,
    )
    newbob_factor: float = recipe(0.8, "For newbob, the rate is multiplied by this after a plateau.", gt=0, le=1)
    newbob_threshold: float = recipe(
        0.005, "For newbob, a smaller relative gain in dev perplexity than this is a plateau.", ge=0, lt=1
    )


class SyncConfig(Section):
    backend: Literal["auto", "horovod", "torch"] = one_start(
        "auto",
        "auto means Horovod under horovodrun and mpirun, and torch.distributed elsewhere. GPUs take torch's NCCL, "
        "unless horovodrun is elastic.",
        per_host=True,
    )
    nccl: bool = one_start(True, "false sends the GPUs' tensors through host memory, which is slower.", per_host=True)
    reduce_type: Literal["grad", "param"] = recipe(
        "grad", "grad sums the gradients in every step, and param averages the parameters now and then."
    )
    shard_optimizer: Annotated[Literal["auto", True, False], BeforeValidator(_switch)] = inherited(
        "auto", "For grad, each rank keeps and updates only its part of the optimizer. auto does so where that pays."
    )
    shard_weights: Annotated[Literal["auto", True, False], BeforeValidator(_switch)] = inherited(
        "auto", "For grad, each rank also keeps only its part of the weights and gradients. auto does so if it must."
    )
    grad_bits: Annotated[Literal[32, 16, 8, 4, 2, 1], BeforeValidator(_whole)] = recipe(
        32, "For grad, the bits that a gradient travels in. 16 is bfloat16, and fewer use error feedback."
    )
    sync_step: Annotated[int, Field(ge=0)] | Literal["auto"] = recipe(
        "auto",
        "For param, the steps between two averages. 0 sums the gradients in every step instead. auto measures the "
        "link, and also chooses the bits and the overlap.",
    )
    period_growth: float | None = recipe(
        0.05, "For param, the period is at most this share of the steps so far. null keeps it at sync_step.", gt=0
    )
    outer_lr: float = recipe(
        1.0,
        "For param, the averaged change is multiplied by this. If you give none of the four outer settings, they are "
        "chosen.",
        gt=0,
    )
    outer_momentum: float = recipe(0.5, "For param, Nesterov momentum on the averaged change.", ge=0, lt=1)
    outer_lookahead: float = recipe(
        0.0, "For param, the ranks go on from this share of the averaged change beyond the average.", ge=0, le=2
    )
    outer_stretch: bool = recipe(False, "For param, lengthen the averaged change to the size of one rank's change.")
    compress_bits: int | None = recipe(
        None, "For param, send changes in 1, 2, 4 or 8 bits, with error feedback.", ge=1, le=8
    )
    overlap_steps: int = recipe(
        0, "For param, the steps that are trained while an average travels. The period is the limit.", ge=0
    )
    rank_weights: Annotated[list[Annotated[float, Field(gt=0)]] | Literal["auto"], BeforeValidator(_weights)] = (
        inherited([], "Each rank's share of a step, such as [3, 1]. [] means equal shares, and auto follows speed.")
    )
    timeout_seconds: float = inherited(
        1800, "How long to wait for an absent or frozen rank.", per_host=True, ge=1, le=1e6
    )

    @property
    def is_local_sgd(self) -> bool:
        return self.reduce_type == "param" and self.sync_step != 0


class CheckpointConfig(Section):
    every_minutes: float | None = inherited(
        10, "The time between checkpoints. null saves only after each sub-epoch.", per_host=True, gt=0
    )
    every_host: Annotated[Literal["auto", True, False], BeforeValidator(_switch)] = inherited(
        "auto", "Each host keeps the checkpoints in its own run_dir. auto does so in elastic jobs."
    )
    keep_last: int = inherited(2, "How many of the newest checkpoints are kept.", per_host=True, ge=1)
    keep_best: int = inherited(1, "How many of those with the best dev perplexity are kept.", per_host=True, ge=0)


class LogConfig(Section):
    every_steps: int = inherited(20, "The steps between two step records in metrics.jsonl.", per_host=True, ge=1)
    tensorboard: bool = inherited(True, "Write RUN/tensorboard, if TensorBoard is installed.", per_host=True)
    profile: bool = one_start(False, "Write a profiler trace of a few steps to RUN/trace.json.", per_host=True)


class Config(Section):
    run_dir: PathName = one_start(
        "runs/demo", "The directory for logs and checkpoints. A run that is there is resumed.", per_host=True
    )
    seed: int = fixed(0, "The seed of the initial weights, the data order and dropout.", ge=0, lt=2**32)
    init_from: Annotated[PathName, AfterValidator(os.path.normpath)] | None = fixed(
        None, "A run or checkpoint to fine-tune.", per_host=True
    )
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    sync: SyncConfig = SyncConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()

    @property
    def run_path(self) -> Path:
        return Path(self.run_dir).expanduser()

    @property
    def sub_epochs(self) -> int:
        """Of the whole run. The last may be cut short."""
        return math.ceil(Fraction(str(self.train.epochs)) * self.data.epoch_split)

    @property
    def obstacle_to_sharding(self) -> str | None:
        """The setting that needs whole weights or gradients on each rank, if there is one."""
        if self.sync.is_local_sgd:
            return "sync.reduce_type=param"
        return f"sync.grad_bits={self.sync.grad_bits}" if self.sync.grad_bits < 16 else None

    @property
    def suits_bigram_start(self) -> bool:
        """Whether the first logits are a new output layer times a new embedding of its own."""
        model = self.model
        return not (self.init_from or model.tie_embeddings or model.embed_dim or model.position == "sinusoidal")

    @property
    def learns_table(self) -> bool:
        """A fine-tuning keeps the n-gram table as it is, since emptying it would lose what it has learnt."""
        return self.model.family == "plus" and not self.init_from


def _keys(section: type[Section] = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its pydantic field."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _keys(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


FIELDS = dict(_keys())


def scope_of(key: str) -> KeyScope:
    return KeyScope(FIELDS[key].json_schema_extra["scope"])


def is_per_host(key: str) -> bool:
    return FIELDS[key].json_schema_extra["per_host"]


def is_chosen(key: str) -> bool:
    return FIELDS[key].json_schema_extra["chosen"]


def flatten(config: Config) -> dict[str, Any]:
    """The settings by dotted key, as plain JSON values."""
    return dotted(config.model_dump(mode="json"))


def dotted(sections: Mapping[str, Any]) -> dict[str, Any]:
    flat = {}
    for name, value in sections.items():
        flat.update({f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value})
    return flat
