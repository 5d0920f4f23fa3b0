"""The cause of a verdict: the operations, the plan and the packages that differ between two runs."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from packaging.version import InvalidVersion, Version

from lossscale_bench import cases, metrics
from lossscale_bench.analysis import causes, environment_diff
from lossscale_bench.analysis.breakdown import Key, Level
from lossscale_bench.analysis.causes import Cause
from lossscale_bench.report.page import Code, Section, Table, format_count, format_duration, format_list
from lossscale_bench.report.page import make_compact_table as make_table
from lossscale_bench.store.schema import Plan, Run

CaseChange = tuple[str, Run, Run]  # A case id, and the base and the new run.

_MAX_PAIRS = 12
_MAX_CASES = 3  # With a paragraph, for each pair of runs.
_MAX_PACKAGES = 10
_MAX_FUNCTIONS = 3
_MAX_NAMES = 6
_UNITS = {Level.OP: metrics.OPS, Level.KERNEL: metrics.LAUNCHES}


def _group_by_runs(changes: Iterable[CaseChange]) -> list[tuple[Run, Run, list[str]]]:
    groups: dict[tuple[str, str], tuple[Run, Run, list[str]]] = {}
    for case_id, base, new in changes:
        groups.setdefault((base.title, new.title), (base, new, []))[2].append(case_id)
    return [(base, new, list(dict.fromkeys(case_ids))) for base, new, case_ids in groups.values()]


def _find_causes(base: Run, new: Run, case_ids: Iterable[str]) -> list[Cause]:
    return [cause for case_id in case_ids if (cause := causes.find_cause(case_id, base, new))]


def build_cause_parts(changes: Iterable[CaseChange]) -> list[str | Code]:
    """Returns the paragraphs that explain `changes`, which come most important first. The rest is folded away."""
    parts: list[str | Code] = []
    for base, new, case_ids in _group_by_runs(changes)[-_MAX_PAIRS:]:
        case_causes = _find_causes(base, new, case_ids)
        parts.append(describe_environment(base, new))
        parts += _describe_cases(case_causes)
        if case_causes:
            parts += _build_separation_parts(base, new, case_causes[0].case_id)
    return parts


def describe_environment(base: Run, new: Run) -> str:
    changes = environment_diff.find_changes(base, new)
    named = [change for change in changes if change.affects_step][:_MAX_PACKAGES]
    sentences = [f"Between {base.title} and {new.title}, {_describe_commits(base, new)}."]
    if named:
        items = [f"{each.name} from {each.before or 'none'} to {each.after or 'none'}" for each in named]
        sentences.append(f"These changed: {format_list(items)}.")
    if not changes:
        sentences.append("No recorded package, driver or variable differs.")
    elif other_count := len(changes) - len(named):
        if changes[len(named)].affects_step:
            sentences.append(f"So did {other_count} more.")
        else:
            sentences.append(f"{format_count(other_count, 'package')} that the step does not run changed.")
    return " ".join(sentences)


def _describe_commits(base: Run, new: Run) -> str:
    before = environment_diff.get_commit(base)
    after = environment_diff.get_commit(new)
    if not (before or after):
        return "no commit is recorded"
    if before == after:
        return f"the commit stayed {before}"
    return f"the commit went from {before or 'none'} to {after or 'none'}"


def _describe_cases(case_causes: Sequence[Cause]) -> list[str]:
    """Cases with the same explanation share a paragraph, and a bare step's part is spelled out once."""
    by_text: dict[str, list[Cause]] = defaultdict(list)
    for cause in case_causes:
        by_text[describe_cause(cause)].append(cause)
    paragraphs = []
    previous_bare = None
    for first, *others in list(by_text.values())[:_MAX_CASES]:
        subject = f"{first.case_id} and {format_count(len(others), 'other case')}" if others else first.case_id
        paragraphs.append(f"{subject}: {describe_cause(first, is_bare_described=first.bare == previous_bare)}")
        previous_bare = first.bare
    if omitted_count := sum(map(len, list(by_text.values())[_MAX_CASES:])):
        paragraphs.append(f"The report and the JSON list the operations of {format_count(omitted_count, 'more case')}.")
    return paragraphs


