"""What a start is to train: the user's settings over the run's own, the corpora, and where the weights come from."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import TRAINING, WEIGHTS, Checkpoint
from hvdlm.checkpoint.state import State
from hvdlm.cluster.communicator import Communicator
from hvdlm.config import Config
from hvdlm.data.permutation import derive
from hvdlm.model.transformer import Transformer
from hvdlm.overrides import Settings
from hvdlm.runs import resume, transfer
from hvdlm.runs.directory import RunDirectory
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
    #: The checkpoint that is resumed or fine-tuned. Only rank 0 has it, so hosts need no shared disk.
    source: Checkpoint | None

    def make_model(self, vocab_size: int, device: torch.device, rank: int) -> Transformer:
        """Only rank 0's has the right weights; it must send them to the others."""
        with torch.random.fork_rng(devices=[]), device:
            model = Transformer(self.config.model, vocab_size)
        if self.source:
            what = "Resuming from" if self.state.step else "Fine-tuning"
            log.info("%s %s, step %d", what, self.source.path, self.source.step)
            model.load_state_dict(self.source.tensors(WEIGHTS))
        elif rank == 0:
            model.initialize(derive("weights", self.config.seed))
        return model

    def restore(self, comm: Communicator, tensors: State) -> None:
        """Give a resumed run's optimizer and way of syncing what they had."""
        if self.state.step:
            stored = self.source.tensors(TRAINING) if self.source else {}
            transfer.restore(comm, tensors, stored, f"the checkpoint of step {self.state.step}")


@dataclass(frozen=True)
class _Stored:
    """What rank 0 finds in the run directory."""

    settings: Settings
    run: dict[str, Any] | None


def make_plan(given: Settings, comm: Communicator, run_dir: RunDirectory | None, scratch: Path) -> Plan:
    """All ranks call it. It refuses, on all, whatever does not fit together."""
    checkpoint, stored = None, _Stored({}, None)
    with comm.together():
        if run_dir:
            checkpoint = store.newest(run_dir.path)
            stored = _Stored(resume.inherited(run_dir.path, checkpoint, given), checkpoint.run if checkpoint else None)
    stored = comm.broadcast_record(stored, "stored")
    with comm.together():
        config = resume.layered(stored.settings, given, comm.size)
        if checkpoint:
            resume.check_settings(config, checkpoint)
        config.check()
    if stored.run:
        state = RunState.from_json(stored.run)
    else:
        state = RunState(cpu=choose_for_cpu(config.model.dim, all(comm.gather_json(cpu_has_bf16(), "bf16"))))

    idle = state.is_finished(config) and not given.keys() & {"data.train", "data.dev"}
    if all(comm.gather_json(idle, "idle")):
        return Plan(config, state, None, checkpoint)
    corpora = open_corpora(config, comm, scratch)
    with comm.together():
        source = checkpoint
        if checkpoint:
            corpora.require_tokenizer(config.run_dir, checkpoint.tokenizer())
            resume.check_data(config, state, corpora.train_identity, corpora.dev_identity)
        elif config.init_from and comm.rank == 0:
            source = store.find(config.init_from)
            resume.check_init(config, source)
            corpora.require_tokenizer(config.init_from, source.tokenizer())
    state.corpora = corpora.train_identity
    state.dev = corpora.dev_identity
    return Plan(config, state, corpora, source)
