"""The axes of a sweep, each declared once, and the cases that they span."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from lossscale_bench.errors import UsageError


class BuiltinTask(NamedTuple):
    function: str  # module:function within worker/workloads.
    size: int | None = None  # The default for --size, if the function takes a size.
    has_data: bool = True  # Whether --batch_size means anything.
    # For a model that shrinks on a CPU, unless its function is given `full_size`: the batch size of a dry run.
    rehearsed_batch: int | None = None


TIMED = {
    "scalars": BuiltinTask("synthetic:scalars", 200, has_data=False),
    "weights": BuiltinTask("synthetic:weights", 10 * 2**20, has_data=False),
    "dense": BuiltinTask("dense:task", 18),
    "autoencoder": BuiltinTask("autoencoder:task"),
    "resnet50": BuiltinTask("resnet50:task", rehearsed_batch=2),
    "transformer": BuiltinTask("transformer:task", rehearsed_batch=1),
}
PARITY = {
    "image": BuiltinTask("parity_tasks:image"),
    "lstm": BuiltinTask("parity_tasks:lstm"),
    "speech": BuiltinTask("parity_tasks:speech"),
    "metrics": BuiltinTask("parity_tasks:metrics"),
}
NUMERICS = {
    "autoencoder": TIMED["autoencoder"],
    "classifier": BuiltinTask("classifier:task"),
    "drift": BuiltinTask("classifier:drift"),
}


class DtypePolicy(NamedTuple):
    spacing: float  # The machine epsilon of its compute dtype.
    tolerance: float  # The largest error that `parity` accepts.
    is_scaled: bool = False  # Whether its range is so narrow that the loss may need a scale.


DEFAULT_POLICY = "mixed_float16"
REFERENCE_POLICY = "float32"
POLICIES = {
    "float32": DtypePolicy(2.0**-23, 1e-5),
    "mixed_float16": DtypePolicy(2.0**-10, 1e-2, is_scaled=True),
    "mixed_bfloat16": DtypePolicy(2.0**-7, 5e-2),
}

# As in TensorFlow's own benchmark, so that no timed step overflows and the scale never grows.
SCALE = 2.0
PERIOD = 10**6


class ScaleSpec(NamedTuple):
    kind: str  # Its class in lossscale.
    timed: Mapping[str, Any]  # Its arguments in `run`, where it must stay at SCALE.
    trained: Mapping[str, Any] = {}  # And in `numerics`.
    has_stock: bool = False  # Whether the optimizers' own loss scaling has an equivalent.

    @property
    def code(self) -> str:
        return f"lossscale.{self.kind}({', '.join(f'{key}={value!r}' for key, value in self.trained.items())})"


SCALES = {
    "fixed": ScaleSpec("FixedLossScale", {"loss_scale": SCALE, "skip_nonfinite": False}, {"loss_scale": 2**15}, True),
    "dynamic": ScaleSpec("DynamicLossScale", {"initial_loss_scale": SCALE, "increment_period": PERIOD}, has_stock=True),
    "logmax": ScaleSpec("LogMaxLossScale", {"initial_loss_scale": SCALE, "max_scale": SCALE}),
}


def is_function_reference(name: str) -> bool:
    """Whether `name` has the form module:function."""
    return re.fullmatch(r"\w+(\.\w+)*:\w+", name) is not None


@dataclasses.dataclass(frozen=True)
class Axis:
    name: str
    values: tuple[str, ...]
    default: tuple[str, ...]
    help: str

    def check(self, given: Sequence[str]) -> list[str]:
        values = list(dict.fromkeys(value.strip() for value in given))
        takes_function = self.name == "workload"
        for value in values or [""]:
            if value not in self.values and not (takes_function and is_function_reference(value)):
                valid = ", ".join(self.values) + (", or module:function" if takes_function else "")
                raise UsageError(f"--{self.name} cannot be {value!r}. Valid values: {valid}.")
        return values


AXES = (
    Axis("workload", tuple(TIMED), ("scalars",), "What is trained. Also module:function for your own"),
    Axis(
        "optimizer",
        ("keras_adam", "tf_keras_adam", "v1_adam", "own"),
        ("keras_adam",),
        "Whose Adam, or the workload's own optimizer, which a workload of yours takes if it has one",
    ),
    Axis(
        "gradient_type",
        ("optimizer", "gradient_tape"),
        ("optimizer", "gradient_tape"),
        "Whether the optimizer or the tape unscales",
    ),
    Axis(
        "mode",
        ("eager", "tf_function", "graph", "xla", "fit"),
        ("eager", "tf_function", "graph"),
        "How the step is run",
    ),
    Axis("loss_scaling", ("none", *SCALES), ("none", "fixed", "dynamic"), "The kind of scale"),
    Axis("implementation", ("lossscale", "lossscale_plain", "stock"), ("lossscale", "stock"), "Whose loss scaling"),
    Axis("policy", tuple(POLICIES), (DEFAULT_POLICY,), "The Keras dtype policy"),
)
BASELINES = ("bare", "compiled")
BENCHMARK_CLASS = "LossScaleBenchmark"


@dataclasses.dataclass(frozen=True)
class Case:
    workload: str
    optimizer: str
    gradient_type: str
    mode: str
    loss_scaling: str
    implementation: str
    device_type: str
    devices: int
    hosts: int = 1
    size: int | None = None  # None means the workload's own.
    batch_size: int | None = None
    rehearsed: bool = False  # On a CPU, with the plan that a GPU would get.
    policy: str = DEFAULT_POLICY

    @property
    def name(self) -> str:
        """As in TensorFlow's own benchmark of 2020."""
        scaling = "no_loss_scaling" if self.loss_scaling == "none" else self.loss_scaling
        return f"{self.gradient_type}_{self.devices}_{self.device_type}_{self.mode}_{scaling}"

    @property
    def job(self) -> str:
        """The workload with its sizes, and its policy unless that is the default."""
        sizes = {"size": self.size, "batch": self.batch_size}
        policy = "" if self.policy == DEFAULT_POLICY else f"-{self.policy}"
        return self.workload + "".join(f"-{key}{value}" for key, value in sizes.items() if value) + policy

    @property
    def case_id(self) -> str:
        hosts = f"_on_{self.hosts}_hosts" if self.hosts > 1 else ""
        dry_run = "_rehearsed" if self.rehearsed else ""
        return f"{self.job}/{self.optimizer}/{self.implementation}/{self.name}{hosts}{dry_run}"

    def get_unscaled(self, implementation: str = "bare") -> Self:
        return dataclasses.replace(self, loss_scaling="none", implementation=implementation)

    def get_rival(self, implementation: str) -> Self:
        """Returns the same step as a baseline, or with the same scale in another implementation, or in float32."""
        if implementation == REFERENCE_POLICY:
            return dataclasses.replace(self.get_unscaled(), policy=REFERENCE_POLICY)
        scaling = "none" if implementation in BASELINES else self.loss_scaling
        return dataclasses.replace(self, loss_scaling=scaling, implementation=implementation)

    @property
    def chooses_as_gpu(self) -> bool:
        return self.device_type == "GPU" or self.rehearsed

    @property
    def whole_step_in_xla(self) -> bool:
        """Keras's `fit` chooses that on one GPU, and nowhere else."""
        return self.mode == "xla" or (self.mode == "fit" and self.chooses_as_gpu and self.devices == 1)

    @property
    def needs_help_across_gpus(self) -> bool:
        """Whether an optimizer that is not lossscale's adds up gradients inside XLA, which none does as it comes."""
        wrapped = self.gradient_type == "optimizer" and self.implementation not in ("bare", "stock")
        return self.mode == "xla" and self.devices > 1 and not wrapped

    @property
    def compiles(self) -> bool:
        """Whether lossscale compiles an update here that the bare optimizer leaves uncompiled."""
        if self.implementation != "lossscale" or self.gradient_type != "optimizer" or self.whole_step_in_xla:
            return False
        return self.optimizer in ("keras_adam", "own") or self.devices == 1

    @property
    def unsupported(self) -> str | None:
        """The reason why the case cannot run, if that is known without running it."""
        if self.mode == "fit" and self.gradient_type == "gradient_tape":
            return "fit makes its own tape"
        if self.mode == "fit" and self.optimizer not in ("keras_adam", "own"):
            return "Keras 3's fit takes only a Keras 3 optimizer"
        if self.gradient_type == "gradient_tape" and self.implementation == "stock":
            return "TensorFlow no longer ships a loss-scaling tape"
        if self.gradient_type == "gradient_tape" and self.implementation == "lossscale_plain":
            return "the tape has one path, which lossscale measures"
        if self.implementation == "stock" and not SCALES[self.loss_scaling].has_stock:
            return f"no stock optimizer has a {self.loss_scaling} scale"
        if self.mode == "xla" and self.devices > 1 and self.device_type == "CPU":
            return "XLA cannot compile a whole step across CPU devices"
        if self.mode == "xla" and self.devices > 1 and self.optimizer == "v1_adam":
            return "a v1 optimizer needs merge_call, which XLA across devices forbids"
        if self.mode == "fit" and self.hosts > 1:
            return "fit is measured on one host only"
        if self.mode == "graph" and self.hosts > 1:
            return "MultiWorkerMirroredStrategy does not run in a v1 graph"
        return None


