"""What every tokenizer does, whatever file it came from."""

import copy
import hashlib
import json
import re
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from hvdlm.common.errors import UserError
from hvdlm.text.documents import START
from hvdlm.text.form import Form
from hvdlm.text.normalizing import Normalizer
from hvdlm.text.reading import is_unicode
from hvdlm.text.words import TAG

UNKNOWN_WORDS = frozenset({"<unk>", "<UNK>"})
END_NAMES = ("</s>", "<sos/eos>", "<sb>")
UNKNOWN_NAMES = ("<unk>", "<UNK>", "[UNK]")
#: Byte-level BPE writes the bytes that do not print as the characters from U+0100 on, so a space is `Ġ`.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_LEVEL = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


def from_byte_level(text: str) -> bytes:
    return text.translate(_BYTE_LEVEL).encode("latin-1", "replace")


@dataclass(frozen=True)
class Specials:
    """Pieces that the user named as the start, end and unknown symbols."""

    bos: str | None = None
    eos: str | None = None
    unk: str | None = None


@dataclass(frozen=True)
class Ids:
    bos: int
    eos: int
    unk: int | None
    size: int


@dataclass(frozen=True)
class Encoded:
    """Concatenated sentences, each closed by the end symbol."""

    tokens: NDArray[np.int32]
    lengths: NDArray[np.int64]
    words: int
    #: The size of the cleaned text in UTF-8, counting one newline per sentence.
    bytes: int
    #: Unknown tokens, and characters that got no token.
    unknown: int = 0
    skipped: int = 0
    #: Unknown tokens that the text itself spelled `<unk>`.
    literal_unknown: int = 0
    #: Characters that got no token at all.
    lost: Counter[str] = field(default_factory=Counter)
    #: The sentences that begin a document, if that is known. The number of sentences means the next block's first.
    starts: Sequence[int] | None = None

    def sentences(self) -> list[NDArray[np.int32]]:
        return np.split(self.tokens, self.lengths.cumsum())[:-1]


class _WordCache(dict[str, bytes]):
    """Packed ids by word. A hit stays inside the dictionary's C code, which is what makes the dump fast."""

    def __init__(self, encode: Callable[[str], list[int]]) -> None:
        self.encode = encode

    def __missing__(self, word: str) -> bytes:
        packed = array("i", self.encode(word)).tobytes()
        if len(word) <= 32:
            if len(self) >= 400_000:
                self.clear()
            self[word] = packed
        return packed


