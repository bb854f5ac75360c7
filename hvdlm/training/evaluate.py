"""The end of a sub-epoch: the dev sets' perplexities, and its record."""

import torch

from hvdlm.cluster.communicator import Communicator
from hvdlm.reporting.metrics import Record
from hvdlm.reporting.progress import rates
from hvdlm.runs.state import RunState
from hvdlm.scoring.packed import token_log_probs
from hvdlm.scoring.perplexity import add_up
from hvdlm.training.backprop import Backprop
from hvdlm.training.corpora import Corpora


def evaluate(backprop: Backprop, corpora: Corpora, comm: Communicator) -> list[Record]:
    """Each rank scores its part of each dev set, in the precision and the passes of training. All get the totals."""
    model, dtype, tokenizer = backprop.model, backprop.arithmetic.dtype, corpora.tokenizer
    results = []
    model.eval()
    with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
        for corpus in corpora.dev:
            blocks = corpus.blocks_for(tokenizer, comm.rank, comm.size)
            scored = ((b, token_log_probs(model, b.tokens, b.lengths, tokenizer.ids.bos, backprop.cap)) for b in blocks)
            total = add_up(scored, comm)
            figures = {"ppl": total.ppl, "word_ppl": total.word_ppl, "unknown": total.unknown}
            results.append({"file": corpus.path, **figures})
    model.train()
    return results


def sub_epoch_record(state: RunState, epoch_split: int, comm: Communicator, dev: list[Record]) -> Record:
    """Of the sub-epoch that has just ended."""
    epoch, sub_epoch = divmod(state.position.sub_epoch - 1, epoch_split)
    totals = state.totals
    record = {
        "event": "sub_epoch",
        "epoch": epoch + 1,
        "sub_epoch": sub_epoch + 1,
        "step": state.step,
        "sentences": totals.sentences,
        "tokens": totals.tokens,
        "lr": state.lr,
        **rates(totals),
        "seconds": totals.seconds,
        "world_size": comm.size,
        "backend": comm.backend,
    }
    return {**record, **_dev_fields(dev)}


def start_record(dev: list[Record]) -> Record:
    """Of the weights that a run is to fine-tune."""
    return {"event": "start", "step": 0, **_dev_fields(dev)}


def _dev_fields(dev: list[Record]) -> Record:
    return {"dev_ppl": dev[0]["ppl"], "dev_word_ppl": dev[0]["word_ppl"], "dev": dev} if dev else {}
