"""What hvdlm-rescore and hvdlm-decode share: references, error rates, and writing the chosen hypotheses."""

import argparse
import json
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdlm.cli.common import Parser, number
from hvdlm.common.outputs import Output
from hvdlm.speech.error_rates import ErrorCounts
from hvdlm.speech.nbest import NBest
from hvdlm.speech.references import read_references
from hvdlm.speech.rescoring import Choice, Weights, hypotheses_kind
from hvdlm.text.normalizing import Normalizer, loosely
from hvdlm.text.units import Units

log = logging.getLogger(__name__)


def add_arguments(parser: Parser, source: str) -> None:
    """`source` is what the command calls its input."""
    add = parser.add_argument
    add("--lm-weight", type=number(float), help="MODEL's weight, unless it is tuned")
    add("--word-bonus", type=number(float), help="the score added per word (default: 0)")
    add("--ref", metavar="TEXT", help="the references, as a Kaldi `text` or a trn file")
    add("--subset", action="store_true", help=f"the references may hold more utterances than {source}; ignore those")
    tuning = parser.add_mutually_exclusive_group().add_argument
    tuning(
        "--tune", action="store_true", help=f"tune any weights and word bonus that are not given, on {source} and --ref"
    )
    tuning("--tune-on", nargs=2, metavar=(source, "REF"), help="like --tune, but on separate dev utterances")
    add(
        "--unit",
        choices=["word", "char", "mixed"],
        default="word",
        help="the unit of errors; char ignores spaces, and mixed counts characters in scripts without spaces and words "
        "in the others (default: word)",
    )
    parser.add_normalize("they are applied to references and hypotheses before errors are counted")
    add("--verbatim", action="store_true", help="count tags, brackets and differences in case or punctuation as errors")
    add("--output", type=Path, metavar="FILE", help="write the chosen hypotheses to FILE")
    add("--trn", action="store_true", help="write sclite's trn format instead of Kaldi's (implied by FILE.trn)")
    parser.add_force("an output")
    parser.add_encoding()
    parser.add_json()


class References:
    def __init__(self, args: argparse.Namespace, path: str, utterances: Collection[str], source: str) -> None:
        self._path = path
        self._units = Units(args.unit, args.normalize or Normalizer(), args.verbatim)
        texts = read_references(path, args.encoding, utterances, source, args.subset)
        self.texts = dict(zip(utterances, texts, strict=True))

    def errors(self, nbest: NBest) -> ErrorCounts:
        return ErrorCounts(nbest, [self.texts[name] for name in nbest], self._path, self._units)


@dataclass(frozen=True)
class Known:
    """Utterances with their references. `marks` holds, for each, something that tells it from all others."""

    marks: Mapping[str, object]
    references: References

    def identities(self) -> Iterator[set[object]]:
        for name, mark in self.marks.items():
            if words := tuple(loosely(self.references.texts[name])):
                yield {(words, name), (words, mark)}


def was_tuned_on(test: Known, dev: Known | None) -> bool:
    """Say so if the two share utterances: those with the same reference, and the same id or mark."""
    tuned_on = set[object]().union(*dev.identities()) if dev else set()
    if shared := sum(not tuned_on.isdisjoint(identity) for identity in test.identities()):
        log.info(
            "These rates are optimistic: the weights were tuned on %s of these utterances. For a paper, use "
            "--tune-on with other lists",
            f"{shared:,}",
        )
    return shared > 0


def figures(errors: ErrorCounts, before: Choice, after: Choice, oracle: Choice, weights: Weights) -> dict[str, Any]:
    if commonest := errors.commonest(after):
        log.info("The commonest errors, as reference -> hypothesis: %s", ", ".join(commonest))
    return {
        "utterances": len(after),
        "wer_first_pass": errors.rate(before),
        "wer": errors.rate(after),
        "wer_oracle": errors.rate(oracle),
        "lm_weight": weights[0],
        "word_bonus": weights[-1],
        "weights": list(weights[:-1]),
        **errors.details(before, after),
    }


def output_of(
    args: argparse.Namespace, utterances: Collection[str], inputs: Iterable[str | Path | None]
) -> Output | None:
    return Output(args.output, args.force, inputs, hypotheses_kind(utterances)) if args.output else None


def write_choice(args: argparse.Namespace, output: Output | None, best: dict[str, str], mark: dict[str, bool]) -> None:
    if args.trn or (args.output and args.output.suffix == ".trn"):
        lines = [f"{words} ({name})".lstrip() for name, words in best.items()]
    elif args.json and not args.output:
        lines = [json.dumps({"id": name, "text": words, **mark}, ensure_ascii=False) for name, words in best.items()]
    else:
        lines = [f"{name} {words}".rstrip() for name, words in best.items()]
    if output:
        output.write_text("".join(f"{line}\n" for line in lines))
    elif not args.ref:
        print(*lines, sep="\n")
