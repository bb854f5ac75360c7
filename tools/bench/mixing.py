"""`hvdlm-mix`: an n-gram model against KenLM's `lmplz`, a mixture's time against its network's, and large corpora.

example: python -m tools.bench.mixing train.h5 dev.h5 --lmplz kenlm/build/bin/lmplz --mixture mixed --lines 4000000
"""

import json
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import hvdlm
from hvdlm.common.lengths import positions_of
from hvdlm.common.outputs import Output
from hvdlm.data.corpus import Corpus
from hvdlm.data.writer import write_corpus
from hvdlm.scoring.lm import LanguageModel
from hvdlm.text.tokenizer import Encoded
from tools.bench.common import measured, parser, peak_bytes, ratio, report, run_together, scratch, script
from tools.bench.scoring import made_up_search, timed

_OPENING = """
import sys, time, torch, hvdlm
start = time.perf_counter()
hvdlm.load(sys.argv[1]).score(["the first sentence"])
print(time.perf_counter() - start)
"""
_LINES_IN_A_BLOCK = 100_000
#: The mean length of the stretches that made-up lines are spliced from, in tokens.
_STRETCH = 3


def texts_of(corpus: Corpus) -> list[str]:
    return [corpus.tokenizer.decode(ids) for block in corpus.blocks() for ids in block.sentences()]


def write_pieces(corpus: Corpus, path: Path) -> None:
    pieces = np.array(corpus.tokenizer.pieces, object)
    with open(path, "w") as file:
        file.writelines(" ".join(pieces[ids[:-1]]) + "\n" for block in corpus.blocks() for ids in block.sentences())


def word_ppl(*words: object) -> float:
    """Also where `lmplz` lacks a piece, which it then scores as we do an unseen one."""
    (output,) = run_together([script("hvdlm-ppl"), *words, "--json"])[1]
    row = json.loads(output.splitlines()[-1])
    return math.exp(row["nll"] / (row["words"] + row["sentences"]))


def against_lmplz(train: Corpus, dev: Corpus, lmplz: str, order: int, rounds: int, folder: Path) -> None:
    """`lmplz` gets the pieces as text. It writes an ARPA file, so our export is timed too."""
    pieces, text, ours, theirs = (folder / name for name in ("pieces.txt", "dev.txt", "ngram", "lmplz.arpa"))
    write_pieces(train, pieces)
    text.write_text("".join(f"{line}\n" for line in texts_of(dev)))
    options = ["--discount_fallback", "--memory", "2G", "--temp_prefix", folder]
    commands = {
        "mix": [script("hvdlm-mix"), train.path, "--order", order, "--output", ours, "--force"],
        "export": [script("hvdlm-export"), ours, folder / "ours.arpa", "--force"],
        "lmplz": [lmplz, "--order", order, "--text", pieces, "--arpa", theirs, *options],
    }
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            seconds[name].append(run_together(command, threads=None)[0])
    report(
        f"order {order}",
        seconds={name: min(values) for name, values in seconds.items()},
        mix_against_lmplz=ratio(seconds["mix"], seconds["lmplz"]),
        export_against_lmplz=ratio(seconds["export"], seconds["lmplz"]),
        word_ppl=word_ppl(ours, text),
        exported=word_ppl(folder / "ours.arpa", text, "--tokenizer", train.path),
        lmplz=word_ppl(theirs, text, "--tokenizer", train.path),
    )


def real_steps(lm: LanguageModel, text: NDArray[np.int32], states: int, steps: int, repeats: int = 1) -> None:
    """Beams of real words, since those have contexts with many followers."""
    search = made_up_search(lm, states, steps)
    for tokens in np.resize(text, (repeats, states, steps)):
        tokens[:, 0] = lm.bos_id
        beam = [lm.start()] * states
        for (parents, _), column in zip(search, tokens.T, strict=True):
            log_probs, beam = lm.step([beam[parent] for parent in parents.tolist()], column.tolist())
            log_probs.amax(1).cpu()


def against_its_network(path: Path, dev: Corpus, rounds: int) -> None:
    models, texts = [hvdlm.load(path), hvdlm.load(path / "network-1")], texts_of(dev)
    words = dev.tokens[dev.tokens != dev.tokenizer.ids.eos].astype(np.int32)
    actions = {
        "lm.score": lambda lm: lm.score(texts),
        "lm.perplexity, in documents": lambda lm: lm.perplexity(dev.path),
        "lm.step of 10 states": lambda lm: real_steps(lm, words, 10, 30, repeats=10),
        "lm.step of 1,000 states": lambda lm: real_steps(lm, words, 1000, 20),
    }
    real_steps(models[0], words, 10, 2)
    for name, action in actions.items():
        mixed, alone = zip(*([timed(action, lm)[0] for lm in models] for _ in range(rounds)), strict=True)
        report(name, seconds=min(mixed), against_the_network=ratio(mixed, alone))


def spliced(corpus: Corpus, lines: int) -> Iterator[Encoded]:
    """Lines of short stretches of the corpus, so that new n-grams keep coming as they do in real text."""
    random, eos = np.random.default_rng(0), corpus.tokenizer.ids.eos
    source = corpus.tokens[corpus.tokens != eos].astype(np.int32)
    for done in range(0, lines, _LINES_IN_A_BLOCK):
        lengths = random.integers(2, 42, min(_LINES_IN_A_BLOCK, lines - done))
        sizes = random.geometric(1 / _STRETCH, lengths.sum() // 2)
        places = random.integers(len(source), size=len(sizes)).repeat(sizes) + positions_of(sizes)
        tokens = source.take(np.resize(places, lengths.sum()), mode="wrap")
        tokens[lengths.cumsum() - 1] = eos
        yield Encoded(tokens, lengths, len(tokens), len(tokens), starts=[0])


def at_scale(source: Corpus, lines: int, folder: Path) -> None:
    corpus, model = folder / "large.h5", folder / f"large-{lines}"
    tokens = write_corpus(Output(corpus), spliced(source, lines), source.tokenizer, "made-up text").tokens
    began = time.perf_counter()
    (output,) = run_together([*measured("mix"), corpus, "--output", model], threads=None)[1]
    seconds = time.perf_counter() - began
    corpus.unlink()
    header = json.loads((model / "mixture.json").read_text())["parts"][0]["header"]
    report(
        f"{lines:,} lines",
        tokens=tokens,
        seconds=seconds,
        peak_gb=peak_bytes(output)[0] / 1e9,
        bytes_per_token=sum(file.stat().st_size for file in model.rglob("*")) / tokens,
        ngrams=header["ngrams"],
        cutoff=header["cutoff"],
        seconds_to_first_score=float(run_together([sys.executable, "-c", _OPENING, model])[1][0]),
    )


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("train", type=Corpus)
    flags.add_argument("dev", type=Corpus)
    flags.add_argument("--lmplz", help="KenLM's program")
    flags.add_argument("--orders", type=int, nargs="*", default=[5])
    flags.add_argument("--mixture", type=Path)
    flags.add_argument("--lines", type=int, nargs="*", default=[], help="count made-up corpora of so many lines")
    flags.add_argument("--rounds", type=int, default=3)
    args = flags.parse_args()
    with scratch() as folder:
        for order in args.orders if args.lmplz else []:
            against_lmplz(args.train, args.dev, args.lmplz, order, args.rounds, folder)
        if args.mixture:
            against_its_network(args.mixture, args.dev, args.rounds)
        for lines in args.lines:
            at_scale(args.train, lines, folder)


if __name__ == "__main__":
    main()
