"""Telling the user why a tokenizer does not fit a text."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from hvdlm.text.normalizing import Normalizer
from hvdlm.text.tokenizer import UNKNOWN_WORDS, Encoded, Tokenizer

log = logging.getLogger(__name__)

_SAMPLE = 20_000  # characters
_FLATTERS = "unknowns make a perplexity look better than it is"


@dataclass
class Misfits:
    """Counts what a tokenizer could not spell, and keeps the start of the text to find out why."""

    tokenizer: Tokenizer
    words: int = 0
    unknown: int = 0
    literal: int = 0
    lost: Counter[str] = field(default_factory=Counter)
    sample: list[str] = field(default_factory=list)

    def add(self, block: Encoded) -> Encoded:
        self.words += block.words
        self.unknown += int(np.count_nonzero(block.tokens == self.tokenizer.ids.unk))
        self.literal += block.literal_unknown
        self.lost += block.lost
        return block

    def add_sample(self, records: Sequence[str]) -> None:
        if not self.sample:
            text = " ".join(word for record in records[:1000] for word in self.tokenizer.normalizer.words(record))
            self.sample = [word for word in text[:_SAMPLE].split() if word not in UNKNOWN_WORDS]

    def warn(self, name: str) -> None:
        """Of lost characters, of the wrong case, and of over one unknown in 100 words (in 20, for a word list)."""
        if self.lost:
            named = ", ".join(repr(character) for character, _ in self.lost.most_common(12))
            log.warning(
                "%s: the tokenizer drops %s character(s) that it has no token for (%s), so different words get "
                "the same ids; use a tokenizer with an unknown token or with bytes",
                *(name, f"{self.lost.total():,}", named),
            )
        tolerated = self.words * (0.05 if self.tokenizer.kind == "words" else 0.01)
        if self.literal > tolerated:
            log.warning("%s: %s of its words are a literal <unk>, and %s", name, f"{self.literal:,}", _FLATTERS)
        unspelled = self.unknown - self.literal
        many = unspelled > tolerated
        if cause := self._style(many) or (many and self._vocabulary()):
            count = f"{unspelled:,} unknown tokens in {self.words:,} words; " if many else ""
            log.warning("%s: %s%s", name, count, cause)

    def _style(self, many: bool) -> str | None:
        """Case and punctuation, if mending them helps much. Token counts also find a tokenizer that spells in bytes."""
        bare = "no-punctuation"
        case = min(["lower", "upper"], key=lambda step: self._cost(step, bare))
        steps = [case] if self._cost(case, bare) < 0.6 * self._cost(bare) else []
        left = self._unspelled(*steps)
        if many and left and self._unspelled(*steps, bare) <= left / 2:
            steps.append(bare)
        causes = {
            case: f"the letter case does not match the tokenizer's {case} case",
            bare: "the tokenizer lacks the text's punctuation",
        }
        remedy = f"convert the text, as `hvdlm-dump --normalize {','.join(steps)}` does"
        return f"{', and '.join(causes[step] for step in steps)}: {remedy}" if steps else None

    def _vocabulary(self) -> str:
        unk = self.tokenizer.ids.unk
        missing = Counter(word for word in self.sample if unk in self.tokenizer.encode(word))
        examples = ", ".join(repr(word[:20]) for word, _ in missing.most_common(5))
        if not missing:
            return _FLATTERS
        if self.tokenizer.kind != "words":
            return f"the tokenizer lacks characters of {examples}, and {_FLATTERS}"
        if missing.total() > len(self.sample) / 2:
            return (
                f"the vocabulary was read as whole words, and lacks even {examples}. If it lists phones or pieces, "
                "split the text into them, or give the tokenizer that does"
            )
        return f"the word list lacks words such as {examples}, and {_FLATTERS}"

    def _encoded(self, steps: Sequence[str]) -> Encoded:
        return self.tokenizer.encode_all([" ".join(Normalizer.of(steps).words(" ".join(self.sample)))])

    def _unspelled(self, *steps: str) -> int:
        return self._unspelled_in(self._encoded(steps))

    def _unspelled_in(self, block: Encoded) -> int:
        return int(np.count_nonzero(block.tokens == self.tokenizer.ids.unk)) + block.lost.total()

    def _cost(self, *steps: str) -> int:
        block = self._encoded(steps)
        return len(block.tokens) + 5 * self._unspelled_in(block)
