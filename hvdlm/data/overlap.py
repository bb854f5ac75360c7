"""Finding the sentences of a dev set in a training corpus."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from hvdlm.data.corpus import Corpus
from hvdlm.errors import UserError
from hvdlm.text.form import Form
from hvdlm.text.tokenizer import Encoded

log = logging.getLogger(__name__)

_BLOCK = 1 << 16  # sentences
_PROBES = 6
_MIXER = np.uint64(0x9E3779B97F4A7C15)
#: Sentences of fewer bytes, about five English words, recur by chance.
_SHORT = 25
_NOTABLE = 0.02
_MOST_SOUGHT = 20_000


def _shared(block: Encoded, corpus: Corpus) -> set[int]:
    """The indices of the sentences in `block` that also occur in `corpus`."""
    missing = defaultdict(list)
    for number, sentence in enumerate(block.sentences()):
        missing[sentence.tobytes()].append(number)
    sketches = np.unique(_sketches(block.tokens.astype(np.uint32), np.r_[0, block.lengths.cumsum()]))
    found: set[int] = set()
    for first in range(0, len(corpus) if missing else 0, _BLOCK):
        corpus.check_unchanged()
        offsets = corpus.offsets[first : first + _BLOCK + 1]
        theirs = _sketches(corpus.tokens, offsets)
        for i in np.flatnonzero(sketches.take(np.searchsorted(sketches, theirs), mode="clip") == theirs):
            found.update(missing.pop(corpus.tokens[offsets[i] : offsets[i + 1]].astype(np.int32).tobytes(), []))
    return found


def _sketches(tokens: NDArray[np.unsignedinteger], offsets: NDArray[np.int64]) -> NDArray[np.uint64]:
    """A digest of each sentence's length and a few of its tokens, which rules out nearly all others."""
    starts, lengths = offsets[:-1], np.diff(offsets)
    result = lengths.astype(np.uint64)
    for probe in range(_PROBES):
        result = result * _MIXER + tokens[starts + lengths * probe // _PROBES]
    return result


def leaked(dev: Corpus, corpora: Sequence[Corpus], every: int = 1) -> list[str]:
    """The sentences of `dev` that occur in `corpora`, in each corpus's form. Only one in `every` is checked."""
    offsets = dev.offsets
    texts = [dev.tokenizer.decode(dev.tokens[offsets[i] : offsets[i + 1]]) for i in range(0, len(dev), every)]

    @cache
    def encoded(form: Form) -> Encoded:
        return dev.tokenizer.in_form(form).encode_all(texts, keep_empty=True)

    found = set[int]().union(*(_shared(encoded(corpus.form), corpus) for corpus in corpora))
    return [texts[number] for number in found]


def check_for_leaks(dev_sets: Sequence[Corpus], corpora: Sequence[Corpus], new_run: bool) -> None:
    """The first dev set picks the model, so a new run is refused if that set is mostly training text."""
    for dev in dev_sets:
        every = -(-len(dev) // _MOST_SOUGHT)
        found, sought = leaked(dev, corpora, every), len(range(0, len(dev), every))
        leak = f"{len(found):,} of {sought:,} sentences of {dev.path} are in the training text too"
        remedy = f"dump the training text with --exclude {dev.path}"
        mostly = len(found) > sought / 2
        if mostly and new_run and dev is dev_sets[0]:
            raise UserError(
                f"{leak}, so it cannot tell a good model from an overfitted one; {remedy}, or give held-out text "
                "first in data.dev"
            )
        if mostly or sum(len(text.encode()) >= _SHORT for text in found) >= _NOTABLE * sought:
            log.warning("%s, so its perplexity will look better than it is; %s", leak, remedy)
