"""Train a language model, or resume the one in run_dir.

The same command runs alone and under horovodrun, torchrun, mpirun and srun. Settings are the defaults,
then the YAML file, then each key=value. With no data.train, a new run trains on a built-in corpus.
"""

import argparse
import os
import signal
from collections.abc import Sequence
from pathlib import Path

import psutil

from hvdlm import files, overrides
from hvdlm.checkpoint import store
from hvdlm.cli.common import Parser, command, number
from hvdlm.cluster.launch import detect
from hvdlm.errors import UserError
from hvdlm.training.requests import Signals


def parser() -> Parser:
    keys = "\n".join(f"  {key} = {default}\n      {meaning}" for key, default, meaning in overrides.reference())
    example = "horovodrun -np 2 python -m hvdlm.train configs/small.yaml data.train=train.h5 run_dir=runs/small"
    result = Parser("hvdlm-train", __doc__, f"{example}\n\nkeys, with their defaults:\n{keys}")
    result.add_argument("words", nargs="*", metavar="[CONFIG.yaml] key=value")
    result.add_argument("--print-config", action="store_true", help="show the resulting config, and do not train")
    result.add_argument("--status-file", type=Path, metavar="FILE", help="write why the job ended there, for scripts")
    result.add_argument("--nproc", metavar="N|auto", help="start N ranks on this host; auto: one for each GPU")
    result.add_argument("--nodes", type=number(int, 1), metavar="N", help="hosts in the job, with --nproc")
    result.add_argument("--node-rank", type=number(int, 0), metavar="R", help="this host's number, from 0")
    result.add_argument("--master", metavar="HOST[:PORT]", help="the address of host 0")
    return result


@command
def main(argv: Sequence[str] | None) -> int:
    signals, started = Signals(), psutil.Process().create_time()
    # A launcher ends all ranks when the first fails, which must not silence the one that reports the mistake.
    with signals.caught(signal.SIGTERM, signal.SIGUSR1):
        args, given = _parse(argv)
    if signal.SIGTERM in signals.received:
        return 128 + signal.SIGTERM
    if args.print_config:
        _print_config(given)
        return 0
    if args.nproc:
        from hvdlm.cluster.spawn import Layout, spawn

        layout = Layout(args.nproc, args.nodes, args.node_rank, args.master)
        return spawn(layout, args.words, args.status_file, os.environ, overrides.build(given).sync.timeout_seconds)
    with signals.caught(signal.SIGUSR1):
        from hvdlm.training.run import run

        reason = run(given, os.environ, signals, started)
        if args.status_file and detect(os.environ).local_rank == 0:
            files.write_text(args.status_file, reason + "\n")
    return 0


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, overrides.Settings]:
    try:
        args = parser().parse_intermixed_args(argv)
        if not args.nproc and (args.nodes or args.master or args.node_rank is not None):
            raise UserError("--nodes, --node-rank and --master go with --nproc; add --nproc auto")
        overrides.build(given := overrides.from_words(args.words))
        return args, given
    except UserError as error:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM] * (detect(os.environ).size > 1))
        error.shared = True
        raise


def _print_config(given: overrides.Settings) -> None:
    from hvdlm.checkpoint.format import TOKENIZER
    from hvdlm.training.resume import inherited

    run_dir = Path(overrides.build(given).run_dir).expanduser()
    config = overrides.build({**inherited(run_dir, store.newest(run_dir, TOKENIZER), given), **given})
    config.check()
    print(overrides.to_yaml(config), end="")
