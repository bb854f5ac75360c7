"""The arguments of the commands that run as a job of several ranks."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from hvdlm import overrides
from hvdlm.cli.common import Parser, import_torch, number
from hvdlm.config import Config
from hvdlm.errors import UserError


def add_launch_flags(parser: Parser) -> None:
    add = parser.add_argument
    add("words", nargs="*", metavar="[CONFIG.yaml] key=value")
    add("--nproc", metavar="N|auto", help="start N ranks on this host; auto: one for each GPU")
    add("--nodes", type=number(int, 1), metavar="N", help="hosts in the job, with --nproc")
    add("--node-rank", type=number(int, 0), metavar="R", help="this host's number, from 0")
    add("--master", metavar="HOST[:PORT]", help="the address of host 0")


def parse_job(parser: Parser, argv: Sequence[str] | None) -> tuple[argparse.Namespace, overrides.Settings]:
    try:
        args = parser.parse_intermixed_args(argv)
        if not args.nproc and (args.nodes or args.master or args.node_rank is not None):
            raise UserError("--nodes, --node-rank and --master go with --nproc; add --nproc auto")
        overrides.build(given := overrides.from_words(args.words))
    except UserError as error:
        error.shared = True
        raise
    return args, given


def spawn_ranks(
    args: argparse.Namespace, module: str, flags: list[str], config: Config, status: Path | None = None
) -> int:
    import_torch()
    from hvdlm.cluster.spawn import Layout, spawn

    layout = Layout(args.nproc, args.nodes, args.node_rank, args.master)
    return spawn(layout, [module, *args.words, *flags], status, os.environ, config.sync.timeout_seconds)
