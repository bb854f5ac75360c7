"""Tokenize text with one sentence per line, and write the HDF5 corpus that training reads.

TEXT may be compressed (gzip, bzip2, xz, zstd), `-` for standard input, or a RETURNN HDF file. A new tokenizer
is trained unless you pass --tokenizer. For dev and test text, pass `--tokenizer TRAIN.h5` to reuse the training one.

A new document begins after a blank line, with each file, with each record of --text-field, and where the ids or
--document-field say so.
"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from hvdlm.cli.common import Parser, cleaning_up_when_terminated, command, number, print_rows, text_format
from hvdlm.cli.opening import holds_tokenizer, open_tokenizer
from hvdlm.cluster.cores import usable_cores
from hvdlm.common.errors import UserError
from hvdlm.common.outputs import Output
from hvdlm.data.corpus import CORPUS, Corpus
from hvdlm.data.dumping import Recipe, dump
from hvdlm.data.writer import Statistics
from hvdlm.text.documents import DocumentRule
from hvdlm.text.normalizing import Normalizer
from hvdlm.text.tokenizer import Specials, Tokenizer

log = logging.getLogger(__name__)

#: Of a sentence that is shown.
_SHOWN_TOKENS = 60


def parser() -> Parser:
    result = Parser("hvdlm-dump", __doc__, "hvdlm-dump train.txt.gz train.h5 --vocab-size 10000")
    add = result.add_argument
    add("text", nargs="+", metavar="TEXT", help="the text files to read")
    add("output", type=Path, metavar="OUT.h5", help="the corpus to write")
    add("--tokenizer", type=Path, help="the tokenizer: a .model, vocabulary file, tokenizer.json, .h5 corpus or MODEL")
    add("--bpe-codes", type=Path, metavar="FILE", help="subword-nmt codes, for the vocabulary in --tokenizer")
    for role, name in [("bos", "start"), ("eos", "end"), ("unk", "unknown")]:
        add(f"--{role}", metavar="PIECE", help=f"the {name} symbol of a vocabulary file")
    add("--vocab-size", type=number(int, 4, 1 << 24), help="maximum vocabulary size (default: follows the text)")
    add(
        "--model-type",
        choices=["bpe", "unigram", "char", "word"],
        help=f"tokenizer type (default: {Recipe.model_type})",
    )
    result.add_text_format()
    result.add_document("with --kaldi, --trn or --document-field")
    result.add_normalize()
    add("--dedup", action="store_true", help="drop repeated sentences, keeping the first")
    add("--exclude", action="append", default=[], metavar="FILE", help="drop sentences found in this text or .h5")
    add("--workers", type=number(int, 1, 1024), help="number of encoding processes (default: one per core)")
    add("--force", action="store_true", help="replace OUT.h5 if it is an hvdlm corpus")
    result.add_json()
    return result


@command
def main(argv: Sequence[str] | None) -> None:
    args = parser().parse_intermixed_args(argv)
    inputs = [*args.text, *args.exclude, args.tokenizer, args.bpe_codes]
    output = Output(args.output, args.force, inputs, CORPUS)
    workers = args.workers or usable_cores()
    form, rule = text_format(args), DocumentRule(args.document)
    if args.document and not form.names_documents:
        flag = "--kaldi or --trn" if form.field is None else "--document-field, with the field that holds them"
        raise UserError(f"--document finds documents in ids; add {flag}, or drop it")
    with cleaning_up_when_terminated():
        totals, tokenizer = dump(
            args.text, output, _tokenizer(args), form, workers, str(args.tokenizer), args.dedup, args.exclude, rule
        )
    _show_what_was_read(Corpus(output.path), tokenizer, totals)
    dropped = ["skipped_empty", "duplicates", *(["excluded"] if args.json or args.dedup or args.exclude else [])]
    counts = "documents", "sentences", "words", "tokens", "distinct_tokens", *dropped, "unknown"
    row = {name: getattr(totals, name) for name in counts}
    row.update(unknown_rate=totals.unknown / totals.tokens, vocab_size=tokenizer.ids.size)
    row.update(length_median=totals.percentile(0.5), length_p99=totals.percentile(0.99), length_max=totals.longest)
    print_rows([{"file": str(output.path), **row}], args.json)


def _show_what_was_read(corpus: Corpus, tokenizer: Tokenizer, totals: Statistics) -> None:
    log.info("The first, the middle and the last sentence, as the model will read them:")
    for index in sorted({0, len(corpus) // 2, len(corpus) - 1}):
        ids = corpus.tokens[corpus.offsets[index] : corpus.offsets[index + 1] - 1]
        text = tokenizer.decode(ids[:_SHOWN_TOKENS].tolist()) + " ..." * (len(ids) > _SHOWN_TOKENS)
        log.info("  %s", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text) or "(empty)")
    rules = " and ".join(["with each file", *totals.boundaries[:3]])
    log.info(
        f"A document begins {rules}. So {totals.sentences - totals.documents:,} of {totals.sentences:,} sentences "
        "have others before them, as data.context needs"
    )


def _tokenizer(args: argparse.Namespace) -> Tokenizer | Recipe:
    specials = Specials(args.bos, args.eos, args.unk)
    recipe = {name: value for name in ("model_type", "vocab_size") if (value := getattr(args, name))}
    path = args.tokenizer
    if (not path or holds_tokenizer(path)) and (specials != Specials() or args.bpe_codes):
        raise UserError("--bos, --eos, --unk and --bpe-codes describe a vocabulary file; give one with --tokenizer")
    if not path:
        return Recipe(**recipe, normalizer=args.normalize or Normalizer())
    if recipe:
        raise UserError("--vocab-size and --model-type train a tokenizer, but --tokenizer gives one; choose one way")
    tokenizer = open_tokenizer(path, specials, args.bpe_codes)
    normalizer = args.normalize or tokenizer.normalizer
    if not normalizer.includes(tokenizer.normalizer):
        raise UserError(f"{path} has --normalize {tokenizer.normalizer} stored, which is always applied; drop the flag")
    return tokenizer.normalizing(normalizer)
