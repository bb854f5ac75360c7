"""Vocabulary files of speech toolkits: word lists, RETURNN's dicts, and subword-nmt codes."""

import ast
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

from hvdlm.errors import UserError
from hvdlm.text.tokenizer import UNKNOWN_WORDS, Ids, Specials, Tokenizer

_RESERVED = ("<unk>", "<s>", "</s>")
_MAX_ID = 1 << 24


def parse_table(lines: list[str], name: str) -> dict[str, int]:
    """Ids by piece, from a dict literal, `WORD id` lines, or one piece a line."""
    text = "".join(lines).strip()
    if re.match(r"\{\s*u?['\"]", text):
        table = _parse_dict(text, name)
    else:
        table = _parse_list([(n, line.split()) for n, line in enumerate(lines, 1) if line.strip()], name)
    if not table or not all(0 <= i < _MAX_ID for i in table.values()):
        raise UserError(f"{name} holds no vocabulary with ids from 0 to {_MAX_ID:,}; give another --tokenizer")
    # Kaldi's and icefall's disambiguation symbols come last, and are not outputs.
    while len(table) > 1 and "#0" in table and re.fullmatch(r"#\d+", last := max(table, key=table.__getitem__)):
        del table[last]
    return table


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


def _parse_list(rows: list[tuple[int, list[str]]], name: str) -> dict[str, int]:
    table: dict[str, int] = {}
    for index, (number, fields) in enumerate(rows):
        if len(fields) != len(rows[0][1]) or len(fields) > 2 or not "".join(fields[1:] or ["0"]).isdecimal():
            raise UserError(f"{name}, line {number}: a vocabulary has `WORD id` on every line, or one word on each")
        if fields[0] in table:
            raise UserError(f"{name}, line {number}: {fields[0]} is listed twice; remove one")
        table[fields[0]] = int(fields[1]) if fields[1:] else index
    ordinary = [i for word, i in table.items() if not word.startswith("<")]
    if len(set(ordinary)) < len(ordinary):
        raise UserError(f"words in {name} share ids, so its second column looks like counts; give only the words")
    return table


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


class SubwordNmt(Tokenizer):
    """subword-nmt's merges with the vocabulary that gives their pieces ids. Inner pieces end in `@@`."""

    kind = "subword-nmt"

    def __init__(self, data: bytes, ids: Ids | Specials) -> None:
        content = json.loads(data)
        super().__init__(data, content["vocabulary"], ids)
        self._end_is_symbol = content["version"] == "0.1"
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
                raise UserError(f"{name}, line {number}: BPE codes have two symbols on each line; mend it")
        if table is None:
            letters = sorted({letter for pair in merges for letter in "".join(pair).removesuffix("</w>")})
            symbols = [letter + end for letter in letters for end in ("", "</w>")] + ["".join(pair) for pair in merges]
            table = {piece: i for i, piece in enumerate(dict.fromkeys([*_RESERVED, *map(_piece, symbols)]))}
        version = lines[0].split(":")[1].strip() if header else "0.1"
        content = {"subword-nmt": True, "version": version, "merges": merges, "vocabulary": table}
        return cls(json.dumps(content, ensure_ascii=False).encode(), specials)

    def _encode(self, text: str) -> list[int]:
        symbols = [*text, "</w>"] if self._end_is_symbol else [*text[:-1], text[-1] + "</w>"]
        while pairs := [pair for pair in pairwise(symbols) if pair in self._ranks]:
            left, right = min(pairs, key=self._ranks.__getitem__)
            merged: list[str] = []
            for symbol in symbols:
                if symbol == right and merged and merged[-1] == left:
                    merged[-1] += symbol
                else:
                    merged.append(symbol)
            symbols = merged
        if symbols[-1] == "</w>":
            symbols[-2:] = ["".join(symbols[-2:])]
        return [i for symbol in symbols for i in self._ids(symbol)]

    def _ids(self, symbol: str) -> list[int]:
        """A merge that the vocabulary lacks is undone, as subword-nmt does."""
        assert self.ids.unk is not None
        if _piece(symbol) in self.table:
            return [self.table[_piece(symbol)]]
        if symbol not in self._halves or self._halves[symbol][1] == "</w>":
            return [self.ids.unk]
        return [i for half in self._halves[symbol] for i in self._ids(half)]

    def _decode(self, ids: list[int]) -> str:
        return re.sub(r"@@( |$)", "", " ".join(self.pieces[i] for i in ids))


def _piece(symbol: str) -> str:
    return symbol.removesuffix("</w>") if symbol.endswith("</w>") else symbol + "@@"
