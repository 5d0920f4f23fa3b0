"""The execution plan of a step, as a pure function of what is known at trace time."""

import dataclasses
from typing import Literal

# On a CPU, XLA saves about 0.1 ms a step on a variable of this size, and takes about 50 ms to compile its update. A
# smaller variable would take thousands of steps to repay that, and passing it to XLA costs part of the saving.
MIN_COMPILED_VARIABLE_SIZE = 2**17

# With fewer weights in such variables, the saving does not repay XLA's fixed costs of compiling and of each call.
MIN_COMPILED_WEIGHTS = 2**20

# Before this TensorFlow, XLA's code for a CPU is slower than the plain operations, by up to 2.3 times.
_FAST_XLA_ON_CPU = (2, 21)

# Before this TensorFlow, XLA on a CPU stores each square before it adds them up, which takes longer than the update.
_FAST_NORM_IN_XLA = (2, 22)

Mode = Literal["eager", "function", "xla", "v1 graph"]
Run = Literal["plain", "traced", "split", "compiled"]
Packing = Literal["none", "stacked", "joined"]
Check = Literal["each", "sum", "one pass"]

_RUNS = {
    "plain": "plain: operation by operation, in the caller's mode",
    "traced": "traced: one tf.function, without XLA",
    "split": "split: one tf.function, with the large dense updates in XLA",
    "compiled": "compiled: check, unscale and update are one XLA function",
}


