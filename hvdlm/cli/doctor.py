"""Check a multi-rank job: report its ranks, network interfaces and link speed, and recommend sync settings.

Start it exactly as you would start training, with the same config.
"""

import os
from collections.abc import Sequence

from hvdlm import overrides
from hvdlm.cli.common import Parser, command, number, print_rows
from hvdlm.cli.launching import add_launch_flags, parse_job, spawn_ranks
from hvdlm.config import flatten
from hvdlm.runs.stored import config_to_describe, vocabulary_size


def parser() -> Parser:
    result = Parser("hvdlm-doctor", __doc__, "horovodrun -np 2 hvdlm-doctor configs/small.yaml")
    add_launch_flags(result)
    help = "the vocabulary size to assume if the corpus is not on this host (default: 8000)"
    result.add_argument("--vocab-size", type=number(int, 1), metavar="N", help=help)
    result.add_json()
    return result


@command
def main(argv: Sequence[str] | None) -> int:
    args, given = parse_job(parser(), argv)
    config = overrides.build({"sync.timeout_seconds": 120, **given})
    if args.nproc:
        flags = ["--json"] * args.json + [f"--vocab-size={args.vocab_size}"] * bool(args.vocab_size)
        return spawn_ranks(args, "hvdlm.cli.doctor", flags, config)
    from hvdlm.cluster.connect import connect
    from hvdlm.planning.doctor import examine

    with connect(os.environ, config.sync.backend, config.sync.timeout_seconds, config.sync.nccl) as cluster:
        if cluster.leads_host:
            cluster.introduce()
        vocab_size = 0
        with cluster.comm.together():
            if cluster.comm.rank == 0:  # as in training, only rank 0 needs the run or the model on its disk
                config = config_to_describe(given)
                vocab_size = vocabulary_size(config, args.vocab_size) or 8000
        described = cluster.comm.broadcast_json([flatten(config), vocab_size], "config")
        row = examine(cluster, overrides.build(described[0]), described[1])
        if cluster.comm.rank == 0:
            print_rows([row], args.json)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
