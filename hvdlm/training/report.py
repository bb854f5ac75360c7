"""What the user sees of a run: a bar on a terminal, plain lines elsewhere, and the records. Rank 0 only."""

import logging
import time

from tqdm import tqdm

from hvdlm.config import Config
from hvdlm.training.meter import Meter
from hvdlm.training.metrics import Metrics, Record
from hvdlm.training.state import RunState, Totals
from hvdlm.training.sync import Outcome

log = logging.getLogger(__name__)

_FIRST_LINE, _BETWEEN_LINES = 5.0, 30.0  # seconds


def duration(seconds: float) -> str:
    for unit, size in [("days", 86400), ("h", 3600), ("min", 60)]:
        if seconds >= 1.5 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s"


def rates(totals: Totals) -> Record:
    return {
        "train_loss": totals.nll / totals.tokens if totals.tokens else None,
        "tokens_per_second": totals.tokens / totals.seconds,
        "bytes_sent": totals.bytes_sent,
        "collectives": totals.collectives,
        "skipped_steps": totals.skipped_steps,
    }


class Reporter:
    def __init__(self, config: Config, metrics: Metrics, meter: Meter, done: float, peak_rate: float | None) -> None:
        """`done` is the share of the run behind it, and `peak_rate` the tokens a second of 100% utilisation."""
        self._config, self._metrics, self._meter, self._peak_rate = config, metrics, meter, peak_rate
        self._start = time.monotonic(), done
        self._next_line, self._lines = self._start[0] + _FIRST_LINE, 0
        self._recent, self._recorded_step, self._advised = Totals(), 0, False
        self._bytes_sent, self._recorded_at = 0, self._start[0]
        self._bar = tqdm(total=1.0, initial=done, disable=None, leave=False, dynamic_ncols=True,
                         bar_format="{percentage:3.0f}%|{bar}| {desc}")  # fmt: skip

    def step(self, state: RunState, outcome: Outcome, lr: float, done: float, pausing: bool) -> None:
        self._recent.add(outcome.totals)
        self._bytes_sent += outcome.totals.bytes_sent
        if outcome.totals.skipped_steps:
            log.warning("step %d: skipped %d non-finite step(s)", state.step, outcome.totals.skipped_steps)
        now, every = time.monotonic(), self._config.log.every_steps
        line_due = now > self._next_line
        due = pausing or state.step // every > self._recorded_step // every
        due |= line_due and now - self._recorded_at > _FIRST_LINE  # slow steps must not leave the user in the dark
        self._bar.update(done - self._bar.n)
        if not due or not outcome.totals.tokens:
            return
        record: Record = {"event": "step", "step": state.step, "progress": done, "lr": lr, **rates(self._recent)}
        record.update(self._meter.usage())
        if outcome.drift is not None:
            record["drift"] = outcome.drift
        if self._peak_rate:
            record["mfu"] = record["tokens_per_second"] / self._peak_rate
        self._metrics.write(record)
        self._recent, self._recorded_step, self._recorded_at = Totals(), state.step, now
        left = (now - self._start[0]) * (1 - done) / max(done - self._start[1], 1e-12)
        headline = "step {step:,}  loss {train_loss:.3f}  {tokens_per_second:,.0f} tokens/s".format(**record)
        headline += f"  {duration(left)} left"
        self._bar.set_description_str(headline)
        if line_due:
            self._line(f"{done:4.0%}  {headline}", record, now - self._start[0] + left)
            self._next_line, self._lines = now + min(_BETWEEN_LINES, 10 * (self._lines + 1)), self._lines + 1

    def _line(self, headline: str, record: Record, seconds: float) -> None:
        if not self._lines:
            log.info("Expected duration: about %s", duration(seconds))
        details = "data {data_share:.0%}, compute {compute_share:.0%}, waiting {wait_share:.0%}".format(**record)
        details += f"; peak {record['peak_memory_bytes'] / 1e9:.2f} GB"
        if "mfu" in record:
            details += f"; MFU {record['mfu']:.0%}"
        if self._bytes_sent:
            details += f"; {self._bytes_sent / 1e6:,.0f} MB sent"
        if "drift" in record:
            details += f"; drift {record['drift']:.2f}"
        log.info("%s  (%s)", headline, details, extra={"beside_bar": not self._bar.disable})
        if self._lines and not self._advised and (advice := advise(record, self._config)):
            log.warning("%s", advice)
            self._advised = True

    def sub_epoch(self, record: Record) -> None:
        self._metrics.write(record)
        line = "Epoch {epoch}, sub-epoch {sub_epoch}: step {step:,}, {sentences:,} sentences, {tokens:,} tokens, "
        line += "loss {train_loss:.3f}, {tokens_per_second:,.0f} tokens/s"
        log.info("%s", line.format(**record))
        for dev in record.get("dev", []):
            log.info("  %s: perplexity %.2f a token, %.2f a word", dev["file"], dev["ppl"], dev["word_ppl"])

    def close(self) -> None:
        self._bar.close()


def advise(record: Record, config: Config) -> str | None:
    if record["wait_share"] > 0.5:
        grad = config.sync.reduce_type == "grad"
        remedy = "sync.reduce_type=param" if grad else "sync.compress_bits or a larger sync.sync_step"
        return (
            f"most of the time goes to waiting for other ranks: try a larger train.batch_tokens, {remedy} on a slow "
            "link, or sync.rank_weights for a slow host; hvdlm-doctor measures the link"
        )
    if record["data_share"] > 0.5:
        return "most of the time goes to waiting for data: if that lasts, copy the corpus to a local disk"
    return None
