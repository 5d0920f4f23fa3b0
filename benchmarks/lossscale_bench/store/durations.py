"""Converts another tool's time to a sample. One benchmark's invalid time must not block the others' verdicts."""

from lossscale_bench.store.schema import Result, Sample

# Far less than a clock cycle. Code that the compiler removed takes about 0 ns, and verdicts are based on ratios.
MIN_SECONDS = 1e-12


def add_duration(result: Result, seconds: float | None, field: str) -> str:
    """Adds a sample and returns "", or marks `result` as unsupported and returns why `field` is invalid."""
    if seconds is not None and 0 <= seconds < 1e20:
        result.samples.append(Sample(process=len(result.samples), seconds=[max(seconds, MIN_SECONDS)]))
        return ""
    error = f"has no {field}" if seconds is None else f"has a {field} of {seconds:g} s, which is no duration"
    if result.status == "ok":
        result.status = "unsupported"
        result.reason = f"it {error}"
    return f"{result.case_id!r} {error}"
