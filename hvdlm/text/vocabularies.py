"""The vocabulary files of speech toolkits, and the tokenizers made from them: words, characters and subword-nmt.

A piece keeps the id that its own toolkit gives it.
"""

import ast
import json
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from subword_nmt import apply_bpe

from hvdlm.common.errors import UserError
from hvdlm.text.tokenizer import UNKNOWN_WORDS, Ids, Specials, Tokenizer

_MAX_ID = 1 << 24
_FAIRSEQ_FIRST = ("<s>", "<pad>", "</s>", "<unk>")
#: Only spaces and tabs divide columns. Other white space can be a piece.
_BLANKS = " \t"
_NUMBERED = re.compile(r"(.*?)[ \t]+([0-9]{1,18})( #fairseq:overwrite)?[ \t]*")

_RESERVED = ("<unk>", "<s>", "</s>")
#: Possible word separators in a character vocabulary. The first one that it contains is used.
_SPACES = (" ", "<space>", "<SPACE>", "|", "▁")


@dataclass(frozen=True)
class Vocabulary:
    table: dict[str, int]
    fairseq: bool = False

    @property
    def has_only_characters(self) -> bool:
        ordinary = [piece for piece in self.table if not is_symbol(piece)]
        return bool(ordinary) and all(1 in (len(p), len(unicodedata.normalize("NFC", p))) for p in ordinary)


@dataclass(frozen=True)
class _Entry:
    line: int
    piece: str
    number: int
    overwrites: bool = False


def is_symbol(piece: str) -> bool:
    """Whether the piece is a special symbol, such as `<blank>`, `[PAD]` or one of fairseq's padding words."""
    return bool(re.fullmatch(r"<.+>|\[.+\]|madeupword\d+", piece))


def arpa_names(pieces: list[str]) -> list[str]:
    """An ARPA file cannot hold white space, so such a piece has its id as its name."""
    return [piece if piece.split() == [piece] else f"<id{number}>" for number, piece in enumerate(pieces)]


def parse_vocabulary(lines: list[str], name: str) -> Vocabulary:
    """Parse a dict literal, `PIECE id` lines, `PIECE count` lines, or one piece per line."""
    text = "".join(lines).strip()
    lines = [line.removesuffix("\n") for line in lines]
    if re.match(r"\{\s*u?(\".*?\"|'.*?')\s*:", text):
        vocabulary = Vocabulary(_parse_dict(text, name))
    elif _NUMBERED.fullmatch(next((line for line in lines if line.strip()), "")):
        vocabulary = _ids_or_counts(_numbered_rows(lines, name), name)
    else:
        vocabulary = Vocabulary(_table(_bare_rows(lines, name), name))
    table = vocabulary.table
    if not text or not table or not all(0 <= i < _MAX_ID for i in table.values()):
        raise UserError(f"{name} holds no vocabulary with ids from 0 to {_MAX_ID:,}; give another file")
    # Kaldi's and icefall's disambiguation symbols come last, and are not outputs.
    while len(table) > 1 and "#0" in table and re.fullmatch(r"#\d+", last := max(table, key=table.__getitem__)):
        del table[last]
    return vocabulary


def _parse_dict(text: str, name: str) -> dict[str, int]:
    try:
        try:
            table = json.loads(text)
        except ValueError:
            table = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        table = None
    if not isinstance(table, dict) or not all(isinstance(k, str) and type(v) is int for k, v in table.items()):
        raise UserError(f"{name} is not a literal dict from words to ids, and is never executed; write it as one")
    return table


def _bare_rows(lines: list[str], name: str) -> list[_Entry]:
    """The line number is the id, so blank lines are allowed only at the end."""
    end = len(lines)
    while end and not lines[end - 1].strip(_BLANKS) and len(lines[end - 1]) != 1:
        end -= 1
    rows = []
    for index, line in enumerate(lines[:end]):
        if not line:
            raise UserError(
                f"{name}, line {index + 1}: is empty, so the ids of the later lines are unclear; "
                "remove it, or write a placeholder such as <unused> there if it has an id"
            )
        rows.append(_Entry(index + 1, _piece(line, index + 1, name), index))
    return rows


def _numbered_rows(lines: list[str], name: str) -> list[_Entry]:
    rows = []
    for number, line in enumerate(lines, 1):
        if match := _NUMBERED.fullmatch(line):
            rows.append(_Entry(number, _piece(match[1] or " ", number, name), int(match[2]), bool(match[3])))
        elif line.strip(_BLANKS):
            raise _not_a_list(name, number)
    return rows


