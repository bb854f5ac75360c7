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
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from hvdlm.cluster.launch import Launch, detect
from hvdlm.console import COLUMNS, notes, say, table, wrapped
from hvdlm.errors import Error, UserError, from_os_error
from hvdlm.files import json_line
from hvdlm.scoring import PRECISIONS
from hvdlm.text.formats import TextFormat
from hvdlm.text.normalizing import STEPS, Normalizer
from hvdlm.text.reading import known_encoding
from hvdlm.version import VERSION

MODEL_HELP = "a run directory (its best checkpoint, else its newest) or one checkpoint"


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
        self.add_argument("--json", action="store_true", help="print one JSON object a line instead of a table")

    def add_force(self, output: str) -> None:
        self.add_argument("--force", action="store_true", help=f"replace {output} if it exists")

    def add_model(self, help: str = MODEL_HELP) -> None:
        self.add_argument("model", metavar="MODEL", help=help)
        self.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        self.add_argument(
            "--precision", choices=PRECISIONS, default="fp32", help="faster and less exact (default: fp32)"
        )

    def add_scored_model(self) -> None:
        self.add_model(f"{MODEL_HELP}, or an ARPA file")
        add = self.add_argument
        add("--tokenizer", type=Path, metavar="FILE", help="what made the pieces of an ARPA model")
        add("--context", type=number(int, 0), default=0, metavar="N", help="score after the N sentences before")
        add("--document", metavar="REGEX", help="finds the document in an id (default: all but its last part)")

    def add_encoding(self) -> None:
        self.add_argument("--encoding", type=known_encoding, default="utf-8", help="of the text (default: utf-8)")

    def add_text_format(self) -> None:
        self.add_argument("--kaldi", action="store_true", help="each line starts with an utterance id")
        self.add_argument("--trn", action="store_true", help="each line ends with (id), as sclite's do")
        self.add_argument(
            "--text-field", metavar="NAME", help="take this field of JSONL, Parquet or a table; NAME may be a.b"
        )
        self.add_argument("--plain", action="store_true", help="take lines as text even if they look like markup")
        self.add_argument("--keep-empty", action="store_true", help="a blank line is a sentence")
        self.add_encoding()

    def add_normalize(self, purpose: str) -> None:
        help = f"any of {', '.join(STEPS)}; {purpose}"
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
            say("error: out of memory; ask for more, or raise the limit of `ulimit -v`")
            return UserError.status
        except KeyboardInterrupt:
            say("interrupted")
            return 128 + signal.SIGINT

    return main


def _report(error: Error) -> None:
    """Print once a host what all its ranks have met."""
    try:
        launch = detect(os.environ)
    except UserError:
        launch = Launch()
    if launch.size > 1:  # a launcher ends all ranks when the first one fails, and this one is ending anyway
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if launch.speaks or not error.shared:
        say(f"error: {error}")
    else:
        time.sleep(2)  # for the rank that prints to get there


def import_torch() -> None:
    """The collector would scan torch's many lasting objects again and again, while importing and ever after."""
    if "torch" not in sys.modules:
        gc.disable()
        import torch  # noqa: F401

        gc.freeze()
        gc.enable()


def text_format(args: argparse.Namespace) -> TextFormat:
    return TextFormat(args.encoding, args.kaldi, args.text_field, args.plain, args.trn, args.keep_empty)