@dataclasses.dataclass(frozen=True)
class PlanInputs:
    mode: Mode
    device: str  # "CPU" or "GPU".
    jit_compile: bool | str = "auto"
    tensorflow: tuple[int, ...] = _FAST_NORM_IN_XLA
    distributed: bool = False
    per_copy: bool = False  # The optimizer can update one copy of the variables, and no other.
    needs_function: bool = False  # A v1 graph would lose its updates outside a tf.function.
    own_code: str = ""  # What of the update is the user's code.
    untraceable_reason: str = ""  # Why nothing can be traced or compiled, even on request.
    xla_failure_reason: str = ""  # Why XLA cannot compile for this device.
    sparse: bool = False
    scatters: bool = False  # The optimizer writes a sparse gradient's rows alone.
    compiles_rows: bool = False  # XLA can compile what it does with a sparse gradient.
    deterministic: bool = False
    half: bool = False  # Some variable is float16.
    stackable: int = 0  # Small variables that can be updated in stacks.
    sizes: tuple[int, ...] = ()  # The element count of each variable.


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a step runs, and why.

    Attributes:
        run: `"compiled"`, `"split"`, `"traced"` or `"plain"`.
        reason: why it runs so.
        packing: `"stacked"` holds small gradients of one shape as one, `"joined"` all of one dtype.
        check: `"each"` gradient by itself, by a `"sum"` first, or all in `"one pass"`.
        skip: by a `"branch"`, or by a `"select"` between each old and new value.
        outputs_first: whether the check reads a convolution's gradient in the order that cuDNN writes it.
        stacks: whether small variables of one shape are updated as one.
        inspects: whether the update's results are checked too, as float16 variables need.
        per_copy: whether each copy of the variables is updated by itself.
        min_compiled_size: in a `"split"` run, the element count from which a dense variable's update is compiled.
    """

    run: Run
    reason: str
    packing: Packing = "none"
    check: Check = "each"
    skip: Literal["branch", "select"] = "branch"
    stacks: bool = False
    inspects: bool = False
    per_copy: bool = False
    outputs_first: bool = False
    min_compiled_size: int = 0

    def __str__(self) -> str:
        extras = ""
        if self.stacks:
            extras += ", small variables stacked"
        if self.inspects:
            extras += ", float16 results checked"
        return f"{_RUNS[self.run]}{extras}; skips by a {self.skip}\nbecause {self.reason}"


def choose_plan(inputs: PlanInputs) -> Plan:
    run, reason = _choose_run(inputs)
    plan = Plan(run, reason, inspects=inputs.half, per_copy=inputs.per_copy)
    if inputs.jit_compile is False:
        return plan
    in_xla = run == "compiled" or inputs.mode == "xla"
    joins = inputs.device == "GPU" and inputs.distributed and inputs.mode != "xla"  # For one all-reduce.
    if in_xla and inputs.device == "GPU":
        # A select fuses into each update. It would run the user's code on a skipped step, and copy a scattered table.
        selects = not inputs.own_code and not inputs.scatters and (inputs.per_copy or not inputs.distributed)
        plan = dataclasses.replace(plan, check="one pass", skip="select" if selects else "branch")
        as_written = inputs.mode == "xla" and not inputs.distributed  # No call or all-reduce has reordered them.
        return dataclasses.replace(plan, packing="joined" if joins else "none", outputs_first=as_written)
    stacks = inputs.stackable > 0 and not in_xla
    check = _choose_cpu_check(inputs, in_xla)
    if inputs.device == "CPU" and inputs.jit_compile == "auto":
        plan = dataclasses.replace(plan, min_compiled_size=MIN_COMPILED_VARIABLE_SIZE)
    return dataclasses.replace(plan, packing="joined" if joins else "stacked", check=check, stacks=stacks)


def _choose_cpu_check(inputs: PlanInputs, in_xla: bool) -> Check:
    return "each" if in_xla and inputs.tensorflow < _FAST_NORM_IN_XLA else "sum"


def _choose_run(inputs: PlanInputs) -> tuple[Run, str]:
    minimal_run: Run = "traced" if inputs.mode == "v1 graph" and inputs.needs_function else "plain"
    if inputs.mode == "xla":
        return "plain", "XLA compiles the caller's whole step"
    if inputs.jit_compile is False:
        return minimal_run, "jit_compile is False"
    if inputs.distributed and not inputs.per_copy:
        return "plain", "this optimizer updates all replicas by its own methods"
    if inputs.untraceable_reason:
        return minimal_run, inputs.untraceable_reason
    if inputs.own_code and inputs.jit_compile is not True:
        return minimal_run, f"{inputs.own_code} is your own code; jit_compile=True would compile it"
    if inputs.device == "several":
        return "traced", "the variables lie on several devices, and one XLA program reaches one"
    if inputs.xla_failure_reason:
        return "traced", inputs.xla_failure_reason
    if inputs.device == "GPU" and inputs.sparse and inputs.deterministic:
        return "split" if inputs.per_copy else "traced", "XLA makes a deterministic scatter a loop over the rows"
    if inputs.device == "GPU" and inputs.sparse and not (inputs.per_copy and inputs.compiles_rows):
        return "split" if inputs.per_copy else "traced", "XLA cannot compile this optimizer's sparse update"
    if inputs.device == "GPU":
        return "compiled", "on a GPU a small step's time is its launches"
    if inputs.device != "GPU" and inputs.jit_compile == "auto" and inputs.tensorflow < _FAST_XLA_ON_CPU:
        return "traced", "XLA's code for a CPU is slow before TensorFlow 2.21"
    large_weights = sum(size for size in inputs.sizes if size >= MIN_COMPILED_VARIABLE_SIZE)
    if inputs.jit_compile == "auto" and large_weights < MIN_COMPILED_WEIGHTS:
        return "plain" if inputs.mode == "function" else "traced", "on a CPU, compiling pays only for large variables"
    if inputs.sparse:
        return "split" if inputs.per_copy else "traced", "XLA would compile a sparse update for each number of rows"
    is_mostly_small = large_weights < len(inputs.sizes) * MIN_COMPILED_VARIABLE_SIZE
    if inputs.jit_compile == "auto" and inputs.per_copy and is_mostly_small:
        return "split", "on a CPU, small variables are faster stacked or plain than compiled"
    return "compiled", "XLA makes one pass over each variable"


def choose_unscale_plan(inputs: PlanInputs, retries: bool = False) -> Plan:
    """Returns the plan for a check and an unscale without an update. Only the scale's update is compiled."""
    if inputs.device != "GPU":
        check = _choose_cpu_check(inputs, inputs.mode == "xla")
        return Plan("plain", "on a CPU a pass costs more than a launch", "stacked", check)
    if inputs.mode == "xla" and not retries:  # A loop stores what it carries, with a launch for each tensor.
        return Plan("plain", "XLA fuses the unscale into what uses it", "none", "one pass")
    run: Run = "compiled" if inputs.mode != "xla" and not inputs.own_code and not inputs.xla_failure_reason else "plain"
    return Plan(run, "on a GPU a copy costs less than a launch for each variable", "joined")
