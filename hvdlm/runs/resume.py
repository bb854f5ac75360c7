"""The rules for going on with a run, and for starting from another one's weights."""

import logging
import socket
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hvdlm import overrides
from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import Checkpoint
from hvdlm.config import Config, flatten
from hvdlm.data import order
from hvdlm.errors import UserError
from hvdlm.overrides import Settings
from hvdlm.runs.state import RunState

if TYPE_CHECKING:  # --print-config runs without torch
    from hvdlm.runs.sources import Source

log = logging.getLogger(__name__)

#: These belong to one start of the job, not to the run.
_NOT_INHERITED = ("train.stop_after_steps", "train.max_minutes", "sync.backend", "log.profile")
_OF_ONE_OPTIMIZER = ("optim.lr", "optim.weight_decay", "optim.momentum")
_FIXED = ("model.", "seed", "data.epoch_split", "optim.name")


def inherited(run_dir: Path, checkpoint: "Source | None", given: Settings) -> Settings:
    """The settings that replace the defaults: the run's own, or the shape of the model that is fine-tuned."""
    stored: Settings = {}
    if checkpoint:
        stored = checkpoint.settings
    elif store.is_run(run_dir) and not given.get("data.train"):  # it died before its first checkpoint
        stored = _as_asked(overrides.from_file(run_dir / "config.yaml"), given)
    elif init_from := overrides.build(given).init_from:
        stored = {key: value for key, value in store.find(init_from).settings.items() if key.startswith("model.")}
        if not given.keys() & {"optim.lr", "optim.momentum"}:  # those were meant for the usual optimizer
            stored["optim.name"] = "adamw"
    return {key: value for key, value in stored.items() if key not in _NOT_INHERITED}


def _as_asked(stored: Settings, given: Settings) -> Settings:
    """Without the optimizer's settings that followed from others, or that were for another optimizer."""
    rest = {key: value for key, value in stored.items() if key not in _OF_ONE_OPTIMIZER}
    resolved, usual = flatten(overrides.build(stored)), flatten(overrides.build(rest))
    if given.get("optim.name", resolved["optim.name"]) != resolved["optim.name"]:
        return rest
    return {**rest, **{key: resolved[key] for key in _OF_ONE_OPTIMIZER if resolved[key] != usual[key]}}


def timeout_for_joining(given: Settings) -> float:
    """Engines take it before the ranks can tell each other the run's settings, so each looks for itself."""
    run_dir = Path(overrides.build(given).run_dir).expanduser()
    stored: Settings = {}
    with suppress(UserError, OSError):  # rank 0 will report it
        stored = inherited(run_dir, store.glimpse(run_dir), {**given, "init_from": None})
    return overrides.build({**stored, **given}).sync.timeout_seconds


def layered(base: Settings, given: Settings, ranks: int, elastic: bool) -> Config:
    """`given` over `base`, without weights that were for another number of ranks."""
    config = overrides.build({**base, **given})
    weights = config.sync.rank_weights
    if weights != "auto" and len(weights) != ranks and (elastic or weights == base.get("sync.rank_weights")):
        return overrides.build({**base, **given, "sync.rank_weights": []})
    return config


def _refuse(run_dir: str, what: str) -> UserError:
    return UserError(
        f"{run_dir} cannot resume with {what}; choose a new run_dir, with init_from={run_dir} to keep the weights"
    )


def check_settings(config: Config, checkpoint: "Source") -> None:
    before = flatten(checkpoint.config)
    if not checkpoint.run:
        raise _refuse(config.run_dir, f"{checkpoint.path}, which holds only weights")
    version = checkpoint.run["order_version"]
    if version > order.VERSION:
        raise UserError(f"{checkpoint.path} uses version {version} of the data order; upgrade hvdlm")
    changed = {key: value for key, value in flatten(config).items() if value != before[key]}
    for key, value in changed.items():
        if key.startswith(_FIXED) or (key == "train.epochs" and value < before[key]):
            raise _refuse(config.run_dir, f"{key}={value}, since it was trained with {before[key]}")
    if changed.get("init_from"):
        log.warning(
            "init_from=%s is ignored, since this run has begun; choose a new run_dir to use it", config.init_from
        )
    for key in sorted(changed.keys() - {"run_dir", "init_from", *_NOT_INHERITED}):
        log.info("%s changes from %s to %s", key, before[key], changed[key])


def check_data(config: Config, state: RunState, corpora: list[list[Any]], dev: str | None) -> None:
    if state.corpora != corpora:
        names = ", ".join(source.path for source in config.data.train) or "the built-in corpus"
        raise _refuse(config.run_dir, f"another corpus or other weights in data.train ({names})")
    if state.dev and state.dev != dev:
        raise _refuse(config.run_dir, "another first dev set in data.dev, which picks the best checkpoint")


def check_same_run(run_dir: Path, config: Config, state: RunState) -> None:
    """The state may have come from another host, and must not be saved over some other run."""
    here = store.glimpse(run_dir)
    if not here or not here.run_summary:
        return
    if here.run_summary.get("id"):
        same = here.run_summary["id"] == state.id
    else:  # older runs have none
        ours, theirs = flatten(config), flatten(here.config)
        same = here.run_summary["corpora"] == state.corpora and all(
            ours[key] == theirs[key] for key in ours if key.startswith(_FIXED)
        )
    if not same:
        place = f"{run_dir.resolve()} on {socket.gethostname()}"
        raise UserError(f"the hosts hold different runs: {place} is not the one that would go on; move one away")


def check_init(config: Config, source: Checkpoint) -> None:
    if difference := config.model.shape_difference(source.config.model):
        raise UserError(f"{difference} in init_from={config.init_from}; leave the model's shape out, to inherit it")
