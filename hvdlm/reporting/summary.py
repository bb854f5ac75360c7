"""The summary that a run logs before its first step."""

import logging
from collections.abc import Mapping, Sequence

from hvdlm.checkpoint.state import Placement
from hvdlm.config.layering import Layer, Resolved, Stored, changes, lasting
from hvdlm.config.overrides import Settings, as_typed
from hvdlm.config.schema import Config, SyncConfig, flatten
from hvdlm.config.sizing.rules import FEWEST_STEPS_IN_SUB_EPOCH, MOST_EVALUATIONS, WHOLE_SOFTMAX, CorpusSize
from hvdlm.config.sizing.shapes import SHAPE_KEYS
from hvdlm.config.sizing.syncing import Link
from hvdlm.data.corpus import Corpus
from hvdlm.data.order import Order
from hvdlm.model.transformer import Transformer
from hvdlm.reporting.progress import duration
from hvdlm.sync.base import Sync
from hvdlm.version import VERSION

log = logging.getLogger(__name__)

_FEW_SENTENCES, _FEW_TOKENS = 10_000, 1_000_000
_CHOOSING = Layer.RULES, Layer.BUDGET
_SAID_ONLY_IF_ON = "train.sampled_softmax", "train.bigram_start"
_ONLY_FOR = {
    "grad": ("shard_optimizer", "grad_bits"),
    "param": (
        "sync_step",
        "period_growth",
        "outer_lr",
        "outer_momentum",
        "outer_stretch",
        "outer_lookahead",
        "compress_bits",
        "overlap_steps",
    ),
}


def describe_changes(resolved: Resolved, stored: Stored) -> None:
    for key, value in lasting(changes(resolved.config, stored)).items():
        log.info("%s changes from %s to %s (%s)", key, stored.trained[key], value, resolved.layer_of(key).value)


def describe_version() -> None:
    log.info("This is hvdlm %s", VERSION)


def describe_choice(resolved: Resolved, corpus: CorpusSize, seconds: float | None) -> None:
    """What a new run has chosen, as the words that would set it. `seconds` is its expected time, if it has a budget."""
    config = resolved.config
    budget = 60 * (config.train.budget_minutes or 0)
    chosen = {key: value for key, value in flatten(config).items() if resolved.layer_of(key) in _CHOOSING}
    chosen = {key: value for key, value in chosen.items() if value or key not in _SAID_ONLY_IF_ON}
    lines = []
    for keys, reason in _reasons(config, corpus, bool(budget)).items():
        if words := [f"{key}={as_typed(chosen[key])}" for key in keys if chosen.get(key) is not None]:
            lines.append(f"  {' '.join(words)}: {reason}")
    if lines:
        basis = f"{corpus.distinct:,} tokens of text"
        basis += f", without the {corpus.repeated:.0%} in repeated lines" if corpus.repeated >= 0.01 else ""
        basis += f", and {duration(budget)} on these ranks" if budget else ""
        log.info("Chosen for %s:\n%s", basis, "\n".join(lines))
    if seconds and seconds < 0.85 * budget:
        why = ", since another epoch would not help, or not fit" if "train.epochs" in chosen else ""
        log.info("The whole command should take only %s%s", duration(seconds), why)
    is_little = corpus.sentences < _FEW_SENTENCES and corpus.distinct < _FEW_TOKENS
    if is_little and config.data.train and not config.init_from:
        log.info(
            "With so little text, fine-tuning a pretrained model gives a far lower perplexity than training from "
            "nothing; see hvdlm-import and docs/pretrained.md"
        )


def _reasons(config: Config, corpus: CorpusSize, has_budget: bool) -> dict[tuple[str, ...], str]:
    """Why `sizing/defaults.py` gives each group of keys its value."""
    is_tuning, is_sgd = bool(config.init_from), config.optim.name == "sgd"
    shape, epochs = "the size that so much text supports", "the less text, the more often it is repeated"
    batch, rate = "larger for longer runs", "from the width and the steps"
    decay = "from the size of the model, the steps and the repeats"
    if corpus.tokens > 1.1 * corpus.distinct:
        epochs += ", and the corpus has repeats already"
    if corpus.is_builtin:
        epochs = "the built-in corpus is for a short trial"
    if is_tuning:
        epochs, decay = "a trained model soon learns new text by heart", "mild, to keep what the model knows"
        batch += ", and not very small for a trained model"
        rate += "" if config.lora.rank else ", and a tenth of that for a trained model"
    if is_sgd:
        decay = "sgd's recipes have none"
        rate = "the usual one for sgd" + (", and a tenth of that for a trained model" if config.optim.lr != 1 else "")
    if has_budget:
        shape, epochs = "the lowest expected perplexity in that time", "a first guess, which will follow the clock"
        batch += ", and to keep the ranks busy"
    evaluations = f"an evaluation every {FEWEST_STEPS_IN_SUB_EPOCH} steps or more, and about {MOST_EVALUATIONS} at most"
    if config.data.epoch_split == 1:
        evaluations = "an evaluation after each pass over the corpus"
    return {
        SHAPE_KEYS: shape,
        ("train.epochs",): epochs,
        ("train.batch_tokens",): batch,
        ("train.sampled_softmax",): "the output layer is a large part of a step",
        ("train.bigram_start",): "the text's counts give a head start",
        ("optim.lr",): rate,
        ("optim.weight_decay",): decay,
        ("optim.average",): "against learning the repeated text by heart",
        ("data.epoch_split",): evaluations,
    }


