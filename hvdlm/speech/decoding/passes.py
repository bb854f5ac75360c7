"""Decoding a set of utterances with some weights, by a CTC search or from Whisper's lists. The ranks share the work."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from hvdlm.cluster.communicator import Communicator
from hvdlm.common.console import progress_bar
from hvdlm.common.lengths import sums_of
from hvdlm.scoring.scorer import Scorer
from hvdlm.speech.decoding import emissions
from hvdlm.speech.decoding.audio import Samples, read_audio, seconds_of
from hvdlm.speech.decoding.decoder import SAMPLE_UTTERANCES, CtcDecoder, Decoded
from hvdlm.speech.decoding.recognisers import Recogniser
from hvdlm.speech.decoding.segments import Candidate, joined
from hvdlm.speech.rescoring import Weights, spoken_units
from hvdlm.text.units import Unit

Advance = Callable[[int], None]


class Utterances(ABC):
    #: The length of the audio, and what the latest decoding took.
    seconds: float
    decoding_seconds: float

    def __init__(self, names: Iterable[str], comm: Communicator) -> None:
        self.names, self._comm = list(names), comm
        self._own = self.names[comm.rank :: comm.size]
        self._audio_seconds = self._frame_seconds = 0.0

    @abstractmethod
    def _decoded(self, weights: Weights, size: int, advance: Advance) -> Iterable[Decoded]:
        """This rank's share."""

    def decoded(self, weights: Weights, size: int, action: str) -> dict[str, Decoded]:
        """All ranks get all utterances, with up to `size` candidates each."""
        began = time.perf_counter()
        with self._comm.together(), self._progress(action) as advance:
            own = [vars(each) for each in self._decoded(weights, size, advance)]
        rows = {row["name"]: row for theirs in self._comm.gather_json(own, "hypotheses") for row in theirs}
        self.decoding_seconds = time.perf_counter() - began
        stored_seconds = sum(row["frames"] for row in own) * self._frame_seconds
        self.seconds = sum(self._comm.gather_json(self._audio_seconds or stored_seconds, "seconds"))
        for row in rows.values():
            row["candidates"] = [Candidate(*each) for each in row["candidates"]]
        return {name: Decoded(**rows[name]) for name in self.names}

    @property
    def real_time_factor(self) -> float | None:
        """Of the latest decoding, without the recogniser."""
        return self.decoding_seconds / self.seconds if self.seconds else None

    def _progress(self, action: str) -> AbstractContextManager[Advance]:
        return progress_bar(action, len(self._own), "utterance", speaks=self._comm.rank == 0)

    def _heard(self, audio: Mapping[str, Path], rate: int) -> Iterator[tuple[str, Samples]]:
        self._audio_seconds = sum(seconds_of(audio[name]) for name in self._own)
        with self._progress("recognising") as advance:
            for name in self._own:
                yield name, read_audio(audio[name], rate)
                advance(1)


class CtcUtterances(Utterances):
    def __init__(self, names: Iterable[str], comm: Communicator, decoder: CtcDecoder, frame_seconds: float) -> None:
        super().__init__(names, comm)
        self._decoder, self._frame_seconds = decoder, frame_seconds
        self._emissions: Mapping[str, Any] = {}

    def read(self, stored: Mapping[str, Any]) -> None:
        """All ranks look at the same sample, so they find the same blank and the same case."""
        self._emissions = stored
        if not self._decoder.alphabet:
            self._decoder.prepare([(name, stored[name]) for name in list(stored)[:SAMPLE_UTTERANCES]])

    def recognise(self, audio: Mapping[str, Path], recogniser: Recogniser, file: Path) -> None:
        """Save this rank's emissions in `file`, so that each decoding reads them again."""
        heard = self._heard(audio, recogniser.rate)
        emissions.save(file, ((name, recogniser.emissions(samples)) for name, samples in heard))
        if self._own:
            self.read(emissions.Emissions(str(file)))

    def _decoded(self, weights: Weights, size: int, advance: Advance) -> Iterable[Decoded]:
        self._decoder.lm_weight, self._decoder.word_bonus = weights
        return self._decoder.lists(((name, self._emissions[name]) for name in self._own), size, advance)


class WhisperUtterances(Utterances):
    """The lists do not depend on the weights, so they are made and scored once."""

    def __init__(self, audio: Mapping[str, Path], comm: Communicator) -> None:
        super().__init__(audio, comm)
        self._audio = audio
        #: For each chunk of each utterance, its greedy text and its list.
        self._chunks: dict[str, list[tuple[str, list[Candidate]]]] = {}
        self._scoring_seconds = 0.0

    def recognise(self, recogniser: Recogniser, beam: int, language: str | None) -> None:
        for name, samples in self._heard(self._audio, recogniser.rate):
            self._chunks[name] = [recogniser.hypotheses(chunk, beam, language) for chunk in recogniser.chunks(samples)]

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

    def decoded(self, weights: Weights, size: int, action: str) -> dict[str, Decoded]:
        found = super().decoded(weights, size, action)
        self.decoding_seconds += self._scoring_seconds
        return found

    def _decoded(self, weights: Weights, size: int, advance: Advance) -> Iterator[Decoded]:
        for name, chunks in self._chunks.items():
            ranked = [sorted(candidates, key=lambda each: -each.total(*weights))[:size] for _, candidates in chunks]
            greedy = " ".join(text for text, _ in chunks).strip()
            yield Decoded(name, 0, greedy, joined(ranked, [" "] * len(ranked), weights, size))
