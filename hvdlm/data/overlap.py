"""Finding the sentences of a dev set in a training corpus."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hvdlm.data.corpus import Corpus
from hvdlm.errors import UserError

log = logging.getLogger(__name__)

_BLOCK = 1 << 16  # sentences
_PROBES = 6
_MIXER = np.uint64(0x9E3779B97F4A7C15)
#: Sentences of fewer bytes, about five English words, recur by chance.
_SHORT = 25
_NOTABLE = 0.02
_MOST_SOUGHT = 20_000


def shared_sentences(dev: Corpus, corpora: Sequence[Corpus], every: int = 1) -> list[int]:
    """The numbers of `dev`'s sentences that the `corpora` hold too. Only `every` so many of them are looked for."""
    missing = defaultdict(list)
    for number in range(0, len(dev), every):
        missing[_sentence(dev, number).tobytes()].append(number)
    sketches = np.unique(_sketches(dev, 0, len(dev))[::every])
    found: list[int] = []
    for corpus in corpora:
        for first in range(0, len(corpus), _BLOCK):
            corpus.check_unchanged()
            theirs = _sketches(corpus, first, first + _BLOCK)
            alike = sketches.take(np.searchsorted(sketches, theirs), mode="clip") == theirs
            for number in (first + np.flatnonzero(alike)).tolist():
                found += missing.pop(_sentence(corpus, number).tobytes(), [])
    return found


def _sentence(corpus: Corpus, number: int) -> NDArray[np.integer]:
    return corpus.tokens[corpus.offsets[number] : corpus.offsets[number + 1]]


def _sketches(corpus: Corpus, first: int, last: int) -> NDArray[np.uint64]:
    """A digest of each sentence's length and a few of its tokens, which rules out nearly all others."""
    offsets = corpus.offsets[first : last + 1]
    starts, lengths = offsets[:-1], np.diff(offsets)
    result = lengths.astype(np.uint64)
    for probe in range(_PROBES):
        result = result * _MIXER + corpus.tokens[starts + lengths * probe // _PROBES]
    return result


def check_for_leaks(dev_sets: Sequence[Corpus], corpora: Sequence[Corpus], new_run: bool) -> None:
    """The first dev set picks the model, so a new run is refused if that set is mostly training text."""
    for dev in dev_sets:
        every = -(-len(dev) // _MOST_SOUGHT)
        found, sought = shared_sentences(dev, corpora, every), len(range(0, len(dev), every))
        leak = f"{len(found):,} of {sought:,} sentences of {dev.path} are in the training text too"
        remedy = f"dump the training text with --exclude {dev.path}"
        mostly = len(found) > sought / 2
        if mostly and new_run and dev is dev_sets[0]:
            raise UserError(
                f"{leak}, so it cannot tell a good model from an overfitted one; {remedy}, or give held-out text "
                "first in data.dev"
            )
        long = sum(len(dev.tokenizer.decode(_sentence(dev, number)).encode()) >= _SHORT for number in found)
        if mostly or long >= _NOTABLE * sought:
            log.warning("%s, so its perplexity will look better than it is; %s", leak, remedy)
