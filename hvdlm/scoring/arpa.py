"""ARPA n-gram models, through the KenLM that flashlight-text's wheel holds.

KenLM accepts fewer layouts than other toolkits write, so a file that it cannot take as it is gets rewritten first.
"""

import codecs
import math
import mmap
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from itertools import dropwhile, islice, takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from xopen import xopen

from hvdlm.common.errors import UserError, require
from hvdlm.scoring.context import Ids
from hvdlm.scoring.token_model import Scores, TokenModel
from hvdlm.text.form import Form
from hvdlm.text.reading import open_bytes, read_lines
from hvdlm.text.tokenizer import UNKNOWN_WORDS, Specials, Tokenizer
from hvdlm.text.vocabularies import Words, arpa_names

if TYPE_CHECKING:
    import torch

_SYMBOLS = ("<unk>", "<s>", "</s>")
#: If `<unk>` has a log probability below this, the vocabulary is closed. Toolkits write -99, -98.9999 and the like.
_CLOSED = -20

#: The log probability that stands for zero.
_NEVER = -99.0
#: IRSTLM rounds some log probabilities of 0 upwards.
_ROUNDING = 1e-3
#: KenLM is built for models of up to this order.
HIGHEST_ORDER = 6
_NATS_PER_LOG10 = np.float32(math.log(10))
_HEADER = b"\\data\\"
_COUNT = re.compile(rb"ngram\s*(\d+)\s*=\s*(\d+)")
#: The start of a line that KenLM might take with a probability of zero, or with one that is no number.
_ODD_LINE = re.compile(rb"\n(?!-?[1-8]?\d(?:\.\d*)?(?:e-\d+)?\t|-99(?:\.0*)?\t|\r?\n|\\|ngram |\Z)")
_SECTION = re.compile(rb"\\(\d+)-grams:")


def is_arpa(path: str) -> bool:
    if not os.path.isfile(path) or path.endswith((".json", ".safetensors", ".onnx", ".gguf")):  # neural models
        return False
    try:
        return has_header(path)
    except UserError as error:
        raise UserError(
            f"{path} is not an hvdlm run or checkpoint, nor an ARPA file in UTF-8; give one of those. For a binary "
            "n-gram model, give the ARPA file that it was made from"
        ) from error


def looks_like_arpa(path: str) -> bool:
    """For a file that may as well be text in any encoding."""
    with suppress(UserError):
        return is_arpa(path)
    return False


class ArpaModel(TokenModel[Ids]):
    """A state is the tokens so far, from the start symbol on. KenLM's own states would keep all their successors."""

    reads_ids = False

    def __init__(self, path: str, tokenizer: Tokenizer | None = None, named: bool = False) -> None:
        """`tokenizer` is used if it covers the model's words, and the user `named` it or they look like pieces."""
        unigrams = self._unigrams = read_unigrams(path)
        self.tokenizer = _tokenizer(path, list(unigrams), tokenizer, named)
        ids, pieces = self.tokenizer.ids, arpa_names(self.tokenizer.pieces)
        self._kenlm = _load(path, pieces)
        self.digest = self.tokenizer.fingerprint
        self.closed_vocabulary = all(unigrams.get(word, -math.inf) < _CLOSED for word in UNKNOWN_WORDS)
        special = {ids.bos, ids.eos, ids.unk}
        self.absent = tuple(i for i, piece in enumerate(pieces) if piece not in unigrams and i not in special)

    def log_probs(self, tokens: NDArray[np.int32], lengths: NDArray[np.int64]) -> Scores:
        kenlm, scores = self._kenlm, []
        for sentence in np.split(tokens, lengths.cumsum())[:-1]:
            state = kenlm.start(False)
            for token in sentence[:-1].tolist():
                state, score = kenlm.score(state, token)
                scores.append(score)
            scores.append(kenlm.finish(state)[1])
        return np.array(scores, np.float32) * _NATS_PER_LOG10

    def start(self, context: Ids = ()) -> Ids:
        assert not context, "an ARPA model reads no context"
        return ()

    def extended(self, state: Ids, token: int) -> Ids:
        return (*state, token)

    def next_log_probs(self, states: Sequence[Ids]) -> "torch.Tensor":
        """This asks KenLM for each word of the vocabulary in turn."""
        import torch

        ids = self.tokenizer.ids
        scores = np.empty((len(states), ids.size), np.float32)
        for row, state in zip(scores, states, strict=True):
            history = self._history(state[1:])
            row[:] = [self._kenlm.score(history, token)[1] for token in range(ids.size)]
            row[ids.bos] = _NEVER  # some toolkits write 0 for it
            row[ids.eos] = self._kenlm.finish(history)[1]
        return torch.from_numpy(scores * _NATS_PER_LOG10)

    def unigram_log_probs(self) -> Scores:
        names = arpa_names(self.tokenizer.pieces)
        names[self.tokenizer.ids.eos] = "</s>"
        return np.array([self._unigrams.get(name, _NEVER) for name in names], np.float32) * _NATS_PER_LOG10

    def asking(self, state: Ids) -> Callable[[int], float]:
        history, nats = self._history(state[1:]), float(_NATS_PER_LOG10)
        return cache(lambda token: nats * self._kenlm.score(history, token)[1])

    def _history(self, words: Ids) -> Any:
        """KenLM's state after the first words of a sentence."""
        history = self._kenlm.start(False)
        for word in words[-HIGHEST_ORDER:]:
            history, _ = self._kenlm.score(history, word)
        return history


