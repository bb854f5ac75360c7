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
from hvdlm.speech.nbest import NBEST, Hypothesis, nbest_lines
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
    add("--language", metavar="CODE", help="for Whisper (default: detected in each file)")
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
        test.saved = args.save_emissions and Output(args.save_emissions, args.force, inputs, EMISSIONS)


@command
def main(argv: Sequence[str] | None) -> None:
    args = parser().parse_intermixed_args(argv)
    _check(args)
    with cleaning_up_when_terminated(), joined_job(args) as cluster, TemporaryDirectory(prefix="hvdlm-") as scratch:
        with cluster.comm.together():
            test = _Input(args, args.input, args.ref)
            dev = _Input(args, *args.tune_on) if args.tune_on else test if args.tune else None
            if args.save_emissions and (not test.audio or cluster.comm.size > 1):
                raise UserError("--save-emissions is for audio with --recogniser, in a single process; drop it")
            outputs = _Outputs(args, test) if cluster.comm.rank == 0 else None
        scorer = load_shared_scorer(args, cluster)
        with cluster.comm.together():
            opener = _Opener(args, scorer, cluster, Path(scratch))

        weights: Weights = args.lm_weight, args.word_bonus or 0.0
        tuned_on = None
        if dev:
            weights, tuned_on = _tuned(args, dev, opener.opened(dev))
        utterances = opener.opened(test)
        decoded = utterances.decoded(weights, args.nbest if args.nbest_output or args.ref else 1, "decoding")
        if outputs:
            report_coverage(opener.scorer, "the transcript", [each.candidates[0].text for each in decoded.values()])
            further = {"real_time_factor": utterances.real_time_factor, **unfinished_mark([scorer.model.finished])}
            _report(args, outputs, test, tuned_on, decoded, weights, further)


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
        from hvdlm.speech.decoding.recognisers import Recogniser

        self._args, self._scorer, self._comm, self._scratch = args, scorer, cluster.comm, scratch
        self._opened: dict[_Input, Utterances] = {}
        self._recogniser: Recogniser | None = Recogniser(args.recogniser, cluster.device) if args.recogniser else None
        self._decoder = None if self._recogniser and self._recogniser.is_whisper else self._ctc_decoder()
        unused = [args.language] if self._decoder else [args.hotwords, args.save_emissions, args.blank]
        if any(value is not None for value in unused):
            flags = (
                "--language is for Whisper" if self._decoder else "--hotwords, --save-emissions and --blank are for CTC"
            )
            raise UserError(f"{flags}; drop that, or give such a --recogniser")

    @property
    def scorer(self) -> "Scorer":
        return self._decoder.scorer if self._decoder else self._scorer

    def _ctc_decoder(self) -> "CtcDecoder":
        from hvdlm.scoring.lm import LanguageModel
        from hvdlm.speech.decoding.decoder import CtcDecoder

        args, recogniser = self._args, self._recogniser
        lm = LanguageModel(self._scorer.name, self._scorer.model)
        lm.scorer = self._scorer
        return CtcDecoder(
            lm,
            recogniser.tokens if recogniser else args.tokens,
            lm_weight=0,
            beam=args.beam or DEFAULT_BEAM,
            hotwords=read_lines(args.hotwords, args.encoding) if args.hotwords else (),
            blank=recogniser.blank if recogniser and args.blank is None else args.blank,
            unit=args.unit,
        )

    def opened(self, source: _Input) -> "Utterances":
        if source not in self._opened:
            with self._comm.together():
                self._opened[source] = self._open(source)
        return self._opened[source]

    def _open(self, source: _Input) -> "Utterances":
        from hvdlm.speech.decoding.passes import CtcUtterances, WhisperUtterances

        args, recogniser = self._args, self._recogniser
        if not self._decoder:
            assert recogniser
            if not source.audio:
                raise UserError(f"Whisper needs audio, and {source.path} holds emissions; give the audio")
            lists = WhisperUtterances(source.audio, self._comm)
            lists.recognise(recogniser, args.beam or _WHISPER_BEAM, args.language)
            lists.score(self._scorer, args.unit)
            return lists
        utterances = CtcUtterances(source.names, self._comm, self._decoder, args.frame_seconds)
        if not (source.audio and recogniser):
            utterances.read(source.stored)
        elif source.saved:
            with source.saved.written() as file:
                utterances.recognise(source.audio, recogniser, file)
        else:
            utterances.recognise(source.audio, recogniser, self._scratch / f"{len(self._opened)}.npz")
        return utterances


def _tuned(args: argparse.Namespace, dev: _Input, utterances: "Utterances") -> tuple[Weights, Known | None]:
    assert dev.references
    latest: dict[str, Decoded] = {}

    def lists(weights: Weights) -> tuning.Lists:
        latest.update(utterances.decoded(weights, tuning.LIST_SIZE, "tuning"))
        return {name: each.candidates for name, each in latest.items()}

    weights = tuning.tuned(lists, dev.references.errors, [args.lm_weight, args.word_bonus])
    return weights, dev.known(latest) if latest else None


def _report(
    args: argparse.Namespace,
    outputs: _Outputs,
    test: _Input,
    dev: Known | None,
    decoded: Mapping[str, "Decoded"],
    weights: Weights,
    further: dict[str, Any],
) -> None:
    nbest = tuning.as_nbest({name: each.candidates for name, each in decoded.items()}, weights)
    if outputs.lists:
        outputs.lists.write_text("".join(nbest_lines(nbest)))
    mark = {name: value for name, value in further.items() if name == "finished"}
    transcripts.write_choice(args, outputs.best, {name: found[0].text for name, found in nbest.items()}, mark)
    if not test.references:
        if outputs.best:
            print_rows(
                [{"utterances": len(nbest), "lm_weight": weights[0], "word_bonus": weights[1], **further}], args.json
            )
        return
    with_greedy = {name: [*found, Hypothesis(0, decoded[name].greedy)] for name, found in nbest.items()}
    errors, sizes = test.references.errors(with_greedy), np.array([len(found) for found in with_greedy.values()])
    chosen = starts_of(sizes)
    row = transcripts.figures(errors, chosen + sizes - 1, chosen, best_of_each(-errors.counts, sizes), weights)
    same = transcripts.was_tuned_on(test.known(decoded), dev)
    shown = {"utterances": len(nbest), "wer_greedy": row["wer_first_pass"], **row}
    if not args.json:
        del shown["wer_first_pass"], shown["weights"]
    print_rows([{**shown, "tuned_on_same_lists": same, **further}], args.json)
