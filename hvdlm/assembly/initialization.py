"""Making the model of a start, and giving every rank its weights: all of them, or with FSDP a shard."""

import logging
from collections.abc import Iterable
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from hvdlm.assembly.memory import avoid_fragments, holding_state
from hvdlm.checkpoint.models import fill, merged_weights, require_fit, stored_weights
from hvdlm.cluster import threads
from hvdlm.cluster.connect import Cluster
from hvdlm.config.schema import Config
from hvdlm.data.frequencies import id_counts, pair_counts, sample_of
from hvdlm.data.order import derive
from hvdlm.model.bigrams import Bigrams, starting_weights
from hvdlm.model.lora import add_adapters, initial_adapters
from hvdlm.model.transformer import Block, Transformer, blank_model, hollow_model, initial_weights, place
from hvdlm.optim.parameters import FlatParameters
from hvdlm.runs.catalog import Origin
from hvdlm.sync.base import StopRequests, Sync
from hvdlm.sync.factory import make_sync, wire_dtype
from hvdlm.training.corpora import Corpora
from hvdlm.training.mixed_precision import Precision

log = logging.getLogger(__name__)

#: These keep the bigram start to a few seconds. A rarer id starts with its own frequency alone.
_TOKENS_FOR_BIGRAMS, _IDS_FOR_BIGRAMS = 1 << 24, 1 << 14


def model_to_train(config: Config, vocab_size: int, block: type[Block] = Block, sharded: bool = False) -> Transformer:
    """It has no weights yet."""
    make = hollow_model if sharded else blank_model
    model = make(config.model, vocab_size, derive("weights", config.seed), block)
    if model.ngrams:
        model.ngrams.requires_grad_(config.learns_table)
    return add_adapters(model, config.lora)


def replicate(
    config: Config, model: Transformer, origin: Origin, corpora: Corpora, cluster: Cluster, requests: StopRequests
) -> Sync:
    """Give every rank all of the root's weights. Returns the way of syncing that keeps them alike."""
    comm, device = cluster.comm, cluster.device
    with comm.together(), holding_state(config, model.vocab_size, device, comm.size):
        weights = _starting_weights(config, model, origin, corpora) if comm.rank == origin.root else ()
        fill(place(model, device), weights)
        flat = FlatParameters(model)
    untrained = [entry.tensor.view(-1).view(torch.uint8) for entry in flat.untrained()]
    comm.broadcast([flat.weights, *untrained], "weights", origin.root)
    with holding_state(config, model.vocab_size, device, comm.size):
        return make_sync(config, comm, flat, requests)


def shard(
    config: Config,
    model: Transformer,
    origin: Origin,
    corpora: Corpora,
    cluster: Cluster,
    requests: StopRequests,
    precision: Precision,
) -> Sync:
    """Give every rank its part of the root's weights. No rank ever holds them all."""
    from hvdlm.sync.fsdp import FsdpSync, ShardedParameters  # importing `fully_shard` takes a second

    comm, device = cluster.comm, cluster.device
    avoid_fragments(config, model.vocab_size, comm.size, device)
    wire = wire_dtype(config.sync)
    gathered = torch.float32 if config.model.block else precision.gathered_dtype  # a user's layers may need float32
    with comm.together(), holding_state(config, model.vocab_size, device, comm.size, sharded=True):
        weights = _starting_weights(config, model, origin, corpora) if comm.rank == origin.root else ()
        parameters = ShardedParameters(model, list(model.blocks), comm, device, gathered, wire)
    parameters.fill(weights, origin.root)
    return FsdpSync(comm, parameters, requests, config)


def _starting_weights(
    config: Config, model: Transformer, origin: Origin, corpora: Corpora
) -> Iterable[tuple[str, Tensor]]:
    """They are read or drawn one at a time. A model that is not on the meta device has drawn its own."""
    source, seed = origin.source, derive("weights", config.seed)
    is_drawn = model.device.type != "meta"
    initial = () if is_drawn else initial_weights(config.model, model.vocab_size, seed, model.block_class)
    adapters = initial_adapters(model, derive("adapters", config.seed))
    if not source:
        from_counts = _from_bigrams(config, corpora) if config.train.bigram_start and config.suits_bigram_start else {}
        drawn = ((name, weight) for name, weight in chain(initial, adapters) if name not in from_counts)
        return chain(from_counts.items(), drawn)

    log.info("%s %s, step %d", "Resuming from" if origin.config else "Fine-tuning", source.path, source.step)
    stored = stored_weights(source) if config.lora.rank else merged_weights(source)
    adds_adapters = bool(config.lora.rank and not source.config.lora.rank)
    adds_weights = adds_adapters or source.config.model.block != config.model.block
    require_fit(model, stored.outlines, str(source.path), may_add=adds_weights)
    of_the_block = initial if adds_weights and config.model.block else ()
    added = ((name, weight) for name, weight in chain(of_the_block, adapters) if name not in stored)
    return chain(added, stored.items())  # the stored ones last, since a block may give one of them a second name


def _from_bigrams(config: Config, corpora: Corpora) -> dict[str, Tensor]:
    with threads.using(1, follow=False):  # so that it rounds alike on any number of ranks
        weights = starting_weights(_bigrams_of(corpora), config.model.dim, derive("bigrams", config.seed))
    embedding, ids = weights["embedding.weight"], corpora.tokenizer.ids
    embedding[ids.bos] = embedding[ids.eos]  # a corpus stores only the second between its sentences
    return weights


def _bigrams_of(corpora: Corpora) -> Bigrams:
    sample = sample_of(corpora.train, corpora.weights, _TOKENS_FOR_BIGRAMS)
    counts = id_counts(sample, corpora.vocab_size)
    ids = np.argsort(-counts, kind="stable")[:_IDS_FOR_BIGRAMS]
    return Bigrams(*map(torch.from_numpy, (counts, ids, *pair_counts(sample, ids, corpora.vocab_size))))
