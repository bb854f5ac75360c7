"""Decoding a set of utterances with some weights, by a CTC search or from Whisper's lists. The ranks share the work."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdlm.cluster.communicator import Communicator
from hvdlm.common.console import progress_bar
from hvdlm.common.lengths import sums_of
from hvdlm.scoring.scorer import Scorer
from hvdlm.speech.decoding import emissions
from hvdlm.speech.decoding.audio import Samples, read_audio, seconds_of
from hvdlm.speech.decoding.decoder import CtcDecoder, Decoded
from hvdlm.speech.decoding.recognisers import CtcRecogniser, Whisper
from hvdlm.speech.decoding.segments import Candidate, joined
from hvdlm.speech.rescoring import Weights, spoken_units
from hvdlm.text.units import Unit

Advance = Callable[[int], None]


@dataclass(frozen=True)
class Pass:
    decoded: dict[str, Decoded]
    #: Its time over the length of the audio. The recogniser's time is not a part of it.
    real_time_factor: float | None


class Utterances(ABC):
    def __init__(self, names: Iterable[str], comm: Communicator, frame_seconds: float) -> None:
        self.names, self._comm, self._frame_seconds = list(names), comm, frame_seconds
        self._own = self.names[comm.rank :: comm.size]
        #: The length of this rank's audio, if it has heard any, and time that counts towards each pass.
        self._audio_seconds = self._scoring_seconds = 0.0

    @abstractmethod
    def _decoded(self, names: list[str], weights: Weights, size: int, advance: Advance) -> Iterable[Decoded]:
        """Of some of this rank's share."""

    def decode(self, names: Sequence[str], weights: Weights, size: int, action: str) -> Pass:
        """All ranks get all the named utterances, with up to `size` candidates each."""
        began, wanted = time.perf_counter(), set(names)
        share = [name for name in self._own if name in wanted]
        with self._comm.together(), self._progress(action, len(share)) as advance:
            own = [vars(each) for each in self._decoded(share, weights, size, advance)]
        rows = {row["name"]: row for theirs in self._comm.gather_json(own, "hypotheses") for row in theirs}
        taken = time.perf_counter() - began + self._scoring_seconds
        own_seconds = self._audio_seconds or self._frame_seconds * sum(row["frames"] for row in own)
        seconds = sum(self._comm.gather_json(own_seconds, "seconds"))
        for row in rows.values():
            row["candidates"] = [Candidate(*each) for each in row["candidates"]]
        return Pass({name: Decoded(**rows[name]) for name in names}, taken / seconds if seconds else None)

    def _progress(self, action: str, count: int) -> AbstractContextManager[Advance]:
        return progress_bar(action, count, "utterance", speaks=self._comm.rank == 0)

    def _heard(self, audio: Mapping[str, Path], rate: int) -> Iterator[tuple[str, Samples]]:
        self._audio_seconds = sum(seconds_of(audio[name]) for name in self._own)
        with self._progress("recognising", len(self._own)) as advance:
            for name in self._own:
                yield name, read_audio(audio[name], rate)
                advance(1)


class CtcUtterances(Utterances):
    def __init__(self, names: Iterable[str], comm: Communicator, decoder: CtcDecoder, frame_seconds: float) -> None:
        super().__init__(names, comm, frame_seconds)
        self._decoder = decoder
        self._emissions: Mapping[str, Any] = {}

    def recognise(self, audio: Mapping[str, Path], recogniser: CtcRecogniser, file: Path) -> None:
        """Save this rank's emissions in `file`, so that each decoding can read them."""
        heard = self._heard(audio, recogniser.rate)
        emissions.save(file, ((name, recogniser.emissions(samples)) for name, samples in heard))

    def read(self, stored: Mapping[str, Any]) -> None:
        """`stored` holds at least this rank's share."""
        self._emissions = stored
        if not self._decoder.alphabet:
            self._decoder.prepare(iter(stored.items()))

    def _decoded(self, names: list[str], weights: Weights, size: int, advance: Advance) -> Iterable[Decoded]:
        self._decoder.lm_weight, self._decoder.word_bonus = weights
        return self._decoder.lists(((name, self._emissions[name]) for name in names), size, advance)


class WhisperUtterances(Utterances):
    """The lists do not depend on the weights, so they are made and scored once."""

    def __init__(
        self, audio: Mapping[str, Path], comm: Communicator, whisper: Whisper, beam: int, language: str | None
    ):
        super().__init__(audio, comm, 1 / whisper.rate)
        #: For each chunk of each utterance, its greedy text and its list.
        self._chunks: dict[str, list[tuple[str, list[Candidate]]]] = {}
        self._samples: dict[str, int] = {}
        for name, samples in self._heard(audio, whisper.rate):
            self._chunks[name] = [whisper.hypotheses(chunk, beam, language) for chunk in whisper.chunks(samples)]
            self._samples[name] = len(samples)

    def score(self, scorer: Scorer, unit: Unit) -> None:
        began = time.perf_counter()
        lists = [candidates for chunks in self._chunks.values() for _, candidates in chunks]
        scorer = scorer.suited_to([candidates[0].text for candidates in lists])
        for candidates in lists:
            block, scores = scorer.scored([each.text for each in candidates])
            totals = sums_of(scores, block.lengths).tolist()
            candidates[:] = [
                each._replace(lm=total, words=spoken_units(each.text, unit))
                for each, total in zip(candidates, totals, strict=True)
            ]
        self._scoring_seconds = time.perf_counter() - began

    def _decoded(self, names: list[str], weights: Weights, size: int, advance: Advance) -> Iterator[Decoded]:
        for name in names:
            chunks = self._chunks[name]
            ranked = [sorted(candidates, key=lambda each: -each.total(*weights))[:size] for _, candidates in chunks]
            greedy = " ".join(text for text, _ in chunks).strip()
            yield Decoded(name, self._samples[name], greedy, joined(ranked, [" "] * len(ranked), weights, size))