def describe_ending(ppls: Mapping[float, float], best: float) -> None:
    """`ppls` has the dev perplexity for each part of the moving average."""
    names = {1.0: "the moving average", 0.5: "the mean of the two", 0.0: "the latest weights"}
    tried = ", ".join(f"{ppls[part]:.2f} for {names[part]}" for part in (0.0, 1.0, 0.5))
    log.info("The dev perplexity is %s, so the run ends with %s", tried, names[best])


def describe_link(link: Link, weights: int, step_seconds: float) -> None:
    log.info(
        f"Link: {8e-6 * link.rate:,.0f} Mbit/s with a latency of {1000 * link.latency:.1f} ms, so an exact sum takes "
        f"{link.seconds(weights, 32):.3g} s, and a step {step_seconds:.3g} s"
    )


def describe_model(config: Config, model: Transformer, precision: str, compiled: bool) -> None:
    running = f"{precision}, {'compiled' if compiled else 'not compiled'}"
    shape = f"{config.model.layers} layers of {config.model.dim}, {model.vocab_size:,} ids"
    optimizer = f"{config.optim.name} at a rate of {config.optim.lr:.3g}"
    log.info("Model: %s parameters, %s, %s, %s", f"{model.parameter_count:,}", shape, running, optimizer)
    if (ids := config.train.softmax_ids(model.vocab_size)) < model.vocab_size:
        log.info(f"Softmax: over {ids:,} sampled ids, so the loss is an estimate until the last {WHOLE_SOFTMAX:.0%}")
    if config.lora.rank:
        trained, base = f"{model.trained_count:,}", config.lora.base_dtype
        log.info("Adapters: %s parameters of rank %d are trained, over a base in %s", trained, config.lora.rank, base)


def describe_data(config: Config, order: Order, weights: Sequence[float]) -> None:
    sentences, tokens = sum(order.sentences_by_corpus), sum(order.tokens_by_corpus)
    epochs, batch_tokens = config.train.epochs, config.train.batch_tokens
    log.info(f"Data: {sentences:,} sentences and {tokens:,} tokens")
    log.info(
        f"Plan: about {_rough(epochs * tokens)} tokens, which is {_of_the_corpus(epochs)}, in about "
        f"{_rough(max(1, epochs * tokens / batch_tokens))} steps of {batch_tokens:,} tokens over all ranks"
    )
    for corpus, weight, count in zip(order.corpora, weights, order.tokens_by_corpus, strict=True):
        if len(order.corpora) > 1:
            log.info("  %s: weight %g, %.1f%% of the tokens", corpus.path, weight, 100 * count / tokens)
        if long := corpus.count_longer(config.model.max_len):
            log.info("  %s: %d sentence(s) beyond model.max_len are trained in windows", corpus.path, long)


def _rough(count: float) -> str:
    return f"{round(float(f'{count:.3g}')):,}"


def _of_the_corpus(epochs: float) -> str:
    if epochs == 1:
        return "the whole corpus"
    return f"{100 * epochs:.3g}% of the corpus" if epochs < 1 else f"{epochs:,.4g} times the corpus"


def describe_context(context: int, train: Sequence[Corpus], dev: Sequence[Corpus]) -> None:
    if not context:
        return
    documents = sum(corpus.document_count or 0 for corpus in train)
    log.info("Context: passages of up to %d tokens, from %s document(s)", context, f"{documents:,}")
    for corpus in dev:
        how = "with that context" if corpus.document_count else "a sentence at a time, since it stores no documents"
        log.info("  %s is evaluated %s", corpus.path, how)


def describe_sync(config: SyncConfig, asked: Settings, sync: Sync) -> None:
    if sync.comm.size == 1:
        return
    if sync.parameters.are_sharded:
        log.info("Sync: gradients every pass, in %d bits; the weights and the optimizer are sharded", config.grad_bits)
    elif not config.is_local_sgd:
        state = "sharded" if sync.scope.placement is Placement.SHARDED else "whole on each rank"
        log.info("Sync: gradients every step, in %d bits; the optimizer is %s", config.grad_bits, state)
    else:
        overlap = config.overlap_steps if config.sync_step == "auto" else min(config.overlap_steps, config.sync_step)
        late = f", arriving {overlap} step(s) late" if overlap else ""
        bits = config.compress_bits or 32
        log.info("Sync: parameter averages every %s steps at most, in %d bits%s", config.sync_step, bits, late)
    other = "param" if config.reduce_type == "grad" else "grad"
    unused = {key: asked[f"sync.{key}"] for key in _ONLY_FOR[other] if f"sync.{key}" in asked}
    changed = [key for key, value in unused.items() if value != getattr(SyncConfig(), key) and value is not False]
    if changed and config.sync_step != 0:
        names = ", ".join(f"sync.{key}" for key in changed)
        log.warning(
            "sync.reduce_type=%s ignores %s; set sync.reduce_type=%s to use that", config.reduce_type, names, other
        )
