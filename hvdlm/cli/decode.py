"""Transcribe audio or CTC emissions, by a search for the best acoustic score + lm_weight * lm + word_bonus * words.

INPUT is emissions (.npz, safetensors or a folder of .npy) with --tokens, or audio (a folder or one file) with
--recogniser. For Whisper, n-best lists are made and rescored. Give the weights, or tune them. The transcripts are
printed. With --ref, error rates are printed instead, and you need --output to get the transcripts.

Under a launcher, the ranks share the work.
"""

import argparse
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from hvdlm.checkpoint import store
from hvdlm.cli import transcripts
from hvdlm.cli.common import Parser, cleaning_up_when_terminated, command, number, print_rows
from hvdlm.cli.opening import joined_job, load_shared_scorer, report_coverage, unfinished_mark
from hvdlm.cli.transcripts import Known, References
from hvdlm.common.errors import UserError
from hvdlm.common.lengths import starts_of
from hvdlm.common.outputs import Output
from hvdlm.speech.decoding import DEFAULT_BEAM, tuning
from hvdlm.speech.decoding.audio import audio_files
from hvdlm.speech.decoding.emissions import EMISSIONS, Emissions
from hvdlm.speech.nbest import NBEST, Hypothesis, NBest, nbest_lines
from hvdlm.speech.rescoring import Weights, best_of_each
from hvdlm.text.reading import read_lines

if TYPE_CHECKING:
    from hvdlm.cluster.connect import Cluster
    from hvdlm.scoring.scorer import Scorer
    from hvdlm.speech.decoding.decoder import CtcDecoder, Decoded
    from hvdlm.speech.decoding.passes import Utterances

log = logging.getLogger(__name__)

_WHISPER_BEAM = 8


def parser() -> Parser:
    example = "hvdlm-decode mixed test.npz --tokens vocab.json --ref test.ref --tune-on dev.npz dev.ref"
    result = Parser("hvdlm-decode", __doc__, example)
    result.add_any_model()
    add = result.add_argument
    add("input", metavar="INPUT", help="the emissions or the audio")
    add("--tokens", type=Path, metavar="FILE", help="the emissions' vocab.json, tokens.txt or sentencepiece model")
    add("--blank", type=int, metavar="N", help="the blank's column, from 0, if the tokens do not say")
    add("--recogniser", metavar="NAME", help="a CTC model or Whisper for transformers: a folder, or a name on the hub")
    add("--language", metavar="CODE", help="for Whisper (default: detected anew in each 30 s)")
    add(
        "--beam",
        type=number(int, 1, 1 << 20),
        help=f"hypotheses to keep (default: {DEFAULT_BEAM}; for Whisper, {_WHISPER_BEAM})",
    )
    add("--hotwords", metavar="FILE", help="names and terms to prefer, one on each line")
    add("--nbest-output", type=Path, metavar="FILE", help="write n-best lists, as hvdlm-rescore reads them")
    add("--nbest", type=number(int, 1), default=20, metavar="N", help="the longest list (default: 20)")
    add(
        "--save-emissions",
        type=Path,
        metavar="FILE.npz",
        help="keep the emissions of INPUT's audio, to decode them again",
    )
    add(
        "--frame-seconds",
        type=number(float, 1e-4),
        default=0.02,
        metavar="S",
        help="of stored emissions, for the real-time factor (default: 0.02)",
    )
    transcripts.add_arguments(result, "INPUT")
    return result


class _Input:
    """Audio files or stored emissions, with any references."""

    def __init__(self, args: argparse.Namespace, path: str, reference_path: str | None) -> None:
        self.path = path
        self.audio = audio_files(path) if args.recogniser else {}
        self.stored = {} if self.audio else Emissions(path)
        #: Where the audio's emissions are kept.
        self.saved: Output | None = None
        self.names = list(self.audio or self.stored)
        self.references = References(args, reference_path, dict.fromkeys(self.names), path) if reference_path else None

    def keep_only(self, names: list[str]) -> None:
        """So that no recogniser hears the others."""
        self.names, self.audio = names, {name: self.audio[name] for name in names if self.audio}

    def known(self, decoded: Mapping[str, "Decoded"]) -> Known:
        assert self.references
        return Known({name: (each.frames, each.greedy) for name, each in decoded.items()}, self.references)


