"""Reads XLA's compiled programs: their copies, loops, memory traffic and buffers, and each kernel's origin."""

import functools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lossscale_bench import metrics
from lossscale_bench.worker import _private

LARGE_ELEMENT_COUNT = 2**14

# These alias a buffer or a part of one, and execute nothing.
_FREE_OPCODES = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "add-dependency", "opt-barrier")
}
_PARTIAL_READ_OPCODES = {"slice", "dynamic-slice", "gather"}
# Inside a fusion these only change an index or a type.
_LAYOUT_OPCODES = {"broadcast", "reshape", "convert"}
_LIBRARY_TARGETS = ("__cublas", "__cudnn")
_CONTRACTION_OPCODES = {"dot", "convolution"}
_CONTRACTION_WEIGHT = 1000  # A product or a convolution outweighs the elementwise operations that are fused into it.

Origin = tuple[str, str]  # The node name and the type of a TensorFlow operation.


class DumpDirectory:
    """The directory of `--xla_dump_to`, which must be set before TensorFlow starts."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def take(self) -> list["Program"] | None:
        """Returns and deletes the programs compiled since the last call, or None if they cannot be parsed."""
        paths = sorted(self._path.glob("*after_optimizations.hlo.pb"))
        protos = [_private.read_hlo(path.read_bytes()) for path in paths]
        self.clear()
        return None if any(hlo is None for hlo in protos) else [Program(hlo) for hlo in protos]

    def clear(self) -> None:
        for path in self._path.glob("*.pb"):
            path.unlink()


def count_programs(programs: Sequence["Program"], is_whole_step: bool) -> dict[str, int]:
    """Returns the counts of `programs`. A whole step is compiled for each device, so its bytes are the largest's."""
    instructions = [each for program in programs for each in program.instructions]
    loops = [each for each in instructions if each.opcode == "while"]
    copies = [each for each in instructions if each.opcode == "copy"]
    counts = {
        metrics.LARGE_COPIES.name: sum(math.prod(copy.shape.dimensions) >= LARGE_ELEMENT_COUNT for copy in copies),
        metrics.LOOPS.name: len(loops),
        metrics.LOOP_TRIPS.name: sum(_get_trip_count(loop) or 0 for loop in loops),
    }
    if is_whole_step and programs:
        sizes = {
            metrics.BYTES_MOVED.name: max(program.count_bytes_moved() for program in programs),
            metrics.DEVICE_BYTES.name: max(program.count_device_bytes() for program in programs),
        }
        counts |= {name: size for name, size in sizes.items() if size}
    return counts


class Program:
    """One program after all of XLA's passes, in which each instruction outside a fusion is at most one kernel."""

    def __init__(self, hlo: Any) -> None:
        self._hlo = hlo
        self._computations = {each.id: _Computation(each) for each in hlo.hlo_module.computations}
        self.instructions = [each for part in hlo.hlo_module.computations for each in part.instructions]

    @functools.cached_property
    def _by_kernel_name(self) -> dict[str, tuple[Any, "_Computation"]]:
        return {
            _get_kernel_name(instruction.name): (instruction, computation)
            for computation in self._computations.values()
            for instruction in computation.by_id.values()
        }

    def has_kernel(self, kernel_name: str) -> bool:
        """Returns whether XLA generated this kernel. The kernels of one instruction differ by a numeric suffix."""
        name = _get_kernel_name(kernel_name)
        return name in self._by_kernel_name or re.sub(r"_+\d+$", "", name) in self._by_kernel_name

    def list_library_calls(self, computation_id: int | None = None) -> list[str]:
        """Returns the names of the cuBLAS and cuDNN instructions outside branches and loops, in execution order."""
        module = self._hlo.hlo_module
        if computation_id is None:
            computation_id = module.entry_computation_id
        names = []
        for instruction_id in module.schedule.sequences[computation_id].instruction_ids:
            instruction = self._computations[computation_id].by_id[instruction_id]
            if instruction.opcode == "call":  # Such as a command buffer.
                names += self.list_library_calls(instruction.called_computation_ids[0])
            elif instruction.custom_call_target.startswith(_LIBRARY_TARGETS):
                names.append(instruction.name)
        return names

    def is_control_flow(self, instruction_name: str) -> bool:
        entry = self._by_kernel_name.get(_get_kernel_name(instruction_name))
        return entry is not None and entry[0].opcode in ("while", "conditional", "call")

    def count_work(self, instruction_name: str) -> Counter[Origin]:
        """Returns the elements that an instruction processes for each TensorFlow operation that it came from.

        An instruction that XLA inserted, such as a copy, takes the origins of an operand.
        """
        if (entry := self._by_kernel_name.get(_get_kernel_name(instruction_name))) is None:
            return Counter()
        instruction, computation = entry
        work: Counter[Origin] = Counter()
        for candidate in (instruction, *(computation.by_id[operand_id] for operand_id in instruction.operand_ids)):
            for part, elements in self._list_fused_work(candidate, computation):
                origin = part.metadata.op_name, part.metadata.op_type
                if all(origin) and not origin[0].startswith("XLA_"):  # XLA_Args and XLA_Retvals are no operations.
                    work[origin] += elements
            if work:
                break
        return work

    def _list_fused_work(self, instruction: Any, computation: "_Computation") -> Iterator[tuple[Any, int]]:
        """Yields `instruction` and those fused into it, each with the number of elements that it processes."""
        if instruction.opcode == "fusion":
            yield instruction, 0
            fused = self._computations[instruction.called_computation_ids[0]]
            for part in fused.by_id.values():
                yield from self._list_fused_work(part, fused)
        elif instruction.opcode in _LAYOUT_OPCODES:
            yield instruction, 0
        elif instruction.opcode in _CONTRACTION_OPCODES:
            yield instruction, _CONTRACTION_WEIGHT * math.prod(instruction.shape.dimensions)
        elif instruction.opcode not in _FREE_OPCODES:
            sized = computation.by_id[instruction.operand_ids[0]] if instruction.opcode == "reduce" else instruction
            yield instruction, math.prod(sized.shape.dimensions)

    def count_device_bytes(self) -> int:
        """Returns XLA's total of the buffers: arguments, results that alias none, and temporaries."""
        return sum(allocation.size for allocation in self._hlo.buffer_assignment.buffer_allocations)

    def count_bytes_moved(self) -> int:
        """Returns the bytes that the kernels read and write, if each reads its operands once and nothing is cached."""
        return self._count_computation_bytes(self._hlo.hlo_module.entry_computation_id)

    def _count_computation_bytes(self, computation_id: int) -> int:
        computation = self._computations[computation_id]
        return sum(self._count_instruction_bytes(each, computation) for each in computation.by_id.values())

    def _count_instruction_bytes(self, instruction: Any, computation: "_Computation") -> int:
        opcode = instruction.opcode
        called = instruction.called_computation_ids
        if opcode in _FREE_OPCODES or opcode.endswith(("-done", "async-update")):
            return 0
        if opcode == "conditional":
            return max(map(self._count_computation_bytes, called))
        if opcode in ("call", "async-start", "while"):
            return (_get_trip_count(instruction) or 1) * sum(map(self._count_computation_bytes, called))
        if opcode == "fusion":
            fused = self._computations[called[0]]
            parameters = (each for each in fused.by_id.values() if each.opcode == "parameter")
            bytes_read = sum(fused.count_bytes_read(each, fused.users[each.id]) for each in parameters)
            return bytes_read + fused.count_bytes_written(fused.root)
        operands = (computation.by_id[operand_id] for operand_id in set(instruction.operand_ids))
        bytes_read = sum(computation.count_bytes_read(each, [instruction]) for each in operands)
        return bytes_read + computation.count_bytes_written(instruction)


