"""Case, punctuation and Unicode forms: what `--normalize` does to a sentence."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from hvdlm.errors import UserError
from hvdlm.text.reading import unwrapped

#: In the order in which they are applied.
STEPS = ("nfkc", "lower", "upper", "no-punctuation")
APOSTROPHES = "'\u2019"
#: Once other punctuation has become space: an apostrophe that lacks a letter on either side.
QUOTE = re.compile(r"'(?:(?<![^\s']')|(?![^\s']))")


class _WithoutPunctuation(dict[int, str]):
    """A table for `str.translate`. Vowel signs and other marks are no punctuation."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if character in APOSTROPHES:
            character = "'"
        elif unicodedata.category(character).startswith("P"):
            character = " "
        self[code] = character
        return character


_WITHOUT_PUNCTUATION = _WithoutPunctuation()
#: The same for `bytes.translate`, which is several times as fast.
_FOR_ASCII = bytes(ord(_WITHOUT_PUNCTUATION[code]) for code in range(128)).ljust(256)


@dataclass(frozen=True)
class Normalizer:
    steps: tuple[str, ...] = ()

    @classmethod
    def of(cls, names: Iterable[str]) -> "Normalizer":
        chosen = set(names)
        if unknown := chosen.difference(STEPS):
            raise UserError(f"--normalize has no step '{min(unknown)}'; choose among {', '.join(STEPS)}")
        if {"lower", "upper"} <= chosen:
            raise UserError("--normalize takes lower or upper, not both; drop one")
        return cls(tuple(step for step in STEPS if step in chosen))

    @classmethod
    def parse(cls, text: str) -> "Normalizer":
        return cls.of(name.strip() for name in text.split(","))

    def __str__(self) -> str:
        return ",".join(self.steps)

    def includes(self, other: "Normalizer") -> bool:
        return set(other.steps) <= set(self.steps)

    def words(self, line: str) -> list[str]:
        text = unwrapped(line)
        for step in self.steps:
            text = _APPLY[step](text)
        return text.split()


def _without_punctuation(text: str) -> str:
    text = text.encode().translate(_FOR_ASCII).decode() if text.isascii() else text.translate(_WITHOUT_PUNCTUATION)
    return QUOTE.sub(" ", text) if "'" in text else text


_APPLY = {
    "nfkc": lambda text: unicodedata.normalize("NFKC", text),
    "lower": str.lower,
    "upper": str.upper,
    "no-punctuation": _without_punctuation,
}
