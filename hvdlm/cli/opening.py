"""Opening the models and tokenizers that a command line names. Heavy imports wait until they are needed."""

import argparse
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from hvdlm.cli.common import import_torch
from hvdlm.common.errors import UserError
from hvdlm.data.corpus import Corpus, is_hdf5
from hvdlm.scoring.arpa import ArpaModel, is_arpa
from hvdlm.scoring.context import Documents
from hvdlm.scoring.scorer import Scorer
from hvdlm.scoring.token_model import TokenModel
from hvdlm.text import loading
from hvdlm.text.documents import DocumentRule
from hvdlm.text.tokenizer import Specials, Tokenizer
from hvdlm.text.unknowns import Coverage

if TYPE_CHECKING:
    import torch

    from hvdlm.cluster.connect import Cluster
    from hvdlm.scoring.lm import LanguageModel

log = logging.getLogger(__name__)


def start_torch() -> None:
    """Import torch, and tune memory and threads. Only commands do this: `hvdlm.load` leaves the process alone."""
    import_torch()
    from hvdlm.cluster import hosts, threads

    hosts.keep_freed_memory()
    threads.follow_free_cores()


def load_lm(args: argparse.Namespace) -> "LanguageModel":
    """Load the model named by the arguments of `Parser.add_model`."""
    start_torch()
    from hvdlm.scoring.lm import load

    return load(args.model, args.device, args.precision)


def load_scorers(args: argparse.Namespace, names: Sequence[str], device: "torch.device | None" = None) -> list[Scorer]:
    """Load the named models. A subword ARPA model uses --tokenizer, or else the first neural model's tokenizer."""
    models: dict[str, TokenModel] = {}
    for name in (name for name in names if not is_arpa(name)):
        start_torch()
        from hvdlm.scoring.lm import load

        models[name] = load(name, device or args.device, args.precision).model
    beside = next((model.tokenizer for model in models.values()), None)
    tokenizer = open_tokenizer(args.tokenizer) if args.tokenizer else beside
    models.update({name: ArpaModel(name, tokenizer, bool(args.tokenizer)) for name in names if name not in models})
    if getattr(args, "context", 0):
        _require_context(models)
    return [Scorer(name, models[name], models[name].tokenizer, args.keep_case) for name in names]


@contextmanager
def joined_job(args: argparse.Namespace) -> Iterator["Cluster"]:
    """For a command whose ranks share the work. Only the first one gives notes, since all would say the same."""
    import_torch()
    from hvdlm.cluster.connect import connect
    from hvdlm.scoring.lm import choose_device

    with connect(os.environ, device=None if args.device in (None, "cuda") else choose_device(args.device)) as cluster:
        if cluster.comm.rank:
            logging.getLogger("hvdlm").setLevel(logging.ERROR)
        with cluster.comm.together():
            choose_device(args.device)
        yield cluster


def load_shared_scorer(args: argparse.Namespace, cluster: "Cluster") -> Scorer:
    from hvdlm.cluster.communicator import shared

    with cluster.comm.together():
        (scorer,) = load_scorers(args, [args.model], cluster.device)
    if len(set(cluster.comm.gather_json(scorer.model.digest, "model"))) > 1:
        raise shared(UserError(f"the ranks found different models in {args.model}; name one checkpoint"))
    return scorer


def _require_context(models: dict[str, TokenModel]) -> None:
    without = ", ".join(name for name, model in models.items() if not model.known_context)
    if not any(model.known_context for model in models.values()):
        raise UserError(
            f"--context needs a model that was trained on running text, but {without} saw single sentences only; "
            "drop the flag, train with data.context, mix it with hvdlm-mix, or use a pretrained model from hvdlm-import"
        )
    if without:
        log.info("Scoring without --context for %s, which was trained on single sentences only", without)


def unfinished_mark(finished: Iterable[bool | None]) -> dict[str, bool]:
    """What each row of a result gets if any of its models comes from an unfinished run."""
    return {"finished": False} if False in finished else {}


def documents(args: argparse.Namespace) -> Documents:
    return Documents(args.context, DocumentRule(args.document))


def holds_tokenizer(path: Path) -> bool:
    """Whether `path` is an hvdlm corpus, run or checkpoint, rather than a tokenizer file."""
    return is_hdf5(path) or (path.is_dir() and not (path / "tokenizer.json").is_file())


def open_tokenizer(path: Path, specials: Specials | None = None, codes: Path | None = None) -> Tokenizer:
    if not holds_tokenizer(path):
        return loading.from_file(path / "tokenizer.json" if path.is_dir() else path, specials or Specials(), codes)
    if not path.is_dir():
        corpus = Corpus(path)
        return corpus.tokenizer.in_form(corpus.form)
    return model_tokenizer(path)


def model_tokenizer(path: Path) -> Tokenizer:
    from hvdlm.checkpoint import store  # importing these takes as long as a small dump
    from hvdlm.scoring.mixing.folder import StoredMixture

    return (StoredMixture(path) if store.is_mixture(path) else store.find(path)).tokenizer()


def report_coverage(scorer: Scorer, name: str, texts: Sequence[str]) -> None:
    coverage = Coverage(scorer.tokenizer, recased=scorer.recased)
    coverage.add(scorer.tokenizer.encode_all(texts))
    coverage.add_sample(texts)
    coverage.report(name, can_normalize=False)