class _Computation:
    def __init__(self, proto: Any) -> None:
        self.by_id = {each.id: each for each in proto.instructions}
        self.root = self.by_id[proto.root_id]
        self.users = defaultdict(list)
        for each in proto.instructions:
            for operand_id in set(each.operand_ids):
                self.users[operand_id].append(each)

    def count_bytes_read(self, operand: Any, users: Sequence[Any]) -> int:
        """Returns the bytes of `operand` that `users`, which are in one kernel, read."""

        def count_for_user(user: Any) -> int:
            if user.opcode == "bitcast" and user is not self.root:
                return self.count_bytes_read(user, self.users[user.id])
            if user.operand_ids[0] == operand.id:
                if user.opcode in _PARTIAL_READ_OPCODES:
                    return _get_byte_size(user.shape)
                if user.opcode == "scatter":
                    return self.count_bytes_written(user)
                if user.opcode == "dynamic-update-slice":
                    return 0
            return _get_byte_size(operand.shape)

        return min(_get_byte_size(operand.shape), sum(map(count_for_user, users)))

    def count_bytes_written(self, result: Any) -> int:
        """An in-place update writes only the rows that it changes."""
        operands = [self.by_id[operand_id] for operand_id in result.operand_ids]
        if result.opcode == "tuple" or (result.opcode == "bitcast" and operands[0].opcode != "parameter"):
            return sum(map(self.count_bytes_written, operands))
        if result.opcode == "dynamic-update-slice":
            return _get_byte_size(operands[1].shape)
        if result.opcode == "scatter":  # Its operands are n arrays, the indices, and n updates.
            return sum(_get_byte_size(each.shape) for each in operands[len(operands) // 2 + 1 :])
        if result.custom_call_target.startswith(_LIBRARY_TARGETS) and result.shape.tuple_shapes:
            return sum(map(_get_byte_size, result.shape.tuple_shapes[:-1]))  # The last is the library's workspace.
        return _get_byte_size(result.shape)


def _get_kernel_name(instruction_name: str) -> str:
    return re.sub(r"\W", "_", instruction_name)


def _get_byte_size(shape: Any) -> int:
    if shape.tuple_shapes:
        return sum(map(_get_byte_size, shape.tuple_shapes))
    return math.prod(shape.dimensions) * _private.get_element_bytes(shape)


def _get_trip_count(instruction: Any) -> int | None:
    """Returns None for an instruction that is no loop, and where XLA does not know the trip count."""
    if instruction.opcode != "while":
        return None
    known = json.loads(instruction.backend_config or "{}").get("known_trip_count")
    return int(known.get("n", 0)) if known else None
