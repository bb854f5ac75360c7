"""Train a language model, or resume the one in run_dir.

The same command runs alone and under horovodrun, torchrun, mpirun and srun. Settings are the defaults,
then the YAML file, then each key=value. With no data.train, a new run trains on a built-in corpus.
"""

import os
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil

from hvdlm import files, overrides
from hvdlm.cli.common import Parser, command, import_torch
from hvdlm.cli.launching import add_launch_flags, parse_job, spawn_ranks
from hvdlm.cluster.launch import Launch, detect
from hvdlm.console import wrapped
from hvdlm.training.signals import Signals


def parser() -> Parser:
    keys = "\n".join(
        f"  {key} = {default}\n{wrapped(meaning, ' ' * 6)}" for key, default, meaning in overrides.reference()
    )
    example = "horovodrun -np 2 python -m hvdlm.train configs/small.yaml data.train=train.h5 run_dir=runs/small"
    result = Parser("hvdlm-train", __doc__, example, f"\n\nkeys, with their defaults:\n{keys}")
    add_launch_flags(result)
    result.add_argument("--print-config", action="store_true", help="show the resulting config, and do not train")
    result.add_argument("--status-file", type=Path, metavar="FILE", help="write why the job ended there, for scripts")
    return result


@command
def main(argv: Sequence[str] | None) -> int:
    signals = Signals(leave=lambda: os._exit(128 + signal.SIGINT))  # not even waiting for a checkpoint
    with signals.caught(signal.SIGUSR1):  # a scheduler's warning must not kill a job that is still starting
        args, given = parse_job(parser(), argv)
        if args.print_config:
            _print_config(given)
            return 0
        launch = detect(os.environ) if not args.nproc else Launch()
        if launch.size > 1:  # a launcher's late SIGTERM should neither fail a safe run nor cut off the last message
            signals.ignored_afterwards.add(signal.SIGTERM)
        tells = args.status_file and (launch.local_rank if launch.launcher == "torchrun" else launch.rank) == 0
        if tells:
            files.prepare_output(args.status_file, replace=True)
            args.status_file.unlink(missing_ok=True)  # or a failure would leave an earlier job's word there
        if args.nproc:
            with tempfile.TemporaryDirectory(prefix="hvdlm-") as folder:
                status = args.status_file or Path(folder, "status")
                return spawn_ranks(args, "hvdlm.train", [f"--status-file={status}"], overrides.build(given), status)
        import_torch()
        from hvdlm.training.start import train

        ending = train(given, os.environ, signals, psutil.Process().create_time())
    if tells:
        files.write_text(args.status_file, ending.value + "\n")
    return 0


def _print_config(given: overrides.Settings) -> None:
    from hvdlm.checkpoint import store
    from hvdlm.checkpoint.format import TOKENIZER
    from hvdlm.runs.resume import inherited

    run_dir = Path(overrides.build(given).run_dir).expanduser()
    config = overrides.build({**inherited(run_dir, store.newest(run_dir, TOKENIZER), given), **given})
    config.check()
    print(overrides.to_yaml(config), end="")
