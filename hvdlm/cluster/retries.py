"""Telling whoever restarts a job that its error would only repeat."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from hvdlm import files
from hvdlm.errors import Error, RunError, UserError


def is_final(error: Error) -> bool:
    """A mistake, or what all ranks met together: a diverged model or a full disk."""
    return isinstance(error, UserError) or error.shared


def torchruns_file(env: Mapping[str, str]) -> Path | None:
    """A place that lasts through all attempts of this host's torchrun, whose own is RUN/attempt_N/RANK/error.json."""
    own = Path(env.get("TORCHELASTIC_ERROR_FILE", ""))
    if own.parent.parent.name.startswith("attempt_"):
        return own.parents[2] / "hvdlm-error"
    return None


@contextmanager
def noting_final_errors(*paths: Path | None) -> Iterator[None]:
    try:
        yield
    except Error as error:
        for path in filter(None, paths) if is_final(error) else ():
            with suppress(OSError):
                files.write_text(path, f"{error}\n")
        raise


def refuse_to_repeat(path: Path | None, env: Mapping[str, str]) -> None:
    """torchrun starts its ranks again whatever they failed of, so then they leave at once."""
    if path and env.get("TORCHELASTIC_RESTART_COUNT", "0") != "0" and path.exists():
        error = RunError(f"not tried again: {path.read_text(encoding='utf-8').strip()}")
        error.shared = True
        raise error
