"""Audio files, as one channel at the rate that a recogniser wants."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hvdlm.common import files
from hvdlm.common.errors import UserError, require
from hvdlm.speech.decoding.emissions import files_by_id, require_ids

Samples = NDArray[np.float32]

#: libsndfile reads the first line of these. The others are listed so that they are refused, and not passed over.
_SUFFIXES = {
    *(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph", ".w64"),
    *(".m4a", ".aac", ".mp4", ".webm", ".wma", ".amr"),
}
_BLOCK = 1 << 20


def audio_files(path: str) -> dict[str, Path]:
    """Empty if the path holds no audio."""
    place = Path(path)
    if place.is_file():
        found = {place.stem: place} if place.suffix.lower() in _SUFFIXES else {}
    else:
        found = files_by_id(place, _SUFFIXES)
    require_ids(found, path)
    return found


def seconds_of(path: Path) -> float:
    """It also finds a file that cannot be read, before any work is done."""
    soundfile = require("soundfile", "hf")
    files.refuse_lfs_pointer(path)
    try:
        return float(soundfile.info(path).duration)
    except soundfile.SoundFileError as error:
        raise _unreadable(path, error) from error


def read_audio(path: Path, rate: int) -> Samples:
    soundfile, soxr = require("soundfile", "hf"), require("soxr", "hf")
    try:
        with soundfile.SoundFile(path) as file:
            resampler = soxr.ResampleStream(file.samplerate, rate, 1)
            blocks = (block.mean(1) for block in file.blocks(_BLOCK, dtype="float32", always_2d=True))
            parts = list(blocks if file.samplerate == rate else map(resampler.resample_chunk, blocks))
    except soundfile.SoundFileError as error:
        raise _unreadable(path, error) from error
    return np.concatenate([*parts, resampler.resample_chunk(np.zeros(0, np.float32), last=True)])


def _unreadable(path: Path, error: Exception) -> UserError:
    cause = str(error).rpartition(": ")[2].rstrip(".")
    return UserError(f"cannot read the audio in {path} ({cause}); convert it, as with `ffmpeg -i FILE OUT.flac`")
