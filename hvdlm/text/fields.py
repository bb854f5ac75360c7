"""`--text-field`: one field of JSONL, of a table with a header, or of Parquet."""

import csv
import json
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Literal

from hvdlm.errors import UserError, require
from hvdlm.text.documents import START
from hvdlm.text.reading import MAX_LINE, Progress, display_name, is_unicode, open_bytes, read_lines

Record = dict[str, Any]

_DELIMITERS = "\t,;|"
#: A cell with quotes in its text, as pandas and spreadsheets write it.
_ESCAPED = re.compile(r'"[^"]*(""[^"]*)+"')


def read(path: str, field: str, encoding: str, progress: Progress | None) -> Iterator[str]:
    """Each record is a document, and its texts come after a START."""
    name = display_name(path)
    if is_parquet(path):
        records = _parquet_records(path, field)
    else:
        records = _text_records(read_lines(path, encoding, progress), name)
    for place, record in records:
        yield START
        yield from [""] if record is None else _texts(record, field, f"{name}, {place}", field)


def _texts(value: Any, rest: str, where: str, field: str) -> Iterator[str]:
    """Follow the `rest` of a dotted name. A list on the way gives a sentence for each of its items."""
    if isinstance(value, list):
        for item in value:
            yield from _texts(item, rest, where, field)
    elif isinstance(value, dict) and rest in value:
        yield _checked(value[rest], where, field)
    elif isinstance(value, dict) and rest.partition(".")[0] in value:
        outer, _, inner = rest.partition(".")
        yield from _texts(value[outer], inner, where, field)
    elif value is not None:
        prefix = field.removesuffix(rest)
        there = ", ".join(dict.fromkeys(prefix + name for name, _ in text_fields(value) if name)) or "its text fields"
        raise UserError(f"{where}: no field '{field}'; give --text-field one of {there}")


def text_fields(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Every text in a record, with its dotted name."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, list):
        for item in value:
            yield from text_fields(item, name) if isinstance(item, dict) else ()
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from text_fields(item, f"{name}.{key}" if name else key)


def _checked(value: Any, where: str, field: str) -> str:
    if not isinstance(value, str | None):
        inner = ", ".join(dict.fromkeys(name for name, _ in text_fields(value, field)))
        remedy = f"give --text-field one of {inner}" if inner else "choose another --text-field"
        raise UserError(f"{where}: '{field}' holds {type(value).__name__}, not text; {remedy}")
    if value and ("\0" in value or not is_unicode(value) or len(value) > MAX_LINE):
        raise UserError(f"{where}: '{field}' holds a NUL, a lone surrogate or over {MAX_LINE:,} characters; fix it")
    return value or ""


def _text_records(lines: Iterator[str], name: str) -> Iterator[tuple[str, Record | None]]:
    """Yield each record with its location for error messages. A blank line gives None."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            parse = _json_records if line.lstrip().startswith(("{", "[")) else table_records
            yield from parse(chain([line], lines), name, number)
            return
        yield "", None


def json_object(line: str) -> Record | None:
    try:
        record = json.loads(line.strip(), strict=False)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _json_records(lines: Iterable[str], name: str, first: int) -> Iterator[tuple[str, Record | None]]:
    for number, line in enumerate(lines, first):
        record = json_object(line)
        if record is None and line.strip():
            raise UserError(f"{name}, line {number}: not a JSON object; --text-field needs one on each line")
        yield f"line {number}", record


def table_rows(header: str, lines: Iterable[str]) -> Any:
    """A `csv.reader`. With tabs or bars, quotes are plain text, since Common Voice and LJSpeech leave some unclosed."""
    delimiter = next((mark for mark in _DELIMITERS if mark in header), ",")
    csv.field_size_limit(MAX_LINE)
    has_quoting = delimiter in ",;" or header.startswith('"')
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    return csv.reader(chain([header], lines), delimiter=delimiter, quoting=quoting, strict=True)


def table_records(lines: Iterator[str], name: str, first: int) -> Iterator[tuple[str, Record | None]]:
    rows = table_rows(next(lines).rstrip() + "\n", (line.rstrip(" \n") + "\n" for line in lines))
    number = first
    try:
        columns = [column.strip() for column in next(rows)]
        named = [column for column in columns if column]
        if len(set(named)) < len(named):
            raise UserError(f"{name}, line {first}: --text-field needs a header of distinct names, or JSONL; fix it")
        number = first + rows.line_num
        for row in rows:
            opens_quote = any(cell.startswith('"') and cell.count('"') % 2 for cell in row)
            if any(cell.strip() for cell in row[len(columns) :]) or (opens_quote and len(row) != len(columns)):
                raise csv.Error(f"{len(row)} columns, and the header has {len(columns)}")
            if rows.dialect.quoting == csv.QUOTE_NONE:
                row = [cell[1:-1].replace('""', '"') if _ESCAPED.fullmatch(cell) else cell for cell in row]
            if [cell.strip(" ") for cell in row[: len(columns)]] != columns:  # joined files repeat the header
                yield f"line {number}", dict(zip(columns, row, strict=False)) if "".join(row).strip() else None
            number = first + rows.line_num
    except csv.Error as error:
        raise UserError(f"{name}, line {number}: not a row of this table ({error}); fix it or its quotes") from error


def is_parquet(path: str) -> bool:
    if path == "-" or not os.path.isfile(path):
        return False
    with open_bytes(path) as file:
        return file.read(4) == b"PAR1"


def _parquet_records(path: str, field: str) -> Iterator[tuple[str, Record | None]]:
    arrow, parquet = require("pyarrow", "parquet"), require("pyarrow.parquet", "parquet")
    try:
        with open_bytes(path) as raw:
            table = parquet.ParquetFile(raw, buffer_size=1 << 20)
            names = table.schema_arrow.names
            column = field if field in names else field.partition(".")[0]
            if column not in names:
                raise UserError(f"{path} has no column '{field}'; give --text-field one of {names}")
            batches = table.iter_batches(1024, columns=[column])
            for row, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield f"row {row}", record
    except MemoryError:
        raise
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is truncated or damaged ({error}); fetch or write it again") from error
