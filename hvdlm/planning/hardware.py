"""What a plan is made for: the ranks of this job, which `timing.py` times, or cards that are not here.

`DeviceCosts` calculates what a step costs a device. A timing corrects that, and it carries the timing over to other
shapes. Besides its matrix products, a step has element-wise work for each channel and the optimizer's for each weight.
Both are counted in the FLOPs that the products could do in the same time.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from hvdlm.assembly.footprint import Weights, footprint
from hvdlm.assembly.memory import beside_the_model
from hvdlm.cluster.communicator import Communicator
from hvdlm.common.dtypes import DTYPES
from hvdlm.config.schema import Config, ModelConfig
from hvdlm.config.sizing.planner import Speed
from hvdlm.config.sizing.rules import WHOLE_SOFTMAX, CorpusSize
from hvdlm.config.sizing.shapes import Shape
from hvdlm.config.sizing.syncing import NO_LINK, Link
from hvdlm.reporting.cards import Card
from hvdlm.training.distillation import find_teacher

#: The softmax over so many ids takes as long as one channel of one layer.
_IDS_PER_CHANNEL = 16
#: Muon's Newton-Schulz steps take about so many FLOPs for each weight and each channel of the width.
_MUON = 4
#: The host's seconds for launching one layer's kernels on a CPU, and on a GPU without a CUDA graph.
_LAUNCHING_ON_CPU, _LAUNCHING = 2e-3, 4e-3
#: A GPU's own seconds for one layer's kernels, however small they are.
_STARTING_KERNELS = 4e-4


@dataclass(frozen=True)
class DeviceCosts:
    #: Per second, in matrix products.
    flops: float
    per_channel: float
    per_weight: float
    #: Compiling makes the work for each channel so many times cheaper.
    fusion: float
    #: A GPU works while its host launches kernels.
    overlaps: bool = False

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype, flops: float) -> "DeviceCosts":
        """The figures for a CPU are fitted on Zen cores, and those for a GPU on an H100 in bf16."""
        in_float32 = dtype == torch.float32
        if device.type == "cuda":
            per_channel, per_weight = (19_000, 1_300) if in_float32 else (140_000, 20_000)
            return cls(flops, per_channel, per_weight, fusion=4, overlaps=True)
        return cls(flops, 5_000, 500, fusion=1.2) if in_float32 else cls(flops, 18_000, 2_000, fusion=1.55)

    def speed(self, config: Config, vocab_size: int, teachers: Sequence[ModelConfig] = ()) -> Speed:
        """Of one device, and eager. A pass has three parts of equal cost: one forward, and two backward."""
        model, train = config.model, config.train
        parts = (2 if config.lora.rank else 3) + train.activation_checkpointing
        per_token = parts * self._forward(model, train.softmax_ids(vocab_size))
        per_token += sum(self._forward(teacher, vocab_size) for teacher in teachers)

        per_step = self.per_weight * Weights.of(config, vocab_size).changed(train.batch_tokens)
        if config.optim.name == "muon" and not config.lora.rank:
            per_step += _MUON * model.dim * Shape.of(model).weights(model)
        layers = model.layers + 1
        per_layer, launching = (_STARTING_KERNELS, _LAUNCHING) if self.overlaps else (_LAUNCHING_ON_CPU, 0)
        return Speed(per_step / self.flops + layers * per_layer, per_token / self.flops, least_step=layers * launching)

    def when_compiled(self, eager: Speed, config: Config, vocab_size: int) -> Speed:
        """Compiling takes too long to be timed. A GPU that would wait for its host also gets a CUDA graph."""
        fused = replace(self, per_channel=self.per_channel / self.fusion)
        share = fused.speed(config, vocab_size).per_token / self.speed(config, vocab_size).per_token
        least_step = eager.least_step if config.train.cuda_graphs is False else 0
        return replace(eager, per_token=share * eager.per_token, least_step=least_step)

    def _forward(self, model: ModelConfig, vocab_size: int) -> float:
        channels = model.layers * model.dim + vocab_size / _IDS_PER_CHANNEL
        return 2 * Shape.of(model).multiplied(model, vocab_size) + self.per_channel * channels / 3


#: A checkpoint pauses or slows training for as long as it takes at so many bytes per second.
_SAVING_RATE = 1e9
#: Of a card's published peak, while it multiplies matrices.
_SHARE_IN_PRODUCTS = 0.66


@dataclass(frozen=True)
class Text:
    """All that a plan needs to know of the corpora."""

    train: CorpusSize
    dev_tokens: int = 0


class Hardware(ABC):
    """All ranks make one and use it alike, and get the same answers.

    Its `config` gives the precision and the teachers. The configs that it is asked about may have other sizes.
    """

    def __init__(self, config: Config, text: Text, comm: Communicator, device: torch.device, ranks: int) -> None:
        self.config = config
        self.text = text
        self.comm = comm
        self.device = device
        self.ranks = ranks

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype: ...

    @property
    @abstractmethod
    def compiles(self) -> bool: ...

    @property
    @abstractmethod
    def memory(self) -> float:
        """The bytes of one rank."""

    @property
    def link(self) -> Link:
        return NO_LINK

    @abstractmethod
    def measure(self, config: Config, seconds: float) -> bool:
        """Spend at most about so many `seconds` on a better `speed` for this config. Returns whether it did."""

    @property
    @abstractmethod
    def _costs(self) -> DeviceCosts: ...

    def _eager_speed(self, config: Config) -> Speed:
        """Of one rank."""
        return self._costs.speed(config, self.text.train.vocab_size, self.teachers)

    def speed(self, config: Config) -> Speed:
        """Of all ranks together, if they never wait for the link."""
        unsampled = config.model_copy(update={"train": config.train.model_copy(update={"sampled_softmax": 0})})
        speed, at_the_end = self._speed_of_all(config), self._speed_of_all(unsampled)
        per_token = (1 - WHOLE_SOFTMAX) * speed.per_token + WHOLE_SOFTMAX * at_the_end.per_token
        needs = footprint(config, self.text.train.vocab_size, 1, False, self.dtype, self.device)
        evaluation = self.text.dev_tokens * at_the_end.per_token / 3
        return replace(speed, per_token=per_token, per_sub_epoch=evaluation + needs.checkpoint / _SAVING_RATE)

    def _speed_of_all(self, config: Config) -> Speed:
        alone = self._eager_speed(config)
        if self.compiles:
            alone = self._costs.when_compiled(alone, config, self.text.train.vocab_size)
        return replace(alone, per_token=alone.per_token / self.ranks)

    @property
    def beside_the_model(self) -> int:
        return self._teaching[1]

    @property
    def teachers(self) -> list[ModelConfig]:
        return self._teaching[0]

    @cached_property
    def _teaching(self) -> tuple[list[ModelConfig], int]:
        with self.comm.together():
            found = [find_teacher(name) for name in self.config.train.teacher] if self.comm.rank == 0 else []
            mine = [each.config.model.model_dump(mode="json") for each in found], beside_the_model(found, self.device)
        shapes, size = self.comm.broadcast_json(mine, "teachers")
        return [ModelConfig(**shape) for shape in shapes], size


class AbsentCards(Hardware):
    """Their speed follows from the published peak, and they have a fast link."""

    def __init__(self, config: Config, text: Text, card: Card, ranks: int) -> None:
        super().__init__(config, text, Communicator(), torch.device("cuda"), ranks)
        self.card = card

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES.get(self.config.train.precision, torch.bfloat16)

    @property
    def compiles(self) -> bool:
        return self.config.train.compile is not False

    @property
    def memory(self) -> float:
        return self.card.gigabytes * 2**30

    @property
    def peak_teraflops(self) -> float:
        return self.card.fp32_teraflops if self.dtype == torch.float32 else self.card.teraflops

    def measure(self, config: Config, seconds: float) -> bool:
        return False

    @property
    def _costs(self) -> DeviceCosts:
        return DeviceCosts.of(self.device, self.dtype, _SHARE_IN_PRODUCTS * self.peak_teraflops * 1e12)
