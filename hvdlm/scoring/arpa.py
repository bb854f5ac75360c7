"""ARPA n-gram models, through the KenLM that flashlight-text's wheel holds."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from hvdlm.errors import UserError, require
from hvdlm.scoring.scorer import Scorer, Scores
from hvdlm.text.reading import read_lines
from hvdlm.text.tokenizer import UNKNOWN_WORDS, Specials, Tokenizer
from hvdlm.text.vocabularies import Words

_SYMBOLS = ("<unk>", "<s>", "</s>")


def is_arpa(path: str) -> bool:
    if not os.path.isfile(path) or path.endswith((".json", ".safetensors")):  # those stand for their checkpoint
        return False
    try:
        return any(line.strip() == "\\data\\" for line in islice(read_lines(path), 100))
    except UserError as error:
        raise UserError(
            f"{path} is not an hvdlm run or checkpoint, nor an ARPA file in UTF-8; give one of those"
        ) from error


def load_arpa(path: str, tokenizer: Tokenizer | None, named: bool) -> Scorer:
    """`tokenizer` is used if it has all the model's words, and the user has `named` it or they look like pieces."""
    kenlm = require("flashlight.lib.text.decoder.kenlm", "arpa", package="flashlight-text")
    dictionary = require("flashlight.lib.text.dictionary", "arpa", package="flashlight-text").Dictionary
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="hvdlm-", suffix=".arpa") as plain:
        words = _copy(read_lines(path), plain.write)  # that KenLM reads neither archives nor a header
        plain.flush()
        tokenizer = _tokenizer(path, words, tokenizer, named)
        try:
            model = kenlm.KenLM(plain.name, dictionary(tokenizer.pieces))
        except RuntimeError as error:
            cause = " ".join(str(error).partition("\n")[2].split())[:200].replace(plain.name, path)
            raise UserError(f"KenLM cannot read {path} ({cause}); give a whole ARPA model of order 2 to 6") from error

    def log_probs(tokens: NDArray[np.int32], lengths: NDArray[np.int64]) -> Scores:
        scores = []
        for sentence in np.split(tokens, lengths.cumsum())[:-1]:
            state = model.start(False)
            for token in sentence[:-1].tolist():
                state, score = model.score(state, token)
                scores.append(score)
            scores.append(model.finish(state)[1])
        return np.array(scores, np.float32) * np.float32(math.log(10))

    return Scorer(path, tokenizer, log_probs, tokenizer.fingerprint, reads_context=False)


def _copy(lines: Iterable[str], write: Callable[[str], object]) -> list[str]:
    """From `\\data\\` on. Returns the unigrams' words."""
    words, section = [], ""
    for line in lines:
        if line.startswith("\\"):
            section = line.strip()
        elif section == "\\1-grams:":
            words += line.rstrip("\n").split("\t")[1:2]
        if section:
            write(line.rstrip(" \t\n") + "\n")
    return words


def _tokenizer(path: str, words: list[str], given: Tokenizer | None, named: bool) -> Tokenizer:
    ordinary = [word for word in words if word not in {*_SYMBOLS, *UNKNOWN_WORDS}]
    are_pieces = sum(word.startswith(("▁", "Ġ")) or word.endswith("@@") for word in ordinary) > len(ordinary) / 20
    are_pieces |= not {"▁", "<space>", "|"}.isdisjoint(ordinary) and all(len(w) == 1 or w[0] == "<" for w in ordinary)
    if given and set(ordinary) <= set(given.pieces) and (named or are_pieces):
        return given
    if are_pieces:
        raise UserError(
            f"{path} is a model of pieces, not of words; name the tokenizer that made them with --tokenizer"
        )
    return Words.from_table({word: i for i, word in enumerate(dict.fromkeys([*_SYMBOLS, *ordinary]))}, Specials())
