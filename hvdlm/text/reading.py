"""From users' files to sentences."""

import codecs
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, BinaryIO

from xopen import xopen

from hvdlm.errors import UserError, require

#: Characters in a line. A long novel has three million.
MAX_LINE = 10_000_000
_CHUNK = 1 << 18
_UTTERANCE_ID = re.compile(r"(?=\S*\d)(?=\S*[-_]|[A-Za-z]+\d{2}|\w*\d{4})[A-Za-z0-9][\w.:/+-]{2,}(?<![.:])", re.ASCII)

Progress = Callable[[int], Any]


@dataclass(frozen=True)
class TextFormat:
    encoding: str = "utf-8"
    kaldi: bool = False
    field: str | None = None
    #: Take lines as they are, even where they look like JSON or start with ids.
    plain: bool = False

    def __post_init__(self) -> None:
        if self.kaldi + self.plain + (self.field is not None) > 1:
            raise UserError("--kaldi, --text-field and --plain exclude each other; give one")
        known_encoding(self.encoding)


def known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise UserError(f"--encoding {name} is unknown; use a name such as latin-1 or utf-16") from None
    return name


def clean(line: str) -> list[str]:
    """The words of a line, without byte-order marks and `<s> ... </s>` wrappers."""
    words = line.replace("\ufeff", "").split()
    if "s>" in line:
        words = " ".join(words).removeprefix("<s>").removesuffix("</s>").split()
    return words


def split_id(line: str) -> tuple[str, str]:
    """A Kaldi line's utterance id and its text."""
    parts = line.replace("\ufeff", "").split(maxsplit=1) + ["", ""]
    return parts[0], parts[1]


def display_name(path: str) -> str:
    return "standard input" if path == "-" else path


def read_lines(path: str, encoding: str = "utf-8", progress: Progress | None = None) -> Iterator[str]:
    """Every line of a file, perhaps compressed, or of standard input (`-`), with its line end.

    `progress` hears now and then how many bytes of the file have been read.
    """
    name, number = display_name(path), 0
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with _open(path) as raw, ExitStack() as stack:
        try:
            # A file object without a name, so that the content and not the suffix selects the decompressor.
            file = stack.enter_context(xopen(raw, "rt", encoding=codec, errors="surrogateescape", threads=0))
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE or "\0" in line or not (line.isascii() or _is_unicode(line)):
                    raise UserError(f"{name}, line {number}: {_fault(line, encoding)}")
                if progress and not number % 4096 and raw.seekable():
                    progress(raw.tell())
                yield line
        except UnicodeError as error:
            raise UserError(f"{name} is not {encoding} at or after line {number + 1}; check --encoding") from error
        except UserError:
            raise
        except Exception as error:  # each of xopen's decompressors has an error class of its own
            raise UserError(
                f"{name} is truncated or damaged after line {number} ({error}); fetch or compress it again"
            ) from error


def _open(path: str) -> BinaryIO:
    if path == "-":
        return open(sys.stdin.fileno(), "rb", closefd=False)
    try:
        with open(path, "rb") as file:
            return open(os.dup(file.fileno()), "rb")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check the path") from error


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _fault(line: str, encoding: str) -> str:
    if line.startswith("PAR1"):
        return "this is Parquet; name its text column with --text-field"
    if "\0" in line:
        return "holds a NUL, so it is not text in this encoding; for UTF-16 pass --encoding utf-16"
    if not _is_unicode(line):
        return f"not valid {encoding}; pass the file's encoding, such as --encoding latin-1 or --encoding utf-16"
    return f"longer than {MAX_LINE:,} characters; put one sentence or document on each line"


def read_records(path: str, form: TextFormat, progress: Progress | None = None) -> Iterator[str]:
    """The text of each line or record, empty ones too, not yet cleaned."""
    if form.field is not None and _is_parquet(path):
        return _parquet_records(path, form.field)
    lines = read_lines(path, form.encoding, progress)
    if form.field is not None:
        return _json_records(lines, display_name(path), form.field)
    if form.kaldi:
        return (split_id(line)[1] for line in lines)
    if form.plain:
        return lines
    head = next(chunks(islice(lines, 100), 1 << 20), [])
    refuse_markup(head, display_name(path))
    return chain(head, lines)


def chunks(records: Iterable[str], size: int = _CHUNK) -> Iterator[list[str]]:
    """Lists of records of about `size` characters."""
    chunk, total = [], 0
    for record in records:
        chunk.append(record)
        total += len(record) + 1
        if total >= size:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def refuse_markup(lines: list[str], name: str) -> None:
    """Ids and JSON would tokenize without complaint, and spoil every score."""
    head = [words for line in lines if (words := clean(line))]
    records = [_json_object(" ".join(words)) if words[0].startswith("{") else None for words in head]
    if records and records[0] and None not in records:
        field = max(records[0], key=lambda key: len(str(records[0][key])))  # type: ignore[index]
        raise UserError(f"{name} is JSONL; pass --text-field {field} (or --plain, to take the lines as they are)")
    ids = {words[0] for words in head}
    if len(ids) >= max(3, len(head) // 2 + 1) and all(map(_UTTERANCE_ID.fullmatch, ids)):
        raise UserError(
            f"the lines of {name} start with ids such as {head[0][0]}; pass --kaldi (or --plain, if they are words)"
        )


def _json_object(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line, strict=False)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _json_records(lines: Iterable[str], name: str, field: str) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not (line := line.lstrip("\ufeff").strip()):
            yield ""
        elif (record := _json_object(line)) is None:
            raise UserError(f"{name}, line {number}: not a JSON object; --text-field needs one on each line")
        elif field not in record:
            raise UserError(f"{name}, line {number}: no field '{field}'; give --text-field one of {list(record)}")
        else:
            yield _field_text(record[field], f"{name}, line {number}", field)


def _field_text(value: Any, where: str, field: str) -> str:
    if not isinstance(value, str | None):
        raise UserError(f"{where}: '{field}' holds {type(value).__name__}, not text; choose another --text-field")
    if value and ("\0" in value or not _is_unicode(value) or len(value) > MAX_LINE):
        raise UserError(f"{where}: '{field}' holds a NUL, a lone surrogate or over {MAX_LINE:,} characters; mend it")
    return value or ""


def _is_parquet(path: str) -> bool:
    if path == "-" or not os.path.isfile(path):
        return False
    with _open(path) as file:
        return file.read(4) == b"PAR1"


def _parquet_records(path: str, field: str) -> Iterator[str]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    try:
        with _open(path) as raw:
            table = parquet.ParquetFile(raw, buffer_size=1 << 20)
            if field not in (names := table.schema_arrow.names):
                raise UserError(f"{path} has no column '{field}'; give --text-field one of {names}")
            batches = table.iter_batches(1024, columns=[field])
            for row, value in enumerate(chain.from_iterable(batch[0].to_pylist() for batch in batches), 1):
                yield _field_text(value, f"{path}, row {row}", field)
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is truncated or damaged ({error}); fetch or write it again") from error
