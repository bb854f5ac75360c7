"""`metrics.jsonl`, and its copy for TensorBoard."""

import json
import logging
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hvdlm import files

log = logging.getLogger(__name__)

Record = dict[str, Any]
FILE = "metrics.jsonl"


def read(run_dir: Path) -> list[Record]:
    """All whole records; a killed job may have left half of one."""
    records = []
    for line in (run_dir / FILE).read_bytes().splitlines() if (run_dir / FILE).exists() else []:
        with suppress(ValueError):
            record = json.loads(line)
            if isinstance(record, dict) and {"event", "step"} <= record.keys():
                records.append(record)
    return records


def restore(run_dir: Path, step: int, sub_epochs: list[Record]) -> None:
    """Make the file say what the checkpoint at `step` says: later steps will be trained, and logged, again."""
    found = read(run_dir)
    kept = [record for record in found if record["event"] != "sub_epoch" and record["step"] <= step and step]
    text = "".join(map(files.json_line, sorted(kept + sub_epochs, key=lambda record: record["step"])))
    if not (run_dir / FILE).exists() or (run_dir / FILE).read_bytes() != text.encode():
        files.write_text(run_dir / FILE, text)


class Metrics:
    def __init__(self, run_dir: Path, step: int, tensorboard: bool) -> None:
        self._path = run_dir / FILE
        self._warned = False
        self._board = _Board(run_dir / "tensorboard", step) if tensorboard and find_spec("tensorboard") else None

    def write(self, record: Record) -> None:
        try:
            with open(self._path, "a", encoding="utf-8") as file:
                file.write(files.json_line(record))
            if self._board:
                self._board.write(record)
        except OSError as error:  # the checkpoint holds the records that matter, and its failure ends the run
            if not self._warned:
                log.warning("cannot write %s: %s", self._path, error.strerror)
            self._warned = True


class _Board:
    """Writes in this thread, unlike SummaryWriter, whose own thread would hang the run on a full disk."""

    def __init__(self, folder: Path, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.hvdlm"
        self._append(file_version="brain.Event:2")
        self._append(step=step + 1, session_log=SessionLog(status=SessionLog.START))  # hides steps that are redone

    def write(self, record: Record) -> None:
        numbers = {key: value for key, value in record.items() if isinstance(value, int | float) and key != "step"}
        values = [{"tag": f"{record['event']}/{key}", "simple_value": value} for key, value in numbers.items()]
        self._append(step=record["step"], summary={"value": values})

    def _append(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with open(self._path, "ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
