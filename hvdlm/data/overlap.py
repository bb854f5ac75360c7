"""Finding the sentences of a dev set in a training corpus, and leaving them out."""

import os
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvdlm.common.errors import UserError
from hvdlm.data.corpus import Corpus
from hvdlm.text.form import Form
from hvdlm.text.tokenizer import Encoded

Trace = dict[str, Any]

#: A leak of this share of a dev set is no chance.
NOTABLE = 0.02
_BLOCK = 1 << 16  # sentences
_PROBES = 6
_MIXER = np.uint64(0x9E3779B97F4A7C15)
#: Sentences of fewer bytes, about five English words, recur by chance.
_SHORT = 25
#: The sentences whose digests a run keeps, and how many of them are neighbours.
_TRACED, _STRETCH = 4096, 16
_DIGEST_BYTES = 6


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


class Search:
    """Looks for the sentences of a dev set, in the case and punctuation of each corpus, and returns their numbers."""

    def __init__(self, dev: Corpus) -> None:
        self._dev = dev
        self._texts = [dev.tokenizer.decode(ids) for block in dev.blocks() for ids in block.sentences()]
        self._by_form: dict[Form, Encoded] = {}

    def _encoded(self, form: Form) -> Encoded:
        if form not in self._by_form:
            self._by_form[form] = self._dev.tokenizer.in_form(form).encode_all(self._texts, keep_empty=True)
        return self._by_form[form]

    def in_corpora(self, corpora: Sequence[Corpus]) -> set[int]:
        if any(corpus.fingerprint == self._dev.fingerprint for corpus in corpora):
            return set(range(len(self._dev)))
        return set[int]().union(*(_shared(self._encoded(corpus.form), corpus) for corpus in corpora))

    def in_trace(self, trace: Trace) -> set[int]:
        known = _digests_in(trace)
        sentences = self._encoded(Form(**trace["form"])).sentences()
        return {number for number, ids in enumerate(sentences) if _digest(ids) in known}

    def long(self, numbers: set[int]) -> set[int]:
        """Those that are too long to recur by chance."""
        return {number for number in numbers if len(self._texts[number].encode()) >= _SHORT}

    def is_notable(self, found: set[int], share: float = 1) -> bool:
        """Whether finding these in a `share` of the training text is more than chance."""
        size = len(self._dev)
        return len(self.long(found)) / share >= NOTABLE * size or len(found) / share > size / 2


def locate(fingerprint: str, places: Sequence[str], at_hand: Sequence[Corpus]) -> Corpus | None:
    """A corpus where it was, or under its name beside those at hand, since they may have moved together."""
    paths = [Path(place).expanduser() for place in places]
    folders = {Path(corpus.path).parent for corpus in at_hand}
    candidates = list(at_hand)
    for path in {*paths, *(folder / path.name for folder in folders for path in paths)}:
        with suppress(UserError, OSError):
            candidates.append(Corpus(path))
    return next((corpus for corpus in candidates if corpus.fingerprint == fingerprint), None)


def leaked(dev: Corpus, corpora: Sequence[Corpus]) -> set[int]:
    return Search(dev).in_corpora(corpora)


def trace_of(corpus: Corpus, among: int) -> Trace:
    """What a run keeps of one `among` its corpora, to search it later: its path, and the digests of some sentences."""
    corpus.check_unchanged()
    most = max(1, _TRACED // among)
    numbers = np.arange(min(len(corpus), most))
    if len(corpus) > most:  # in stretches all over the file, since each place costs a read
        stretches = -(-most // _STRETCH)
        numbers += numbers // _STRETCH * (len(corpus) - most) // stretches
    digests = b"".join(_digest(corpus.tokens[corpus.offsets[i] : corpus.offsets[i + 1]]) for i in numbers)
    return {"path": os.path.abspath(corpus.path), "form": asdict(corpus.form), "digests": b64encode(digests).decode()}


def share_in_trace(trace: Trace, sentences: int) -> float:
    return len(b64decode(trace["digests"])) / _DIGEST_BYTES / sentences


def _digest(ids: NDArray[Any]) -> bytes:
    return blake2b(ids.astype("<i4").tobytes(), digest_size=_DIGEST_BYTES).digest()


def _digests_in(trace: Trace) -> set[bytes]:
    joined = b64decode(trace["digests"])
    return {joined[start : start + _DIGEST_BYTES] for start in range(0, len(joined), _DIGEST_BYTES)}


class CorpusSubset(Corpus):
    """A corpus without some of its sentences, for evaluation. It is held in memory."""

    def __init__(self, whole: Corpus, left_out: Sequence[int]) -> None:
        whole.check_unchanged()
        vars(self).update(vars(whole))
        self.sample, self.left_out = whole.sample, len(left_out)
        kept, lengths = np.ones(len(whole), bool), np.diff(whole.offsets)
        kept[list(left_out)] = False
        self.tokens = whole.tokens[kept.repeat(lengths)]
        self.offsets = np.r_[0, lengths[kept].cumsum()]
        if whole.documents is not None:
            self.documents = np.unique(np.r_[0, kept.cumsum()][whole.documents])

        texts = [whole.tokenizer.decode(ids) for ids in np.split(self.tokens, self.offsets[1:-1])]
        self.words = sum(len(text.split()) for text in texts)
        self.bytes = sum(len(text.encode()) + 1 for text in texts)
        self.unknown -= int(np.count_nonzero(whole.tokens[~kept.repeat(lengths)] == whole.tokenizer.ids.unk))

    def check_unchanged(self) -> None:
        pass
