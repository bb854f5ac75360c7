"""Train a language model, or resume the one in run_dir.

The same command runs alone and under horovodrun, torchrun, mpirun and srun. Settings are the defaults,
then the YAML file, then each key=value. With no data.train, a new run trains on a built-in corpus.
"""

import argparse
import os
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil

from hvdlm import overrides
from hvdlm.cli.common import Parser, command, import_torch, number
from hvdlm.cli.launching import add_launch_flags, parse_job, spawn_ranks
from hvdlm.cluster import retries
from hvdlm.cluster.launch import detect
from hvdlm.console import wrapped
from hvdlm.errors import RunError
from hvdlm.outputs import Kind, Output
from hvdlm.runs.stored import stored_here
from hvdlm.settings import resolve
from hvdlm.training.signals import Signals


def parser() -> Parser:
    keys = "\n".join(
        f"  {key} = {default}\n{wrapped(meaning, ' ' * 6)}" for key, default, meaning in overrides.reference()
    )
    example = "horovodrun -np 2 python -m hvdlm.train configs/small.yaml data.train=train.h5 run_dir=runs/small"
    result = Parser("hvdlm-train", __doc__, example, f"\n\nkeys, with their defaults:\n{keys}")
    add_launch_flags(result)
    add = result.add_argument
    add("--max-restarts", type=number(int, 0), metavar="K", help="with --nproc: start again after a rank is lost")
    add("--print-config", action="store_true", help="show the resulting config, and do not train")
    add("--status-file", type=Path, metavar="FILE", help="write why the job ended there, for scripts")
    add("--error-file", type=Path, metavar="FILE", help="write an error there that a new start would only repeat")
    return result


@command
def main(argv: Sequence[str] | None) -> int:
    signals = Signals(leave=lambda: os._exit(128 + signal.SIGINT))  # not even waiting for a checkpoint
    with signals.caught(signal.SIGUSR1):  # a scheduler's warning must not kill a job that is still starting
        args, given = parse_job(parser(), argv)
        if args.print_config:
            print(overrides.to_yaml(resolve(given, stored_here(given)).config), end="")
            return 0
        if args.nproc:
            return _start_ranks(args, given)
        return _be_a_rank(args, given, signals)


def _holds_a_status(path: Path) -> bool:
    words = (b"", b"finished", b"time_limit", b"signal", b"stop_file", b"step_limit")
    return path.is_file() and path.stat().st_size < 20 and path.read_bytes().strip() in words


_STATUS_FILE = Kind("a file that --status-file wrote", _holds_a_status)


def _clear(status: Path | None, error: Path | None) -> None:
    """Or a failure would leave an earlier job's word there."""
    kinds = [(status, _STATUS_FILE), (error, retries.ERROR_FILE)]
    for output in [Output(path, force=True, kind=kind) for path, kind in kinds if path]:
        output.path.unlink(missing_ok=True)


def _start_ranks(args: argparse.Namespace, given: overrides.Settings) -> int:
    with tempfile.TemporaryDirectory(prefix="hvdlm-") as folder:
        status = args.status_file or Path(folder, "status")
        error = args.error_file or Path(folder, "error")
        _clear(status, error)
        flags = [f"--status-file={status}", f"--error-file={error}"]
        return spawn_ranks(args, "hvdlm.train", flags, overrides.build(given), status, error)


def _be_a_rank(args: argparse.Namespace, given: overrides.Settings, signals: Signals) -> int:
    launch = detect(os.environ)
    if launch.size > 1:  # a launcher's late SIGTERM should neither fail a safe run nor cut off the last message
        signals.ignored_afterwards.add(signal.SIGTERM)
    if launch.launcher == "torchrun":
        signals.watch_parent()
    once_a_host = launch.launcher == "torchrun" or launch.elastic
    tells = (launch.local_rank if once_a_host else launch.rank) == 0
    # The time limit is the job's, and torchrun's ranks may be a later attempt's.
    started = psutil.Process(os.getppid() if launch.launcher == "torchrun" else None).create_time()
    with retries.never_repeating(os.environ, args.error_file):
        if tells:
            _clear(args.status_file, args.error_file)
        import_torch()
        from hvdlm.training.job import Job
        from hvdlm.training.start import train
        from hvdlm.training.stopping import Ending

        ending = train(Job(given, os.environ, signals, started=started))
    if ending is Ending.HAND_OVER:
        return RunError.status  # with 0, the launcher would end the whole job
    if tells and args.status_file:
        Output(args.status_file, force=True, kind=_STATUS_FILE).write_text(ending.value + "\n")
    return 0
