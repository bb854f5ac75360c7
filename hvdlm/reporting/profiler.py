"""`log.profile`: traces five steps, after skipping the first five."""

from pathlib import Path

import torch

from hvdlm.reporting.report import Report, StepDone


class Profiler(Report):
    def __init__(self, path: Path) -> None:
        self._profile = torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=3, warmup=2, active=5, repeat=1),
            on_trace_ready=lambda profile: profile.export_chrome_trace(str(path)),
        )
        self._profile.start()

    def step(self, event: StepDone) -> None:
        self._profile.step()

    def close(self) -> None:
        self._profile.stop()
