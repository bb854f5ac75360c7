"""Check a launch: who joined, over which interface, how fast the link is, and how to sync over it.

Start it exactly as you would start training, with the same config.
"""

import os
from collections.abc import Sequence

from hvdlm import overrides
from hvdlm.cli.common import Parser, command, number, print_rows
from hvdlm.cli.launching import add_launch_flags, parse_job, spawn_ranks
from hvdlm.data.corpus import Corpus


def parser() -> Parser:
    result = Parser("hvdlm-doctor", __doc__, "horovodrun -np 2 hvdlm-doctor configs/small.yaml")
    add_launch_flags(result)
    help = "(default: that of data.train where it is here, else 8000)"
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
    from hvdlm.training.doctor import examine

    with connect(os.environ, config.sync.backend, config.sync.timeout_seconds) as cluster:
        if cluster.leads_host:
            cluster.introduce()
        with cluster.comm.together():
            config.check()
            here = [path for source in config.data.train if os.path.exists(path := os.path.expanduser(source.path))]
            vocab_size = args.vocab_size or (Corpus(here[0]).tokenizer.ids.size if here else 8000)
        row = examine(cluster, config, cluster.comm.broadcast_json(vocab_size, "vocabulary"))
        if cluster.comm.rank == 0:
            print_rows([row], args.json)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
