"""Choose each utterance's best hypothesis by score + lm_weight * lm + word_bonus * words.

NBEST is tab-separated (id, rank, score, words), RETURNN's search output, JSON, or an ESPnet decoding directory. Give
each model's weight, or tune them. The chosen hypotheses are printed. With --ref, error rates are printed instead, and
you need --output to get the hypotheses.
"""

import argparse
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdlm.checkpoint import store
from hvdlm.cli import transcripts
from hvdlm.cli.common import Parser, command, number, print_rows
from hvdlm.cli.opening import documents, load_scorers, report_coverage, unfinished_mark
from hvdlm.cli.transcripts import Known, References
from hvdlm.common.errors import UserError
from hvdlm.speech.error_rates import ErrorCounts
from hvdlm.speech.nbest import NBest, read_nbest
from hvdlm.speech.rescoring import ScoredLists, Weights, tune

log = logging.getLogger(__name__)

#: With --context, the chosen hypotheses form the contexts, so tuning needs an initial weight to choose them.
_FIRST_GUESS = 0.3


def parser() -> Parser:
    example = "hvdlm-rescore runs/small test.tsv --ref test.text --tune-on dev.tsv dev.text"
    result = Parser("hvdlm-rescore", __doc__, example)
    result.add_scored_model()
    add = result.add_argument
    add("nbest", metavar="NBEST", help="the n-best lists to rescore")
    add("--lm", type=_weighted, action="append", default=[], metavar="MODEL[=WEIGHT]", help="add another model")
    add("--scores", choices=["log", "cost"], help="log if higher scores in NBEST are better (default), cost if lower")
    transcripts.add_arguments(result, "NBEST")
    return result


def _weighted(text: str) -> tuple[str, float | None]:
    name, equals, weight = text.rpartition("=")
    if not equals or os.path.exists(text):
        return text, None
    try:
        return name, number(float)(weight)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{weight!r} is not a weight such as 0.3 or -0.1") from None


@dataclass(frozen=True)
class _Set:
    """N-best lists, with their references and error counts if references were given."""

    nbest: NBest
    known: Known | None
    errors: ErrorCounts | None


@command
def main(argv: Sequence[str] | None) -> None:
    args = parser().parse_intermixed_args(argv)
    if args.tune and not args.ref:
        raise UserError("--tune needs the references; add --ref")
    contexts = documents(args)
    test = _read(args, args.nbest, args.ref)
    dev = _read(args, *args.tune_on) if args.tune_on else test if args.tune else None
    output = transcripts.output_of(args, test.nbest, _inputs(args))
    names, given = zip(*[(args.model, args.lm_weight), *args.lm], strict=True)
    if not dev:
        _require_weights(args)

    scorers = load_scorers(args, names)
    lists = ScoredLists(test.nbest, scorers, contexts, args.unit)
    for scorer in lists.scorers:
        report_coverage(scorer, args.nbest, [hypotheses[0].text for hypotheses in test.nbest.values()])
    weights: Weights = [*given, args.word_bonus or 0.0]
    if dev and dev.errors:
        dev_lists = lists if dev.nbest == test.nbest else ScoredLists(dev.nbest, scorers, contexts, args.unit)
        weights = _tuned(dev_lists, dev.errors, [*given, args.word_bonus])
    lists.score(weights)

    mark = unfinished_mark(scorer.model.finished for scorer in scorers)
    chosen = zip(lists.utterances, lists.choose(weights), strict=True)
    transcripts.write_choice(args, output, {name: lists.texts[index] for name, index in chosen}, mark)
    if test.known and test.errors:
        choices = lists.first_pass(), lists.choose(weights), lists.best(-test.errors.counts)
        row = transcripts.figures(test.errors, *choices, weights)
        same = transcripts.was_tuned_on(test.known, dev.known if dev else None)
        print_rows([{**row, "tuned_on_same_lists": same, **mark}], args.json)


def _require_weights(args: argparse.Namespace) -> None:
    """There is no default weight, since one that helps a weak recogniser harms a better one."""
    flags = ["--lm-weight WEIGHT"] if args.lm_weight is None else []
    flags += [f"--lm {name}=WEIGHT" for name, weight in args.lm if weight is None]
    if flags:
        raise UserError(
            "each model needs a weight, and a wrong one adds errors; search for it on other lists with --tune-on "
            f"NBEST REF, or on these with --ref and --tune, or give {' '.join(flags)}"
        )


def _read(args: argparse.Namespace, path: str, reference_path: str | None) -> _Set:
    nbest = read_nbest(path, args.encoding, args.scores)
    if not reference_path:
        return _Set(nbest, None, None)
    references = References(args, reference_path, nbest, path)
    return _Set(
        nbest, Known({name: tuple(found) for name, found in nbest.items()}, references), references.errors(nbest)
    )


def _inputs(args: argparse.Namespace) -> list[str | Path | None]:
    models = [args.model, *(name for name, _ in args.lm)]
    own = [path for model in models for path in store.own_files(model)]
    return [args.nbest, args.ref, args.tokenizer, *(args.tune_on or []), *own]


def _tuned(lists: ScoredLists, errors: ErrorCounts, given: Sequence[float | None]) -> Weights:
    *model_weights, bonus = given
    lists.score([*(_FIRST_GUESS if weight is None else weight for weight in model_weights), bonus or 0.0])
    weights = tune(lambda trial: int(errors.counts[lists.choose(trial)].sum()), given)
    log.info("Tuned: weights %s, word bonus %g", ", ".join(f"{weight:g}" for weight in weights[:-1]), weights[-1])
    return weights