class _Outputs:
    def __init__(self, args: argparse.Namespace, test: _Input) -> None:
        inputs = [args.ref, args.tokens, args.tokenizer, args.hotwords, *store.own_files(args.model)]
        inputs += [path for path in [args.input, *(args.tune_on or [])] if not os.path.isdir(path)]
        named = [path.resolve() for path in (args.output, args.nbest_output, args.save_emissions) if path]
        if len(set(named)) < len(named):
            raise UserError("two outputs have the same name; give each its own")
        self.best = transcripts.output_of(args, set(test.names), inputs)
        self.lists = args.nbest_output and Output(args.nbest_output, args.force, inputs, NBEST)
        self.emissions = args.save_emissions and Output(args.save_emissions, args.force, inputs, EMISSIONS)


@command
def main(argv: Sequence[str] | None) -> None:
    args = parser().parse_intermixed_args(argv)
    _check(args)
    with cleaning_up_when_terminated(), joined_job(args) as cluster, TemporaryDirectory(prefix="hvdlm-") as scratch:
        with cluster.comm.together():
            test = _Input(args, args.input, args.ref)
            dev = _Input(args, *args.tune_on) if args.tune_on else test if args.tune else None
            if dev and dev is not test:
                dev.keep_only(tuning.sample_of(dev.names))
            if args.save_emissions and (not test.audio or cluster.comm.size > 1):
                raise UserError("--save-emissions is for audio with --recogniser, in a single process; drop it")
            outputs = _Outputs(args, test) if cluster.comm.rank == 0 else None
            test.saved = outputs.emissions if outputs else None
        scorer = load_shared_scorer(args, cluster)
        with cluster.comm.together():
            opener = _Opener(args, scorer, cluster, Path(scratch))

        weights: Weights = args.lm_weight, args.word_bonus or 0.0
        tuned_on = None
        if dev and None in (args.lm_weight, args.word_bonus):
            weights, tuned_on = _tuned(args, dev, opener.opened(dev))
        has_lists = args.nbest_output or opener.has_lists
        last = opener.opened(test).decode(test.names, weights, args.nbest if has_lists else 1, "decoding")
        if outputs:
            best = {name: each.candidates[0].text for name, each in last.decoded.items()}
            report_coverage(opener.scorer, "the transcript", list(best.values()))
            nbest = tuning.as_nbest({name: each.candidates for name, each in last.decoded.items()}, weights)
            if outputs.lists:
                outputs.lists.write_text("".join(nbest_lines(nbest)))
            mark = unfinished_mark([scorer.model.finished])
            transcripts.write_choice(args, outputs.best, best, mark)
            row: dict[str, Any] = {"utterances": len(best), "lm_weight": weights[0], "word_bonus": weights[1]}
            if test.references:
                row = _error_rates(test.references, nbest, last.decoded, weights, bool(has_lists))
                row["tuned_on_same_lists"] = transcripts.was_tuned_on(test.known(last.decoded), tuned_on)
            if test.references or outputs.best:
                _print({**row, "real_time_factor": last.real_time_factor, **mark}, args.json)


def _check(args: argparse.Namespace) -> None:
    if args.tune and not args.ref:
        raise UserError("--tune needs the references; add --ref")
    if args.lm_weight is None and not (args.tune or args.tune_on):
        raise UserError(
            "the model needs a weight, and a wrong one adds errors; search for it on other utterances with --tune-on "
            "INPUT REF, or on these with --ref and --tune, or give --lm-weight, for which 0.5 is a usual value"
        )
    if (args.lm_weight or 0) < 0:
        raise UserError("a search cannot use a negative --lm-weight; give 0 or more")
    if bool(args.tokens) == bool(args.recogniser):
        raise UserError("give either --tokens with the emissions' vocabulary, or --recogniser for audio")


