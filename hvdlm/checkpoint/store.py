"""The checkpoints of a run: which to load, and which to keep."""

import logging
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from hvdlm.checkpoint import foreign
from hvdlm.checkpoint.format import BASE, MANIFEST, TOKENIZER, WEIGHTS, Checkpoint, Contents, Damaged, write
from hvdlm.common import files
from hvdlm.common.errors import UserError

log = logging.getLogger(__name__)

RUN_HEADER = "# An hvdlm run."
#: The manifest of what `hvdlm-mix` writes, which is a MODEL but no checkpoint.
MIXTURE = "mixture.json"

Candidate = TypeVar("Candidate")
Whole = TypeVar("Whole")


def path_for(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:09d}"


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def listed(run_dir: Path) -> list[Path]:
    """The run's checkpoint directories, newest first."""
    paths = [path for path in run_dir.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=step_of, reverse=True)


def _by_perplexity(paths: Iterable[Path]) -> list[Path]:
    """The checkpoints that have a dev perplexity, best first."""
    scores = {}
    for path in paths:
        with suppress(Damaged):
            if (score := Checkpoint(path).dev_ppl) is not None and math.isfinite(score):
                scores[path] = score
    return sorted(scores, key=scores.__getitem__)


def _best_first(paths: list[Path]) -> list[Path]:
    """Order by perplexity. A fine-tuning's initial checkpoint competes only once a later one was evaluated."""
    with suppress(Damaged):
        position = Checkpoint(paths[0]).run_summary.get("position")
        if position and not position["sub_epoch"]:
            return paths
    return _by_perplexity(paths) + paths


def first_whole(
    candidates: Iterable[Candidate], verified: Callable[[Candidate], Whole | None]
) -> tuple[Whole | None, list[Damaged]]:
    """The one search for a checkpoint, on this disk or on all hosts. It also returns the damage that it passed over.

    `verified` opens a candidate, and raises if that is damaged. It returns None for one that is gone.
    """
    damage: list[Damaged] = []
    for candidate in candidates:
        try:
            if whole := verified(candidate):
                return whole, damage
        except Damaged as error:
            damage.append(error)
    return None, damage


def report_damage(damage: Sequence[Damaged], step: int | None) -> None:
    """`step` is that of the checkpoint which is used instead, if there is one."""
    if damage and step is None:
        raise UserError(f"{damage[0].cause}, and no other is intact; restore one from a copy, or use a new run_dir")
    for problem in damage:
        log.warning("%s; using step %d instead", problem.cause, step)


def _first_whole_here(run_dir: Path, parts: Sequence[str], best_first: bool) -> Checkpoint | None:
    def verified(path: Path) -> Checkpoint | None:
        try:
            checkpoint = Checkpoint(path)
            checkpoint.verify(*parts)
        except Damaged:
            if path.exists():
                raise
            return None  # a running job has pruned it
        return checkpoint

    checkpoint, damage = first_whole(_candidates(run_dir, best_first), verified)
    report_damage(damage, checkpoint.step if checkpoint else None)
    return checkpoint


def _candidates(run_dir: Path, best_first: bool) -> Iterator[Path]:
    """Yield each checkpoint once, listing them again each time, since a running job may prune and add some."""
    tried: set[Path] = set()
    while paths := [path for path in listed(run_dir) if path not in tried]:
        choice, *_ = _best_first(paths) if best_first else paths
        tried.add(choice)
        yield choice


def newest(run_dir: Path, *parts: str) -> Checkpoint | None:
    """The newest checkpoint whose `parts` (by default all files) are intact."""
    return _first_whole_here(run_dir, parts, best_first=False)


def peek(run_dir: Path) -> Checkpoint | None:
    """The newest checkpoint with a readable manifest. Other files are not checked, and no problem is reported."""
    for path in listed(run_dir):
        with suppress(UserError, OSError):
            return Checkpoint(path)
    return None


def find(model: str | Path) -> Checkpoint:
    """The checkpoint that a MODEL argument means: itself, or a run's best, or else a run's newest."""
    path = Path(model).expanduser()
    if path.name in (MANIFEST, WEIGHTS) and path.is_file():
        path = path.parent
    if is_mixture(path):
        raise _not_a_network(path)
    if (path / MANIFEST).exists() or (path / TOKENIZER).exists():
        return Checkpoint(path)
    if not path.exists():
        hint = (
            ", and convert a model of the Hugging Face hub with hvdlm-import" if foreign.is_hub_name(str(model)) else ""
        )
        raise UserError(f"{model} does not exist; give a run directory or one of its checkpoints{hint}")
    run_dir = path.parent if path.name == "checkpoints" else path
    if checkpoint := _first_whole_here(run_dir, (WEIGHTS, TOKENIZER), best_first=True):
        return checkpoint
    if is_run(path):
        raise UserError(f"the run {model} has no checkpoint yet; wait for its first, or train it further")
    files.refuse_lfs_pointer(path)
    raise UserError(
        foreign.advice(path) or f"{model} is not an hvdlm run or checkpoint; give the run_dir of a training run"
    )