def describe_cause(cause: Cause, is_bare_described: bool = False) -> str:
    """Returns the paragraph of one case, without its id."""
    sentences = []
    main_counts = [name for name in metrics.MAIN_COUNTS if name in cause.counts]
    if metrics.LAUNCHES.name in main_counts and metrics.KERNELS.name in main_counts:
        main_counts.remove(metrics.KERNELS.name)
    for name in main_counts:
        before, after = cause.counts[name]
        sentences.append(f"{metrics.COUNTS[name].plural.capitalize()} went from {before:,} to {after:,}.")
    if cause.plans:
        sentences.append(_describe_plans(*cause.plans))
    if cause.without_breakdown:
        titles = format_list([run.title for run in cause.without_breakdown])
        return " ".join([*sentences, f"There is no breakdown by operation for {titles}. A new run stores one."])
    if cause.newly_compiled:
        direction = "into" if cause.newly_compiled > 0 else "out of"
        sentences.append(f"{format_count(abs(cause.newly_compiled), 'operation')} moved {direction} XLA.")
    if cause.bare and is_bare_described:
        sentences.append("The bare step's part is as above.")
    else:
        sentences += _describe_part("the bare step's part", cause.bare, cause)
    sentences += _describe_part("scaling's part", cause.scaling, cause)
    if moved := [_UNITS[level].format_value(count) for level, count in cause.moved.items()]:
        sentences.append(f"{format_list(moved)} only moved to another function.")
    if not any(difference.change for difference in cause.differences):
        sentences.append("The step has the same operations as before.")
        if all(difference.seconds_change is None for difference in cause.differences):
            sentences.append("With --profile, both runs would also show the time of each.")
    if cause.times:
        items = [
            f"{format_duration(each.seconds_change, '+')} in {each.key.name} of {format_source(each.key.source)}"
            for each in cause.times[:_MAX_FUNCTIONS]
        ]
        sentences.append(f"The profiled time changed by {format_list(items)}.")
    return " ".join(sentences)


def _describe_part(part: str, changes: Mapping[Key, int], cause: Cause) -> list[str]:
    sentences = []
    for level, unit in _UNITS.items():
        if of_level := {key: change for key, change in changes.items() if key.level is level}:
            total = sum(of_level.values())
            net = unit.format_value(total, "+") if total else f"other {unit.plural}, but as many"
            sentences.append(f"In {part}, {net}: {_describe_changes(of_level, cause)}.")
    return sentences


def _describe_plans(base: Plan, new: Plan) -> str:
    before, after = (base.run, new.run) if base.run != new.run else (base.description, new.description)
    return f'optimizer.plan went from "{before}" to "{after}", because {new.reason.rstrip(".")}.'


def format_source(source: str, line: int | None = None) -> str:
    if not source:
        return "an unknown function"
    return f"{source} (line {line})" if line else source


def format_names(changes: Mapping[str, int], first: Iterable[str] = ()) -> str:
    """Returns text such as "+4 Mul, -2 Sub and 3 more", with the names in `first` and then the largest changes."""
    priority = set(first)
    names = sorted(filter(changes.get, changes), key=lambda name: (name not in priority, -abs(changes[name]), name))
    items = [f"{changes[name]:+,} {name}" for name in names[:_MAX_NAMES]]
    if len(names) > _MAX_NAMES:
        items.append(f"{len(names) - _MAX_NAMES} more")
    return format_list(items)


def _describe_changes(changes: Mapping[Key, int], cause: Cause) -> str:
    """Leads with the functions whose time changed, then those with a type that is new or gone, then the largest."""
    base_names = {each.key.name for each in cause.differences if each.base.count}
    new_names = {each.key.name for each in cause.differences if each.new.count}
    distinctive = base_names ^ new_names
    timed_sources = {each.key.source for each in cause.times}
    lines = {(each.key.source, each.key.name): each.line for each in cause.differences}
    by_source: dict[str, dict[str, int]] = defaultdict(dict)
    for key, change in changes.items():
        by_source[key.source][key.name] = change

    def rank_source(source: str) -> tuple[bool, bool, int]:
        names = by_source[source]
        return source not in timed_sources, distinctive.isdisjoint(names), -sum(map(abs, names.values()))

    items = []
    for source in sorted(by_source, key=rank_source)[:_MAX_FUNCTIONS]:
        names = by_source[source]
        line = lines[source, max(names, key=lambda name: (name in distinctive, abs(names[name])))]
        items.append(f"{format_names(names, distinctive)} in {format_source(source, line)}")
    if len(by_source) > _MAX_FUNCTIONS:
        items.append(f"the rest in {format_count(len(by_source) - _MAX_FUNCTIONS, 'more function')}")
    return "; ".join(items)


def _build_separation_parts(base: Run, new: Run, case_id: str) -> list[str | Code]:
    """Returns the command that changes Keras alone, if both TensorFlow and Keras changed."""
    before = base.software
    after = new.software
    if before is None or after is None or before.tensorflow == after.tensorflow or before.keras == after.keras:
        return []
    if any(software.keras.startswith("2.") for software in (before, after)):
        return [
            "TensorFlow and Keras both changed. A Keras 2 runs only on its own TensorFlow, so no run separates them."
        ]
    try:  # A later TensorFlow excludes early releases of Keras, but an earlier one accepts any later Keras.
        tensorflow = min(before.tensorflow, after.tensorflow, key=Version)
    except InvalidVersion:
        tensorflow = before.tensorflow
    command = ["lossscale", "releases", f"--tensorflow={tensorflow}", f"--keras={before.keras},{after.keras}"]
    return [
        "TensorFlow and Keras both changed. This command changes only Keras, and what it does not reproduce is due to "
        "TensorFlow or another package:",
        Code(shlex.join([*command, *_list_case_flags(new, case_id)])),
    ]


