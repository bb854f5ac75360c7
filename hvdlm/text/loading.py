"""Choosing the tokenizer class for a user's file, or for one that we stored."""

import json
import re
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from hvdlm.common import files
from hvdlm.common.errors import UserError
from hvdlm.text.huggingface import HuggingFace, configured_chat, configured_specials
from hvdlm.text.normalizing import Normalizer
from hvdlm.text.reading import read_lines
from hvdlm.text.sentencepieces import SentencePieces
from hvdlm.text.tokenizer import Ids, Specials, Tokenizer
from hvdlm.text.vocabularies import Characters, SubwordNmt, Words, parse_vocabulary

_KINDS = {cls.kind: cls for cls in (SentencePieces, Words, Characters, SubwordNmt, HuggingFace)}
#: Protobuf: the first piece, then its score.
_SENTENCEPIECE = re.compile(rb"\n.\n.{1,100}?\x15", re.DOTALL)
_ASK_FOR_JSON = "give the model's tokenizer.json as --tokenizer"
#: If over 5% of a list's pieces have one of these marks, the list alone cannot split words into them.
_PIECE_MARKS = [
    (r"^##.", "WordPiece pieces (##)", _ASK_FOR_JSON),
    (r"^Ġ.", "byte-level pieces (Ġ)", _ASK_FOR_JSON),
    (r".</w>$", "BPE pieces (</w>)", _ASK_FOR_JSON),
    (r"▁.", "sentencepiece's pieces (▁)", "give its sentencepiece .model"),
]


def header(tokenizer: Tokenizer) -> dict[str, Any]:
    """What must be stored beside `tokenizer.data` to restore it."""
    stored = {"kind": tokenizer.kind, **asdict(tokenizer.ids)}
    if tokenizer.normalizer.steps:
        stored["normalize"] = list(tokenizer.normalizer.steps)
    if isinstance(tokenizer, HuggingFace) and tokenizer.chat:
        stored["chat"] = tokenizer.chat
    return stored


def restore(stored: dict[str, Any], data: bytes) -> Tokenizer:
    ids = Ids(stored["bos"], stored["eos"], stored["unk"], stored["size"])
    tokenizer = _restored(stored["kind"], data, ids)
    if isinstance(tokenizer, HuggingFace):
        tokenizer = tokenizer.with_chat(stored.get("chat", {}))
    return tokenizer.normalizing(Normalizer.of(stored.get("normalize", [])))


@lru_cache(maxsize=1)  # all corpora of a run share one tokenizer, which may take hundreds of MB
def _restored(kind: str, data: bytes, ids: Ids) -> Tokenizer:
    return _KINDS[kind](data, ids)


def is_stored_tokenizer(path: Path) -> bool:
    """Whether the file has the form of some tokenizer's `data`."""
    head = files.head_of(path)
    if not head.lstrip().startswith(b"{"):
        return bool(_SENTENCEPIECE.match(head))
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        return False
    is_huggingface = isinstance(content.get("model"), dict) and "vocab" in content["model"]
    is_words = all(type(i) is int for i in content.values()) and head.startswith(b'{\n"')
    return is_huggingface or is_words or any(content.get(ours.kind) is True for ours in (SubwordNmt, Characters))


def from_file(path: Path, specials: Specials, codes: Path | None = None) -> Tokenizer:
    """Read any supported vocabulary. `codes` are subword-nmt merges, for which `path` gives the ids."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the tokenizer {path}: {error.strerror}; check --tokenizer") from error
    files.refuse_lfs_pointer(path)
    if codes:
        return _with_codes(path, codes, specials)
    if _SENTENCEPIECE.match(data):
        try:
            return SentencePieces(data, specials)
        except (DecodeError, RuntimeError, ValueError) as error:
            raise UserError(f"{path} is a truncated or damaged sentencepiece model; copy it again") from error
    lines = _text_lines(path)
    text = "".join(lines)
    if text.startswith("#version:"):
        tokenizer = SubwordNmt.from_codes(lines, str(path), None, specials)
        _refuse_pieces(tokenizer.table, path)
        return tokenizer
    if text.lstrip().startswith("{") and re.search(r'"model"\s*:\s*\{', text):
        configured, chat = configured_specials(path.parent), configured_chat(path.parent)
        try:
            return HuggingFace(text.encode(), specials, configured).with_chat(chat)
        except UserError as error:
            raise UserError(f"{path}: {error}") from error
    for ours in (SubwordNmt, Characters):  # as hvdlm-export writes them
        if text.startswith(f'{{"{ours.kind}": true'):
            try:
                return ours(json.dumps(json.loads(text), ensure_ascii=False).encode(), specials)
            except (ValueError, KeyError) as error:
                raise UserError(f"{path} is truncated or damaged; export it again") from error
    return _from_list(lines, path, specials)


def read_pieces(path: Path) -> dict[str, int]:
    """Only the ids of a sentencepiece model or a vocabulary file, which need not say how to split words."""
    if not path.is_file():
        raise UserError(f"{path} is not a file; give a vocab.json, a tokens.txt or a sentencepiece model")
    files.refuse_lfs_pointer(path)
    if _SENTENCEPIECE.match(files.head_of(path)):
        return from_file(path, Specials()).table
    return parse_vocabulary(_text_lines(path), str(path)).table


def _with_codes(path: Path, codes: Path, specials: Specials) -> Tokenizer:
    lines = _text_lines(path)
    if lines and lines[0].startswith("#version:"):
        raise UserError(f"{path} holds BPE codes; give it as --bpe-codes, and the vocabulary as --tokenizer")
    table = parse_vocabulary(lines, str(path)).table
    _refuse_pieces(table, path)
    return SubwordNmt.from_codes(_text_lines(codes) or [""], str(codes), table, specials)


def _from_list(lines: list[str], path: Path, specials: Specials) -> Tokenizer:
    vocabulary = parse_vocabulary(lines, str(path))
    if vocabulary.has_only_characters:
        return Characters.from_vocabulary(vocabulary, specials)
    _refuse_pieces(vocabulary.table, path, (r".@@$", "subword-nmt's pieces (@@)", "add its merges with --bpe-codes"))
    return Words.from_table(vocabulary.table, specials)


def _refuse_pieces(table: dict[str, int], path: Path, *more: tuple[str, str, str]) -> None:
    for pattern, what, remedy in [*_PIECE_MARKS, *more]:
        if sum(1 for _ in filter(re.compile(pattern).search, table)) > len(table) / 20:
            raise UserError(f"{path} lists {what}, but not how to split words into them; {remedy}")


def _text_lines(path: Path) -> list[str]:
    try:
        return list(read_lines(str(path), verbatim=True))
    except UserError as error:
        cause = str(error).partition(";")[0]
        raise UserError(f"{cause}; a tokenizer is a sentencepiece model or a vocabulary saved as UTF-8") from error