def _piece(text: str, line: int, name: str) -> str:
    piece = text.strip(_BLANKS)
    if " " in piece or "\t" in piece:
        raise _not_a_list(name, line)
    return piece or text[0]


def _not_a_list(name: str, line: int) -> UserError:
    return UserError(
        f"{name}, line {line}: a vocabulary has `WORD id` or `WORD count` on every line, or one word on each; "
        "fix it, or for sentencepiece's .vocab give its .model"
    )


def _table(rows: list[_Entry], name: str) -> dict[str, int]:
    table: dict[str, int] = {}
    for row in rows:
        if row.piece in table and not row.overwrites:
            raise UserError(f"{name}, line {row.line}: {row.piece!r} is listed twice; rename or remove one")
        table[row.piece] = row.number
    return table


def _ids_or_counts(rows: list[_Entry], name: str) -> Vocabulary:
    """Read the second column as fairseq's counts if it descends, or as ids if it ascends or has few gaps."""
    numbers = [row.number for row in rows]
    ordinary = [row.number for row in rows if not row.piece.startswith("<")]
    distinct = len(set(ordinary)) == len(ordinary)
    without_gaps = distinct and max(numbers) - min(numbers) < len(numbers)
    falling = all(later <= earlier for earlier, later in pairwise(numbers))
    has_fairseqs_own = any(row.piece in _FAIRSEQ_FIRST and not row.overwrites for row in rows)
    if falling and not without_gaps and not has_fairseqs_own:
        first = [_Entry(0, piece, i) for i, piece in enumerate(_FAIRSEQ_FIRST)]
        rest = [_Entry(row.line, row.piece, i, row.overwrites) for i, row in enumerate(rows, len(first))]
        return Vocabulary(_table(first + rest, name), fairseq=True)
    like_ids = numbers == sorted(numbers) or min(numbers) == 0 or max(numbers) < 2 * len(numbers)
    if without_gaps or (distinct and not falling and like_ids):
        return Vocabulary(_table(rows, name))
    raise UserError(
        f"the second column of {name} is neither ids nor the falling counts of a fairseq dictionary; give only the "
        f"words, one per line, in the order of their ids (fairseq's begin with {' '.join(_FAIRSEQ_FIRST)})"
    )


class Words(Tokenizer):
    """A plain dictionary. (sentencepiece's word mode would merge adjacent unknowns.)"""

    kind = "words"

    def __init__(self, data: bytes, ids: Ids | Specials) -> None:
        super().__init__(data, json.loads(data), ids)
        known = {word: i for word, i in self.table.items() if i not in (self.ids.bos, self.ids.eos)}
        self._lookup = {**{unicodedata.normalize("NFC", word): i for word, i in known.items()}, **known}

    @classmethod
    def from_table(cls, table: dict[str, int], specials: Specials) -> "Words":
        return cls(json.dumps(table, ensure_ascii=False, indent=0).encode(), specials)

    def _encode(self, text: str) -> list[int]:
        assert self.ids.unk is not None
        found = self._lookup.get(text)
        return [self._lookup.get(unicodedata.normalize("NFC", text), self.ids.unk) if found is None else found]

    def _decode(self, ids: list[int]) -> str:
        return " ".join(self.pieces[i] for i in ids)

    def _whole_words(self) -> list[str]:
        return list(self.table)


