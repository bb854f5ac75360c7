"""Choose each utterance's best hypothesis by score + lm_weight * lm + word_bonus * words.

NBEST is tab-separated (id, rank, score, words), RETURNN's search output, or an ESPnet decoding directory. The choice is
printed. With --ref, error rates are printed instead, and the choice goes to --output only.
"""

import argparse
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvdlm.checkpoint import store
from hvdlm.cli.common import Parser, command, number, print_rows
from hvdlm.cli.models import documents, load_scorers, report_coverage
from hvdlm.errors import UserError
from hvdlm.outputs import Output
from hvdlm.scoring.error_rates import Units
from hvdlm.scoring.nbest import NBest, check_ids, read_nbest, read_references
from hvdlm.scoring.rescoring import Lists, Weights
from hvdlm.scoring.tuning import tune
from hvdlm.text.normalizing import Normalizer

log = logging.getLogger(__name__)

_WEIGHT = 0.3


def parser() -> Parser:
    example = "hvdlm-rescore runs/small test.tsv --ref test.text --tune-on dev.tsv dev.text"
    result = Parser("hvdlm-rescore", __doc__, example)
    result.add_scored_model()
    add = result.add_argument
    add("nbest", metavar="NBEST")
    add("--lm-weight", type=number(float), help=f"MODEL's (default: {_WEIGHT})")
    add("--lm", type=_weighted, action="append", default=[], metavar="MODEL[=WEIGHT]", help="add a model")
    add("--word-bonus", type=number(float), help="(default: 0)")
    add("--ref", metavar="TEXT", help="the references, as a Kaldi `text` or a trn file")
    tuning = result.add_mutually_exclusive_group().add_argument
    tuning("--tune", action="store_true", help="search the weights and the bonus, where not given")
    tuning("--tune-on", nargs=2, metavar=("NBEST", "REF"), help="the same, on other lists")
    add("--unit", choices=["word", "char"], default="word", help="char leaves out spaces (default: word)")
    result.add_normalize("for both sides, before errors are counted")
    add("--output", type=Path, metavar="FILE", help="write the chosen hypotheses there")
    add("--trn", action="store_true", help="write them for sclite, as for a FILE.trn, and not for Kaldi")
    result.add_force("--output")
    result.add_encoding()
    result.add_json()
    return result


def _weighted(text: str) -> tuple[str, float | None]:
    name, equals, weight = text.rpartition("=")
    if not equals or os.path.exists(text):
        return text, None
    try:
        return name, number(float)(weight)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{weight!r} is not a weight such as 0.3 or -0.1") from None


@command
def main(argv: Sequence[str] | None) -> None:
    args = parser().parse_intermixed_args(argv)
    if args.tune and not args.ref:
        raise UserError("--tune needs the references; add --ref")
    units, contexts = Units(args.unit == "char", args.normalize or Normalizer()), documents(args)
    nbest, references = _read(args.nbest, args.ref, args.encoding, units)
    dev_nbest, dev_references = nbest, references
    if args.tune_on:
        dev_nbest, dev_references = _read(args.tune_on[0], args.tune_on[1], args.encoding, units)
    output = _output(args) if args.output else None

    models = [(args.model, args.lm_weight), *args.lm]
    scorers = load_scorers(args, [name for name, _ in models])
    for scorer in scorers:
        report_coverage(scorer.tokenizer, args.nbest, [hypotheses[0].text for hypotheses in nbest.values()])
    lists = Lists(nbest, scorers, contexts, units.characters)
    weights: Weights = [*(_WEIGHT if weight is None else weight for _, weight in models), args.word_bonus or 0.0]
    if args.tune or args.tune_on:
        dev = lists if dev_nbest == nbest else Lists(dev_nbest, scorers, contexts, units.characters)
        dev.score(weights)
        errors = _errors(dev, dev_references, units)
        given = [*(weight for _, weight in models), args.word_bonus]
        weights = tune(lambda trial: int(errors[dev.choose(trial)].sum()), given)
        log.info("Tuned: weights %s, word bonus %g", ", ".join(f"{weight:g}" for weight in weights[:-1]), weights[-1])
    lists.score(weights)

    _write_choice(args, output, {name: lists.texts[i] for name, i in zip(nbest, lists.choose(weights), strict=True)})
    if args.ref:
        on_own_lists = bool(args.tune or args.tune_on) and dev_nbest == nbest
        if on_own_lists:
            log.info("These rates flatter: the weights were tuned on the same lists. For a paper, use --tune-on")
        print_rows([{**_figures(lists, references, units, weights), "tuned_on_same_lists": on_own_lists}], args.json)


def _read(path: str, reference_path: str | None, encoding: str, units: Units) -> tuple[NBest, list[str]]:
    """The references are in the order of the lists."""
    nbest = read_nbest(path, encoding)
    if not reference_path:
        return nbest, []
    by_id = read_references(reference_path, encoding, nbest)
    check_ids(nbest, path, by_id, reference_path)
    references = [by_id[name] for name in nbest]
    units.count(references)
    units.warn_of_mismatch(references, [hypotheses[0].text for hypotheses in nbest.values()])
    return nbest, references


def _output(args: argparse.Namespace) -> Output:
    models = [args.model, *(name for name, _ in args.lm)]
    inputs = [args.nbest, args.ref, args.tokenizer, *(args.tune_on or [])]
    return Output(args.output, args.force, inputs + [path for model in models for path in store.own_files(model)])


def _errors(lists: Lists, references: Sequence[str], units: Units) -> NDArray[Any]:
    """Of each hypothesis."""
    repeated = [text for text, count in zip(references, lists.counts, strict=True) for _ in range(count)]
    return np.array(units.errors(repeated, lists.texts))


def _figures(lists: Lists, references: Sequence[str], units: Units, weights: Weights) -> dict[str, Any]:
    errors, total = _errors(lists, references, units), units.count(references)
    choices = {"wer_first_pass": lists.first_pass(), "wer": lists.choose(weights), "wer_oracle": lists.best(-errors)}
    before, after = ([lists.texts[i] for i in choices[name]] for name in ("wer_first_pass", "wer"))
    return {
        "utterances": len(references),
        **{name: 100 * int(errors[choice].sum()) / total for name, choice in choices.items()},
        "lm_weight": weights[0],
        "word_bonus": weights[-1],
        "weights": list(weights[:-1]),
        **units.details(references, before, after),
    }


def _write_choice(args: argparse.Namespace, output: Output | None, best: dict[str, str]) -> None:
    if args.trn or (args.output and args.output.suffix == ".trn"):
        lines = [f"{words} ({name})".lstrip() for name, words in best.items()]
    elif args.json and not args.output:
        lines = [json.dumps({"id": name, "text": words}, ensure_ascii=False) for name, words in best.items()]
    else:
        lines = [f"{name} {words}".rstrip() for name, words in best.items()]
    if output:
        output.write_text("".join(f"{line}\n" for line in lines))
    elif not args.ref:
        print(*lines, sep="\n")
