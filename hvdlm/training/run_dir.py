"""Rank 0's hold on the run directory: claiming it, and making it ready for a start."""

import logging
from contextlib import ExitStack, suppress
from pathlib import Path

from hvdlm import files, overrides
from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import MANIFEST
from hvdlm.config import Config
from hvdlm.errors import UserError
from hvdlm.training import metrics
from hvdlm.training.lock import RunLock
from hvdlm.training.state import RunState


class RunDir:
    """Claimed until `stack` closes. Nothing in it changes before `begin`, so a refusal leaves no trace."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path, self._notes = path, _Notes()
        logging.getLogger("hvdlm").addHandler(self._notes)
        stack.callback(logging.getLogger("hvdlm").removeHandler, self._notes)
        if path.is_file() or (path / MANIFEST).exists():
            raise UserError(f"run_dir={path} is a file or a checkpoint; name a run's directory, or a new one")
        taken = [name for name in ("config.yaml", metrics.FILE, "train.log") if (path / name).exists()]
        if taken and not store.is_run(path):
            raise UserError(f"{path} is not a run, and its {taken[0]} would be lost; choose another run_dir")
        stack.callback(_remove_if_unused, [folder for folder in [path, *path.parents] if not folder.exists()])
        path.mkdir(parents=True, exist_ok=True)
        self.lock = RunLock(path)
        stack.callback(self.lock.release)

    def begin(self, config: Config, state: RunState) -> None:
        store.tidy(self.path, state.step)
        header = f"{store.RUN_HEADER} These were the settings of its latest start; a resume reads the checkpoint's.\n"
        files.write_text(self.path / "config.yaml", header + overrides.to_yaml(config))
        (self.path / "checkpoints").mkdir(exist_ok=True)
        metrics.restore(self.path, state.step, state.records)
        self._notes.open(self.path / "train.log")


class _Notes(logging.Handler):
    """`train.log`. Notes are held back until it is opened."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._path: Path | None = None
        self._lines: list[str] = []

    def open(self, path: Path) -> None:
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record) + "\n")
        if self._path:
            with suppress(OSError), open(self._path, "a", encoding="utf-8", errors="replace") as file:
                file.writelines(self._lines)
            self._lines.clear()


def _remove_if_unused(directories: list[Path]) -> None:
    with suppress(OSError):
        for directory in directories:
            directory.rmdir()
