"""Export a network for transformers, PEFT or sherpa-onnx, an n-gram model as ARPA, or a tokenizer.

The n-gram model comes from hvdlm-mix. The tokenizer may be that of a model or of an .h5 corpus.
"""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xopen import xopen

from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import MANIFEST
from hvdlm.checkpoint.unfinished import find_and_warn, is_run_finished
from hvdlm.cli.common import MODEL_HELP, Parser, command, import_torch, print_rows
from hvdlm.cli.opening import model_tokenizer
from hvdlm.common.errors import UserError
from hvdlm.common.outputs import Kind, Output
from hvdlm.data.corpus import Corpus, is_hdf5
from hvdlm.scoring.arpa import HIGHEST_ORDER, looks_like_arpa
from hvdlm.scoring.mixing.folder import StoredMixture
from hvdlm.text.loading import from_file, header, is_stored_tokenizer
from hvdlm.text.reading import read_lines
from hvdlm.text.tokenizer import Specials, Tokenizer
from hvdlm.text.vocabularies import parse_vocabulary

log = logging.getLogger(__name__)

_TORCH_NAMES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
#: A checkpoint's tokenizer is a part of that checkpoint.
_TOKENIZER = Kind(
    "an exported tokenizer", lambda path: is_stored_tokenizer(path) and not (path.resolve().parent / MANIFEST).exists()
)
_ARPA = Kind("an ARPA file", lambda path: looks_like_arpa(str(path)))


def parser() -> Parser:
    result = Parser("hvdlm-export", __doc__, "hvdlm-export runs/small small-hf --format hf")
    result.add_argument(
        "model", metavar="MODEL", help=f"an n-gram model, {MODEL_HELP}; with --format tokenizer, also an .h5"
    )
    result.add_argument(
        "output", type=Path, metavar="OUT", help="the directory (for hf and peft) or the file to create"
    )
    result.add_argument(
        "--format",
        choices=["hf", "peft", "onnx", "arpa", "tokenizer"],
        help="hf merges any adapters, and peft writes them alone (default: by the suffix .onnx or .arpa, else hf)",
    )
    result.add_argument(
        "--dtype",
        type=lambda name: _TORCH_NAMES.get(name, name),
        choices=["fp32", "bf16", "fp16"],
        help="the type of the weights (default: for hf, that of the imported model; else fp32)",
    )
    result.add_argument("--tokens", metavar="FILE", help="for onnx: the recogniser's tokens.txt (default: MODEL's ids)")
    result.add_force("OUT")
    result.add_json()
    return result


@command
def main(argv: Sequence[str] | None) -> None:
    args = parser().parse_intermixed_args(argv)
    by_suffix = (name for name in ("onnx", "arpa") if f".{name}" in args.output.suffixes[-2:])
    args.format = args.format or next(by_suffix, "hf")
    if args.tokens and args.format != "onnx":
        raise UserError("--tokens is for --format onnx; drop --tokens, or add --format onnx")
    if args.dtype and args.format not in ("hf", "peft"):
        raise UserError(f"--dtype is for --format hf and peft; drop it for --format {args.format}")
    row: dict[str, Any] = {"output": str(args.output), "format": args.format}
    inputs = [*store.own_files(args.model), args.tokens]
    if args.format == "tokenizer":
        row.update(_export_tokenizer(args.model, Output(args.output, args.force, inputs, _TOKENIZER)))
        print_rows([row], args.json)
        return
    if args.format == "arpa":
        row.update(_export_arpa(args.model, Output(args.output, args.force, inputs, _ARPA)))
        print_rows([row], args.json)
        return
    import_torch()
    checkpoint = find_and_warn(args.model)
    finished = is_run_finished(checkpoint)
    if args.format in ("hf", "peft"):
        from hvdlm.interop.exporting import EXPORT, export_hf, export_peft

        export = export_hf if args.format == "hf" else export_peft
        export(checkpoint, Output(args.output, args.force, inputs, EXPORT), args.dtype)
    else:
        from hvdlm.checkpoint.models import load_model
        from hvdlm.interop.onnx import ONNX, export_onnx

        tokenizer = checkpoint.tokenizer()
        pieces = _pieces(args.tokens) if args.tokens else tokenizer.pieces
        export_onnx(load_model(checkpoint), tokenizer, pieces, Output(args.output, args.force, inputs, ONNX))
    print_rows([{**row, "step": checkpoint.step, "finished": finished}], args.json)


def _export_arpa(model: str, output: Output) -> dict[str, Any]:
    from hvdlm.counts.arpa_writer import ArpaWriter

    stored = StoredMixture(model) if store.is_mixture(model) else None
    if not stored or stored.has_gates:
        raise UserError(
            f"{model} is not an n-gram model alone, and ARPA can hold nothing else; make one of its corpus with "
            "`hvdlm-mix CORPUS --output OUT`, and export that"
        )
    (counts,) = stored.corpora()
    compression = {".gz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst"}.get(output.path.suffix)
    with output.written() as temporary, xopen(temporary, "wb", format=compression, threads=0) as file:
        ngrams = ArpaWriter(counts, stored.tokenizer()).write(file)
    if stored.tokenizer().kind != "words":
        log.info(
            "Its units are pieces, so hvdlm reads it with `%s`. For a decoder that wants words, count a corpus from "
            "`hvdlm-dump --model-type word`",
            shlex.join(["--tokenizer", model]),
        )
    if counts.order > HIGHEST_ORDER:
        log.warning(
            "KenLM reads up to order %d as it is usually built; for that, mix with a lower --order", HIGHEST_ORDER
        )
    return {"order": counts.order, "ngrams": sum(ngrams)}


def _export_tokenizer(model: str, output: Output) -> dict[str, Any]:
    tokenizer = Corpus(model).tokenizer if is_hdf5(model) else model_tokenizer(Path(model))
    with output.written() as temporary:
        temporary.write_bytes(tokenizer.data)
    if not _reads_back(output.path, tokenizer):
        log.warning(
            "the file does not store %s; apply that yourself in another program, and give hvdlm `%s`",
            f"--normalize {tokenizer.normalizer}"
            if tokenizer.normalizer.steps
            else "the choice of ids that is printed",
            shlex.join(["--tokenizer", model]),
        )
    return {key: value for key, value in header(tokenizer).items() if key != "chat"}


def _reads_back(path: Path, tokenizer: Tokenizer) -> bool:
    try:
        return from_file(path, Specials()).fingerprint == tokenizer.fingerprint
    except UserError:
        return False


def _pieces(path: str) -> list[str]:
    by_id = {i: piece for piece, i in parse_vocabulary(list(read_lines(path, verbatim=True)), path).table.items()}
    return [by_id.get(i, "<blank>") for i in range(max(by_id) + 1)]
