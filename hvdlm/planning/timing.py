"""The one timing of a step, for the budget, the way of syncing, the plan and the doctor.

All ranks train a stand-in at the same time, each by itself and without compiling. One step is repeated, whole and
nearly empty, which tells the cost of a step from that of its tokens. `DeviceCosts` carries that over to any shape.
"""

import gc
import logging
import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from hvdlm.assembly.builder import build_trainer
from hvdlm.assembly.footprint import Weights, footprint
from hvdlm.assembly.memory import LARGEST_ON_CPU, capacity, explaining_memory
from hvdlm.assembly.own_code import OwnCode
from hvdlm.cluster.communicator import Communicator
from hvdlm.cluster.connect import Cluster
from hvdlm.common.outputs import Output
from hvdlm.config import overrides
from hvdlm.config.schema import Config, flatten
from hvdlm.config.sizing.planner import Speed
from hvdlm.config.sizing.rules import CorpusSize
from hvdlm.config.sizing.shapes import Shape
from hvdlm.config.sizing.syncing import Link
from hvdlm.data.corpus import CORPUS, Corpus
from hvdlm.data.dumping import Recipe, dump
from hvdlm.optim.schedule import learning_rate
from hvdlm.planning.hardware import DeviceCosts, Hardware, Text
from hvdlm.reporting.meter import forget_trials
from hvdlm.runs.catalog import Origin
from hvdlm.runs.run_state import CpuChoice, RunState
from hvdlm.sync.link import measure_link
from hvdlm.text.formats import TextFormat
from hvdlm.training.corpora import Corpora
from hvdlm.training.mixed_precision import Precision, choose_precision
from hvdlm.training.trainer import Trainer

log = logging.getLogger(__name__)

#: Long enough to feel the other processes on a busy machine.
_PROBE_SECONDS = 0.1
_PROBE_ROWS = {"cpu": 512, "cuda": 4096}
_MOST_TOKENS = {"cpu": LARGEST_ON_CPU, "cuda": 32_768}
_NEARLY_EMPTY = 16  # tokens
#: The first two steps build kernels and fetch memory. Together they take as long as four later ones.
_FEWEST_STEPS, _MOST_STEPS, _COLD_STEPS = 3, 12, 2
#: The seconds for building a trainer, and those for drawing each weight.
_BUILDING, _DRAWING = 0.3, 40e-9
#: A GPU whose whole step takes under so many empty ones was waiting for its host.
_HOST_BOUND = 1.25

#: In fewer tokens, their cost would drown in that of the optimizer.
ENOUGH_TOKENS = 1024
_FEWEST_TOKENS, _FEWEST_IDS, _NARROWEST = 256, 1000, 64
_MOST_WORDS, _SYMBOLS = 200, 3
_FOLLOWING_THE_WIDTH = ("model.kv_heads", "model.head_dim", "model.embed_dim")
_ONE_EAGER_RANK = {
    **{"train.compile": False, "train.cuda_graphs": False, "train.budget_minutes": None, "train.teacher": []},
    **{"train.epochs": 1, "data.epoch_split": 1, "data.context": 0, "sync.rank_weights": []},
    "train.bigram_start": False,
}


