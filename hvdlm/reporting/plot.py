"""The curves of one or several runs."""

from collections.abc import Sequence
from pathlib import Path

from hvdlm import files
from hvdlm.errors import UserError, require
from hvdlm.reporting import metrics

_PANELS = [
    ("step", "train_loss", "Training loss (nats a token)"),
    ("sub_epoch", "dev_ppl", "Dev perplexity (a token)"),
    ("step", "lr", "Learning rate"),
    ("step", "tokens_per_second", "Tokens a second"),
]


def plot(runs: Sequence[Path], output: Path) -> None:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(10, 6), layout="constrained")
    if (kind := output.suffix[1:].lower()) not in ("png", "svg", "pdf"):
        raise UserError(f"--plot {output}: the name must end in .png, .svg or .pdf")
    panels, lines = figure.subplots(2, 2, sharex=True).flatten(), []
    for run in runs:
        if not (records := metrics.read(run)):
            raise UserError(f"{run} is not a run with records to plot; give --plot only runs that have trained")
        for axes, (event, key, _) in zip(panels, _PANELS, strict=True):
            points = [(r["step"], r[key]) for r in records if r["event"] == event and r.get(key) is not None]
            style = {"marker": "o" if event == "sub_epoch" or len(points) < 3 else None, "markersize": 4}
            (line,) = axes.plot([x for x, _ in points], [y for _, y in points], linewidth=1.2, **style)
        lines.append(line)
    for axes, (_, _, title) in zip(panels, _PANELS, strict=True):
        axes.set_title(title, loc="left", fontsize=10)
        axes.grid(alpha=0.3)
    for axes in panels[2:]:
        axes.set_xlabel("Step")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    if not any(len(line.get_xdata()) for line in panels[1].lines):
        panels[1].text(0.5, 0.5, "no evaluation yet", ha="center", transform=panels[1].transAxes)
    legend = figure.legend(lines, [""] * len(runs), loc="outside lower center", ncols=min(3, len(runs)), frameon=False)
    for text, run in zip(legend.get_texts(), runs, strict=True):
        text.set(text=str(run), parse_math=False)  # a name is text, whatever `$` and `_` it holds
    files.prepare_output(output, replace=True)
    with files.atomic(output) as temporary:
        figure.savefig(temporary, format=kind, dpi=110)
