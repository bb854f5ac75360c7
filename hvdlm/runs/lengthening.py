"""Raising `train.epochs`. The earlier result is set aside, and a wsd run goes back to before its cool-down."""

import logging
import shutil
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

from hvdlm import files, overrides
from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import Checkpoint, Damaged
from hvdlm.config import Config
from hvdlm.errors import UserError
from hvdlm.overrides import Settings
from hvdlm.reporting import metrics
from hvdlm.runs.sources import Source

log = logging.getLogger(__name__)


def is_longer(given: Settings, source: Source) -> bool:
    return overrides.build({**source.settings, **given}).train.epochs > source.config.train.epochs


def starting_point(run_dir: Path, newest: Source) -> Source:
    """For a run that is made longer."""
    config, run = newest.config, newest.run or {}
    remedy = f"choose a new run_dir, with init_from={run_dir} to keep the weights"
    if run.get("stable_step") and run["stable_step"] < newest.step:
        path = store.path_for(run_dir, run["stable_step"])
        if not path.exists():
            raise UserError(f"{path}, from before the cool-down, is gone, so the run cannot grow; {remedy}")
        newest = Checkpoint(path)
        newest.verify()
    is_cut = config.sub_epochs != Fraction(str(config.train.epochs)) * config.data.epoch_split
    if is_cut and newest.run and newest.run["position"]["sub_epoch"] == config.sub_epochs:
        raise UserError(
            f"{run_dir} ended inside a sub-epoch, which only optim.schedule=wsd can take up again; {remedy}"
        )
    return newest


def shelve_result(run_dir: Path, step: int, config: Config) -> None:
    """Before going on from `step`: keep what a shorter run achieved in a folder of its own, which serves as a MODEL."""
    newest = store.glimpse(run_dir)
    if not newest or newest.config.train.epochs >= config.train.epochs:
        return
    later = [path for path in store.listed(run_dir) if store.step_of(path) > step]  # a cool-down
    with suppress(Damaged):
        if not later and not newest.is_finished:
            return
    shelf = run_dir / f"epochs-{newest.config.train.epochs}"
    log.info("The result of %s epoch(s) stays in %s", newest.config.train.epochs, shelf)
    (shelf / "checkpoints").mkdir(parents=True, exist_ok=True)
    if (run_dir / metrics.FILE).exists():
        shutil.copyfile(run_dir / metrics.FILE, shelf / metrics.FILE)
    for path in {store.find(run_dir).path, newest.path}:
        with files.atomic(shelf / "checkpoints" / path.name) as copy:
            shutil.copytree(path, copy)
    for path in reversed(later):
        store.delete(path)
