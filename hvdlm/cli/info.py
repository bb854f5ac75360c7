"""Describe .h5 corpora, checkpoints, runs, mixtures or configs. Plan a run, or compare several.

A config may be followed by key=value overrides, as in hvdlm-train.
"""

import argparse
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import RECORDS, TOKENIZER, Checkpoint
from hvdlm.checkpoint.unfinished import find_and_warn, is_run_finished
from hvdlm.cli.common import Parser, command, count, import_torch, number, print_rows
from hvdlm.common.console import activity
from hvdlm.common.errors import UserError
from hvdlm.common.outputs import Output
from hvdlm.config import overrides
from hvdlm.config.overrides import Settings
from hvdlm.config.schema import Config
from hvdlm.data.corpus import Corpus, is_hdf5
from hvdlm.data.overlap import leaked
from hvdlm.reporting import metrics
from hvdlm.reporting.cards import CARDS, Card, card_like, card_named
from hvdlm.reporting.comparison import Comparison, dev_figures
from hvdlm.runs.stored import config_to_describe, vocabulary_size
from hvdlm.scoring.mixing.folder import StoredMixture

log = logging.getLogger(__name__)

Row = dict[str, Any]


def parser() -> Parser:
    result = Parser("hvdlm-info", __doc__, "hvdlm-info runs/small runs/large --plot curves.png")
    result.add_argument("paths", nargs="*", metavar="PATH", help="a corpus, checkpoint, run directory or YAML config")
    result.add_argument(
        "--overlap", type=Path, metavar="TRAIN.h5", help="count the sentences of PATH that also occur in TRAIN.h5"
    )
    result.add_argument("--plot", type=Path, metavar="FILE.png", help="plot the training curves of the runs")
    add_plan_flags(result)
    result.add_force("the plot")
    result.add_json()
    return result


@command
def main(argv: Sequence[str] | None) -> None:
    args = parser().parse_intermixed_args(argv)
    words = [word for word in args.paths if "=" in word and not os.path.exists(word)]
    paths = [Path(word) for word in args.paths if word not in words]
    settings = overrides.from_words(words)
    if wants_plan(args):
        print_rows([plan(paths, settings, args)], args.json)
        return
    if not args.paths:
        raise UserError("there is nothing to describe; name a corpus, checkpoint, run directory or config")
    rows = [{"path": str(path), **_describe(path, settings, args.vocab_size)} for path in paths]
    if words and not paths:
        rows = [_config(settings, "the command line", args.vocab_size)]
    if words and any(row["kind"] != "config" for row in rows):
        raise UserError(f"{words[0]} can only change a config; drop it, or name a YAML file")
    if args.overlap:
        for row in rows:
            row["overlap"] = _overlap(row, args.overlap)
    if args.plot:
        from hvdlm.reporting.plot import PLOT, plot

        inputs = [file for path in paths for file in store.own_files(path)]
        plot(paths, Output(args.plot, args.force, inputs, PLOT))
    if len(rows) > 1 and all(row["kind"] == "run" for row in rows):
        _print_comparison(Comparison(paths), rows, args.json)
        return
    for index, row in enumerate(rows):
        print(end="\n" if index and not args.json else "")
        print_rows([row], args.json)


def _print_comparison(comparison: Comparison, rows: list[Row], as_json: bool) -> None:
    if comparison.unit != "token":
        log.info("The runs have different tokenizers, so they are compared per %s", comparison.unit)
    if comparison.differences():
        log.warning(
            "the runs were measured on different dev text, or with different case, punctuation or context, so only "
            "those with the same letter under dev_set are comparable"
        )
    own = rows if as_json else [{key: row[key] for key in ("path", "parameters", "finished")} for row in rows]
    joined = [{**first, **rest} for first, rest in zip(own, comparison.rows(), strict=True)]
    print_rows(joined if as_json else [_with_short_corpora(row) for row in joined], as_json)


def _with_short_corpora(row: Row) -> Row:
    """Abbreviate the lists of corpora, so that the runs fit side by side."""
    short = {}
    if "data.train" in row:
        short["data.train"] = ", ".join(
            source["path"] + ("" if source["weight"] == 1 else f" x{source['weight']:g}")
            for source in row["data.train"]
        )
    if "data.dev" in row:
        short["data.dev"] = ", ".join(row["data.dev"])
    return {**row, **short}


def _describe(path: Path, settings: Settings, vocab_size: int | None) -> Row:
    if is_hdf5(path) or path.suffix in (".h5", ".hdf", ".hdf5"):
        return _corpus(Corpus(path))
    if store.is_mixture(path):
        return _mixture(StoredMixture(path))
    if store.is_run(path):
        return _run(path, vocab_size)
    if path.is_file() and path.suffix not in (".json", ".safetensors"):
        return _config({**overrides.from_file(path), **settings}, str(path), vocab_size)
    checkpoint = find_and_warn(path)
    checkpoint.verify()
    row = {"kind": "checkpoint", **_stored_model(checkpoint), "finished": is_run_finished(checkpoint)}
    return {
        **row,
        "tokenizer": str(checkpoint.tokenizer()),
        "step": checkpoint.step,
        **dev_figures(checkpoint),
        "hvdlm_version": checkpoint.hvdlm_version,
    }


def _config(settings: Settings, name: str, vocab_size: int | None) -> Row:
    config = config_to_describe(settings)
    return {"kind": "config", **_model(config, _vocab_size(config, name, vocab_size))}