def _list_case_flags(run: Run, case_id: str) -> list[str]:
    """Returns the flags of a sweep that holds the case and its baselines."""
    case = next(result.case for result in run.results if result.case_id == case_id)
    assert case is not None
    flags: dict[str, Any] = {"workload": case.workload}
    flags |= {axis.name: getattr(case, axis.name) for axis in cases.AXES if getattr(case, axis.name) in axis.values}
    flags |= {"devices": case.devices, "size": case.size, "batch_size": case.batch_size}
    if files := run.settings.files:
        flags |= {"workload": None, "model": files.model, "data": files.data, "loss": files.loss}
        flags["import"] = ",".join(files.imports)
    if run.settings.stand_in_gpus:
        flags["stand_in_gpus"] = run.settings.stand_in_gpus
    elif case.rehearsed:
        flags["rehearse_gpus"] = case.devices
    else:
        flags["device_type"] = case.device_type
    arguments = [f"--{name}={value}" for name, value in flags.items() if value]
    if run.settings.counts_only and not run.settings.stand_in_gpus:
        arguments.append("--counts_only")
    return arguments


def build_folded_sections(changes: Iterable[CaseChange]) -> list[Section]:
    """Returns the full tables behind `build_cause_parts`."""
    operation_rows = []
    environment_rows = []
    groups = _group_by_runs(changes)
    is_anything_omitted = len(groups) > _MAX_PAIRS
    for base, new, case_ids in groups:
        between = f"{base.title} and {new.title}"
        for cause in _find_causes(base, new, case_ids):
            operation_rows += [[between, cause.case_id, *row] for row in _list_difference_rows(cause)]
        environment = environment_diff.find_changes(base, new)
        is_anything_omitted |= len(environment) > _MAX_PACKAGES or not all(each.affects_step for each in environment)
        commits = [environment_diff.get_commit(run) or "" for run in (base, new)]
        for change in [environment_diff.EnvironmentChange("commit", commits[0], commits[1]), *environment]:
            environment_rows.append([between, change.name, change.before or "none", change.after or "none"])
    sections = []
    if operation_rows:
        headers = ["between", "case", "function", "level", "name", "before", "after", "of the bare step", "time"]
        sections.append(Section("Every operation that changed", [make_table(headers, operation_rows, 3)], folded=True))
    if is_anything_omitted:
        table = Table(["between", "what", "before", "after"], environment_rows, 1)
        sections.append(Section("Everything that changed", [table], folded=True))
    return sections


def _list_difference_rows(cause: Cause) -> list[list[str]]:
    changed = [each for each in cause.differences if each.change or each in cause.times]
    return [
        [
            format_source(each.key.source),
            "op in XLA" if each.key.level is Level.COMPILED else each.key.level.value,
            each.key.name,
            f"{each.base.count:,}",
            f"{each.new.count:,}",
            f"{each.bare_change:+,}" if each.bare_change else "",
            format_duration(each.seconds_change, "+"),
        ]
        for each in sorted(changed, key=lambda each: each.key.source)
    ]


def build_case_document(case_id: str, base: Run, new: Run) -> dict[str, Any]:
    """Returns `breakdown_diff` and `plan` of one case, for the JSON of `compare`."""
    cause = causes.find_cause(case_id, base, new)
    if cause is None:
        return {"breakdown_diff": [], "plan": None}
    changed = [each for each in cause.differences if each.change or each in cause.times]
    entries = [
        {
            "level": (Level.KERNEL if each.key.level is Level.KERNEL else Level.OP).value,
            "name": each.key.name,
            "source": each.key.source,
            "base": each.base.count,
            "new": each.new.count,
            "line": each.line,
            "compiled": each.key.level is Level.COMPILED,
            "bare_change": each.bare_change,
            "seconds": None if each.seconds_change is None else {"base": each.base.seconds, "new": each.new.seconds},
        }
        for each in sorted(changed, key=lambda each: -abs(each.change))
    ]
    plan = {"base": cause.plans[0].model_dump(), "new": cause.plans[1].model_dump()} if cause.plans else None
    return {"breakdown_diff": entries, "plan": plan}


def build_document(base: Run, new: Run) -> dict[str, Any]:
    """Returns what differs between the environments, for the JSON of `compare`."""
    differences = {
        change.name: {"base": change.before or None, "new": change.after or None}
        for change in environment_diff.find_changes(base, new)
    }
    return {
        "runs": {"base": base.title, "new": new.title},
        "commits": {"base": environment_diff.get_commit(base), "new": environment_diff.get_commit(new)},
        "differences": differences,
    }