class Tokenizer(ABC):
    """A vocabulary that keeps the ids of its file. `data` is that file, and `ids` settles the special symbols."""

    kind: str
    #: Whether a sentence's ids are its words' ids in a row, so that words can be cached.
    by_word = True
    #: Whether the file must have an end symbol, since its ids cannot grow.
    needs_own_end = False
    normalizer = Normalizer()
    #: Packed ids that stand between two words.
    _between_words = b""

    def __init__(self, data: bytes, table: dict[str, int], ids: Ids | Specials, own: Specials | None = None) -> None:
        self.data = data
        #: The file's own pieces. Several may share an id.
        self.table = table
        self.ids = ids if isinstance(ids, Ids) else self._settle(ids, own or Specials())
        self._unknown_words = UNKNOWN_WORDS if self.ids.unk is not None else frozenset()
        self._cache = _WordCache(lambda word: self._encode_words([word]))

    @abstractmethod
    def _encode(self, text: str) -> list[int]:
        """The ids of cleaned text that holds no literal unknown word."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str:
        """Decode ids, which include no start or end symbols."""

    @cached_property
    def form(self) -> Form:
        """The form that all input is converted to. It is inferred from the vocabulary unless `in_form` sets it."""
        special = {self.ids.bos, self.ids.eos, self.ids.unk}
        ordinary = [i for piece, i in self.table.items() if i not in special and not TAG.fullmatch(piece)]
        return Form.of_vocabulary([self._decode(ordinary)])

    @cached_property
    def kept_words(self) -> frozenset[str]:
        """The words that the model knows although its form would change them, as the Penn Treebank's `N`.

        If there are many, the vocabulary was made for other text, and the model has not learnt them.
        """
        words = self._whole_words()
        listed = " ".join(words)
        if self.form.apply(listed) == listed:
            return frozenset()
        exceptions = frozenset(word for word in words if self.form.apply(word) != word)
        return exceptions if len(exceptions) <= len(words) / 20 else frozenset()

    def _whole_words(self) -> list[str]:
        """The words that have a token of their own."""
        return []

    def words(self, record: str) -> list[str]:
        """The words of a sentence as the model reads them."""
        (words,) = self._split([self.form.apply(self.normalizer.apply(record), self.kept_words)])
        return words

    def words_of_all(self, records: list[str]) -> Iterator[list[str]]:
        """The same as `words` of each record, and faster."""
        return self._split(self.form.apply_all(self.normalizer.apply_all(records), self.kept_words))

    def _split(self, texts: list[str]) -> Iterator[list[str]]:
        return map(str.split, texts)

    def _lost(self, text: str) -> Counter[str]:
        return Counter()

    def _special_pieces(self) -> list[str]:
        """The pieces that could serve as the end symbol."""
        return []

    @property
    def ends_with_text(self) -> bool:
        """Whether the end symbol is an ordinary piece, such as a full stop."""
        return False

    def continuing(self) -> "Tokenizer":
        """The tokenizer for a sentence that directly follows another sentence's end symbol."""
        return self

    def normalizing(self, normalizer: Normalizer) -> "Tokenizer":
        """The same vocabulary, for text that is normalised first."""
        result = copy.copy(self)
        result.normalizer = normalizer
        vars(result).pop("fingerprint", None)
        return result

    def in_form(self, form: Form) -> "Tokenizer":
        """The same vocabulary, for a model whose training text had this form."""
        result = copy.copy(self)
        result.form = form
        vars(result).pop("kept_words", None)
        return result

    def _settle(self, named: Specials, own: Specials) -> Ids:
        size = max(self.table.values()) + 1

        def find(role: str, usual: Sequence[str]) -> int | None:
            if (piece := getattr(named, role) or getattr(own, role)) is not None:
                if piece not in self.table:
                    raise UserError(f"--{role} {piece} is not in the vocabulary; name one of its pieces")
                return self.table[piece]
            found = [name for name in usual if name in self.table]
            if len({self.table[name] for name in found}) > 1:
                raise UserError(f"the vocabulary has both {found[0]} and {found[1]}; choose one with --{role}")
            return self.table[found[0]] if found else None

        bos, eos, unk = find("bos", ["<s>"]), find("eos", END_NAMES), find("unk", UNKNOWN_NAMES)
        if eos is None:
            if self.needs_own_end:
                raise _no_end(self._special_pieces())
            eos, size = size, size + 1
        if unk is None and self.by_word:  # a closed vocabulary needs somewhere to put other words
            unk, size = size, size + 1
        if unk in (bos, eos) and self.needs_own_end and not named.unk:  # one token may have several roles there
            unk = None
        if unk is not None and unk in (bos, eos):
            raise UserError("the unknown symbol is also the start or end symbol; name another with --unk or --eos")
        return Ids(eos if bos is None else bos, eos, unk, size)

    @cached_property
    def pieces(self) -> list[str]:
        """A name for each id."""
        names = {self.ids.unk: "<unk>", self.ids.eos: "</s>"}
        names.update((i, piece) for piece, i in self.table.items())
        return [names.get(i, f"<unused{i}>") for i in range(self.ids.size)]

    def spellings(self) -> dict[int, bytes]:
        """The UTF-8 that each ordinary id adds to a text, with its spaces. A piece may hold a part of a character."""
        special = {self.ids.bos, self.ids.eos, self.ids.unk}
        ordinary = {i: piece for piece, i in self.table.items() if i not in special}
        anchor = next((i for i in ordinary if self._decode([i]).isalpha()), self.ids.eos)
        skipped = len(self._decode([anchor]))  # a first piece would lose its space
        spellings, fallback = {}, {}
        for i, piece in ordinary.items():
            if byte := BYTE_PIECE.fullmatch(piece):
                fallback[bytes.fromhex(byte[1])] = i
            elif text := self._decode([anchor, i])[skipped:]:
                spellings[i] = from_byte_level(piece) if "\ufffd" in text else text.encode()
        taken = set(spellings.values())
        return {**spellings, **{i: byte for byte, i in fallback.items() if byte not in taken}}

    @cached_property
    def fingerprint(self) -> str:
        header = json.dumps([self.kind, *astuple(self.ids), *self.normalizer.steps])
        return hashlib.sha256(header.encode() + self.data).hexdigest()

    def __str__(self) -> str:
        steps = f", normalize {self.normalizer}" if self.normalizer.steps else ""
        return f"{self.kind}, {self.ids.size:,} ids{steps}, fingerprint {self.fingerprint[:12]}"

    def _encode_words(self, words: list[str]) -> list[int]:
        if self._unknown_words.isdisjoint(words):
            return self._encode(" ".join(words))
        assert self.ids.unk is not None
        ids: list[int] = []
        for unknown, run in groupby(words, self._unknown_words.__contains__):
            part = list(run)
            ids += [self.ids.unk] * len(part) if unknown else self._encode(" ".join(part))
        return ids

    def encode(self, text: str) -> list[int]:
        """The ids of one sentence, with no start or end symbol."""
        return self.encode_all([text], keep_empty=True).tokens[:-1].tolist()

    def encode_all(self, records: Iterable[str], keep_empty: bool = False, documents: bool = False) -> Encoded:
        """With `documents`, one begins after each START, and after each blank line that is not kept."""
        end = array("i", [self.ids.eos]).tobytes()
        records = list(records)
        lookup, join = self._cache.__getitem__, self._between_words.join
        packed: list[bytes] = []
        texts, starts = [], []
        word_count = skipped = literal = 0
        for record, words in zip(records, self.words_of_all(records), strict=True):
            if not words and (not keep_empty or (documents and record == START)):
                skipped += record != START
                if record.isspace():
                    starts.append(len(packed))
                continue
            text = " ".join(words)
            if not (text.isascii() or is_unicode(text)):
                raise UserError(f"{record[:40]!r} is not valid Unicode; give the text as UTF-8")
            if "<" in text:
                literal += sum(word in self._unknown_words for word in words)
            word_count += len(words)
            texts.append(text)
            ids = join(map(lookup, words)) if self.by_word else array("i", self._encode_words(words)).tobytes()
            packed.append(ids + end)
        tokens = np.frombuffer(b"".join(packed), np.int32)
        lengths = np.fromiter(map(len, packed), np.int64, len(packed)) // len(end)
        whole = "".join(texts)
        lost = self._lost(whole)
        unknown = int(np.count_nonzero(tokens == self.ids.unk)) + lost.total()
        size = len(whole.encode()) + len(texts)
        return Encoded(
            tokens, lengths, word_count, size, unknown, skipped, literal, lost, starts if documents else None
        )

    def decode(self, ids: Iterable[int]) -> str:
        symbols = {self.ids.bos, self.ids.eos}
        kept = [i for i in map(int, ids) if i not in symbols]
        runs = groupby(kept, lambda i: i == self.ids.unk)
        parts = [" ".join("<unk>" for _ in run) if unknown else self._decode(list(run)) for unknown, run in runs]
        return " ".join(" ".join(parts).split())

    def require_same(self, name: str, other: "Tokenizer", other_name: str) -> None:
        """Require the same vocabulary. Normalization may differ, since it does not change what the ids mean."""
        if (self.kind, self.ids, self.data) != (other.kind, other.ids, other.data):
            raise UserError(
                f"{other_name} and {name} have different tokenizers ({other}, versus {self}); "
                f"dump the text again with --tokenizer {name}"
            )


def _no_end(candidates: list[str]) -> UserError:
    listed = ", ".join(candidates[:12]) + ", ..." * (len(candidates) > 12)
    choice = f"its special tokens are {listed}" if candidates else "it has no special tokens"
    return UserError(
        "the tokenizer does not say which token ends a text, and no tokenizer_config.json beside it does; "
        f"name it with --eos ({choice})"
    )
