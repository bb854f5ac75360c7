"""Hotwords: names and terms that are likelier than the model thinks.

Each gets a least probability after any history, as a member of a class in a class-based model would. So one that the
model finds hard to spell gains much, and one that it expects anyway gains nothing. An unfinished hotword has its
probability in advance, and loses that if other letters follow.
"""

import logging
import math
from collections import Counter
from collections.abc import Container, Iterable
from typing import NamedTuple

from hvdlm.text.units import SAME_SIGNS, is_own_unit

log = logging.getLogger(__name__)

#: The hotwords' probability together, and the most that one of them gets.
_ALL, _ONE = 0.05, 0.002


class Matches(NamedTuple):
    #: The nats that whole hotwords have gained.
    earned: float = 0.0
    #: The letters of each unfinished one, and the sentence's log probability before it.
    begun: tuple[tuple[str, float], ...] = (("", 0.0),)
    #: What the best of those adds for now.
    advance: float = 0.0

    @property
    def letters(self) -> str:
        """Of the longest unfinished one."""
        return self.begun[0][0] if self.begun else ""


def _folded(text: str) -> str:
    """Without case. Turkish's two kinds of i are one, since a capital I may be either."""
    return text.replace("İ", "i").casefold().replace("ı", "i")


def _spelled(phrase: str, letters: Container[str]) -> str | None:
    """With the space that ends it, where its script has one. None if the recogniser lacks a letter of it."""
    phrase = _folded(phrase)
    usual = (letter if letter in letters else letter.translate(SAME_SIGNS) for letter in phrase)
    words = "".join(" " if letter == "-" and letter not in letters else letter for letter in usual).split()
    if not all(letter in letters for letter in "".join(words)):
        return None
    return " ".join(words) + ("" if is_own_unit(phrase.rstrip()[-1], "mixed") else " ")


class Hotwords:
    def __init__(self, phrases: Iterable[str], units: Iterable[str]) -> None:
        """`units` are what the recogniser can spell."""
        letters = set(_folded("".join(units)))
        spelled = {phrase.strip(): _spelled(phrase, letters) for phrase in phrases if phrase.strip()}
        if odd := [phrase for phrase, found in spelled.items() if found is None]:
            log.warning(
                "%s hotword(s), such as %r, have a character that the recogniser lacks, and are left out; write them "
                "as they are spoken",
                *(len(odd), odd[0]),
            )
        self._whole = {found for found in spelled.values() if found and found.strip()}
        self._each = math.log(min(_ONE, _ALL / max(1, len(self._whole))))
        beginnings = Counter(phrase[:end] for phrase in self._whole for end in range(1, len(phrase) + 1))
        self._log_probs = {letters: self._each + math.log(count) for letters, count in beginnings.items()}

    def __bool__(self) -> bool:
        return bool(self._whole)

    def extended(self, before: Matches, letter: str, log_prob: float) -> Matches:
        """`log_prob` is the model's, for the sentence up to this letter."""
        longer = [(letters + _folded(letter), start) for letters, start in before.begun]
        begun = [(letters, start) for letters, start in longer if letters in self._log_probs]
        gains = [self._each + start - log_prob for letters, start in begun if letters in self._whole]
        earned = max([before.earned, *gains])
        if letter == " " or is_own_unit(letter, "mixed"):
            begun.append(("", log_prob + earned))
        best = max((start + self._log_probs[letters] for letters, start in begun if letters), default=-math.inf)
        return Matches(earned, tuple(begun), max(0.0, best - log_prob - earned))
