"""The result of testing one commit in a bisection."""

import dataclasses

from lossscale_bench.analysis.verdicts import Verdict
from lossscale_bench.store.schema import Run


@dataclasses.dataclass
class Trial:
    """One commit compared with GOOD."""

    commit: str
    subject: str
    metric: str
    is_slow: bool | None = None  # None if it is undecided.
    note: str = ""
    case: Verdict | None = None  # The case that decided it.
    regressions: list[tuple[str, Run, Run]] = dataclasses.field(default_factory=list)  # Case id, GOOD's run, its run.