def expand_cases(
    values: Mapping[str, Sequence[str]], placements: Iterable[Mapping[str, Any]], **sizes: Any
) -> list[Case]:
    """Returns every combination, each after the unscaled cases that it is measured against.

    A policy that needs no scale has only its bare step.
    """
    cases = []
    for placement, combination in itertools.product(placements, itertools.product(*(values[a.name] for a in AXES))):
        case = Case(**{axis.name: value for axis, value in zip(AXES, combination, strict=True)}, **placement)
        builtin = TIMED.get(case.workload)
        for size in sizes.get("size") or [None]:
            batch_size = sizes.get("batch_size") or (builtin.rehearsed_batch if builtin and case.rehearsed else None)
            sized = dataclasses.replace(
                case,
                size=size if builtin and builtin.size not in (None, size) else None,
                batch_size=None if builtin and not builtin.has_data else batch_size,
            )
            cases.append(sized.get_unscaled())
            if POLICIES[sized.policy].is_scaled:
                if sized.compiles:
                    cases.append(sized.get_unscaled("compiled"))
                if sized.loss_scaling != "none":
                    cases.append(sized)
    return list(dict.fromkeys(cases))


def group_cases(cases: Iterable[Case]) -> list[list[Case]]:
    """Groups the cases that share a baseline, and so a worker. Policies share one too, so that they interleave."""
    groups: dict[Case, list[Case]] = {}
    for case in cases:
        groups.setdefault(case.get_rival(REFERENCE_POLICY), []).append(case)
    return list(groups.values())


def compile_filter(text: str) -> re.Pattern[str]:
    try:
        return re.compile("" if text == "all" else text)
    except re.error as error:
        raise UsageError(f"--benchmark_filter={text!r} is not a regular expression: {error}.") from error


def filter_cases(cases: Sequence[Case], text: str) -> list[Case]:
    """Returns the cases that match `text` by TensorFlow's method name or by case id, with their baselines."""
    regex = compile_filter(text)
    selected = set()
    for case in cases:
        if regex.search(case.case_id) or regex.search(f"{BENCHMARK_CLASS}.benchmark_{case.gradient_type}"):
            selected |= {case, case.get_unscaled(), case.get_rival(REFERENCE_POLICY)}
            if case.compiles:
                selected.add(case.get_unscaled("compiled"))
    if not selected:
        raise UsageError(
            f"--benchmark_filter={text!r} matches nothing. It is tried on {BENCHMARK_CLASS}.benchmark_optimizer, "
            f"{BENCHMARK_CLASS}.benchmark_gradient_tape and the case ids that `run --list` prints."
        )
    return [case for case in cases if case in selected]
