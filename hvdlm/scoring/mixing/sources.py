"""Bringing a mixture's texts and corpora to one tokenizer, one letter case and one punctuation."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import count, islice
from pathlib import Path

from hvdlm.cluster.cores import usable_cores
from hvdlm.common.outputs import Output
from hvdlm.data.corpus import Corpus, is_hdf5
from hvdlm.data.dumping import Recipe, dump, new_tokenizer
from hvdlm.data.hdf5 import open_corpus
from hvdlm.scoring.scorer import SAMPLE_LINES, Scorer
from hvdlm.text.documents import DocumentRule
from hvdlm.text.form import Form
from hvdlm.text.formats import TextFormat, read_with_ids
from hvdlm.text.layout import HEAD, markup
from hvdlm.text.reading import read_lines
from hvdlm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Sources:
    """Text is dumped into a scratch folder. A corpus that suits the tokenizer is used as it is."""

    def __init__(self, paths: Sequence[str], form: TextFormat, rule: DocumentRule, scratch: Path) -> None:
        self._forms = _forms_of([path for path in paths if not is_hdf5(path)], form)
        self._rule = rule
        self._outputs = (scratch / f"{number}.h5" for number in count())
        self._dumped: dict[str, Corpus] = {}

    def sample(self, path: str) -> list[str]:
        """Empty for a pipe, which can be read only once."""
        if is_hdf5(path):
            return Corpus(path).sample
        entries = read_with_ids(path, self._forms[path], warn=log.debug) if os.path.isfile(path) else ()
        return [text for _, text in islice(entries, SAMPLE_LINES)]

    def tokenizer_of(self, paths: Sequence[str], given: Tokenizer | None, owner: str, dev: str | None) -> Tokenizer:
        """For counts alone: `owner`'s, if that is given, or a new one. It takes the form of the text as counted."""
        tokenizer = given or self._for_several(paths, dev)
        for path in paths:
            corpus = self._dumped[path] = self.corpus(path, tokenizer or Recipe(), owner)
            tokenizer = tokenizer or corpus.tokenizer.in_form(corpus.form)
        assert tokenizer
        return tokenizer.in_form(reduce(Form.joined, (self._dumped[path].form for path in paths)))

    def _for_several(self, paths: Sequence[str], dev: str | None) -> Tokenizer | None:
        """Trained on all of them, in the form of the dev set or else of the first. A pipe cannot be read twice."""
        files = list(filter(os.path.isfile, paths))
        if len(paths) == 1 or not files:
            return None
        form = Form.of_text((self.sample(dev) if dev else []) or self.sample(files[0]))
        return new_tokenizer({path: self._forms[path] for path in files}, form)

    def corpus_for(self, path: str, network: Scorer) -> Corpus:
        """In the case that the network prefers."""
        return self.corpus(path, network.suited_to(self.sample(path)).tokenizer, network.name)

    def corpus(self, path: str, tokenizer: Tokenizer | Recipe, owner: str) -> Corpus:
        """`owner` names the tokenizer in errors."""
        if path in self._dumped:
            return self._dumped[path]
        if is_hdf5(path) and isinstance(tokenizer, Tokenizer):
            corpus = open_corpus(path, tokenizer, owner)
            if corpus and corpus.is_in_form_of(tokenizer):
                return corpus
        output = Output(next(self._outputs))
        dump([path], output, tokenizer, self._forms.get(path, TextFormat()), usable_cores(), owner, rule=self._rule)
        return Corpus(output.path)


def _forms_of(texts: Sequence[str], form: TextFormat) -> dict[str, TextFormat]:
    """A dev set often has ids where a corpus has none. If some files plainly have them, the flag is for those."""

    def shows_ids(path: str) -> bool:
        found = markup(list(islice(read_lines(path, form.encoding), HEAD)))
        return bool(found and found.flag in ("--kaldi", "--trn"))

    forms = dict.fromkeys(texts, form)
    files = list(filter(os.path.isfile, texts)) if form.has_ids else []
    without = [path for path in files if not shows_ids(path)]
    for path in without if len(without) < len(files) else []:
        log.info("%s shows no ids, so its lines are read whole", path)
        forms[path] = replace(form, kaldi=False, trn=False)
    return forms
