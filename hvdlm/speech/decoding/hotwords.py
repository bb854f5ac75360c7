"""Hotwords: names and terms that are likelier than the model thinks.

Each gets a least probability after any history, as a member of a class in a class-based model would. So one that the
model finds hard to spell gains much, and one that it expects anyway gains nothing. An unfinished hotword has its
probability in advance, and loses that if other letters follow.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

#: The hotwords' probability together, and the most that one of them gets.
_ALL, _ONE = 0.05, 0.002


class Matches(NamedTuple):
    #: The nats that whole hotwords have gained.
    earned: float = 0.0
    #: The letters of each unfinished one, and the sentence's log probability before it.
    begun: tuple[tuple[str, float], ...] = (("", 0.0),)
    #: What the best of those adds for now.
    advance: float = 0.0


class Hotwords:
    def __init__(self, phrases: Iterable[str]) -> None:
        self._whole = {" ".join(words) + " " for phrase in phrases if (words := phrase.casefold().split())}
        self._each = math.log(min(_ONE, _ALL / max(1, len(self._whole))))
        beginnings = Counter(phrase[:end] for phrase in self._whole for end in range(1, len(phrase) + 1))
        self._log_probs = {letters: self._each + math.log(count) for letters, count in beginnings.items()}

    def __bool__(self) -> bool:
        return bool(self._whole)

    def extended(self, before: Matches, letter: str, log_prob: float) -> Matches:
        """`log_prob` is the model's, for the sentence up to this letter."""
        longer = [(letters + letter.casefold(), start) for letters, start in before.begun]
        begun = [(letters, start) for letters, start in longer if letters in self._log_probs]
        gains = [self._each + start - log_prob for letters, start in begun if letters in self._whole]
        earned = max([before.earned, *gains])
        if letter == " ":
            begun.append(("", log_prob + earned))
        best = max((start + self._log_probs[letters] for letters, start in begun if letters), default=-math.inf)
        return Matches(earned, tuple(begun), max(0.0, best - log_prob - earned))
