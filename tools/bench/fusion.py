"""flashlight's lexicon decoder with a real lexicon: the time until it is ready, and that of decoding.

The emissions spell TEXT's first sentences in letters, with noise. Times are CPU seconds on one thread.

example: python -m tools.bench.fusion runs/small train.txt dev.txt
"""

import resource
import time
from collections import Counter
from itertools import islice, product
from pathlib import Path

import numpy as np
import torch
from flashlight.lib.text import decoder as flashlight
from numpy.typing import NDArray

import hvdlm
from hvdlm.scoring.adapters.flashlight import FlashlightLM
from hvdlm.text.reading import read_lines
from tools.bench.common import parser, report

LETTERS = "-|'ABCDEFGHIJKLMNOPQRSTUVWXYZ"
BLANK, BOUNDARY = 0, 1


def lexicon(text: str, size: int) -> list[str]:
    """The most frequent words, and compounds of them if there are too few."""
    words = [word for word, _ in Counter(word for line in read_lines(text) for word in line.split()).most_common()]
    compounds = islice(map("".join, product(words[:1000], repeat=2)), 2 * size)
    return [*list(dict.fromkeys([*words, *compounds]))[:size], "<unk>"]


def emissions(sentence: str, random: np.random.Generator) -> NDArray[np.float32]:
    """A frame for each letter, and a blank after it."""
    path = [i for letter in "|".join([*sentence.split(), ""]) for i in (LETTERS.index(letter), BLANK)]
    logits = 1.5 * random.standard_normal((len(path), len(LETTERS)))
    logits[range(len(path)), path] += 8
    return torch.tensor(logits).log_softmax(-1).float().numpy()


def measure(model: str, words: list[str], sentences: list[str]) -> dict[str, object]:
    lm, start = hvdlm.load(model, "cpu"), time.process_time()
    adapter, trie = FlashlightLM(lm, words, words=True), flashlight.Trie(len(LETTERS), BOUNDARY)
    state = adapter.start(False)
    for index, word in enumerate(words[:-1]):  # as torchaudio does
        trie.insert([*map(LETTERS.index, word), BOUNDARY], index, adapter.score(state, index)[1])
    trie.smear(flashlight.SmearingMode.MAX)
    options = flashlight.LexiconDecoderOptions(
        50, len(LETTERS), 25, 0.5, 0, -np.inf, 0, False, flashlight.CriterionType.CTC
    )
    decoder = flashlight.LexiconDecoder(options, trie, adapter, BOUNDARY, BLANK, len(words) - 1, [], False)
    ready, random = time.process_time(), np.random.default_rng(0)
    for frames in (emissions(sentence, random) for sentence in sentences):
        decoder.decode(frames.ctypes.data, *frames.shape)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    return {"ready": ready - start, "decoding": time.process_time() - ready, "peak_mb": peak}


def main() -> None:
    flags = parser(__doc__)
    for name in ("model", "lexicon_text", "text"):
        flags.add_argument(name, type=lambda path: str(Path(path).absolute()))
    flags.add_argument("--words", type=int, default=24_000)
    flags.add_argument("--sentences", type=int, default=5)
    args = flags.parse_args()
    torch.set_num_threads(1)
    sentences = list(islice(read_lines(args.text), args.sentences))
    report("flashlight's lexicon decoder", **measure(args.model, lexicon(args.lexicon_text, args.words), sentences))


if __name__ == "__main__":
    main()