def is_mixture(model: str | Path) -> bool:
    return (Path(model).expanduser() / MIXTURE).is_file()


def _not_a_network(mixture: Path) -> UserError:
    if networks := " or ".join(map(str, sorted(mixture.glob("network-*")))):
        return UserError(f"{mixture} is a mixture, and this needs a single network; give its part {networks}")
    return UserError(f"{mixture} has only n-gram counts, and this needs a network; give a run or an import")


def is_run(path: Path) -> bool:
    """Whether `path` is an hvdlm run. Contents are checked, since other tools use the same file names."""
    config = path / "config.yaml"
    marked = config.is_file() and config.read_bytes().startswith(RUN_HEADER.encode())
    return marked or any((checkpoint / MANIFEST).exists() for checkpoint in listed(path))


def remove_partials(run_dir: Path) -> None:
    """Delete what killed jobs left half written."""
    for leftover in [*run_dir.glob(f".*{files.PARTIAL}"), *run_dir.glob(f"checkpoints/.*{files.PARTIAL}")]:
        files.remove(leftover)


def set_damaged_aside(run_dir: Path, step: int) -> None:
    """Rename the checkpoints after `step`. A run resumes from its newest intact one, so they are damaged."""
    for path in listed(run_dir):
        if step_of(path) > step:
            aside = path.with_name(f"damaged-{path.name}")
            files.remove(aside)
            path.rename(aside)


def add(run_dir: Path, contents: Contents) -> None:
    """Write a checkpoint, unless this step already has an intact one with the same evaluations."""
    path = path_for(run_dir, contents.step)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not holds(path, len((contents.run or {}).get("records", []))):
        write(path, contents)


def copy_into(folder: Path, run_dir: Path, checkpoints: Iterable[Path], *others: str) -> None:
    """Make `folder` a model that needs nothing from `run_dir`, with these checkpoints and the `others` of its files."""
    (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    if (run_dir / BASE).exists():
        with files.atomic(folder / BASE) as copy:
            try:
                os.link(run_dir / BASE, copy)  # it is large, and never changes
            except OSError:
                _copy_file(run_dir / BASE, copy)
    for name in others:
        if (run_dir / name).exists():
            with files.atomic(folder / name) as copy:
                _copy_file(run_dir / name, copy)
    for path in checkpoints:
        with files.atomic(folder / "checkpoints" / path.name) as copy:
            copy.mkdir()
            for file in filter(Path.is_file, path.iterdir()):
                _copy_file(file, copy / file.name)


def _copy_file(source: Path, target: Path) -> None:
    """Unlike `shutil.copyfile`, it does not blame the source for a full disk."""
    with open(source, "rb") as old, open(target, "wb") as new:
        shutil.copyfileobj(old, new)


def holds(path: Path, evaluations: int, opened: Callable[[Path], Checkpoint] = Checkpoint) -> bool:
    """Whether `path` is an intact checkpoint with the records of at least `evaluations` sub-epochs."""
    with suppress(Damaged):
        checkpoint = opened(path)
        checkpoint.verify()
        return len((checkpoint.run or {}).get("records", [])) >= evaluations
    return False


def prune(run_dir: Path, keep_last: int, keep_best: int) -> None:
    paths = listed(run_dir)
    latest = peek(run_dir)
    kept = {*paths[:1], *(path for path in paths[:keep_last] if step_of(path)), *_by_perplexity(paths)[:keep_best]}
    if latest and (stable_step := latest.run_summary.get("stable_step")):
        kept.add(path_for(run_dir, stable_step))
    for path in set(paths) - kept:
        delete(path)


def delete(path: Path) -> None:
    """It is renamed first, so that a kill midway leaves nothing that looks like a checkpoint."""
    files.remove(path.rename(files.partial_name(path)))


def own_files(model: str | Path) -> list[Path]:
    """What a MODEL argument consists of, and so what no output may replace. Other files in a run are the user's."""
    path = Path(model).expanduser()
    if path.is_dir() and is_run(path):
        return [path / name for name in ("checkpoints", BASE, "config.yaml", "metrics.jsonl", "train.log", "builtin")]
    checkpoint = path.parent if path.name in (MANIFEST, WEIGHTS) else path
    return [checkpoint, checkpoint.absolute().parent.parent / BASE]
