"""Make one model of networks and of the n-gram counts of corpora, which also reads the document so far.

Each PART is a network (a run, a checkpoint or an import), or a corpus (text or .h5). The weight of each part follows
its context, and is fitted on --dev. Corpora alone need no dev set, and give a Kneser-Ney n-gram model.

The result holds copies of its networks, and n-grams from which much of its text can be put together again.
"""

import argparse
import logging
import os
import tempfile
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import MANIFEST
from hvdlm.checkpoint.unfinished import find_and_warn
from hvdlm.cli.common import Parser, cleaning_up_when_terminated, command, number, print_rows, text_format
from hvdlm.cli.opening import open_tokenizer, start_torch, unfinished_mark
from hvdlm.common.console import activity
from hvdlm.common.errors import UserError
from hvdlm.common.outputs import Output
from hvdlm.data.corpus import Corpus, is_hdf5
from hvdlm.scoring.arpa import looks_like_arpa
from hvdlm.scoring.figures import Perplexity
from hvdlm.scoring.mixing import dev_set
from hvdlm.scoring.mixing.folder import MIXED
from hvdlm.scoring.mixing.making import Network, Report, make_mixture, make_ngram_model
from hvdlm.scoring.mixing.sources import Sources
from hvdlm.scoring.scorer import Scorer
from hvdlm.text.documents import DocumentRule
from hvdlm.text.form import Form

log = logging.getLogger(__name__)

_MODEL_FILES = (MANIFEST, store.MIXTURE, ".safetensors", ".onnx", ".gguf")


def parser() -> Parser:
    result = Parser("hvdlm-mix", __doc__, "hvdlm-mix runs/first train.h5 --dev dev.h5 --output mixed")
    add = result.add_argument
    add("parts", nargs="+", metavar="PART", help="a network, a text file or an .h5 corpus")
    add("--dev", metavar="FILE", help="held-out text or .h5 of the kind that the mixture is for, in its natural order")
    add("--output", type=Path, required=True, metavar="OUT", help="the directory to create")
    add("--order", type=number(int, 2, 16), default=5, help="the longest n-gram, in tokens (default: 5)")
    add("--tokenizer", type=Path, help="for corpora alone: the tokenizer (default: an .h5's, or a new one)")
    add("--keep-case", action="store_true", help="do not recase text in one case for a network that knows both")
    result.add_text_format()
    result.add_document("with --kaldi, --trn or --document-field")
    result.add_device()
    result.add_force("OUT")
    result.add_json()
    return result


@command
def main(argv: Sequence[str] | None) -> None:
    args = parser().parse_intermixed_args(argv)
    texts = list(filter(_is_corpus, args.parts))
    models = [name for name in args.parts if name not in texts]
    _check(args, models, texts)
    inputs = [*texts, args.dev, args.tokenizer, *(path for model in models for path in store.own_files(model))]
    output = Output(args.output, args.force, inputs, MIXED)
    with cleaning_up_when_terminated(), output.written() as place:
        place.mkdir()
        with tempfile.TemporaryDirectory(dir=place) as scratch:
            row = _mix(args, models, texts, place, Path(scratch))
    if any(part["kept"] and part["kind"] == "counts" for part in row["parts"]):
        log.info("%s holds n-grams of its text, so share it only with those who may read that text", args.output)
    if args.json:
        print_rows([row], as_json=True)
        return
    print_rows(row.pop("parts"), as_json=False)
    print()
    print_rows([{name: value for name, value in row.items() if value is not None}], as_json=False)


def _is_corpus(name: str) -> bool:
    return name == "-" or (os.path.exists(name) and not os.path.isdir(name) and not name.endswith(_MODEL_FILES))


def _check(args: argparse.Namespace, models: list[str], texts: list[str]) -> None:
    for name in [*models, *filter(None, [args.dev])]:
        if name != "-" and not os.path.exists(os.path.expanduser(name)):
            raise UserError(f"{name} does not exist; check the path, and convert a hub's model with hvdlm-import")
    for name in models:
        store.find(name)
    if arpa := next((name for name in texts if not is_hdf5(name) and looks_like_arpa(name)), None):
        raise UserError(f"{arpa} is an ARPA file, which has no counts; give the text that it was made from")
    if twice := next((name for name in args.parts if args.parts.count(name) > 1), None):
        raise UserError(f"{twice} is named twice; name each part once, since the weights are fitted")
    if models and not args.dev:
        raise UserError("a mixture with a network is fitted on held-out text; give some with --dev")
    if models and args.tokenizer:
        raise UserError(f"the mixture has the tokenizer of {models[0]}; drop --tokenizer")


