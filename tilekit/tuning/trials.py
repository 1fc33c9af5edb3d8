"""What became of each configuration in one search."""

import statistics
from dataclasses import dataclass, field

from ..core.backend import Launch
from ..warmup.screening import Entrant
from .configs import Config
from .space import Variant


@dataclass(eq=False)
class Trial:
    config: Config
    outcome: str = "timed"
    """Or "failed", "dropped" or "disagrees"."""
    reason: str = ""
    samples: list[float] = field(default_factory=list, repr=False)

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None


@dataclass(frozen=True)
class TuningReport:
    kernel: str
    key: str
    gpu: str
    best: Config
    trials: list[Trial]
    """The winner first, then the others that were timed, fastest first."""
    seconds: float

    def __str__(self) -> str:
        lines = [f"{self.kernel} on the {self.gpu} in {self.seconds:.1f} s, for {self.key}"]
        for trial in self.trials:
            result = f"{trial.seconds * 1e6:.1f} µs" if trial.seconds else trial.outcome
            lines.append(
                f"{result:>12}  {trial.config}  {trial.reason}".rstrip().partition("\n")[0]
            )
        return "\n".join(lines)


@dataclass(eq=False)
class Candidate(Entrant):
    variant: Variant
    trial: Trial
    launches: list[Launch] = field(default_factory=list)

    def reject(self, outcome: str, reason: str) -> None:
        self.trial.outcome, self.trial.reason = outcome, reason
