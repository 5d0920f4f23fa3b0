"""The advice at the top of the report of `numerics`, and advice.json."""

import json
from pathlib import Path
from typing import Any

from lossscale_bench import files
from lossscale_bench.analysis.advice import TrainingVerdict
from lossscale_bench.report.page import Code, Section, format_list


def write_json(advice: dict[str, dict[str, Any]], output_directory: Path) -> None:
    files.write_text(output_directory / "advice.json", json.dumps(advice, indent=2) + "\n")


def build_section(advice: dict[str, dict[str, Any]], title: str = "Advice") -> Section:
    section = Section(title, [])
    for task, entry in advice.items():
        section.parts.append(f"{task}: {_describe_verdict(entry) if entry['finished'] else _describe_progress(entry)}")
        if paths := entry.get("unscaled_optimizers"):
            section.parts.append(
                f"Its train_step applies {format_list(paths)} without calling scale_loss, so it cannot train with a "
                "loss scale. Differentiate optimizer.scale_loss(loss), and run this command again."
            )
        if entry["cause"] not in (None, "none"):
            section.parts.append(f"On its first batch in mixed_float16: {entry['diagnosis']}")
        if entry["lower_floor"]:
            section.parts.append(f"With no layer kept in float32, it also trained under {entry['lower_floor']}.")
        if entry["code"] and entry["code"] != entry.get("recommended_code"):
            section.parts.append(Code(entry["code"]))
    return section


def _describe_progress(entry: dict[str, Any]) -> str:
    if entry["keep_float32"]:
        return f"the search was stopped, so fewer layers may suffice. {_describe_cure(entry)}"
    text = "the study was stopped before it had an answer."
    if kept := entry["first_batch_keep_float32"]:
        text += f" keep_float32={kept!r} cures the first batch, and has not been trained with."
    return text


def format_kept_layers(names: list[str]) -> str:
    return ", ".join("the model's own code" if name == "." else name for name in names)


def _describe_cure(entry: dict[str, Any]) -> str:
    kept = format_kept_layers(entry["keep_float32"])
    losses = f"{entry['cure_loss']:.4g} against {entry['float32_loss']:.4g}"
    if entry["cure_verdict"] == TrainingVerdict.AS_WELL:
        return f"It trains as well with {kept} kept in float32, to a loss of {losses}."
    return (
        f"With {kept} kept in float32 it trains to a loss of {losses}, and the runs are too noisy to tell them apart."
    )


def _describe_verdict(entry: dict[str, Any]) -> str:
    trains = entry["trains"]
    if not trains["float32"]:
        return "it diverges in float32 too, so the policy is not the cause. Check the data and the learning rate."
    if trains["mixed_float16"]:
        scales = ", ".join("no scale" if scale == "none" else scale for scale in entry["scales"])
        text = f"mixed_float16 trains as well as float32, with these scales: {scales}."
    elif trains["mixed_float16"] is None:
        text = "the runs are too noisy to tell whether mixed_float16 trains as well as float32. More --seeds may tell."
    elif entry["keep_float32"]:
        text = f"as it is, it does not train in mixed_float16 as well as in float32. {_describe_cure(entry)}"
        if entry["search_was_cut_short"]:
            text += " The search reached its limit of trials, so fewer layers may suffice."
    else:
        text = "it does not train in mixed_float16 as well as in float32, and no choice of layers was found that does."
    if entry["cure_verdict"] and not entry["keep_float32"]:
        text += " It needs the settings below: the defaults fail."
    for policy in (policy for policy in trains if policy not in ("float32", "mixed_float16")):
        text += {
            True: f" {policy} trains as well as float32.",
            False: f" {policy} does not train as well as float32.",
            None: f" For {policy} the runs are too noisy to tell.",
        }[trains[policy]]
    if not entry["float32_learns"]:
        text += " The loss did not decrease in float32 either, so this is weak evidence: use more steps or other data."
    if entry.get("optimizer_count", 1) > 1:
        text += (
            f" The loss is the sum over its {entry['optimizer_count']} optimizers. If they are adversaries, that sum "
            "detects divergence, but does not measure quality."
        )
    return text
