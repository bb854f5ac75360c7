"""The units in which texts are compared, and scripts without spaces between their words."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal

import regex

from hvdlm.text.normalizing import Normalizer
from hvdlm.text.words import APOSTROPHES, LONG_TAG, TAG, outside_tags

Unit = Literal["word", "char", "mixed"]

#: Thai, Lao, Khmer, Burmese and their relatives.
_SOUTHEAST_ASIAN = r"\p{Line_Break=Complex_Context}"
#: The other letters that UAX #29 does not join into words: Chinese characters and kana.
_EAST_ASIAN = rf"[[\p{{L}}\p{{Han}}]--\p{{WB=ALetter}}--\p{{WB=Hebrew_Letter}}--{_SOUTHEAST_ASIAN}]"
_TIBETAN, _TSHEG = r"[\p{Tibetan}&&[\p{L}\p{M}]]", "[\u0f0b\u0f0c]"
_WIDE_MARK = r"[\p{P}&&[\p{ea=W}\p{ea=F}\p{Tibetan}]]"
_OWN_UNIT = regex.compile(
    rf"(?V1)({TAG.pattern[1:-1]}|{_EAST_ASIAN}\p{{M}}*|{_SOUTHEAST_ASIAN}|{_TIBETAN}+)|{_TSHEG}|({_WIDE_MARK})"
)
#: About a syllable of such a script, or a loan word in katakana.
_SYLLABLE = rf"(?:\p{{WB=Katakana}}++|{_EAST_ASIAN}|{_SOUTHEAST_ASIAN}{{1,4}}+|{_TIBETAN}++{_TSHEG}?+)"
_GAP = regex.compile(rf"(?V1){_SYLLABLE}(?=(\s*){_SYLLABLE})|{_SYLLABLE}(*SKIP)(*FAIL)")
_TOO_LONG_FOR_A_WORD = regex.compile(r"\p{WB=ALetter}{40,}")

_GROUPED_NUMBER = regex.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{2,3})*,\d{3}(?![\d,])")
_STOP_IN_WORD = regex.compile(r"(?<=[\p{L}\p{M}])\.(?=\p{L})")
#: Signs that people type for each other. Hebrew's geresh and gershayim are among them, the minus sign and the en dash.
SAME_SIGNS = str.maketrans(
    {**dict.fromkeys(APOSTROPHES + "\u05f3", "'"), "\u05f4": '"', **dict.fromkeys("\u2212\u2013", "-")}
)
#: Hints for line breaks and for the direction of writing, which spell nothing.
_INVISIBLE = regex.compile(r"[\u00ad\u200b\u2060\p{Bidi_Control}]")


def split(words: list[str], unit: Unit) -> list[str]:
    if unit == "mixed":
        return _OWN_UNIT.sub(r" \1\2 ", " ".join(words)).split()
    return list("".join(words)) if unit == "char" else words


@cache
def is_own_unit(letter: str, unit: Unit) -> bool:
    """Whether it begins a unit even with no space before it."""
    return len(split([f"a{letter}"], unit)) > 1


@dataclass(frozen=True)
class Units:
    """How a text becomes the units in which errors are counted."""

    unit: Unit
    normalizer: Normalizer
    #: Whether the ways to type one sign count as different.
    verbatim: bool = False

    @property
    def folds_case(self) -> bool:
        return not {"lower", "upper"}.isdisjoint(self.normalizer.steps)

    def of(self, text: str) -> list[str]:
        if not self.verbatim:
            text = _INVISIBLE.sub("", text).translate(SAME_SIGNS)
        text = unicodedata.normalize("NFC", text)
        if "no-punctuation" in self.normalizer.steps:
            text = _GROUPED_NUMBER.sub(lambda number: number[0].replace(",", ""), text)
            text = LONG_TAG.sub(lambda words: words[0][1:-1], text)  # those that are tags have been removed already
            text = outside_tags(partial(_STOP_IN_WORD.sub, " "), text)  # recognisers write `U.S.` as `u s`
        return split(self.normalizer.words(text), self.unit)

    def adding(self, *steps: str) -> "Units":
        return replace(self, normalizer=Normalizer.of([*self.normalizer.steps, *steps]))


def gaps(texts: Sequence[str]) -> tuple[int, int]:
    """How often two syllables of a script without spaces are neighbours, and how often a space separates them."""
    is_space = Counter(bool(gap) for text in texts if not text.isascii() for gap in _GAP.findall(text))
    return is_space.total(), is_space[True]


def is_unspaced(texts: Sequence[str]) -> bool:
    """Whether the texts lack spaces between many of their words, so that counting words means nothing.

    Chinese that was segmented into words has a space in more than half of its gaps.
    """
    count, spaces = gaps(texts)
    words = sum(len(text.split()) for text in texts)
    if spaces < count / 4 and count > words / 10:
        return True
    in_long_runs = sum(len(run) for text in texts for run in _TOO_LONG_FOR_A_WORD.findall(text))
    return in_long_runs > sum(map(len, texts)) / 3


def unit_for(unspaced: Sequence[str]) -> Unit:
    """Characters, unless they would spell out the words of another script, or Tibetan syllables."""
    words = [word for text in unspaced for word in text.split()]
    return "mixed" if gaps(unspaced)[0] and split(words, "mixed") != split(words, "char") else "char"
