"""Kernel and byte counts of a compiled GPU program. They are counts, not times."""

import collections
import dataclasses
import math
import re

import jax

from nighthaze_jax.planning.gpu_compiler import MOCK_PREFIX

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+?(\d+)\w*)\[([\d,]*)\]")
_KERNEL_OPCODES = ("fusion", "custom-call", "copy")


@dataclasses.dataclass(frozen=True)
class HloStatistics:
    """Counts for one device.

    Attributes:
        argument_bytes: The state, the frozen networks and the batch.
        temp_bytes: The peak of all intermediate buffers.
        fusion_bytes: Operand plus result bytes of the entry computation's kernels, without calls
            to cuBLAS and cuDNN. A sliced operand counts whole.
        kernel_count: The entry computation's fusions, copies and custom calls.
        custom_calls: The number of those custom calls by target name.
    """

    argument_bytes: int
    temp_bytes: int
    fusion_bytes: int
    kernel_count: int
    custom_calls: dict[str, int]

    @property
    def memory_bytes(self) -> int:
        """The memory that a step needs. Its results reuse the donated state's buffers."""
        return self.argument_bytes + self.temp_bytes


def compute_statistics(compiled: jax.stages.Compiled) -> HloStatistics:
    """Reads the counts from the optimized HLO text and XLA's memory analysis."""
    text, memory = compiled.as_text(), compiled.memory_analysis()
    assert text and memory
    result_bytes: dict[str, int] = {}
    custom_calls: collections.Counter[str] = collections.Counter()
    fusion_bytes = kernel_count = 0
    for match in filter(None, map(_INSTRUCTION.match, text.rpartition("\nENTRY ")[2].splitlines())):
        name, shape, opcode, operands, attributes = match.groups("")
        result_bytes[name] = _count_bytes(shape)
        if opcode not in _KERNEL_OPCODES:
            continue
        kernel_count += 1
        target = re.search(r'custom_call_target="([^"]+)"', attributes)
        if target:
            custom_calls[target[1].replace(MOCK_PREFIX, "__cudnn$")] += 1
        if not (target and target[1].startswith("__")):
            accessed = {name, *re.findall(r"%([\w.-]+)", operands)}
            fusion_bytes += sum(result_bytes.get(buffer, 0) for buffer in accessed)
    return HloStatistics(
        memory.argument_size_in_bytes,
        memory.temp_size_in_bytes,
        fusion_bytes,
        kernel_count,
        dict(custom_calls.most_common()),
    )


def _count_bytes(shape_text: str) -> int:
    """Sums the arrays of an HLO shape, without one-dimensional byte workspaces."""
    arrays = [(int(bits or 8), dims.split(",")) for bits, dims in _ARRAY.findall(shape_text)]
    return sum(
        bits // 8 * math.prod(int(size or 1) for size in dims)
        for bits, dims in arrays
        if bits > 8 or len(dims) > 1
    )
