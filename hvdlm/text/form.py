"""The form of a model's training text, its letter case and punctuation, and how other text is brought to that form."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from hvdlm.text.normalizing import lower, turkish_lower, turkish_upper

Case = Literal["lower", "upper"]

#: A word such as `<unk>` or `[noise]`. It is no evidence of a form, and no form changes it.
TAG = re.compile(r"((?<!\S)(?:<[^\s<>]+>|\[[^\s\[\]]+\])(?!\S))")
#: Text without these is not punctuated as written text is, though it may have apostrophes, hyphens or full stops.
_COMMAS = ",，、،"
#: Letters of the other case, or commas, are slips as long as there are fewer than this for each letter.
_SLIPS = 1 / 2000
_CURLY_APOSTROPHE = "\u2019"


@dataclass(frozen=True)
class Form:
    """The default is written text, with both cases and any punctuation, and it changes nothing."""

    case: Case | None = None
    #: The only punctuation marks that there are. None allows all.
    marks: str | None = None
    #: Whether the dotted and the dotless i are two letters in both cases.
    turkish: bool = False

    @classmethod
    def of_text(cls, sentences: Iterable[str]) -> "Form":
        return cls._of(sentences, _SLIPS)

    @classmethod
    def of_vocabulary(cls, pieces: Iterable[str]) -> "Form":
        """A vocabulary does not say how often its pieces occur, so a single piece counts."""
        return cls._of(pieces, 0)

    @classmethod
    def _of(cls, texts: Iterable[str], slips: float) -> "Form":
        counts = Counter(TAG.sub("", " ".join(texts)))
        letters = sum(count for character, count in counts.items() if character.isalpha())
        small = sum(count for character, count in counts.items() if character.islower())
        capital = sum(count for character, count in counts.items() if character.isupper())
        commas = sum(counts[comma] for comma in _COMMAS)

        case: Case | None = None
        if small and capital <= slips * small:
            case = "lower"
        elif capital and small <= slips * capital:
            case = "upper"
        marks = None
        if letters and commas <= slips * letters:
            marks = "".join(sorted(mark for mark in counts if _is_punctuation(mark) and mark not in _COMMAS))
        turkish = case is not None and counts["ı"] + counts["İ"] > _SLIPS * letters
        return cls(case, marks, turkish)

    def joined(self, other: "Form") -> "Form":
        """The form of two texts together."""
        case = self.case if self.case == other.case else None
        marks = None if self.marks is None or other.marks is None else "".join(sorted({*self.marks, *other.marks}))
        return Form(case, marks, case is not None and self.turkish and other.turkish)

    def __str__(self) -> str:
        case = f"{self.case} case" if self.case else "mixed case"
        if self.marks is None:
            return f"{case} with punctuation"
        return f"{case} without punctuation" + (f" other than {' '.join(self.marks)}" if self.marks else "")

    def apply(self, text: str) -> str:
        """Marks that the form lacks become spaces."""
        if "<" not in text and "[" not in text:
            return self._apply(text)
        parts = TAG.split(text)
        parts[::2] = map(self._apply, parts[::2])
        return "".join(parts)

    def _apply(self, text: str) -> str:
        if self.case == "lower":
            text = turkish_lower(text) if self.turkish else lower(text)
        elif self.case == "upper":
            text = turkish_upper(text) if self.turkish else text.upper()
        if self.marks is None:
            return text
        if text.isascii():
            return text.encode().translate(self._ascii_table).decode()
        return text.translate(self._table)

    @cached_property
    def _table(self) -> "_OnlyMarks":
        return _OnlyMarks(self.marks or "")

    @cached_property
    def _ascii_table(self) -> bytes:
        """For `bytes.translate`, which is several times as fast."""
        return bytes(ord(self._table[code]) for code in range(128)).ljust(256)


class _OnlyMarks(dict[int, str]):
    """A table for `str.translate`."""

    def __init__(self, marks: str) -> None:
        self.marks = marks

    def __missing__(self, code: int) -> str:
        character = chr(code)
        if character == _CURLY_APOSTROPHE and character not in self.marks:
            character = "'"
        if _is_punctuation(character) and character not in self.marks:
            character = " "
        self[code] = character
        return character


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")
