"""What all commands share: arguments, notes on standard error, results on standard output, and exit statuses."""

import argparse
import functools
import gc
import io
import math
import os
import signal
import sys
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from hvdlm.cluster.launch import Launch, detect
from hvdlm.common.console import COLUMNS, notes, say, table, wrapped
from hvdlm.common.errors import Error, UserError, from_os_error
from hvdlm.common.files import json_line
from hvdlm.scoring import ALL_CONTEXT, PRECISIONS
from hvdlm.text.formats import TextFormat
from hvdlm.text.normalizing import STEPS, Normalizer
from hvdlm.text.reading import known_encoding
from hvdlm.version import VERSION

MODEL_HELP = "a checkpoint, or a run directory (uses its best checkpoint, or the newest if none was evaluated)"
_SUFFIXES = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None, example: str, appendix: str = "") -> None:
        paragraphs = (description or "").strip().split("\n\n")
        example_lines = textwrap.wrap(example, COLUMNS - 6, break_long_words=False, break_on_hyphens=False)
        super().__init__(
            prog,
            description="\n\n".join(wrapped(paragraph) for paragraph in paragraphs),
            epilog="example:\n  " + " \\\n    ".join(example_lines) + appendix,
            formatter_class=functools.partial(argparse.RawDescriptionHelpFormatter, width=COLUMNS),
            allow_abbrev=False,  # an abbreviation that works today would break when a flag is added
        )
        self.add_argument("--version", action="version", version=f"hvdlm {VERSION}")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see {self.prog} --help")

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print one JSON object per line instead of a table")

    def add_force(self, output: str) -> None:
        self.add_argument(
            "--force", action="store_true", help=f"replace {output} if it exists, and is of the same kind"
        )

    def add_model(self, help: str = f"a mixture, {MODEL_HELP}") -> None:
        self.add_argument("model", metavar="MODEL", help=help)
        self.add_device()

    def add_device(self) -> None:
        self.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        self.add_argument(
            "--precision",
            choices=PRECISIONS,
            default="fp32",
            help="tf32 and bf16 trade accuracy for speed (default: fp32)",
        )

    def add_any_model(self) -> None:
        self.add_model(f"a mixture, an ARPA file, {MODEL_HELP}")
        add = self.add_argument
        add("--tokenizer", type=Path, metavar="FILE", help="the tokenizer of an ARPA model over subword units")
        add("--keep-case", action="store_true", help="do not recase text in one case for a model that knows both")

    def add_scored_model(self, default_context: int | None = 0) -> None:
        """With no `default_context`, a model gets the one that it was trained with."""
        self.add_any_model()
        usual = "all, for a mixture or a run with data.context" if default_context is None else default_context
        self.add_argument(
            "--context",
            type=_context,
            default=default_context,
            metavar="N",
            help=f"use N previous sentences as context, or `all` that the model can read (default: {usual})",
        )
        self.add_document("with a context")

    def add_document(self, when: str) -> None:
        self.add_argument(
            "--document",
            metavar="REGEX",
            help=f"{when}: a regular expression that extracts the document's name from an utterance id, as its "
            "first group or else its whole match. By default, the last part of the id is dropped (84-121-0003 is in "
            "document 84-121), or the start and end times of a Kaldi segment",
        )

    def add_encoding(self) -> None:
        self.add_argument("--encoding", type=known_encoding, default="utf-8", help="text encoding (default: utf-8)")

    def add_text_format(self) -> None:
        self.add_argument("--kaldi", action="store_true", help="each line starts with an utterance id")
        self.add_argument("--trn", action="store_true", help="each line ends with (id), as in sclite's trn files")
        self.add_argument(
            "--text-field", metavar="NAME", help="read this field of JSONL, Parquet or a table (a.b if nested)"
        )
        self.add_argument("--document-field", metavar="NAME", help="the field that names a record's document")
        self.add_argument(
            "--plain", action="store_true", help="take the text as it is, even if it seems to have markup or labels"
        )
        self.add_argument("--keep-empty", action="store_true", help="treat blank lines as empty sentences")
        self.add_encoding()

    def add_normalize(
        self, purpose: str = "they are stored with the tokenizer and applied to all text that it reads"
    ) -> None:
        help = f"text normalization steps, from {', '.join(STEPS)}; {purpose}"
        self.add_argument("--normalize", type=Normalizer.parse, metavar="STEP,...", help=help)


