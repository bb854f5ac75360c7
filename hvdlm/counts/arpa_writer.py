"""Writing a Kneser-Ney model as an ARPA file, a stretch of n-grams at a time."""

from collections.abc import Iterator
from typing import IO

import numpy as np

from hvdlm.cluster.cores import usable_cores
from hvdlm.common.console import progress_bar
from hvdlm.common.jit import compiled
from hvdlm.counts.buckets import in_order
from hvdlm.counts.kneser_ney import CorpusCounts, KneserNey
from hvdlm.counts.tree import Array
from hvdlm.text.tokenizer import Tokenizer
from hvdlm.text.vocabularies import arpa_names

_STRETCH = 1 << 17
_START, _END, _UNKNOWN = "<s>", "</s>", "<unk>"
#: A number is spelled from a string for its thousandths, and one for its next three digits.
_THOUSANDTHS = [f"-{value / 1000:.3f}" for value in range(99_001)]
_DIGITS = [f"{value:03d}" for value in range(1000)]


def _words(tokenizer: Tokenizer) -> list[str]:
    """ARPA's name for each id."""
    ids = tokenizer.ids
    words = arpa_names(["" if piece in (_START, _END, _UNKNOWN) else piece for piece in tokenizer.pieces])
    for number, symbol in [(ids.bos, _START), (ids.eos, _END), (ids.unk, _UNKNOWN)]:
        if number is not None:
            words[number] = symbol
    return words


class _Lines:
    """Each line is a row of indices into one table of strings."""

    def __init__(self, words: list[str]) -> None:
        groups = {
            "nothing": [""],
            "space": [" "],
            "tab": ["\t"],
            "newline": ["\n"],
            "start": [_START],
            "word": words,
            "thousandths": _THOUSANDTHS,
            "digits": _DIGITS,
        }
        self.first = dict(zip(groups, np.cumsum([0, *map(len, groups.values())]).tolist(), strict=False))
        strings = [string.encode() for group in groups.values() for string in group]
        self._bytes = np.frombuffer(b"".join(strings), np.uint8)
        self._bounds = np.cumsum([0, *map(len, strings)])

    def logarithms(self, probabilities: Array) -> list[Array]:
        millionths = np.rint(-1e6 * np.log10(probabilities.clip(1e-99, 1))).astype(np.int64)
        return [self.first["thousandths"] + millionths // 1000, self.first["digits"] + millionths % 1000]

    def text(self, columns: list[Array | int]) -> Array:
        return _joined(self._bytes, self._bounds, np.stack(np.broadcast_arrays(*columns), 1).ravel())


@compiled
def _joined(table: Array, bounds: Array, strings: Array) -> Array:
    size = 0
    for string in strings:
        size += bounds[string + 1] - bounds[string]
    text, size = np.empty(size, np.uint8), 0
    for string in strings:
        for place in range(bounds[string], bounds[string + 1]):
            text[size] = table[place]
            size += 1
    return text


class ArpaWriter:
    def __init__(self, model: KneserNey, tokenizer: Tokenizer) -> None:
        self._model, self._ids = model, tokenizer.ids
        self._lines = _Lines(_words(tokenizer))
        #: The start symbol is never predicted, and has a line of its own.
        self._unigrams = np.array([i for i in range(self._ids.size) if i != self._ids.bos or i == self._ids.eos])

    def write(self, file: IO[bytes]) -> list[int]:
        """Returns the number of n-grams of each order."""
        counts = [len(self._unigrams), *(len(level.followers) for level in self._model.levels[1:])]
        symbols = self._own_symbols()
        listed = [counts[0] + len(symbols), *counts[1:]]
        with progress_bar("writing n-grams", sum(counts), "n-gram") as advance:
            _say(file, "\\data\\", *(f"ngram {order}={count}" for order, count in enumerate(listed, 1)))
            for depth, count in enumerate(counts):
                _say(file, "", f"\\{depth + 1}-grams:", *([] if depth else symbols))
                for done, text in in_order(self._stretch, _stretches(depth, count), usable_cores()):
                    file.write(text.data)
                    advance(done)
            _say(file, "", "\\end\\")
        return listed

    def _own_symbols(self) -> list[str]:
        """The unigrams that no id stands for. KenLM wants an unknown word even where every text can be spelled."""
        (backoff,) = self._backoffs(np.array([[self._ids.eos]], np.int32))
        start = f"-99\t{_START}\t{np.log10(backoff):.6f}"
        return [start, f"-99\t{_UNKNOWN}"] if self._ids.unk is None else [start]

    def _backoffs(self, contexts: Array) -> Array:
        return 1 - CorpusCounts(self._model, contexts).kept()[-1]

    def _ngrams(self, depth: int, places: Array) -> Array:
        """[depth + 1, places]: the last token, and then its context from the nearest token on."""
        if not depth:
            return self._unigrams[None, places].astype(np.int32)
        levels = self._model.levels
        ngrams = np.empty((depth + 1, len(places)), np.int32)
        ngrams[0] = levels[depth].followers[places]
        contexts = _owners(levels[depth].first_follower, places)
        for at in range(depth, 0, -1):
            ngrams[at] = levels[at].oldest[contexts]
            contexts = _owners(levels[at - 1].first_child, contexts)
        return ngrams

    def _stretch(self, stretch: tuple[int, Array]) -> tuple[int, Array]:
        lines, first, eos = self._lines, self._lines.first, self._ids.eos
        ngrams = self._ngrams(*stretch)
        targets, contexts = ngrams[0], ngrams[1:]
        counts = CorpusCounts(self._model, contexts)
        columns: list[Array | int] = [*lines.logarithms((counts.weights() * counts.probabilities(targets)).sum(0))]
        columns.append(first["tab"])
        for tokens in contexts[::-1]:
            columns += [np.where(tokens == eos, first["start"], first["word"] + tokens), first["space"]]
        columns.append(first["word"] + targets)
        if len(ngrams) < self._model.order:
            backoffs = self._backoffs(ngrams)
            is_context = (backoffs < 1) & (targets != eos)
            columns += [
                np.where(is_context, part, first["nothing"]) for part in [first["tab"], *lines.logarithms(backoffs)]
            ]
        return len(targets), lines.text([*columns, first["newline"]])


def _stretches(depth: int, count: int) -> Iterator[tuple[int, Array]]:
    return ((depth, np.arange(start, min(count, start + _STRETCH))) for start in range(0, count, _STRETCH))


def _owners(firsts: Array, places: Array) -> Array:
    """The list that each place is in. With unlike types, NumPy would convert all of `firsts`."""
    return np.searchsorted(firsts, places.astype(firsts.dtype), "right") - 1


def _say(file: IO[bytes], *lines: str) -> None:
    file.write("".join(f"{line}\n" for line in lines).encode())
