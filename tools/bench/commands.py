"""Each command's whole time on a small and a large input, beside the best that we know of for the same job.

TEXT is a large text, of which the other inputs are cut.

example: python -m tools.bench.commands runs/small novels.txt dev-other.nbest.tsv.gz --large SmolLM2-135M
"""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from hvdlm.data.corpus import Corpus
from hvdlm.speech.nbest import read_nbest
from hvdlm.text.reading import read_lines
from tools.bench.common import cpu_name, parser, report, run_together, scratch, script

Command = Sequence[object]
TRANSFORMERS = [sys.executable, "-m", "tools.bench.hf_peer"]

#: It trains on a sample of the size that the dump takes, and stores the ids.
_SENTENCEPIECE = """
import itertools, os, sys, numpy, sentencepiece
text, prefix, size = sys.argv[1:]
options = {"model_type": "bpe", "input_sentence_size": 100_000, "num_threads": os.cpu_count(), "minloglevel": 2}
sentencepiece.SentencePieceTrainer.train(input=text, model_prefix=prefix, vocab_size=int(size), **options)
ids = sentencepiece.SentencePieceProcessor(prefix + ".model").encode(open(text).read().splitlines())
numpy.fromiter(itertools.chain.from_iterable(ids), numpy.uint16).tofile(prefix + ".ids")
"""
_KENLM = """
import sys
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary
lines = [line.split() for line in open(sys.argv[2])]
ids = {word: i for i, word in enumerate({word for line in lines for word in line})}
model, total = KenLM(sys.argv[1], Dictionary(list(ids))), 0
for line in lines:
    state = model.start(False)
    for word in line:
        state, score = model.score(state, ids[word])
        total += score
    total += model.finish(state)[1]
print(total)
"""


def write_arpa(path: Path, lines: list[str]) -> int:
    """A trigram model with the n-grams of these lines. Its probabilities are made up. Returns their number."""
    orders: list[Counter[tuple[str, ...]]] = [Counter({("<unk>",): 1}), Counter(), Counter()]
    for line in lines:
        words = ["<s>", *line.split(), "</s>"]
        for order, counts in enumerate(orders, 1):
            counts.update(zip(*(words[skip:] for skip in range(order)), strict=False))
    with open(path, "w") as file:
        print("\\data\\", *(f"ngram {n}={len(counts)}" for n, counts in enumerate(orders, 1)), sep="\n", file=file)
        for order, counts in enumerate(orders, 1):
            print(f"\n\\{order}-grams:", file=file)
            back_off = "\t-0.301030" if order < len(orders) else ""
            file.writelines(f"{-3 / count**0.1:.6f}\t{' '.join(ngram)}{back_off}\n" for ngram, count in counts.items())
        print("\n\\end\\", file=file)
    return sum(map(len, orders))


@dataclass(frozen=True)
class Inputs:
    model: str
    lines: list[str]
    nbest: str
    large: Path | None
    folder: Path

    def text(self, lines: list[str]) -> Path:
        path = self.folder / f"{len(lines)}.txt"
        path.write_text("\n".join(lines) + "\n")
        return path

    @property
    def exported(self) -> Path:
        path = self.folder / "exported"
        if not path.exists():
            run_together([script("hvdlm-export"), self.model, path])
        return path

    def start(self) -> Iterator[tuple[str, Command, Command]]:
        for entry in metadata.distribution("hvdlm").entry_points:
            yield f"{entry.name} --help", [script(entry.name), "--help"], [sys.executable, "-c", "import torch"]

    def dump(self) -> Iterator[tuple[str, Command, Command]]:
        for lines in (self.lines[:20_000], self.lines):
            text, corpus = self.text(lines), self.folder / "corpus.h5"
            ours = [script("hvdlm-dump"), text, corpus, "--force"]
            run_together(ours, threads=None)
            size = Corpus(corpus).tokenizer.ids.size
            yield f"{len(lines):,} lines", ours, [sys.executable, "-c", _SENTENCEPIECE, text, self.folder / "sp", size]

    def ppl(self) -> Iterator[tuple[str, Command, Command]]:
        for count in (100, 20_000):
            text = self.text(self.lines[-count:])
            theirs = [*TRANSFORMERS, "score", self.exported, text]
            yield f"{count:,} lines", [script("hvdlm-ppl"), self.model, text], theirs

    def score(self) -> Iterator[tuple[str, Command, Command]]:
        for count in (1, 20_000):
            text = self.text(self.lines[-count:])
            piped = ["sh", "-c", 'cat "$1" | "$2" "$3"', "sh", text, script("hvdlm-score"), self.model]
            yield f"{count:,} lines on a pipe", piped, [*TRANSFORMERS, "score", self.exported, text]

    def rescore(self) -> Iterator[tuple[str, Command, Command]]:
        lists = list(read_nbest(self.nbest, "utf-8").items())
        for part in (lists[:10], lists):
            rows = [(name, rank, found) for name, hypotheses in part for rank, found in enumerate(hypotheses, 1)]
            path = self.folder / "lists.tsv"
            path.write_text("".join(f"{name}\t{rank}\t{found.score}\t{found.text}\n" for name, rank, found in rows))
            theirs = [*TRANSFORMERS, "score", self.exported, self.text([found.text for *_, found in rows])]
            yield f"{len(part):,} lists", [script("hvdlm-rescore"), self.model, path, "--lm-weight", 0.5], theirs

    def sample(self) -> Iterator[tuple[str, Command, Command]]:
        for count in (1, 200):
            ours = [script("hvdlm-sample"), self.model, "--count", count, "--seed", 0]
            yield f"{count:,} sentences", ours, [*TRANSFORMERS, "sample", self.exported, count]

    def arpa(self) -> Iterator[tuple[str, Command, Command]]:
        for count in (2000, 200_000):
            path, text = self.folder / "model.arpa", self.text(self.lines[-2000:])
            ngrams = write_arpa(path, self.lines[:count])
            yield f"{ngrams:,} n-grams", [script("hvdlm-ppl"), path, text], [sys.executable, "-c", _KENLM, path, text]

    def convert(self) -> Iterator[tuple[str, Command, Command]]:
        for name, source in [("small", self.exported), *([("large", self.large)] if self.large else [])]:
            ours, theirs = self.folder / name, [*TRANSFORMERS, "copy", source, self.folder / "copy"]
            yield f"import, {name}", [script("hvdlm-import"), source, ours], theirs
            yield f"export, {name}", [script("hvdlm-export"), ours, ours.with_suffix(".hf")], theirs


def main() -> None:
    flags = parser(__doc__)
    for name in ("model", "text", "nbest"):
        flags.add_argument(name)
    flags.add_argument("--large", type=Path, help="a folder of transformers, to import and export")
    flags.add_argument("--only", default="", help="a regular expression on the jobs' names")
    args = flags.parse_args()
    report("cpu", model=cpu_name())
    lines = [line.strip() for line in read_lines(args.text) if line.strip()]
    with scratch() as folder:
        inputs = Inputs(args.model, lines, args.nbest, args.large, folder)
        for job in ("start", "dump", "ppl", "score", "rescore", "sample", "arpa", "convert"):
            for name, *commands in getattr(inputs, job)() if re.search(args.only, job) else []:
                ours, theirs = (run_together(command, threads=None)[0] for command in commands)
                report(f"{job}: {name}", seconds=ours, peer_seconds=theirs, share=ours / theirs)


if __name__ == "__main__":
    main()