class _Opener:
    """Makes inputs ready to be decoded, which for audio runs the recogniser."""

    def __init__(self, args: argparse.Namespace, scorer: "Scorer", cluster: "Cluster", scratch: Path) -> None:
        from hvdlm.speech.decoding.recognisers import CtcRecogniser, Whisper, open_recogniser

        self._args, self._scorer, self._comm, self._scratch = args, scorer, cluster.comm, scratch
        self._opened: dict[_Input, Utterances] = {}
        recogniser = open_recogniser(args.recogniser, cluster.device) if args.recogniser else None
        self._ctc = recogniser if isinstance(recogniser, CtcRecogniser) else None
        self._whisper = recogniser if isinstance(recogniser, Whisper) else None
        if self._whisper and (args.hotwords or args.save_emissions or args.blank is not None):
            raise UserError("--hotwords, --save-emissions and --blank are for CTC models; drop them for Whisper")
        if args.language and not self._whisper:
            raise UserError("--language is for Whisper; drop it")
        self._decoder = None if self._whisper else self._ctc_decoder()
        #: Whether n-best lists come at no cost.
        self.has_lists = bool(self._whisper)

    @property
    def scorer(self) -> "Scorer":
        return self._decoder.scorer if self._decoder else self._scorer

    def _ctc_decoder(self) -> "CtcDecoder":
        from hvdlm.scoring.lm import LanguageModel
        from hvdlm.speech.decoding.decoder import CtcDecoder

        args, ctc = self._args, self._ctc
        return CtcDecoder(
            LanguageModel(self._scorer.name, self._scorer.model, args.keep_case),
            ctc.tokens if ctc else args.tokens,
            lm_weight=0,
            beam=args.beam or DEFAULT_BEAM,
            hotwords=read_lines(args.hotwords, args.encoding) if args.hotwords else (),
            blank=ctc.blank if ctc and args.blank is None else args.blank,
            unit=args.unit,
        )

    def opened(self, source: _Input) -> "Utterances":
        if source not in self._opened:
            with self._comm.together():
                self._opened[source] = self._with_whisper(source) if self._whisper else self._with_ctc(source)
        return self._opened[source]

    def _with_whisper(self, source: _Input) -> "Utterances":
        from hvdlm.speech.decoding.passes import WhisperUtterances

        assert self._whisper
        if not source.audio:
            raise UserError(f"Whisper needs audio, and {source.path} holds emissions; give the audio")
        args = self._args
        lists = WhisperUtterances(source.audio, self._comm, self._whisper, args.beam or _WHISPER_BEAM, args.language)
        lists.score(self._scorer, args.unit)
        return lists

    def _with_ctc(self, source: _Input) -> "Utterances":
        from hvdlm.speech.decoding.passes import CtcUtterances

        assert self._decoder
        utterances = CtcUtterances(source.names, self._comm, self._decoder, self._args.frame_seconds)
        if not (source.audio and self._ctc):
            utterances.read(source.stored)
        elif self._comm.rank < len(source.audio):
            output = source.saved or Output(self._scratch / f"{len(self._opened)}.npz")
            with output.written() as file:
                utterances.recognise(source.audio, self._ctc, file)
            utterances.read(Emissions(str(output.path)))
        return utterances


def _tuned(args: argparse.Namespace, dev: _Input, utterances: "Utterances") -> tuple[Weights, Known]:
    assert dev.references
    names = tuning.sample_of(dev.names)
    latest: dict[str, Decoded] = {}

    def lists(weights: Weights) -> tuning.Lists:
        latest.update(utterances.decode(names, weights, tuning.LIST_SIZE, "tuning").decoded)
        return {name: each.candidates for name, each in latest.items()}

    weights = tuning.tuned(lists, dev.references.errors, [args.lm_weight, args.word_bonus])
    return weights, dev.known(latest)


def _error_rates(
    references: References, nbest: NBest, decoded: Mapping[str, "Decoded"], weights: Weights, has_lists: bool
) -> dict[str, Any]:
    """Greedy decoding is the first pass, and joins each list at its end."""
    with_greedy = {name: [*found, Hypothesis(0, decoded[name].greedy)] for name, found in nbest.items()}
    errors, sizes = references.errors(with_greedy), np.array([len(found) for found in with_greedy.values()])
    chosen = starts_of(sizes)
    row = transcripts.figures(errors, chosen + sizes - 1, chosen, best_of_each(-errors.counts, sizes), weights)
    if not has_lists:
        row["wer_oracle"] = None
    return {"utterances": len(nbest), "wer_greedy": row["wer_first_pass"], **row}


def _print(row: dict[str, Any], as_json: bool) -> None:
    repeated = () if as_json else ("wer_first_pass", "weights")
    print_rows([{name: value for name, value in row.items() if name not in repeated}], as_json)