@dataclass(frozen=True)
class StandIn:
    """What is timed in place of a run: one rank's step on made-up text, of the same model or of a smaller one."""

    config: Config
    vocab_size: int
    #: The mean tokens of a sentence or passage.
    length: float

    @classmethod
    def of(cls, config: Config, corpus: CorpusSize, tokens: int) -> "StandIn":
        """The model itself, with steps of so many `tokens`."""
        length = max(config.data.context, corpus.tokens / corpus.sentences)
        return cls(config, corpus.vocab_size, length)._with({**_ONE_EAGER_RANK, "train.batch_tokens": tokens})

    @property
    def tokens(self) -> int:
        return self.config.train.batch_tokens

    @property
    def shape(self) -> Shape:
        return Shape.of(self.config.model)

    def and_smaller(self) -> Iterator["StandIn"]:
        stand_in: StandIn | None = self
        while stand_in:
            yield stand_in
            stand_in = stand_in._halved()

    def _halved(self) -> "StandIn | None":
        """What says the least about the real model goes first."""
        model = self.config.model
        if self.tokens > ENOUGH_TOKENS:
            return self._with({"train.batch_tokens": max(ENOUGH_TOKENS, self.tokens // 2)})
        if self.vocab_size >= 2 * _FEWEST_IDS and self.vocab_size * model.dim > 4 * self.shape.weights(model):
            return replace(self, vocab_size=self.vocab_size // 2)
        if model.layers > 1:
            return self._with({"model.layers": model.layers // 2})
        if heads := model.dim // (2 * _NARROWEST):
            dim = heads * _NARROWEST
            narrow = Shape(dim, 1, heads, math.ceil(model.ffn_dim * dim / model.dim))
            return self._with({**narrow.settings, **dict.fromkeys(_FOLLOWING_THE_WIDTH)})
        return self._with({"train.batch_tokens": _FEWEST_TOKENS}) if self.tokens > _FEWEST_TOKENS else None

    def _with(self, changes: dict[str, Any]) -> "StandIn":
        return replace(self, config=overrides.build({**flatten(self.config), **changes}))

    @contextmanager
    def trainer(self, cluster: Cluster, cpu: CpuChoice, code: OwnCode) -> Iterator[Trainer]:
        """On this rank's device. It exchanges nothing with the other ranks."""
        rank = cluster.comm.rank
        alone = replace(cluster, comm=Communicator(), members=[cluster.members[rank]], threads=[cluster.threads[rank]])
        with tempfile.TemporaryDirectory(prefix="hvdlm-") as folder:
            with _quietly():
                corpora = self._made_up_corpus(Path(folder))
                trainer = build_trainer(self.config, Origin(state=RunState(cpu=cpu)), corpora, alone, code, None, set)
            with closing(trainer.sync):
                yield trainer

    def _made_up_corpus(self, folder: Path) -> Corpora:
        """Random words, in sentences whose lengths vary as those of real ones do. It fills two steps and more."""
        random, longest = np.random.default_rng(0), min(self.tokens, self.config.model.max_len)
        mean = min(self.length, longest)
        lengths = random.gamma(2, mean / 2, math.ceil(3 * self.tokens / mean) + 8).round().clip(2, max(2, longest))
        words = max(1, min(_MOST_WORDS, self.vocab_size - _SYMBOLS))
        lines = [" ".join(f"w{word}" for word in random.integers(words, size=int(length) - 1)) for length in lengths]
        text, path = folder / "text.txt", folder / "corpus.h5"
        text.write_text("\n".join(lines) + "\n")
        dump([str(text)], Output(path, kind=CORPUS), Recipe(model_type="word"), TextFormat(plain=True))
        corpus = Corpus(path)
        tokens, ids = len(corpus.tokens), max(self.vocab_size, corpus.tokenizer.ids.size)
        return Corpora([corpus], [1.0], [], CorpusSize(tokens, len(corpus), tokens, ids))


@contextmanager
def _quietly() -> Iterator[None]:
    """What there is to say about a trainer is said when the real one is built. Other threads are still heard."""
    handlers, this_thread = list(logging.getLogger("hvdlm").handlers), threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != this_thread

    for handler in handlers:
        handler.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_of_another_thread)


@dataclass(frozen=True)
class Workload:
    """The ranks that are timed, and what they will train."""

    cluster: Cluster
    text: Text
    code: OwnCode
    #: For a plan: each rank here stands for so many, and does the work of one of them.
    stands_for: int = 1

    @property
    def ranks(self) -> int:
        return self.stands_for * self.cluster.comm.size


@dataclass(frozen=True)
class Timing:
    stand_in: StandIn
    #: Of one rank: what `DeviceCosts` expects, and what was found.
    expected: Speed
    found: Speed

    def correct(self, speed: Speed) -> Speed:
        expected, found = self.expected, self.found
        return Speed(
            per_step=speed.per_step * found.per_step / expected.per_step,
            per_token=speed.per_token * found.per_token / expected.per_token,
            least_step=speed.least_step and speed.least_step * found.least_step / expected.least_step,
        )

    def distance(self, speed: Speed) -> float:
        return abs(math.log(speed.per_token / self.expected.per_token))


@dataclass(frozen=True)
class _Probe:
    flops: float
    #: How many times longer work takes than on an idle machine.
    slowdown: float
    memory: float
    compiles: bool
    dtype: str


class Timer(Hardware):
    """It does nothing until it is asked."""

    def __init__(self, workload: Workload, config: Config, cpu: CpuChoice) -> None:
        """If some ranks have a CPU and others a GPU, all reckon with a CPU."""
        has_gpus = all(name.startswith("cuda") for name in workload.cluster.device_names)
        device = workload.cluster.device if has_gpus else torch.device("cpu")
        super().__init__(config, workload.text, workload.cluster.comm, device, workload.ranks)
        self.workload = workload
        self.timings: list[Timing] = []
        self.was_asked = False
        self._cpu = cpu

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self._slowest.dtype)

    @property
    def compiles(self) -> bool:
        return all(probe.compiles for probe in self._probes)

    @property
    def memory(self) -> float:
        return min(probe.memory for probe in self._probes)

    @cached_property
    def link(self) -> Link:
        return measure_link(self.comm, self.workload.cluster.device)

    def measure(self, config: Config, seconds: float) -> bool:
        """It takes the largest stand-in that the time and the memory allow, unless one as near was timed before."""
        self.was_asked = True
        tokens = min(math.ceil(config.train.batch_tokens / self.ranks), _MOST_TOKENS[self.device.type])
        itself = StandIn.of(config, self.text.train, tokens)
        stand_in = next((each for each in itself.and_smaller() if self._affords(each, seconds)), None)
        if not stand_in:
            return False
        timing, wanted = Timing(stand_in, self._expected(stand_in), Speed(0, 0)), self._expected(itself)
        if any(earlier.distance(wanted) <= timing.distance(wanted) for earlier in self.timings):
            return False
        if self.comm.rank == 0:
            log.info("Timing %s", stand_in.shape)
        with self.comm.together(), explaining_memory(config, self.text.train.vocab_size, self.device, self.ranks):
            mine = self._time(stand_in, timing.expected, time.perf_counter() + seconds)
        gc.collect()  # the next model needs this one's memory
        forget_trials(self.workload.cluster.device)
        self.timings.append(replace(timing, found=self._together(self.comm.gather_records(mine, "timing"))))
        return True

    def _eager_speed(self, config: Config) -> Speed:
        return self._corrected(super()._eager_speed(config))

    def _corrected(self, speed: Speed) -> Speed:
        nearest = min(self.timings, key=lambda timing: timing.distance(speed), default=None)
        return nearest.correct(speed) if nearest else speed

    def _expected(self, stand_in: StandIn) -> Speed:
        return self._costs.speed(stand_in.config, stand_in.vocab_size)

    def _affords(self, stand_in: StandIn, seconds: float) -> bool:
        config, vocab_size = stand_in.config, stand_in.vocab_size
        speed = self._corrected(self._expected(stand_in))
        slowdown = max(probe.slowdown for probe in self._probes)
        building = slowdown * (_BUILDING + _DRAWING * Weights.of(config, vocab_size).count)
        whole = (_FEWEST_STEPS + _COLD_STEPS) * speed.step_seconds(stand_in.tokens)
        empty = _FEWEST_STEPS * speed.step_seconds(_NEARLY_EMPTY)
        needs = footprint(config, vocab_size, 1, False, self.dtype, self.device).with_pass(stand_in.tokens)
        return building + whole + empty <= seconds and needs <= self.memory / 2

    def _time(self, stand_in: StandIn, expected: Speed, deadline: float) -> Speed:
        with stand_in.trainer(self.workload.cluster, self._cpu, self.workload.code) as trainer:
            lr = learning_rate(trainer.config.optim, 0.9, 1)
            work = next(trainer.loader.batches(trainer.backprop))
            nearly_empty = replace(work, passes=[trainer.backprop.made_up(_NEARLY_EMPTY)])
            empty = min(self._times(lambda: trainer.step(nearly_empty, lr), deadline=0))
            # A shared machine has short spells of twice its speed, so the fastest step would choose too large a model.
            whole = median(self._times(lambda: trainer.step(work, lr), deadline)[_COLD_STEPS:])
        return _divided(whole, min(empty, whole), work.step.tokens, expected)

    def _times(self, action: Callable[[], object], deadline: float) -> list[float]:
        times = [self._seconds(action) for _ in range(_FEWEST_STEPS)]
        while len(times) < _MOST_STEPS and time.perf_counter() + times[-1] < deadline:
            times.append(self._seconds(action))
        return times

    def _seconds(self, action: Callable[[], object]) -> float:
        start = time.perf_counter()
        action()
        if self.workload.cluster.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def _together(self, speeds: list[Speed]) -> Speed:
        """The speed of equal ranks that would take as long as these do with their shares."""
        weights = self.config.sync.rank_weights
        if weights == "auto":
            weights = [1 / speed.per_token for speed in speeds]
        elif len(weights) != len(speeds):
            weights = [1] * len(speeds)
        longest = max(speed.per_token * weight for speed, weight in zip(speeds, weights, strict=True))
        return Speed(
            per_step=max(speed.per_step for speed in speeds),
            per_token=longest * len(speeds) / sum(weights),
            least_step=max(speed.least_step for speed in speeds),
        )

    @cached_property
    def _costs(self) -> DeviceCosts:
        return DeviceCosts.of(self.device, self.dtype, self._slowest.flops)

    @property
    def _slowest(self) -> _Probe:
        return min(self._probes, key=lambda probe: probe.flops)

    @cached_property
    def _probes(self) -> list[_Probe]:
        with self.comm.together():
            precision = choose_precision(self.config, self.workload.cluster.device, self._cpu)
        return self.comm.gather_records(self._probe(precision), "probe")

    def _probe(self, precision: Precision) -> _Probe:
        """One large product, again and again."""
        cluster = self.workload.cluster
        size = _PROBE_ROWS[cluster.device.type]
        matrix = torch.ones(size, size, dtype=precision.dtype, device=cluster.device)
        self._seconds(lambda: matrix @ matrix)
        times: list[float] = []
        running = time.thread_time()
        while sum(times) < _PROBE_SECONDS:
            times.append(self._seconds(lambda: matrix @ matrix))
        running = max(time.thread_time() - running, _PROBE_SECONDS / 100)
        return _Probe(
            flops=2 * size**3 * len(times) / sum(times),
            slowdown=max(1, sum(times) / running),
            memory=capacity(cluster.device) / cluster.ranks_on_device,
            compiles=precision.compile,
            dtype=str(precision),
        )


def _divided(whole: float, empty: float, tokens: int, expected: Speed) -> Speed:
    """From the seconds of a whole step and of a nearly empty one to those of a step and of a token."""
    as_expected = whole / (expected.per_step + tokens * expected.per_token)
    if expected.least_step:  # the host and the GPU overlap, so a step shows only the slower of them
        factor = as_expected if whole > _HOST_BOUND * empty else min(1, as_expected)
        return replace(expected.scaled(factor), least_step=empty)
    # With few tokens, the difference is mostly noise.
    per_token = max((whole - empty) / tokens, as_expected * expected.per_token / 2)
    return Speed(whole - tokens * per_token, per_token)
