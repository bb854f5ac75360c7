"""Case, punctuation and Unicode forms: what `--normalize` does to a sentence."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from hvdlm.errors import UserError
from hvdlm.text.reading import unwrapped

#: In the order in which they are applied. `turkish` only changes how `lower` and `upper` treat the letter i.
STEPS = ("nfkc", "lower", "upper", "no-punctuation", "turkish")
APOSTROPHES = "'\u2019"
#: Once other punctuation has become space: an apostrophe that lacks a letter on either side.
QUOTE = re.compile(r"'(?:(?<![^\s']')|(?![^\s']))")


def is_punctuation(character: str) -> bool:
    """Vowel signs and other combining marks do not count as punctuation."""
    return unicodedata.category(character).startswith("P")


class PunctuationFilter(dict[int, str]):
    """A lazily filled table for `str.translate` that turns all punctuation except `kept` into spaces."""

    def __init__(self, kept: str) -> None:
        self._kept = kept
        self._ascii_table = bytes(ord(self[code]) for code in range(128)).ljust(256)

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if character in APOSTROPHES and character not in self._kept:
            character = "'"
        if is_punctuation(character) and character not in self._kept:
            character = " "
        self[code] = character
        return character

    def apply(self, text: str) -> str:
        if text.isascii():  # bytes.translate is several times as fast
            return text.encode().translate(self._ascii_table).decode()
        return text.translate(self)


_APOSTROPHES_ONLY = PunctuationFilter("'")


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
        if "turkish" in chosen and not chosen & {"lower", "upper"}:
            raise UserError("--normalize turkish says how to change the letter case; add lower or upper")
        return cls(tuple(step for step in STEPS if step in chosen))

    @classmethod
    def parse(cls, text: str) -> "Normalizer":
        return cls.of(name.strip() for name in text.split(","))

    def __str__(self) -> str:
        return ",".join(self.steps)

    def includes(self, other: "Normalizer") -> bool:
        return set(other.steps) <= set(self.steps)

    def apply(self, line: str) -> str:
        text = unwrapped(line)
        functions = _APPLY_TURKISH if "turkish" in self.steps else _APPLY
        for step in self.steps:
            text = functions[step](text)
        return text

    def words(self, line: str) -> list[str]:
        return self.apply(line).split()


def lower(text: str) -> str:
    """`str.lower` would make two characters of `İ`: an `i` and a combining dot."""
    return text.replace("İ", "i").lower()


def turkish_lower(text: str) -> str:
    return lower(unicodedata.normalize("NFC", text).replace("I", "ı"))


def turkish_upper(text: str) -> str:
    return text.replace("i", "İ").upper()


def _without_punctuation(text: str) -> str:
    text = _APOSTROPHES_ONLY.apply(text)
    return QUOTE.sub(" ", text) if "'" in text else text


_APPLY: dict[str, Callable[[str], str]] = {
    "nfkc": lambda text: unicodedata.normalize("NFKC", text),
    "lower": lower,
    "upper": str.upper,
    "no-punctuation": _without_punctuation,
}
_APPLY_TURKISH = {**_APPLY, "lower": turkish_lower, "upper": turkish_upper, "turkish": str}