def frequency_list(sentences: Iterable[list[str]], size: int) -> Words:
    """The most frequent words of all sentences, after the three special symbols."""
    counts: Counter[str] = Counter()
    limit = max(3_000_000, 4 * size)
    for words in sentences:
        counts.update(words)
        if len(counts) > limit:  # bounded memory, at the price of undercounting words too rare to be chosen
            counts = Counter(dict(counts.most_common(limit // 2)))
    for word in [word for word in counts if not unicodedata.is_normalized("NFC", word)]:
        counts[unicodedata.normalize("NFC", word)] += counts.pop(word)
    ranked = sorted(counts.keys() - {*_RESERVED, *UNKNOWN_WORDS}, key=lambda word: (-counts[word], word))
    return Words.from_table({word: i for i, word in enumerate([*_RESERVED, *ranked][:size])}, Specials())


class Characters(Tokenizer):
    """A character vocabulary. If it has no space symbol, as is usual for Chinese, words are concatenated."""

    kind = "characters"

    def __init__(self, data: bytes, ids: Ids | Specials) -> None:
        content = json.loads(data)
        super().__init__(data, content["vocabulary"], ids)
        self.space: str | None = content["space"]
        self.closes_words: bool = content["after_every_word"]
        space = [self.table[self.space]] if self.space else []
        self._space_ids = set(space)
        self._after_word = space if self.closes_words else []
        self._between_words = b"" if self._after_word else array("i", space).tobytes()
        self._lookup = {piece: i for piece, i in self.table.items() if i not in (self.ids.bos, self.ids.eos)}

    @classmethod
    def from_vocabulary(cls, vocabulary: Vocabulary, specials: Specials) -> "Characters":
        space = next((piece for piece in _SPACES if piece in vocabulary.table), None)
        closes_words = vocabulary.fairseq and space == "|"  # as in fairseq's .ltr labels
        content = {"characters": True, "space": space, "after_every_word": closes_words, "vocabulary": vocabulary.table}
        return cls(json.dumps(content, ensure_ascii=False).encode(), specials)

    def _split(self, texts: list[str]) -> Iterator[list[str]]:
        return map(self._words_in, texts)

    def _words_in(self, text: str) -> list[str]:
        """Also accepts lines that are already split into characters, as fairseq's labels are."""
        words = text.split()
        if self.space in words and all(len(word) == 1 or is_symbol(word) for word in words):
            return "".join(" " if word == self.space else word for word in words).split()
        return words

    def _encode_words(self, words: list[str]) -> list[int]:
        return super()._encode_words(words) + self._after_word

    def _encode(self, text: str) -> list[int]:
        parts = re.split(r"(<[^<>]+>|\[[^][]+\])", unicodedata.normalize("NFC", text))
        symbols = [symbol for part in parts for symbol in ([part] if part in self._lookup else part)]
        return [i for symbol in symbols for i in self._spell(symbol)]

    def _spell(self, character: str) -> list[int]:
        assert self.ids.unk is not None
        for parts in ([character], list(unicodedata.normalize("NFD", character))):
            if all(part in self._lookup for part in parts):
                return [self._lookup[part] for part in parts]
        return [self.ids.unk]

    def _decode(self, ids: list[int]) -> str:
        return "".join(" " if i in self._space_ids else self.pieces[i] for i in ids)


class SubwordNmt(Tokenizer):
    """subword-nmt's merges with the vocabulary that gives their pieces ids. Inner pieces end in `@@`."""

    kind = "subword-nmt"

    def __init__(self, data: bytes, ids: Ids | Specials) -> None:
        content = json.loads(data)
        super().__init__(data, content["vocabulary"], ids)
        self._version = (0, 1) if content["version"] == "0.1" else (0, 2)
        merges = [(left, right) for left, right in content["merges"]]
        self._ranks = {pair: rank for rank, pair in reversed(list(enumerate(merges)))}
        self._halves = {left + right: (left, right) for left, right in self._ranks}

    @classmethod
    def from_codes(cls, lines: list[str], name: str, table: dict[str, int] | None, specials: Specials) -> "SubwordNmt":
        header = lines[0].startswith("#version:")
        merges = []
        for number, line in enumerate(lines[header:], 1 + header):
            if len(fields := line.split()) >= 2:
                merges.append(fields[:2])  # fastBPE adds a count
            elif fields:
                raise UserError(f"{name}, line {number}: BPE codes have two symbols on each line; fix it")
        if table is None:
            letters = sorted({letter for pair in merges for letter in "".join(pair).removesuffix("</w>")})
            symbols = [letter + end for letter in letters for end in ("", "</w>")] + ["".join(pair) for pair in merges]
            table = {piece: i for i, piece in enumerate(dict.fromkeys([*_RESERVED, *map(_subword_piece, symbols)]))}
        version = lines[0].split(":")[1].strip() if header else "0.1"
        content = {"subword-nmt": True, "version": version, "merges": merges, "vocabulary": table}
        return cls(json.dumps(content, ensure_ascii=False).encode(), specials)

    def _encode(self, text: str) -> list[int]:
        assert self.ids.unk is not None
        *inner, last = apply_bpe.encode(text, self._ranks, self._halves, self.table, "@@", self._version, cache={})
        pieces = [*(f"{piece}@@" for piece in inner), last]
        return [self.table.get(piece, self.ids.unk) for piece in pieces if piece]

    def _decode(self, ids: list[int]) -> str:
        return re.sub(r"@@( |$)", "", " ".join(self.pieces[i] for i in ids))

    def spellings(self) -> dict[int, bytes]:
        pieces = {i: self.pieces[i] for i in super().spellings()}
        return {i: (piece[:-2] if piece.endswith("@@") else f"{piece} ").encode() for i, piece in pieces.items()}


def _subword_piece(symbol: str) -> str:
    return symbol.removesuffix("</w>") if symbol.endswith("</w>") else symbol + "@@"