def _load(path: str, pieces: list[str]) -> Any:
    """Rewriting a file takes ten times as long as loading it, so KenLM first gets it as it is."""
    kenlm = require("flashlight.lib.text.decoder.kenlm", "arpa", package="flashlight-text")
    words = require("flashlight.lib.text.dictionary", "arpa", package="flashlight-text").Dictionary(pieces)
    with tempfile.NamedTemporaryFile(prefix="hvdlm-", suffix=".arpa") as plain:
        with suppress(Exception), open_bytes(path) as raw, xopen(raw, "rb", threads=0) as file:
            shutil.copyfileobj(file, plain)  # if anything fails here, the rewriting names the cause
            plain.flush()
            with mmap.mmap(plain.fileno(), 0) as content, _without_standard_error():
                if not _ODD_LINE.search(content):
                    return kenlm.KenLM(plain.name, words)
        plain.seek(0)
        plain.truncate()
        plain.writelines(line for _, line in _lines_for_kenlm(path))
        plain.flush()
        try:
            with _without_standard_error():
                return kenlm.KenLM(plain.name, words)
        except RuntimeError as error:
            cause = " ".join(str(error).partition("\n")[2].split())[:200].replace(plain.name, path)
            raise UserError(
                f"KenLM cannot read {path} ({cause}); give a complete ARPA model of order 2 to {HIGHEST_ORDER}"
            ) from error


@contextmanager
def _without_standard_error() -> Iterator[None]:
    """Silence KenLM, which prints a progress bar and recommends a binary format that we do not read."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _tokenizer(path: str, words: list[str], given: Tokenizer | None, named: bool) -> Tokenizer:
    ordinary = [word for word in words if word not in {*_SYMBOLS, *UNKNOWN_WORDS}]
    are_pieces = sum(word.startswith(("▁", "Ġ")) or word.endswith("@@") for word in ordinary) > len(ordinary) / 20
    are_pieces |= not {"▁", "<space>", "|"}.isdisjoint(ordinary) and all(len(w) == 1 or w[0] == "<" for w in ordinary)
    if given and set(ordinary) <= set(arpa_names(given.pieces)) and (named or are_pieces):
        return given
    if are_pieces:
        raise UserError(
            f"{path} is a model of pieces, not of words; name the tokenizer that made them with --tokenizer"
        )
    own = Words.from_table({word: i for i, word in enumerate(dict.fromkeys([*_SYMBOLS, *ordinary]))}, Specials())
    by_majority = Form.of_text(ordinary)  # a stray `sil` among capitals does not make a model of both cases
    return own.in_form(replace(by_majority, marks=own.form.marks))


def has_header(path: str) -> bool:
    return any(line == _HEADER for _, line in islice(_lines(path), 1000))


def read_unigrams(path: str) -> dict[str, float]:
    """Each word's log probability."""
    lines = takewhile(lambda entry: entry[0] <= 1, _lines_for_kenlm(path))
    entries = (line.split()[:2] for order, line in lines if order)
    return {word.decode(): float(log_prob) for log_prob, word in entries}


def _lines_for_kenlm(path: str) -> Iterator[tuple[int, bytes]]:
    """Tab-separated, without a preamble, and with blank lines only between sections.

    Each comes with the order of its n-gram, or with 0 if it has none.
    """
    order = 0
    for number, line in dropwhile(lambda numbered: numbered[1] != _HEADER, _lines(path)):
        if line.startswith(b"\\"):
            section = _SECTION.fullmatch(line)
            order = int(section[1]) if section else 0
            yield 0, b"\n" * (line != _HEADER) + line + b"\n"
            if line == b"\\end\\":
                return
        elif not line or line.startswith(b"#"):
            continue
        elif order:
            try:
                line.decode()
                yield order, _entry(line, order) + b"\n"
            except UnicodeDecodeError as error:
                raise UserError(
                    f"{path}, line {number}: an ARPA file must be in UTF-8, whatever the encoding of the text; "
                    "convert it, as with `iconv -f latin1 -t utf-8`"
                ) from error
            except ValueError as error:
                raise UserError(
                    f"{path}, line {number}: {line.decode(errors='replace')[:60]!r} is not a log probability of 0 or "
                    f"less, {order} word(s) and perhaps a back-off weight; fix it, or copy the file again"
                ) from error
        else:
            count = _COUNT.fullmatch(line)
            yield 0, (b"ngram %s=%s" % count.groups() if count else line) + b"\n"
    raise UserError(f"{path} stops before its \\end\\, so it is cut short; copy it again")


def _lines(path: str) -> Iterator[tuple[int, bytes]]:
    """Yield numbered lines as bytes, since only ASCII spaces separate words and a preamble may have any encoding."""
    try:
        for number, line in enumerate(read_lines(path, "latin-1"), 1):
            yield number, line.encode("latin-1").removeprefix(codecs.BOM_UTF8).strip()
    except UserError as error:  # its advice is about --encoding, which does not apply here
        cause = str(error).partition(";")[0].replace("latin-1 ", "")
        raise UserError(f"{cause}; give a complete ARPA file in UTF-8") from error


def _entry(line: bytes, order: int) -> bytes:
    log_prob, *fields = line.split()
    value = float(log_prob)
    if not (value <= _ROUNDING and order <= len(fields) <= order + 1):
        raise ValueError(line)
    if len(fields) > order and not float(fields[order]) < math.inf:
        raise ValueError(line)
    if not _NEVER <= value <= 0:
        log_prob = b"%g" % (0 if value > 0 else _NEVER)
    return b"\t".join([log_prob, b" ".join(fields[:order]), *fields[order:]])
