"""What a start is to train: the user's settings over the run's own, the corpora, and where the weights come from."""

import logging
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hvdlm import overrides
from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import TRAINING, WEIGHTS, Contents
from hvdlm.checkpoint.state import State
from hvdlm.cluster.communicator import Communicator
from hvdlm.config import Config
from hvdlm.data.permutation import derive
from hvdlm.model.transformer import Transformer
from hvdlm.overrides import Settings
from hvdlm.runs import lengthening, resume, transfer
from hvdlm.runs.sources import Source, find_newest
from hvdlm.runs.state import RunState
from hvdlm.training.arithmetic import choose_for_cpu, cpu_has_bf16
from hvdlm.training.corpora import Corpora, open_corpora

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    config: Config
    state: RunState
    #: None for a finished run, whose corpus may be long gone.
    corpora: Corpora | None
    #: What is resumed or fine-tuned. Only the rank `root` has it, so hosts need no shared disk.
    source: Source | None
    root: int
    #: Whether it comes from the memory of ranks that outlived another, and so may be on no disk.
    from_memory: bool = False

    def make_model(self, vocab_size: int, device: torch.device, rank: int) -> Transformer:
        """Only `root`'s has the right weights; it must send them to the others."""
        with torch.random.fork_rng(devices=[]), device:
            model = Transformer(self.config.model, vocab_size)
        if self.source:
            what = "Resuming from" if self.state.step else "Fine-tuning"
            log.info("%s %s, step %d", what, self.source.path, self.source.step)
            model.load_state_dict(self.source.tensors(WEIGHTS))
        elif rank == self.root:
            model.initialize(derive("weights", self.config.seed))
        return model

    def restore(self, comm: Communicator, tensors: State) -> None:
        """Give a resumed run's optimizer and way of syncing what they had."""
        if self.state.step:
            stored = self.source.tensors(TRAINING) if self.source else {}
            transfer.restore(comm, tensors, stored, f"the checkpoint of step {self.state.step}", self.root)


@dataclass(frozen=True)
class _Stored:
    """What the rank with the newest state tells the others."""

    settings: Settings
    run: dict[str, Any] | None


def make_plan(
    given: Settings, comm: Communicator, scratch: Path, elastic: bool = False, memory: Contents | None = None
) -> Plan:
    """All ranks call it. It refuses, on all, whatever does not fit together."""
    asked = overrides.build(given)
    run_dir = Path(asked.run_dir).expanduser()
    root, resumed = find_newest(comm, run_dir, memory, anywhere=elastic or asked.checkpoint.every_host)
    stored = _Stored({}, None)
    with comm.together():
        if comm.rank == root:
            settings, run = resume.inherited(run_dir, resumed, given), resumed.run if resumed else None
            if resumed and run and lengthening.is_longer(given, resumed):
                resumed = lengthening.starting_point(run_dir, resumed)
                run = {**(resumed.run or {}), "stable_step": None}
            stored = _Stored(settings, run)
    stored = comm.broadcast_record(stored, "stored", root)
    with comm.together():
        config = resume.layered(stored.settings, given, comm.size, elastic)
        if resumed:
            resume.check_settings(config, resumed)
        config.check()
    state = _state(stored, config, comm)
    from_memory = any(comm.gather_json(memory is not None, "from_memory"))

    idle = state.is_finished(config) and not from_memory and not given.keys() & {"data.train", "data.dev"}
    if all(comm.gather_json(idle, "idle")):
        return Plan(config, state, None, resumed, root)
    corpora = open_corpora(config, comm, scratch)
    source = resumed
    with comm.together():
        if resumed:
            corpora.require_tokenizer(config.run_dir, resumed.tokenizer())
            resume.check_data(config, state, corpora.train_identity, corpora.dev_identity)
        elif config.init_from and not stored.run and comm.rank == root:
            source = store.find(config.init_from)
            resume.check_init(config, source)
            corpora.require_tokenizer(config.init_from, source.tokenizer())
    if not stored.run:
        has_bf16 = all(comm.gather_json(cpu_has_bf16(), "bf16"))
        tokens = round(config.train.epochs * corpora.epoch_tokens)
        state.cpu = choose_for_cpu(config.model, has_bf16, tokens, comm.size)
    state.corpora = corpora.train_identity
    state.dev = corpora.dev_identity
    state.dev_text = corpora.dev_text
    return Plan(config, state, corpora, source, root, from_memory)


def _state(stored: _Stored, config: Config, comm: Communicator) -> RunState:
    state = RunState.from_json(stored.run) if stored.run else RunState()
    state.id = state.id or comm.broadcast_json(uuid.uuid4().hex, "id")
    if config.optim.schedule != "newbob":
        state.lr_factor = 1.0
    return state