def number(kind: type, low: float = -math.inf, high: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for a finite number between `low` and `high`."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not (math.isfinite(value) and low <= value <= high):
            raise argparse.ArgumentTypeError(f"{text} is not a finite number from {low} to {high}")
        return value

    parse.__name__ = kind.__name__
    return parse


def count(text: str) -> int:
    """An argparse type for a positive whole number, which may be written as 900M, 1.5B, 32k or 9e8."""
    factor = _SUFFIXES.get(text[-1:].upper())
    with suppress(ValueError):
        value = float(text[:-1]) * factor if factor else float(text)
        if 1 <= value <= 1e15 and math.isclose(value, round(value)):
            return round(value)
    raise argparse.ArgumentTypeError(f"{text} is not a count such as 16000, 32k, 900M or 1.5B")


def _context(text: str) -> int:
    if text != "all" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is neither a number of sentences nor `all`")
    return ALL_CONTEXT if text == "all" else int(text)


def print_rows(rows: Sequence[Mapping[str, Any]], as_json: bool) -> None:
    """Print JSON lines, or a table."""
    if as_json:
        for row in rows:
            print(json_line(row), end="")
    else:
        print(*table(list(rows[0]), [[_cell(value) for value in row.values()] for row in rows]), sep="\n")


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:,.3f}" if 0.1 <= abs(value) < 1e12 else f"{value:.4g}"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    return "-" if value is None else str(value)


def command(body: Callable[[Sequence[str] | None], int | None]) -> Callable[..., int]:
    """Make `body` an entry point: it returns an exit status, and expected errors become one message."""

    @functools.wraps(body)
    def main(argv: Sequence[str] | None = None) -> int:
        sys.stdout = sys.stdout or io.StringIO()  # it is None if it was closed
        if isinstance(sys.stdout, io.TextIOWrapper):  # what we print is read as UTF-8 again, whatever the locale
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        try:
            with notes():
                status = body(argv) or 0
            sys.stdout.flush()
            return status
        except Error as error:
            _report(error)
            return error.status
        except BrokenPipeError:  # as in `hvdlm-score ... | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        except OSError as error:
            say(f"error: {from_os_error(error)}")
            return UserError.status
        except MemoryError:
            say("error: out of memory; request more memory, or raise the limit of `ulimit -v`")
            return UserError.status
        except RuntimeError as error:
            if type(error).__name__ != "OutOfMemoryError":  # torch's, which not every command imports
                raise
            say("error: the GPU is out of memory; pass --precision bf16, or --device cpu")
            return UserError.status
        except KeyboardInterrupt:
            say("interrupted")
            return 128 + signal.SIGINT

    return main


@contextmanager
def cleaning_up_when_terminated() -> Iterator[None]:
    """SIGTERM unwinds the stack, as Ctrl-C does, so that temporary files are removed."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _report(error: Error) -> None:
    """Print an error. One that all ranks share is printed only once per host."""
    try:
        launch = detect(os.environ)
    except UserError:
        launch = Launch()
    if launch.size > 1:  # a launcher ends all ranks when the first one fails, and this one is ending anyway
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if launch.speaks or not error.shared:
        say(f"error: {error}")
    else:
        time.sleep(2)  # give the printing rank time before the launcher ends it


def import_torch() -> None:
    """Import torch, and keep the garbage collector from repeatedly scanning its many long-lived objects."""
    if "torch" not in sys.modules:
        gc.disable()
        import torch  # noqa: F401

        gc.freeze()
        gc.enable()


def text_format(args: argparse.Namespace) -> TextFormat:
    return TextFormat(
        args.encoding, args.kaldi, args.text_field, args.plain, args.trn, args.keep_empty, args.document_field
    )
