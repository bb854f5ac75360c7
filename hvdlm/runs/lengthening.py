"""Raising `train.epochs`. A wsd run goes back to before its cool-down, and its earlier result is set aside."""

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


def shelve_cooldown(run_dir: Path, step: int, config: Config) -> None:
    """Move the checkpoints of a shorter run's cool-down to a folder of their own, which serves as a MODEL."""
    for path in reversed(store.listed(run_dir)):
        with suppress(Damaged):
            epochs = Checkpoint(path).config.train.epochs
            if store.step_of(path) > step and epochs < config.train.epochs:
                shelf = run_dir / f"epochs-{epochs}"
                if not shelf.exists():
                    log.info("The result of %s epoch(s) stays in %s", epochs, shelf)
                (shelf / "checkpoints").mkdir(parents=True, exist_ok=True)
                if (run_dir / metrics.FILE).exists():
                    shutil.copyfile(run_dir / metrics.FILE, shelf / metrics.FILE)
                files.remove(shelf / "checkpoints" / path.name)  # of the same cool-down, trained before
                path.rename(shelf / "checkpoints" / path.name)