def _overlap(row: Row, path: Path) -> int:
    if row["kind"] != "corpus":
        raise UserError("--overlap compares two .h5 corpora; dump the text first")
    dev, train = Corpus(row["path"]), Corpus(path)
    train.tokenizer.require_same(train.path, dev.tokenizer, dev.path)
    return len(leaked(dev, [train]))


def _corpus(corpus: Corpus) -> Row:
    corpus.verify()
    row: Row = {"kind": "corpus", "documents": corpus.document_count, "sentences": len(corpus)}
    row.update(words=corpus.words, tokens=len(corpus.tokens))
    row.update(unknown=corpus.unknown, length_max=corpus.longest, vocab_size=corpus.tokenizer.ids.size)
    return {**row, "tokenizer": str(corpus.tokenizer), "fingerprint": corpus.fingerprint}


def _mixture(stored: StoredMixture) -> Row:
    stored.verify()
    headers = [part.header for part in stored.parts if part.header]
    return {
        "kind": "mixture",
        "parts": [part.name for part in stored.parts],
        "parameters": sum(_stored_model(checkpoint)["parameters"] for checkpoint in stored.checkpoints()),
        "order": max((header.order for header in headers), default=None),
        "ngrams": sum(header.ngrams for header in headers),
        "reads_document": stored.has_gates,
        "finished": stored.finished,
        "tokenizer": str(stored.tokenizer()),
        "hvdlm_version": stored.hvdlm_version,
    }


def _model(config: Config, vocab_size: int) -> Row:
    from hvdlm.model.lora import adapted_outline
    from hvdlm.model.transformer import require_block

    require_block(config.model)
    model = adapted_outline(config.model, config.lora, vocab_size)
    adapters = {"lora_rank": config.lora.rank, "trained_parameters": model.trained_count} if config.lora.rank else {}
    return {**_shape(config, vocab_size, model.parameter_count), **adapters}


def _stored_model(checkpoint: Checkpoint) -> Row:
    from hvdlm.checkpoint.models import stored_weights

    config, size = checkpoint.config, checkpoint.vocab_size
    if not config.model.block:
        return _model(config, size)
    parameters = sum(weight.numel() for weight in stored_weights(checkpoint).outlines.values())
    return {**_shape(config, size, parameters), "block": config.model.block}


def _shape(config: Config, vocab_size: int, parameters: int) -> Row:
    return {"parameters": parameters, "layers": config.model.layers, "dim": config.model.dim, "vocab_size": vocab_size}


def _vocab_size(config: Config, name: str, stated: int | None) -> int:
    builtin = config.run_path / "builtin/train.h5"
    if size := vocabulary_size(config, stated):
        return size
    if not config.data.train and builtin.exists():
        return Corpus(builtin).tokenizer.ids.size
    raise UserError(f"{name} names no corpus that is here, so its vocabulary is unknown; add --vocab-size N")


def _run(path: Path, vocab_size: int | None) -> Row:
    config, newest = config_to_describe({"run_dir": str(path)}), store.newest(path, TOKENIZER, RECORDS)
    if not newest or not newest.run:
        step = max((record["step"] for record in metrics.read(path)), default=0)
        model = _model(config, _vocab_size(config, str(path), vocab_size))
        return {"kind": "run", **model, "finished": False, "step": step}
    done, best = len(newest.run["records"]), find_and_warn(path)
    row = {"kind": "run", **_stored_model(newest), "finished": done >= config.sub_epochs, "step": newest.step}
    row.update(sub_epochs_done=done, sub_epochs=config.sub_epochs, tokenizer=str(newest.tokenizer()))
    return {
        **row,
        "newest_checkpoint": str(newest.path),
        "best_checkpoint": str(best.path),
        **dev_figures(best),
        "hvdlm_version": newest.hvdlm_version,
    }


def add_plan_flags(parser: Parser) -> None:
    add, names = parser.add_argument, ", ".join(card.name for card in CARDS)
    add("--plan", action="store_true", help="show the chosen settings, and estimate time and memory")
    add("--gpu", metavar="NAME", help=f"plan for cards that are not here: {names}")
    add("--memory", type=number(float, 0), metavar="GB", help="the size of that card, or of a common one without --gpu")
    add("--ranks", type=number(int, 1, 4096), metavar="N", help="plan for N such cards, or N devices like this one")
    add("--vocab-size", type=count, metavar="N", help="vocabulary size, if the corpus is missing")
    add("--tokens", type=count, metavar="N", help="plan for a corpus of N tokens, such as 900M")


def wants_plan(args: argparse.Namespace) -> bool:
    return bool(args.plan or args.ranks or args.tokens or args.gpu is not None or args.memory is not None)


def plan(paths: list[Path], settings: Settings, args: argparse.Namespace) -> dict[str, Any]:
    if len(paths) > 1 or any(path.is_dir() or is_hdf5(path) for path in paths):
        raise UserError("--plan takes one config, and key=value words; for a run, give its config.yaml")
    given = {**(overrides.from_file(paths[0]) if paths else {}), **settings}
    card = _card(args.gpu, args.memory)
    with activity("planning"):
        import_torch()
        from hvdlm.planning.forecast import Question, plan_here, plan_on_cards

        question = Question(given, args.ranks or 1, args.vocab_size, args.tokens)
        return plan_on_cards(question, card) if card else plan_here(question)


def _card(name: str | None, gigabytes: float | None) -> Card | None:
    if gigabytes is None:
        return None if name is None else card_named(name)
    return replace(card_like(gigabytes) if name is None else card_named(name), gigabytes=gigabytes)
