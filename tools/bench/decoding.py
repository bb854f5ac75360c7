"""`hvdlm-decode` beside flashlight's lexicon decoder with a KenLM 4-gram of the same text, each on one core.

Both are tuned on the dev half, the peer by a grid. The emissions' units must be letters, with `|` between words.

example: python -m tools.bench.decoding train.txt vocab.json dev.npz dev.ref test.npz test.ref mixed --lmplz lmplz
"""

import json
import time
from itertools import product
from pathlib import Path

import numpy as np
from flashlight.lib.text.decoder import CriterionType, LexiconDecoder, LexiconDecoderOptions, SmearingMode, Trie
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary
from rapidfuzz.distance import Levenshtein

from hvdlm.text.reading import read_lines
from tools.bench.common import parser, pinned, report, run_together, scratch, script

_FRAME_SECONDS = 0.02
#: The peer's weights are for logarithms to base 10.
_GRID = list(product([0.7, 1.0, 1.4, 1.8, 2.3, 2.8], [-2, 0, 2]))
_BEAM, _MARGIN = 100, 30


class Half:
    def __init__(self, emissions: str, references: str) -> None:
        stored, rows = np.load(emissions), [line.split() for line in read_lines(references)]
        self.emissions = [np.ascontiguousarray(stored[name], np.float32) for name, *_ in rows]
        self.references = [words for _, *words in rows]
        self.seconds = _FRAME_SECONDS * sum(map(len, self.emissions))

    def wer(self, found: list[list[str]]) -> float:
        return 100 * sum(map(Levenshtein.distance, self.references, found)) / sum(map(len, self.references))


class Peer:
    def __init__(self, arpa: Path, words: set[str], columns: dict[str, int]) -> None:
        self._columns = columns
        self._words = [*sorted(word for word in words if columns.keys() >= set(word)), "<unk>"]
        self._lm = KenLM(str(arpa), Dictionary(self._words))
        self._trie = Trie(len(columns), columns["|"])
        start = self._lm.start(False)
        for index, word in enumerate(self._words[:-1]):
            self._trie.insert([columns[letter] for letter in word + "|"], index, self._lm.score(start, index)[1])
        self._trie.smear(SmearingMode.MAX)

    def wer(self, half: Half, weight: float, bonus: float) -> float:
        columns, unknown = self._columns, len(self._words) - 1
        options = LexiconDecoderOptions(
            _BEAM, len(columns), _MARGIN, weight, bonus, -np.inf, 0, False, CriterionType.CTC
        )
        decoder = LexiconDecoder(options, self._trie, self._lm, columns["|"], columns["<pad>"], unknown, [], False)
        best = (decoder.decode(table.ctypes.data, *table.shape)[0] for table in half.emissions)
        return half.wer([[self._words[index] for index in each.words if index >= 0] for each in best])


def measure_peer(text: str, lmplz: str, tokens: Path, dev: Half, test: Half) -> None:
    lines = [line for line in read_lines(text) if line.strip()]
    with scratch() as folder:
        (folder / "text").write_text("".join(lines))
        files = ["--text", folder / "text", "--arpa", folder / "arpa", "--temp_prefix", folder]
        run_together([lmplz, "--order", 4, "--memory", "2G", *files])
        peer = Peer(folder / "arpa", {word for line in lines for word in line.split()}, json.loads(tokens.read_text()))
    began = time.perf_counter()
    weights = min(_GRID, key=lambda point: peer.wer(dev, *point))
    tuned = time.perf_counter()
    wer = peer.wer(test, *weights)
    ended = time.perf_counter()
    report(
        "flashlight and KenLM",
        wer=wer,
        real_time_factor=(ended - tuned) / test.seconds,
        seconds=ended - began,
        weights=weights,
    )


def main() -> None:
    flags = parser(__doc__)
    for name in ("text", "tokens", "dev", "dev_ref", "test", "test_ref"):
        flags.add_argument(name)
    flags.add_argument("models", nargs="*")
    flags.add_argument("--lmplz", help="KenLM's program, without which the peer is left out")
    flags.add_argument("--beam", type=int)
    args = flags.parse_args()
    for model in args.models:
        words = [model, args.test, "--tokens", args.tokens, "--ref", args.test_ref, "--tune-on", args.dev, args.dev_ref]
        words += ["--beam", args.beam] if args.beam else []
        seconds, (output,) = run_together([*pinned(0), script("hvdlm-decode"), *words, "--json"])
        row = json.loads(output.splitlines()[-1])
        keys = "wer", "wer_greedy", "wer_low", "wer_high", "real_time_factor", "lm_weight", "word_bonus"
        report(model, **{key: row[key] for key in keys}, seconds=seconds, decodings=1 + output.count("Tuning: "))
    if args.lmplz:
        measure_peer(
            args.text, args.lmplz, Path(args.tokens), Half(args.dev, args.dev_ref), Half(args.test, args.test_ref)
        )


if __name__ == "__main__":
    main()
