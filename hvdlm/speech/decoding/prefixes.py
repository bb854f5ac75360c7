"""The hypotheses of a search: beginnings of sentences, with their scores from all but the recogniser."""

import heapq
import math
from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import NamedTuple

from hvdlm.speech.decoding.alphabet import as_text
from hvdlm.speech.decoding.hotwords import Hotwords, Matches
from hvdlm.speech.decoding.look_ahead import Beginning, LookAhead
from hvdlm.speech.decoding.piece_tree import PieceTree
from hvdlm.text.reading import is_unicode
from hvdlm.text.tokenizer import Tokenizer
from hvdlm.text.units import Unit, is_own_unit

#: Prefixes that end with so many equal letters will fare almost alike, so only the best goes on.
_TAIL = 9
#: Most paths through a lattice spell something new, but a search for them must end.
_PATHS_PER_TEXT = 4


class Scores(NamedTuple):
    total: float
    #: The nats that hotwords have added to the model's.
    gain: float


class Trail:
    """A prefix's letters, from the last one back. It outlives the prefix, and keeps none of the model's memory."""

    __slots__ = ("before", "letter", "rivals")

    def __init__(self, before: "Trail | None", letter: str) -> None:
        self.before, self.letter = before, letter
        #: Those that it replaced, with the frame, and how far they were behind.
        self.rivals: dict[Trail, tuple[int, Scores]] | None = None


class Prefix:
    """Most are dropped at once. So until it is `settled`, its `beginning` and its `trail` lack its last letter."""

    __slots__ = ("beginning", "children", "matches", "score", "tail", "trail", "words")

    def __init__(
        self, trail: Trail, beginning: Beginning, tail: str, words: int, matches: Matches, score: float
    ) -> None:
        self.trail, self.beginning = trail, beginning
        self.tail, self.words, self.matches = tail, words, matches
        #: The weighted log probability, with the bonus of each word that has begun.
        self.score = score
        #: None until it is settled.
        self.children: dict[str, Prefix] | None = None


class Prefixes:
    """Makes and scores them, with one set of weights."""

    def __init__(
        self,
        pieces: PieceTree,
        tokenizer: Tokenizer,
        hotwords: Hotwords,
        unit: Unit,
        lm_weight: float,
        word_bonus: float,
    ) -> None:
        self._look_ahead, self._hotwords = LookAhead(pieces), hotwords or None
        self.lm_weight, self.word_bonus = lm_weight, word_bonus
        self._letters = cache(lambda letter: _as_read(letter, tokenizer, pieces.has_spaces, unit))

    def start(self) -> Prefix:
        prefix = Prefix(Trail(None, ""), self._look_ahead.start(), " ", 0, Matches(), 0.0)
        prefix.children = {}
        self._score(prefix)
        return prefix

    def extended(self, prefix: Prefix, text: str) -> Prefix:
        """The same text always gives the same prefix, as long as an earlier one of it lives."""
        for letter in text:
            if letter != " " or prefix.tail[-1] != " ":
                children = self.settle(prefix) if prefix.children is None else prefix.children
                if letter not in children:
                    children[letter] = self._child(prefix, letter)
                prefix = children[letter]
        return prefix

    def _child(self, prefix: Prefix, letter: str) -> Prefix:
        spelling, is_a_unit = self._letters(letter)
        beginning, matches, tail = prefix.beginning, prefix.matches, prefix.tail
        if len(spelling) == 1 and (chance := beginning.chance_of(spelling[0])):
            log_prob = beginning.log_prob + math.log(chance)
        else:
            log_prob = self._look_ahead.extended(beginning, spelling).log_prob
        if self._hotwords is not None:
            matches = self._hotwords.extended(matches, letter, log_prob)
            log_prob += matches.earned + matches.advance
        words = prefix.words + (is_a_unit or tail[-1] == " ")
        score = self.lm_weight * log_prob + self.word_bonus * words
        return Prefix(prefix.trail, beginning, tail[1 - _TAIL :] + letter, words, matches, score)

    def settle(self, prefix: Prefix) -> dict[str, Prefix]:
        if prefix.children is None:
            letter = prefix.tail[-1]
            prefix.children = {}
            prefix.trail = Trail(prefix.trail, letter)
            prefix.beginning = self._look_ahead.extended(prefix.beginning, self._letters(letter)[0])
        return prefix.children

    def judge_again(self, prefix: Prefix) -> None:
        """After the model has read what it wanted. An unfinished hotword keeps the probability that it was given."""
        before, matches = prefix.beginning.log_prob, prefix.matches
        self._look_ahead.judge(prefix.beginning)
        if matches.advance:
            prefix.matches = matches._replace(advance=max(0.0, matches.advance + before - prefix.beginning.log_prob))
        self._score(prefix)

    def _score(self, prefix: Prefix) -> None:
        log_prob = prefix.beginning.log_prob + prefix.matches.earned + prefix.matches.advance
        prefix.score = self.lm_weight * log_prob + self.word_bonus * prefix.words


def _as_read(letter: str, tokenizer: Tokenizer, has_spaces: bool, unit: Unit) -> tuple[bytes, bool]:
    """The letter in the model's case and punctuation, and whether it gets a word bonus even inside a word."""
    if letter == " ":
        return b" " * has_spaces, False
    if not is_unicode(letter):  # a part of a character
        return letter.encode(errors="surrogateescape"), False
    (before, *_), spelled = tokenizer.words("a"), " ".join(tokenizer.words(f"a{letter}a"))
    return spelled[len(before) : -len(before)].encode(), is_own_unit(letter, unit)


def best_paths(ends: list[tuple[Trail, Scores]], most: int) -> Iterator[tuple[str, Scores]]:
    """The lattice's distinct texts, the best first.

    A rival on a path's trail may replace that path's beginning, and then a rival from an earlier frame may do so again.
    """
    numbers, seen = count(), set[str]()
    heap = [(-scores.total, next(numbers), trail, "", math.inf, scores) for trail, scores in ends]
    heapq.heapify(heap)
    for _ in range(_PATHS_PER_TEXT * most):
        if not heap or len(seen) == most:
            return
        _, _, last, text, joined_at, scores = heapq.heappop(heap)
        trail: Trail | None = last
        while trail:
            for rival, (frame, behind) in (trail.rivals or {}).items():
                if frame < joined_at:
                    theirs = Scores(scores.total - behind.total, scores.gain - behind.gain)
                    heapq.heappush(heap, (-theirs.total, next(numbers), rival, text, frame, theirs))
            text = trail.letter + text
            trail = trail.before
        if (text := as_text(text)) not in seen:
            seen.add(text)
            yield text, scores