def _networks(args: argparse.Namespace, names: list[str]) -> list[Network]:
    start_torch()
    from hvdlm.scoring.lm import choose_device, open_network

    checkpoints = list(map(find_and_warn, names))
    for name, checkpoint in zip(names[1:], checkpoints[1:], strict=True):
        if checkpoint.tokenizer().fingerprint != checkpoints[0].tokenizer().fingerprint:
            raise UserError(
                f"{name} and {names[0]} have different tokenizers, so they cannot be mixed; mix each by itself, and "
                "give both to hvdlm-rescore with --lm"
            )
    device = choose_device(args.device)
    return [
        Network(name, each, open_network(each, device, args.precision))
        for name, each in zip(names, checkpoints, strict=True)
    ]


def _mix(args: argparse.Namespace, models: list[str], texts: list[str], place: Path, scratch: Path) -> dict[str, Any]:
    sources = Sources([*texts, *filter(None, [args.dev])], text_format(args), DocumentRule(args.document), scratch)
    networks = _networks(args, models) if models else []
    has_tokenizer = [*models, args.tokenizer, *(name for name in [*texts, args.dev] if name and is_hdf5(name))]
    owner = str(next(filter(None, has_tokenizer), ""))
    if networks:
        form = reduce(Form.joined, (network.model.tokenizer.form for network in networks))
        scorer = Scorer(models[0], networks[0].model, networks[0].model.tokenizer.in_form(form), args.keep_case)
        scorer = scorer.suited_to(next(filter(None, map(sources.sample, [args.dev, *texts])), []))
        if scorer.recased:
            log.info("The mixture reads all text in %s case, which %s prefers", scorer.tokenizer.form.case, models[0])
        tokenizer, corpora = scorer.tokenizer, [(name, sources.corpus_for(name, scorer)) for name in texts]
    else:
        given = open_tokenizer(Path(owner)) if owner else None
        tokenizer = sources.tokenizer_of(texts, given, owner, args.dev)
        corpora = [(name, sources.corpus(name, tokenizer, owner)) for name in texts]

    dev = None
    if args.dev:
        whole = sources.corpus(args.dev, tokenizer, owner)
        with activity("looking for the dev set in the parts"):
            dev = dev_set.held_out(whole, args.dev, corpora, [(each.name, each.checkpoint) for each in networks])
    if dev and (networks or len(corpora) > 1):
        start_torch()
        report = make_mixture(place, tokenizer, networks, corpora, args.order, dev, args.dev)
    else:
        report = make_ngram_model(place, tokenizer, corpora, args.order, dev)
    kept = [each.model.finished for each, outcome in zip(networks, report.outcomes, strict=False) if outcome.is_kept]
    return {"output": str(args.output), **_figures(report, dev), **unfinished_mark(kept)}


def _figures(report: Report, dev: Corpus | None) -> dict[str, Any]:
    """`word_ppl` and `ppl` are in the dev set's documents, as `hvdlm-ppl` has them."""

    def word_ppl(nats: float | None) -> float | None:
        if dev is None or nats is None:
            return None
        return Perplexity(sentences=len(dev), words=dev.words, unknown=dev.unknown, nll=nats).word_ppl

    row: dict[str, Any] = dict.fromkeys(["word_ppl", "word_ppl_by_sentence", "ppl"])
    if dev:
        view = int(dev_set.has_documents(dev))
        row.update(word_ppl=word_ppl(report.nats[view]), word_ppl_by_sentence=word_ppl(report.nats[0]))
        row.update(ppl=Perplexity(tokens=report.tokens[view], nll=report.nats[view]).ppl)
    row["parts"] = [
        {
            "name": outcome.part.name,
            "kind": "counts" if outcome.part.header else "network",
            "word_ppl_alone": word_ppl(outcome.nats),
            "gain_percent": outcome.gain,
            "kept": outcome.is_kept,
        }
        for outcome in report.outcomes
    ]
    return row
