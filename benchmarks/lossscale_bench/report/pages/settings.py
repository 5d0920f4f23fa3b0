"""Groups a sweep's cases into settings. A setting holds the implementations of one step that can be compared."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from lossscale_bench.cases import BASELINES
from lossscale_bench.report.page import Table, format_count, make_compact_table

# Closest to what users train first. A user's workload, and any other value that is not listed, precedes these.
_WORKLOADS = ("dense", "autoencoder", "weights", "scalars")
_MODES = ("fit", "tf_function", "xla", "eager", "graph")
_SCALES = ("dynamic", "logmax", "fixed")
_GRADIENT_TYPES = {"optimizer": "the wrapper", "gradient_tape": "the tape"}
_MOCK_HARDWARE = "stand-in"  # In the stored name of a mock GPU.
HEADERS = ("workload", "optimizer", "devices", "gradients", "scale", "mode")


def is_mock_driver(rows: pd.DataFrame) -> bool:
    return bool(rows.hardware.str.contains(_MOCK_HARDWARE).any())


def describe_devices(row: Any) -> str:
    """Returns text such as "2 CPUs" or "8 mock GPUs"."""
    device_type = f"mock {row.device_type}" if _MOCK_HARDWARE in row.hardware else row.device_type
    return format_count(row.devices, device_type) + (f" on {row.hosts} hosts" if row.hosts > 1 else "")


def _get_rank(value: str, order: Sequence[str]) -> int:
    return order.index(value) if value in order else -1


def sort_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns `rows` with the most common use first, and otherwise in the order of measurement."""
    first_seen = {key: index for index, key in enumerate(dict.fromkeys(zip(rows.job, rows.optimizer)))}
    keys = [
        (
            *(_get_rank(row.workload, _WORKLOADS), first_seen[row.job, row.optimizer], row.devices, row.hosts),
            *(row.gradient_type != "optimizer", _get_rank(row.mode, _MODES)),
        )
        for row in rows.itertuples()
    ]
    return rows.iloc[sorted(range(len(keys)), key=keys.__getitem__)]


@dataclasses.dataclass
class Setting:
    """One scale in one group of cases. `by` maps each implementation, the baselines too, to its row of the summary."""

    row: Any
    by: dict[str, Any]

    def get_value(self, implementation: str, column: str) -> Any:
        """Returns None if the setting has no such implementation."""
        return getattr(self.by.get(implementation), column, None)

    @property
    def names(self) -> list[str]:
        """The values under `HEADERS`."""
        row = self.row
        gradient_type = _GRADIENT_TYPES[row.gradient_type]
        return [row.job, row.optimizer, describe_devices(row), gradient_type, row.loss_scaling, row.mode]


def describe_setting(setting: Setting) -> str:
    """Returns text such as "dense in fit on 1 GPU"."""
    row = setting.row
    mode = f"{row.mode} with the tape" if row.gradient_type == "gradient_tape" else row.mode
    return f"{row.job} in {mode} on {describe_devices(row)}"


def _rank_scaling(setting: Setting) -> tuple[bool, int]:
    return setting.row.gradient_type != "optimizer", _get_rank(setting.row.loss_scaling, _SCALES)


def group_settings(frame: pd.DataFrame) -> tuple[list[Setting], list[Setting]]:
    """Returns the settings of the main scaling, the wrapper with a dynamic scale if it was run, and the others."""
    settings = []
    rows = sort_rows(frame[frame.status != "unsupported"])
    for _, group in rows.groupby(["job", "optimizer", "devices", "hosts", "gradient_type", "mode"], sort=False):
        unscaled = group.implementation.isin(BASELINES)
        for _, scaled in group[~unscaled].groupby("loss_scaling", sort=False):
            cases = [*group[unscaled].itertuples(), *scaled.itertuples()]
            settings.append(Setting(cases[-1], {case.implementation: case for case in cases}))
    main_rank = min(map(_rank_scaling, settings), default=None)
    blocks = list(dict.fromkeys(tuple(setting.names[:3]) for setting in settings))
    others = sorted(
        (setting for setting in settings if _rank_scaling(setting) != main_rank),
        key=lambda setting: (blocks.index(tuple(setting.names[:3])), _rank_scaling(setting)),
    )
    return [setting for setting in settings if _rank_scaling(setting) == main_rank], others


def build_table(settings: Sequence[Setting], columns: dict[str, Callable[[Setting], str]], title: str) -> Table:
    """Returns a row for each setting. The values that all rows share move into the caption, after `title`."""
    names = [setting.names for setting in settings]
    shared = [i for i in range(1, len(HEADERS) - 1) if len({row[i] for row in names}) == 1]
    rows = [
        [*("" if i in shared else name for i, name in enumerate(row)), *(cell(setting) for cell in columns.values())]
        for row, setting in zip(names, settings)
    ]
    shared_text = ", ".join(f"{names[0][i]} scale" if HEADERS[i] == "scale" else names[0][i] for i in shared)
    caption = f"{title}: {shared_text}." if shared_text else f"{title}."
    return make_compact_table([*HEADERS, *columns], rows, len(HEADERS) - 1, caption)
