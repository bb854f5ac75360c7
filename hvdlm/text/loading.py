"""Choosing the tokenizer class for a user's file, or for one that we stored."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from hvdlm.errors import UserError
from hvdlm.text.huggingface import HuggingFace
from hvdlm.text.reading import read_lines
from hvdlm.text.sentencepieces import SentencePieces
from hvdlm.text.tokenizer import Ids, Specials, Tokenizer
from hvdlm.text.vocabularies import SubwordNmt, Words, parse_table

_KINDS = {cls.kind: cls for cls in (SentencePieces, Words, SubwordNmt, HuggingFace)}


def header(tokenizer: Tokenizer) -> dict[str, Any]:
    """What must be stored beside `tokenizer.data` to restore it."""
    return {"kind": tokenizer.kind, **asdict(tokenizer.ids)}


def restore(stored: dict[str, Any], data: bytes) -> Tokenizer:
    ids = Ids(stored["bos"], stored["eos"], stored["unk"], stored["size"])
    return _KINDS[stored["kind"]](data, ids)


def from_file(path: Path, specials: Specials, codes: Path | None = None) -> Tokenizer:
    """Read any supported vocabulary. `codes` are subword-nmt merges, for which `path` gives the ids."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the tokenizer {path}: {error.strerror}; check --tokenizer") from error
    if codes:
        vocabulary = _text_lines(path)
        if vocabulary and vocabulary[0].startswith("#version:"):
            raise UserError(f"{path} holds BPE codes; give it as --bpe-codes, and the vocabulary as --tokenizer")
        table = parse_table(vocabulary, str(path))
        return SubwordNmt.from_codes(_text_lines(codes) or [""], str(codes), table, specials)
    if re.match(rb"\n.\n.{1,100}?\x15", data, re.DOTALL):  # protobuf: the first piece, then its score
        try:
            return SentencePieces(data, specials)
        except (DecodeError, RuntimeError, ValueError) as error:
            raise UserError(f"{path} is a truncated or damaged sentencepiece model; copy it again") from error
    lines = _text_lines(path)
    if lines and lines[0].startswith("#version:"):
        return SubwordNmt.from_codes(lines, str(path), None, specials)
    text = "".join(lines)
    if text.lstrip().startswith("{") and re.search(r'"model"\s*:\s*\{', text):
        try:
            return HuggingFace(text.encode(), specials)
        except UserError:
            raise
        except Exception as error:  # tokenizers raises plain Exception
            raise UserError(f"{path} is not a valid tokenizer.json ({error}); copy it again") from error
    if text.startswith('{"subword-nmt": true'):
        return SubwordNmt(json.dumps(json.loads(text), ensure_ascii=False).encode(), specials)
    table = parse_table(lines, str(path))
    for mark, remedy in [("▁", "give its sentencepiece .model"), ("@@", "add its merges with --bpe-codes")]:
        if sum(mark in piece for piece in table) > len(table) / 10:
            raise UserError(f"{path} lists subword pieces, but not how to split words into them; {remedy}")
    return Words.from_table(table, specials)


def _text_lines(path: Path) -> list[str]:
    try:
        return [line.replace("\ufeff", "") for line in read_lines(str(path))]
    except UserError as error:
        cause = str(error).partition(";")[0]
        raise UserError(f"{cause}; a tokenizer is a sentencepiece model or a vocabulary saved as UTF-8") from error
