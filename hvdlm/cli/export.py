"""Write a model for stock transformers, or write out the tokenizer of a model or an .h5 corpus."""

import logging
from collections.abc import Sequence
from pathlib import Path

from hvdlm import files
from hvdlm.checkpoint import store
from hvdlm.cli.common import MODEL_HELP, Parser, command, print_rows
from hvdlm.data.corpus import Corpus, is_hdf5
from hvdlm.text.loading import header

log = logging.getLogger(__name__)


def parser() -> Parser:
    result = Parser("hvdlm-export", __doc__, "hvdlm-export runs/small small-hf --format hf")
    result.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP}; for a tokenizer, also an .h5")
    result.add_argument("output", type=Path, metavar="OUT", help="a new directory, or for a tokenizer a new file")
    result.add_argument("--format", choices=["hf", "tokenizer"], default="hf", help="(default: hf)")
    result.add_json()
    return result


@command
def main(argv: Sequence[str] | None) -> None:
    args = parser().parse_intermixed_args(argv)
    row = {"output": str(args.output), "format": args.format}
    if args.format == "hf":
        from hvdlm.interop.export import export_hf

        export_hf(store.find(args.model), args.output)
    else:
        tokenizer = Corpus(args.model).tokenizer if is_hdf5(args.model) else store.find(args.model).tokenizer()
        files.prepare_output(args.output)
        with files.atomic(args.output) as temporary:
            temporary.write_bytes(tokenizer.data)
        row.update(header(tokenizer))
        if tokenizer.normalizer.steps:
            log.warning("the file holds no --normalize %s, so give that flag with it", tokenizer.normalizer)
    print_rows([row], args.json)
