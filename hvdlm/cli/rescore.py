"""Choose each utterance's best hypothesis by score + lm_weight * lm + word_bonus * words.

NBEST is tab-separated (id, rank, score, words) or an ESPnet decoding directory. The choice is written as a
Kaldi `text` file. With --ref, word error rates are printed instead, and the choice goes to --output only.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from hvdlm import files
from hvdlm.cli.common import Parser, command, load_lm, number, print_rows, warn_of_mismatch
from hvdlm.errors import UserError
from hvdlm.scoring.nbest import check_ids, read_nbest, read_table
from hvdlm.scoring.rescoring import Rescorer, wer

_WEIGHT = 0.3


def parser() -> Parser:
    result = Parser("hvdlm-rescore", __doc__, "hvdlm-rescore runs/small dev.nbest.tsv --ref dev.text --tune")
    result.add_model()
    result.add_argument("nbest", metavar="NBEST")
    result.add_argument("--lm-weight", type=number(float), help=f"(default: {_WEIGHT})")
    result.add_argument("--word-bonus", type=number(float), help="(default: 0)")
    result.add_argument("--ref", metavar="TEXT", help="the references, as a Kaldi `text` file")
    result.add_argument("--tune", action="store_true", help="search the weight and the bonus, where not given")
    result.add_argument("--output", type=Path, metavar="FILE", help="write the chosen hypotheses there")
    result.add_encoding()
    result.add_json()
    return result


@command
def main(argv: Sequence[str] | None) -> None:
    args = parser().parse_intermixed_args(argv)
    if args.tune and not args.ref:
        raise UserError("--tune needs the references; add --ref")
    nbest, references = read_nbest(args.nbest, args.encoding), args.ref and read_table(args.ref, args.encoding)
    if args.ref:
        check_ids(nbest, args.nbest, references, args.ref)
    if args.output:
        if os.path.realpath(args.output) in map(os.path.realpath, [args.nbest, args.ref or ""]) or args.output.is_dir():
            raise UserError(f"--output {args.output} is an input or a directory; name a new file")
        files.prepare_output(args.output, replace=True)
    lm = load_lm(args)
    warn_of_mismatch(lm, args.nbest, [hypotheses[0].text for hypotheses in nbest.values()])
    rescorer = Rescorer(nbest, lm.score(found.text for hypotheses in nbest.values() for found in hypotheses))
    weight, bonus = _WEIGHT if args.lm_weight is None else args.lm_weight, args.word_bonus or 0.0
    rates = rescorer.error_rates(references) if args.ref else None
    if args.tune and rates is not None:
        weight, bonus = rescorer.tune(rates, args.lm_weight, args.word_bonus)
    choice = rescorer.choose(weight, bonus)
    best = rescorer.texts(choice)
    text = "".join(f"{name} {words}".rstrip() + "\n" for name, words in best.items())
    if args.output:
        files.write_text(args.output, text)
    if rates is not None:
        row = {"utterances": len(nbest), "wer_first_pass": wer(rates, rescorer.choose(0, 0)), "wer": wer(rates, choice)}
        print_rows(
            [{**row, "wer_oracle": wer(rates, rates.argmin(1)), "lm_weight": weight, "word_bonus": bonus}], args.json
        )
    elif args.json and not args.output:
        print(*(json.dumps({"id": name, "text": words}, ensure_ascii=False) for name, words in best.items()), sep="\n")
    elif not args.output:
        print(text, end="")
