"""Settings that are valid alone but not together."""

import math
from collections.abc import Collection, Mapping

from hvdlm.common.errors import UserError
from hvdlm.config.schema import Config, ModelConfig

#: Each of these switches needs the other one.
_NEEDS = {"sync.shard_weights": "sync.shard_optimizer", "train.cuda_graphs": "train.compile"}

#: Ordinary text repeats about 1% of its tokens, in short sentences. This share costs a table 1% of perplexity.
_HARMLESS_REPEATS = 0.03


def refuse_conflicts(config: Config, follows_clock: bool = False) -> None:
    """A run that `follows_clock` sets its own epochs."""
    _check_model(config.model)
    _check_syncing(config)
    _check_training(config)
    if config.learns_table:
        _require_whole_epochs(config, follows_clock)


def refuse_contradictions(asked: Mapping[str, object], changed: Collection[str]) -> None:
    """Refuse a switch that the user has turned on, if they turned off what it needs. A stored run goes on as it was."""
    for key, needed in _NEEDS.items():
        if asked.get(key) is True and asked.get(needed) is False and (key in changed or needed in changed):
            raise UserError(f"{key}=true cannot work with {needed}=false; set {needed}=true, or {key}=false")


def _check_model(model: ModelConfig) -> None:
    if model.layers > 10_000:
        raise UserError(f"model.layers={model.layers} is more than any memory holds; check it for a typo")
    if model.head_dim is None and model.dim % model.heads:
        raise UserError(f"model.heads={model.heads} does not divide model.dim={model.dim}; change one of them")
    if model.heads % model.key_heads:
        raise UserError(f"model.kv_heads={model.kv_heads} does not divide model.heads={model.heads}; change one")
    if model.position == "rotary" and model.head_width % 2:
        raise UserError("rotary positions need an even model.head_dim, or model.dim / model.heads; change one")
    if model.position == "sinusoidal" and (model.embed_dim or model.dim) % 2:
        raise UserError("sinusoidal positions need an even model.embed_dim or model.dim; change it")
    if model.rope_scaling and model.rope_scaling.high_freq_factor <= model.rope_scaling.low_freq_factor:
        raise UserError("model.rope_scaling needs a high_freq_factor above its low_freq_factor; raise it")
    if model.tie_embeddings and model.embed_dim not in (None, model.dim):
        raise UserError("model.tie_embeddings needs a full-width embedding; set model.embed_dim=null")


def _check_syncing(config: Config) -> None:
    sync = config.sync
    if sync.compress_bits not in (None, 1, 2, 4, 8):
        raise UserError(f"sync.compress_bits={sync.compress_bits} is not one of 1, 2, 4, 8 and null")
    if not sync.is_local_sgd and sync.grad_bits < 16 and sync.shard_optimizer is True:
        raise UserError(
            f"sync.grad_bits={sync.grad_bits} gains little with a sharded optimizer, whose new weights travel "
            "in 32 bits; set sync.shard_optimizer=false, or sync.grad_bits=16"
        )
    if config.train.cuda_graphs and sync.rank_weights == "auto":
        raise UserError("a CUDA graph has one size, and sync.rank_weights=auto changes it; state the weights instead")
    if sync.shard_weights is True and config.obstacle_to_sharding:
        raise UserError(f"sync.shard_weights=true does not work with {config.obstacle_to_sharding}; drop one of them")


def _check_training(config: Config) -> None:
    data, model = config.data, config.model
    if config.train.sampled_softmax == 1:
        raise UserError("train.sampled_softmax is a number of ids, and one has nothing to learn from; give 0 or 1024")
    if data.context > model.max_len:
        raise UserError(f"data.context={data.context} exceeds model.max_len={model.max_len}; change one of them")
    if config.optim.schedule == "newbob" and data.train and not data.dev:
        raise UserError("optim.schedule=newbob follows the dev perplexity; set data.dev")


def require_distinct_sentences(repeated_share: float) -> None:
    """For a run that learns an n-gram table."""
    if repeated_share > _HARMLESS_REPEATS:
        raise UserError(
            f"{repeated_share:.0%} of the tokens in data.train repeat an earlier sentence, which model.family=plus "
            "would learn to copy from its n-gram table; dump all the text into one corpus with hvdlm-dump --dedup, "
            "or set model.family=llama"
        )


def _require_whole_epochs(config: Config, follows_clock: bool) -> None:
    """The n-gram table must see each sentence only once, so it is emptied when an epoch begins."""
    epochs, most = config.train.epochs, max((corpus.weight for corpus in config.data.train), default=1)
    if most > 1:
        raise UserError(
            "model.family=plus must not see a sentence twice in one epoch; divide the weights in data.train by "
            f"{most:g}, and raise train.epochs by that factor"
        )
    if epochs > 1 and epochs % 1 and not follows_clock:
        raise UserError(
            "model.family=plus learns its n-gram table anew in each epoch, so a short last one would leave it "
            f"nearly empty; set train.epochs={math.floor(epochs)} or {math.ceil(epochs)}"
        )
