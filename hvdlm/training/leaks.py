"""Keeping the dev sets held out: from the run's corpora, and from those of its base and its teachers.

Sentences that were trained on are left out of every figure. A run settles them at its first evaluation and stores
them, so its figures stay comparable whatever files a later start finds.
"""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property

from hvdlm.checkpoint.lineage import Ancestor, SeenCorpus, texts_among
from hvdlm.cluster.connect import Cluster
from hvdlm.common.errors import UserError
from hvdlm.data.corpus import Corpus
from hvdlm.data.overlap import NOTABLE, CorpusSubset, Search, locate, share_in_trace
from hvdlm.runs.run_state import RunState

log = logging.getLogger(__name__)


class Leaks:
    """All ranks make one. Each host searches the corpora that it has."""

    def __init__(
        self,
        dev: Sequence[Corpus],
        train: Sequence[Corpus],
        state: RunState,
        cluster: Cluster,
        new_teachers: Sequence[Ancestor],
    ) -> None:
        self._dev, self._train, self._state, self._comm = dev, train, state, cluster.comm
        if (state.start_ppl or state.dev_ppls) and not state.left_out:  # its earlier figures are of the whole sets
            state.left_out = {corpus.fingerprint: [] for corpus in dev}
        self._settled = dict(state.left_out)
        self._found: dict[str, list[int]] = {corpus.fingerprint: [] for corpus in dev}
        self._of_new_teachers = {text["fingerprint"] for text in texts_among(new_teachers)}

        own = {corpus.fingerprint for corpus in train}
        inherited = [text for text in texts_among(state.ancestors) if dev and text["fingerprint"] not in own]
        located = (
            locate(text["fingerprint"], text["paths"], [*dev, *train]) for text in inherited if cluster.leads_host
        )
        self._inherited = [corpus for corpus in located if corpus]
        by_rank = self._comm.gather_json([corpus.fingerprint for corpus in self._inherited], "inherited")
        self._gone = [text for text in inherited if not any(text["fingerprint"] in theirs for theirs in by_rank)]

    @property
    def further_bytes(self) -> int:
        """What `search` reads besides the run's own corpora."""
        return sum(corpus.file_size for corpus in self._inherited)

    def search(self) -> None:
        """It takes no collective, so it may run in the background."""
        for dev in self._dev:
            search = Search(dev)
            own = search.in_corpora(self._train)
            inherited = {corpus.fingerprint: search.in_corpora([corpus]) for corpus in self._inherited}
            inherited |= {text["fingerprint"]: self._in_trace(search, dev, text) for text in self._gone}
            if dev is self._dev[0] and dev.fingerprint in self._settled:
                taught = set[int]().union(*(inherited.get(text, ()) for text in self._of_new_teachers))
                _require_no_new_leak(search, dev, taught.difference(own, self._settled[dev.fingerprint]))

            found = own.union(*inherited.values())
            if not search.is_notable(found):
                found = search.long(found)  # the short ones belong to any text of this kind
            self._judge(dev, found, is_inherited=not found <= own)
            if len(found) < len(dev):
                self._found[dev.fingerprint] = sorted(found)

    def _picks_model(self, dev: Corpus) -> bool:
        """Whether it is about to, so that it can still be exchanged for another."""
        return dev is self._dev[0] and dev.fingerprint not in self._settled

    def _in_trace(self, search: Search, dev: Corpus, text: SeenCorpus) -> set[int]:
        """For a corpus that is gone. A sample of it can show a leak, but cannot name all of its sentences."""
        place = text["paths"][0] if text["paths"] else "its place"
        gone = f"a corpus of the base or a teacher, which is no longer at {place}"
        if not text["trace"]:
            log.warning("%s cannot be checked against %s; put that back to have it checked", dev.path, gone)
            return set()
        found, share = search.in_trace(text["trace"]), share_in_trace(text["trace"], text["counts"]["sentences"])
        is_unchecked = dev.fingerprint not in self._settled or text["fingerprint"] in self._of_new_teachers
        if share < 1 and is_unchecked:
            if search.is_notable(found, share):
                raise UserError(
                    f"{dev.path} has sentences of {gone}; put that back, so that they can be left out, or give other "
                    "text in data.dev"
                )
            log.info("%s is checked against only %.2g%% of %s", dev.path, 100 * share, gone)
        return found

    def _judge(self, dev: Corpus, found: set[int], is_inherited: bool) -> None:
        where, remedy = "the training text", f"dump the training text with --exclude {dev.path}"
        if is_inherited:
            where, remedy = "the training text of this run, its base or a teacher", "give text that none of them saw"
        leak = f"{len(found):,} of {len(dev):,} sentences of {dev.path} are in {where} too"
        if len(found) > len(dev) / 2 and self._picks_model(dev):
            raise UserError(
                f"{leak}, so it cannot tell a good model from an overfitted one; {remedy}, or put held-out text "
                "first in data.dev"
            )
        left_out = self._settled.get(dev.fingerprint, found if len(found) < len(dev) else ())
        if left_out:
            rest = f"{len(dev) - len(left_out):,}"
            log.info("%s, so its figures are those of %s others. To use all, %s", leak, rest, remedy)
        if len(found.difference(left_out)) >= NOTABLE * len(dev):
            log.warning("%s, and its figures include them, so they are not those of held-out text", leak)

    def held_out(self, searched: Future[None]) -> list[Corpus]:
        """The dev sets without the sentences that were trained on. All ranks call it."""
        state = self._state
        if any(dev.fingerprint not in state.left_out for dev in self._dev):
            with self._comm.together():
                searched.result()
            by_rank = self._comm.gather_json(self._found, "leaks")
            for dev in self._dev:
                found = sorted({number for theirs in by_rank for number in theirs[dev.fingerprint]})
                state.left_out.setdefault(dev.fingerprint, found if len(found) < len(dev) else [])
        return self._parts

    @cached_property
    def _parts(self) -> list[Corpus]:
        left_out = self._state.left_out
        return [CorpusSubset(dev, left_out[dev.fingerprint]) if left_out[dev.fingerprint] else dev for dev in self._dev]


def _require_no_new_leak(search: Search, dev: Corpus, taught: set[int]) -> None:
    if search.is_notable(taught):
        raise UserError(
            f"a new teacher was trained on {len(taught):,} of {len(dev):,} sentences of {dev.path}, which this run's "
            "figures include; give another train.teacher, or begin a new run_dir with init_from, which leaves them out"
        )
