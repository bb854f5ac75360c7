"""The parts of a run on one rank, and what the loop asks of them between steps."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hvdlm.checkpoint.format import Contents
from hvdlm.cluster.communicator import Communicator, shared
from hvdlm.config import Config
from hvdlm.data.permutation import derive
from hvdlm.errors import RunError
from hvdlm.model.transformer import Transformer
from hvdlm.scoring.perplexity import measure
from hvdlm.training.corpora import Corpora
from hvdlm.training.feed import Feed
from hvdlm.training.lock import RunLock
from hvdlm.training.meter import Meter
from hvdlm.training.report import Reporter, rates
from hvdlm.training.requests import Watch
from hvdlm.training.saver import Saver
from hvdlm.training.schedule import newbob
from hvdlm.training.state import RunState, Totals
from hvdlm.training.sync import Outcome, Sync


@dataclass
class Lead:
    """What only rank 0 has: the run directory and the user."""

    saver: Saver
    watch: Watch
    reporter: Reporter
    profiler: torch.profiler.profile | None
    lock: RunLock


@dataclass
class Job:
    config: Config
    comm: Communicator
    state: RunState
    corpora: Corpora
    model: Transformer
    feed: Feed
    sync: Sync
    meter: Meter
    lead: Lead | None = None

    @property
    def training_tensors(self) -> dict[str, Tensor]:
        return {**self.sync.optimizer.state, **self.sync.state}

    def seed_dropout(self) -> None:
        """Derived instead of stored, so that a resumed run draws what an undisturbed one would."""
        if self.config.model.dropout:
            torch.manual_seed(derive("dropout", self.config.seed, self.state.step, self.comm.rank))

    def account(self, outcome: Outcome, lr: float, done: float, pausing: bool) -> None:
        outcome.totals.add(self.meter.lap())
        self.state.totals.add(outcome.totals)
        if self.lead:
            self.lead.reporter.step(self.state, outcome, lr, done, pausing)
            if self.lead.profiler:
                self.lead.profiler.step()
        if (outcome.failing or 0) >= self.config.train.max_skipped_steps:
            raise self._diverged(f"{outcome.failing} steps in a row had a non-finite loss or gradient")

    def end_sub_epoch(self, lr: float) -> float | None:
        """Evaluate and record. Returns the first dev set's perplexity."""
        state, (epoch, sub_epoch) = self.state, divmod(self.state.position.sub_epoch - 1, self.config.data.epoch_split)
        dev = self._evaluate()
        if not state.totals.tokens or not all(math.isfinite(result["ppl"]) for result in dev):
            raise self._diverged("the loss is not finite at the end of a sub-epoch")
        record: dict[str, Any] = {"event": "sub_epoch", "epoch": epoch + 1, "sub_epoch": sub_epoch + 1}
        record.update(step=state.step, sentences=state.totals.sentences, tokens=state.totals.tokens, lr=lr)
        record.update(rates(state.totals), seconds=state.totals.seconds)
        record.update(world_size=self.comm.size, backend=self.comm.backend)
        if dev:
            record.update(dev_ppl=dev[0]["ppl"], dev_word_ppl=dev[0]["word_ppl"], dev=dev)
        state.records.append(record)
        state.totals = Totals()
        history = [record["dev_ppl"] for record in state.records if "dev_ppl" in record]
        state.lr_factor = newbob(self.config.optim, state.lr_factor, history)
        with self.comm.together():
            if self.lead:
                self.lead.lock.check()
                self.lead.reporter.sub_epoch(record)
        return record.get("dev_ppl")

    def _evaluate(self) -> list[dict[str, Any]]:
        self.model.eval()
        results, dtype = [], self.feed.backprop.dtype
        with torch.autocast(self.feed.backprop.device.type, dtype, dtype != torch.float32):
            for corpus in self.corpora.dev:
                blocks = corpus.blocks(self.comm.rank, self.comm.size)
                total = measure(self.model, corpus.tokenizer, blocks, self.comm, self.config.train.micro_batch_tokens)
                results.append({"file": corpus.path, "ppl": total.ppl, "word_ppl": total.word_ppl})
        self.model.train()
        return results

    def save(self, dev_ppl: float | None, wait: bool) -> None:
        with self.comm.together():
            if self.lead:
                if not self.sync.flat.weights.sum().isfinite():
                    raise self._diverged("the weights are not finite")
                weights, run = self.model.state_dict(), self.state.to_json()
                tokenizer, training = self.corpora.tokenizer, self.training_tensors
                self.lead.saver.save(Contents(self.config, tokenizer, weights, self.state.step, dev_ppl, run, training))
                self.lead.watch.saved()
                if wait:
                    self.lead.saver.wait()

    def _diverged(self, what: str) -> RunError:
        return shared(
            RunError(
                f"training diverged at step {self.state.step}: {what}. Earlier checkpoints are whole; "
                "run the same command with a lower optim.lr (on fp16, also try train.precision=fp32)"
            )
        )
