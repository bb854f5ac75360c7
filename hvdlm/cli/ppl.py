"""Measure perplexity on text or .h5 files, by token and by word. Under a launcher the ranks share the work."""

import os
from collections.abc import Sequence

from hvdlm.checkpoint import store
from hvdlm.cli.common import Parser, command, import_torch, print_rows, text_format
from hvdlm.errors import UserError


def parser() -> Parser:
    result = Parser("hvdlm-ppl", __doc__, "hvdlm-ppl runs/small dev.h5 test.txt.gz")
    result.add_model()
    result.add_argument("files", nargs="+", metavar="FILE")
    result.add_text_format()
    result.add_json()
    return result


@command
def main(argv: Sequence[str] | None) -> None:
    args = parser().parse_intermixed_args(argv)
    form = text_format(args)
    import_torch()
    from hvdlm.checkpoint.models import load_model
    from hvdlm.cluster.communicator import shared
    from hvdlm.cluster.connect import connect
    from hvdlm.scoring import perplexity
    from hvdlm.scoring.lm import choose_device
    from hvdlm.scoring.precision import computing_in, prepare

    with connect(os.environ, device=None if args.device in (None, "cuda") else choose_device(args.device)) as cluster:
        comm = cluster.comm
        with comm.together():
            choose_device(args.device)
            if missing := [path for path in args.files if path != "-" and not os.path.exists(path)]:
                raise UserError(f"{missing[0]} does not exist; check the path")
            checkpoint = store.find(args.model)
            model = prepare(load_model(checkpoint), cluster.device, args.precision)
            tokenizer = checkpoint.tokenizer()
        if len(set(comm.gather_json(checkpoint.weights_digest, "model"))) > 1:
            raise shared(UserError(f"the ranks found different models in {args.model}; name one checkpoint"))
        with computing_in(args.precision, cluster.device):
            results = [
                (path, perplexity.of_file(model, tokenizer, args.model, path, form, comm)) for path in args.files
            ]
        if comm.rank == 0:
            print_rows([{"file": path, **result.as_dict()} for path, result in results], args.json)
