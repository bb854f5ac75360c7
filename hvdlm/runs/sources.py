"""Where a resume takes its state from: the newest of the checkpoints on any host, or of what ranks have in memory."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import WEIGHTS, Checkpoint, Contents
from hvdlm.cluster.communicator import Communicator, shared
from hvdlm.config import flatten
from hvdlm.errors import UserError, from_os_error
from hvdlm.text.tokenizer import Tokenizer


class InMemory:
    """What a survivor has kept, read like a checkpoint."""

    path = "the survivors' memory"

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self.config = contents.config
        self.settings = flatten(contents.config)
        self.step = contents.step
        self.run = contents.run

    def tokenizer(self) -> Tokenizer:
        return self._contents.tokenizer

    def tensors(self, name: str) -> Mapping[str, Tensor]:
        return self._contents.weights if name == WEIGHTS else self._contents.training or {}


Source = Checkpoint | InMemory


@dataclass(frozen=True)
class _Offer:
    step: int
    sub_epochs: int
    #: Why it offers nothing, if that is an error.
    problem: str | None


def find_newest(
    comm: Communicator, run_dir: Path, memory: Contents | None, anywhere: bool
) -> tuple[int, Source | None]:
    """The rank that has the newest state, and on that rank the state. All ranks call it.

    Other disks than rank 0's count if `anywhere`, or if their checkpoint was saved with `every_host`.
    """
    places = comm.gather_json(f"{socket.gethostname()}:{run_dir.resolve()}", "places")
    glimpse = store.glimpse(run_dir) if places.index(places[comm.rank]) == comm.rank else None
    counts = comm.rank == 0 or bool(glimpse and (anywhere or glimpse.settings.get("checkpoint.every_host")))
    source: Source | None = InMemory(memory) if memory else None
    problem = None
    # Checking a checkpoint's files takes time, so each disk does it only if it may have the newest. Rank 0's is first.
    for my_turn in (comm.rank == 0, comm.rank > 0):
        known = max(comm.gather_json(source.step if source else -1, "known"))
        if my_turn and counts and max(map(store.step_of, store.listed(run_dir)), default=-1) > known:
            found, problem = _newest_on_disk(run_dir)
            source = found if found and found.step > known else source

    records = source.run["records"] if source and source.run else []
    offers = comm.gather_records(_Offer(source.step if source else -1, len(records), problem), "offers")
    root = max(range(comm.size), key=lambda rank: (offers[rank].step, offers[rank].sub_epochs))
    problems = [offer.problem for offer in offers if offer.problem]
    if problems and offers[root].step < 0:
        raise shared(UserError(problems[0]))
    return root, source if comm.rank == root else None


def _newest_on_disk(run_dir: Path) -> tuple[Checkpoint | None, str | None]:
    try:
        return store.newest(run_dir), None
    except UserError as error:  # another host may have a whole one
        return None, str(error)
    except OSError as error:
        return None, str(from_os_error(error))
