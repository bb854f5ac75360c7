"""Measure perplexity per token and per word on text or .h5 files. Under a launcher, the ranks share the work."""

import os
from collections.abc import Sequence
from typing import Any

from hvdlm.cli.common import Parser, command, print_rows, text_format
from hvdlm.cli.opening import documents, joined_job, load_shared_scorer, unfinished_mark
from hvdlm.common.errors import UserError


def parser() -> Parser:
    result = Parser("hvdlm-ppl", __doc__, "hvdlm-ppl runs/small dev.h5 test.txt.gz")
    result.add_scored_model(default_context=None)
    result.add_argument("files", nargs="+", metavar="FILE", help="a text file, an .h5 corpus, or - for standard input")
    result.add_text_format()
    result.add_json()
    return result


@command
def main(argv: Sequence[str] | None) -> None:
    args = parser().parse_intermixed_args(argv)
    form, contexts = text_format(args), documents(args)
    with joined_job(args) as cluster:
        from hvdlm.scoring import perplexity

        comm = cluster.comm
        with comm.together():
            if missing := [path for path in args.files if path != "-" and not os.path.exists(path)]:
                raise UserError(f"{missing[0]} does not exist; check the path")
        scorer = load_shared_scorer(args, cluster)
        results = [(path, perplexity.of_file(scorer, path, form, comm, contexts)) for path in args.files]
        if comm.rank == 0:
            mark = unfinished_mark([scorer.model.finished])
            rows = [{"file": path, **result.as_dict(), **mark} for path, result in results]
            print_rows(rows if args.json else _for_a_table(rows), args.json)


def _for_a_table(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Give all rows the same columns. Text without spaces gets its figure per character instead of that per word."""
    names = max(rows, key=len)
    shown = [{**row, "word_ppl": None} if "char_ppl" in row else row for row in rows]
    return [{name: row.get(name) for name in names} for row in shown]
