"""Turning a recogniser's subword pieces and control symbols into words."""

import re
from collections.abc import Callable, Sequence

from hvdlm.text.reading import clean
from hvdlm.text.tokenizer import from_byte_level
from hvdlm.text.words import TAG

#: Symbols that steer a decoder, and never stand for a sound. Whisper's look like `<|en|>`.
_CONTROL = re.compile(r"<\|[^\s|<>]+\|>|<(?:/?s|sos/eos|[sbe]os|pad|blank|blk|eps)>|\[(?:CLS|SEP|PAD)\]")
_BYTES = re.compile(r"<0x[0-9A-F]{2}>(?: ?<0x[0-9A-F]{2}>)*")
_CONTINUED = re.compile(r"@@(?: |$)| ##(?=\w)")
#: The first kind of word boundary is never ordinary text. The second is a boundary only among single letters.
_BOUNDARIES = ("▁", "<space>", "<SPACE>", "</w>")
_LETTER_BOUNDARIES = ("|", "_")
_SAMPLE = 2000


def joiner(texts: Sequence[str]) -> Callable[[str], str]:
    """Return a function that joins pieces into words. A file counts as pieces only if most of its texts do."""
    sample = [text for raw in texts[:: len(texts) // _SAMPLE + 1] if (text := _without_controls(raw))]
    join = _piece_joiner(sample)
    return lambda text: " ".join(_BYTES.sub(_decoded, join(_without_controls(text))).split())


def _without_controls(text: str) -> str:
    return " ".join(clean(_CONTROL.sub(" ", text)))


def _piece_joiner(sample: list[str]) -> Callable[[str], str]:
    for mark in (*_BOUNDARIES, *_LETTER_BOUNDARIES):
        marked = sum(_has_boundary(text, mark) for text in sample)
        single_words = sum(_is_one_spelled_word(text, mark) for text in sample)
        if marked and marked + single_words > len(sample) / 2:
            return lambda text: text.replace(" ", "").replace(mark, " ")
    tokens = [token for text in sample for token in text.split()]
    if sum(token.startswith("Ġ") for token in tokens) > len(tokens) / 4:
        return _from_byte_level
    return lambda text: _CONTINUED.sub("", text).replace("▁", " ")


def _has_boundary(text: str, mark: str) -> bool:
    if mark in _BOUNDARIES:
        return mark in text
    return mark in text and (_is_spelled(text) or (mark == "|" and " " not in text))


def _is_one_spelled_word(text: str, mark: str) -> bool:
    """One spelled word has no boundary mark, unless the mark is `▁`. Caseless scripts such as Chinese do not count."""
    return mark != "▁" and mark not in text and _is_spelled(text) and text.upper() != text.lower()


def _is_spelled(text: str) -> bool:
    return all(len(token) == 1 or TAG.fullmatch(token) for token in text.split())


def _from_byte_level(text: str) -> str:
    return from_byte_level(text.replace(" ", "")).decode(errors="replace")


def _decoded(pieces: re.Match[str]) -> str:
    return bytes.fromhex("".join(re.findall(r"0x(..)", pieces[0]))).decode(errors="replace")
