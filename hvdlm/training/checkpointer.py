"""Between the state of all ranks and a checkpoint: restoring it, saving it, and rescuing the last whole step."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from torch import Tensor

from hvdlm.checkpoint.format import TRAINING, Contents
from hvdlm.checkpoint.state import State
from hvdlm.cluster.communicator import RankLost
from hvdlm.cluster.connect import Cluster
from hvdlm.config import Config
from hvdlm.data.corpus import Overwritten
from hvdlm.errors import Diverged, Error
from hvdlm.model.transformer import Transformer
from hvdlm.optim.average import MovingAverage
from hvdlm.optim.optimizer import Optimizer
from hvdlm.runs import disks, transfer
from hvdlm.runs.catalog import Origin
from hvdlm.runs.directory import RunDirectory
from hvdlm.runs.state import RunState
from hvdlm.sync.base import Sync
from hvdlm.text.tokenizer import Tokenizer


@dataclass
class Checkpointer:
    cluster: Cluster
    #: Only ranks that keep the run on their disk have one.
    run_dir: RunDirectory | None
    config: Config
    tokenizer: Tokenizer
    #: The trainer advances it.
    state: RunState
    model: Transformer
    optimizer: Optimizer
    sync: Sync
    average: MovingAverage

    def __post_init__(self) -> None:
        self._start = self.state.step, self.state.position
        #: After a failure, the last whole step in host memory, if this rank has it.
        self.rescued: Contents | None = None

    @property
    def tensors(self) -> State:
        """What a checkpoint holds besides the weights."""
        return State.joined([self.optimizer.state, self.sync.state, self.average.state])

    def restore(self, origin: Origin) -> None:
        """Give a resumed run's optimizer, way of syncing and moving average what they had. All ranks call it."""
        if step := origin.state.step:
            stored = origin.source.tensors(TRAINING) if origin.source else {}
            transfer.restore(self.cluster.comm, self.tensors, stored, f"the checkpoint of step {step}", origin.root)

    def save(self, wait: bool) -> None:
        """All ranks call it, once they have the same weights. It goes on in the background, unless told to `wait`."""
        self.sync.align()
        contents = self.collect(keep=self.run_dir is not None)
        with self.cluster.comm.together():
            if self.run_dir:
                if not self.sync.flat.weights.sum().isfinite():
                    raise Diverged(self.state.step, "the weights are not finite")
                self.run_dir.save(contents, wait)

    def collect(self, keep: bool = True) -> Contents:
        """All ranks call it, and those that `keep` it get the whole state."""
        training = transfer.collect(self.cluster.comm, self.tensors, keep)
        return self._contents(self.sync.flat.weights, self.state, training)

    @contextmanager
    def rescuing(self) -> Iterator[None]:
        """Save the last whole step if training fails in a way that casts no doubt on it."""
        try:
            yield
        except Exception as error:
            if isinstance(error, RankLost | Overwritten) or not isinstance(error, Error):
                with suppress(RuntimeError, MemoryError):  # a GPU that has failed may give nothing back
                    self.rescued = self._last_whole_step()
            if self.rescued:
                disks.save_last(self.config.run_path, self.cluster.job, self.rescued, self.run_dir is not None)
            raise

    def _last_whole_step(self) -> Contents | None:
        """The way of syncing gives the weights and their place in the data as one value, so the two always agree."""
        agreed = self.sync.last_agreed()
        if not agreed or not agreed.weights.sum().isfinite():
            return None
        step, position = (agreed.last.step, agreed.last.after) if agreed.last else self._start
        if not step:
            return None
        state = replace(self.state, step=step, position=position, totals=replace(self.state.totals))
        state.totals.add(agreed.unreported.totals)
        if (state.stable_step or 0) > step:
            state.stable_step = None
        training = {entry.name: entry.tensor for entry in self.tensors.entries}
        return self._contents(agreed.weights, state, training).on_cpu()

    def _contents(self, flat_weights: Tensor, state: RunState, training: dict[str, Tensor]) -> Contents:
        weights = {**self.model.state_dict(), **self.sync.flat.views(self.average.model_for(flat_weights))}
        return Contents(self.config, self.tokenizer, weights, state.step, state.dev_ppl, state.to_json(), training)
