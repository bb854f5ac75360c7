"""Sharded weights on CPU ranks under horovodrun: each rank's peak memory on four, and the speed on two.

A peak is that of the whole process, over a new run and a resumed one, less that of the same job with a tiny model.
Activations are recomputed, so that they count for little.

example: python -m tools.bench.sharded_weights train.h5
"""

from pathlib import Path

from hvdlm.checkpoint import store
from hvdlm.checkpoint.format import TRAINING, WEIGHTS
from tools.bench.common import (
    HOROVODRUN,
    TRAIN,
    measured,
    parser,
    peak_bytes,
    ratio,
    report,
    run_together,
    scratch,
    steady,
)

PLAIN = ["train.precision=fp32", "train.compile=false", "log.tensorboard=false"]


def peak(corpus: Path, optimizer: str, layers: int, dim: int) -> tuple[int, int]:
    """The highest of any rank, and the bytes of the weights, their gradients and the optimizer's state."""
    shape = [f"model.layers={layers}", f"model.dim={dim}", f"optim.name={optimizer}", "sync.shard_weights=true"]
    peaks = []
    with scratch() as run:
        words = [
            *shape,
            *PLAIN,
            f"data.train={corpus}",
            "train.batch_tokens=256",
            "train.activation_checkpointing=true",
        ]
        for step in (1, 2):
            command = [*HOROVODRUN, 4, *measured("train"), *words, f"run_dir={run}", f"train.stop_after_steps={step}"]
            peaks += peak_bytes(run_together(command)[1][0])
        weights, state = ((store.find(run).path / name).stat().st_size for name in (WEIGHTS, TRAINING))
    return max(peaks), 2 * weights + state


def speed(corpus: Path, sharded: bool) -> float:
    words = [
        "model.layers=4",
        "model.dim=512",
        "model.ffn_dim=1376",
        *PLAIN,
        "train.batch_tokens=8192",
        "train.stop_after_steps=8",
        "log.every_steps=2",
    ]
    with scratch() as run:
        run_together(
            [*HOROVODRUN, 2, *TRAIN, *words, f"data.train={corpus}", f"run_dir={run}", f"sync.shard_weights={sharded}"]
        )
        return steady(run, 2)


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("corpus", type=Path)
    flags.add_argument("--layers", type=int, default=32, help="of the model whose memory is measured")
    flags.add_argument("--dim", type=int, default=512)
    flags.add_argument("--optimizers", nargs="*", default=["muon", "adamw"])
    flags.add_argument("--rounds", type=int, default=3, help="of the timing")
    args = flags.parse_args()
    for optimizer in args.optimizers:
        idle, _ = peak(args.corpus, optimizer, 1, 32)
        highest, whole = peak(args.corpus, optimizer, args.layers, args.dim)
        report(f"memory with {optimizer}", share=(highest - idle) / whole, whole_mb=whole / 1e6, idle_mb=idle / 1e6)
    if args.rounds:
        sharded, replicated = zip(
            *([speed(args.corpus, way) for way in (True, False)] for _ in range(args.rounds)), strict=True
        )
        report("speed against whole weights", **ratio(sharded, replicated))


if __name__ == "__main__":
    main()
