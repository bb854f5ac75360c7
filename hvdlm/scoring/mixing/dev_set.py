"""A mixture's dev set: keeping it held out from every part, and gathering what the parts say about it."""

import logging
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from hvdlm.checkpoint import lineage
from hvdlm.checkpoint.format import Checkpoint
from hvdlm.common.console import progress_bar
from hvdlm.common.errors import UserError
from hvdlm.data.corpus import Corpus
from hvdlm.data.overlap import CorpusSubset, Search, locate, share_in_trace
from hvdlm.scoring import ALL_CONTEXT
from hvdlm.scoring.context import Ids
from hvdlm.scoring.scorer import Scorer
from hvdlm.scoring.token_model import concatenated
from hvdlm.text.documents import FEWEST_WITH_CONTEXT

if TYPE_CHECKING:
    from hvdlm.scoring.mixing.fitting import Stretch
    from hvdlm.scoring.mixing.mixture import Mixture

log = logging.getLogger(__name__)

#: More would take time, and not improve the gates.
_MOST_TOKENS = 200_000
_STRETCH_SENTENCES = 512


def held_out(
    dev: Corpus, name: str, corpora: Sequence[tuple[str, Corpus]], networks: Sequence[tuple[str, Checkpoint]]
) -> Corpus:
    """Refuse a dev set that a part has seen. A few long sentences that it shares by chance are left out."""
    search, left_out = Search(dev), set[int]()

    def judge(found: set[int], share: float, where: str, remedy: str) -> None:
        if search.is_notable(found, share):
            raise UserError(
                f"{len(found):,} of {len(dev):,} sentences of {name} are in {where} too, so that part would be trusted "
                f"far too much; give other text as --dev{remedy}"
            )
        left_out.update(search.long(found))

    for part, corpus in corpora:
        judge(search.in_corpora([corpus]), 1, part, f", or dump the text of {part} with --exclude {name}")
    searched = {corpus.fingerprint for _, corpus in corpora}
    for part, checkpoint in networks:
        for text in lineage.texts_among(lineage.through(checkpoint, "part")):
            if text["fingerprint"] in searched:
                continue
            searched.add(text["fingerprint"])
            where = f"the training text of {part}"
            if found := locate(text["fingerprint"], text["paths"], [dev, *(corpus for _, corpus in corpora)]):
                judge(search.in_corpora([found]), 1, where, "")
            elif text["trace"]:
                share = share_in_trace(text["trace"], text["counts"]["sentences"])
                judge(search.in_trace(text["trace"]), share, f"the sample that is left of {where}", "")
            else:
                log.warning("%s cannot be checked against %s, which is no longer where it was", name, where)
    if left_out:
        log.info("%s of the sentences of %s are in a part's text too, and are left out", f"{len(left_out):,}", name)
    if (used := max(2, int(np.searchsorted(dev.offsets, _MOST_TOKENS)))) < len(dev):
        log.info("The first %s sentences of %s are enough, and its figures are theirs", f"{used:,}", name)
        left_out.update(range(used, len(dev)))
    return CorpusSubset(dev, sorted(left_out)) if left_out else dev


def has_documents(dev: Corpus) -> bool:
    return len(dev) - (dev.document_count or len(dev)) > FEWEST_WITH_CONTEXT * len(dev)


def stretches(mixture: "Mixture", dev: Corpus, name: str) -> Iterator["Stretch"]:
    """Without documents, the whole text counts as one, so that the gates learn something about long contexts."""
    from hvdlm.scoring.mixing.fitting import Stretch

    if len(dev) < 2:
        raise UserError(f"{name} has one sentence, and fitting needs more; give a few hundred as --dev")
    scorer = Scorer.of(name, mixture)
    (block,) = dev.blocks(tokens=len(dev.tokens))
    sentences = scorer.sentences(block)
    begins = set(block.starts or ()) if has_documents(dev) else set()
    middle = int(np.clip(np.searchsorted(dev.offsets, len(dev.tokens) // 2), 1, len(dev) - 1))
    bounds = sorted({*range(0, len(dev), _STRETCH_SENTENCES), middle, len(dev)})
    context = empty = scorer.empty_context(ALL_CONTEXT)
    with progress_bar(f"scoring {name}", len(dev), "sentence") as advance:
        for first, end in pairwise(bounds):
            contexts: list[Ids] = []
            following: list[Ids] = []
            for number, sentence in enumerate(sentences[first:end], first):
                context = empty if number in begins else context
                contexts.append(context.ids)
                following.append(sentence.after(context.ids))
                context = context.then(sentence)
            alone = mixture.evidence(*concatenated([sentence.alone for sentence in sentences[first:end]]))
            known = alone if mixture.joins_as_stored else None
            yield Stretch(alone, in_document=False, in_second_half=first >= middle)
            after = mixture.evidence_after(contexts, following, alone=known)
            yield Stretch(after, in_document=True, in_second_half=first >= middle)
            advance(end - first)
