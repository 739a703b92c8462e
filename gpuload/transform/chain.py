"""TransformChain: the transforms that lead from the stored columns to some wanted ones."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from gpuload.digests import json_digest
from gpuload.threads import WeakFunction
from gpuload.transform.apply import apply_transform
from gpuload.transform.inspection import FunctionInspector
from gpuload.transform.spec import BoundTransform


@dataclass(frozen=True)
class TransformChain:
    """It is false if it has no steps, which means that the wanted columns are the stored ones."""

    steps: tuple[BoundTransform, ...]
    reads: tuple[str, ...]  # the stored columns that the steps need, and the wanted ones that pass through them all

    @classmethod
    def giving(cls, names: Iterable[str], steps: Sequence[BoundTransform]) -> "TransformChain":
        """Keep only those of `steps` that the columns `names` depend on."""
        wanted, needed = list(names), list[BoundTransform]()
        for step in reversed(steps):
            passed_on = [name for name in wanted if name not in step.results]
            if len(passed_on) < len(wanted) or not step.keeps_rows:
                wanted = [*step.reads, *passed_on]
                needed.insert(0, step)
        return cls(tuple(needed), tuple(dict.fromkeys(wanted)))

    def __bool__(self) -> bool:
        return bool(self.steps)

    @property
    def read_bytes(self) -> float:
        """The decoded size of a row in the largest table that a function is given."""
        return max((step.read_bytes for step in self.steps), default=1.0)

    @property
    def is_versioned(self) -> bool:
        """Whether results may be stored for later programs, which the user allows by giving every step a version."""
        return all(step.is_versioned for step in self.steps)

    def passed_through(self, names: Collection[str]) -> set[str]:
        """Select those of the wanted columns that no function reads or returns."""
        return {name for name in names if not any(name in (*step.reads, *step.results) for step in self.steps)}

    def held_weakly(self) -> "TransformChain":
        """Return a copy that runs only as long as something else keeps its functions alive."""
        return replace(self, steps=tuple(replace(step, function=WeakFunction(step.function)) for step in self.steps))

    def apply(self, batch: pa.RecordBatch, where: object) -> pa.RecordBatch:
        """Run every step on a batch of `reads`. The result has the wanted columns, and perhaps others."""
        for step in self.steps:
            batch = with_passthrough(step, batch, apply_transform(step, batch, where))
        return batch

    def function_digests(self) -> list[str]:
        """Digest each function's code and the plain values that it uses, as they are now."""
        return [FunctionInspector(step.function).digest(without=step.mutated_values) for step in self.steps]

    def digest(self) -> str:
        """Identify what the steps do, alike in every process. They must have been bound with `identify`."""
        options = [
            [step.version, step.format, step.reads, step.passthrough, str(step.time_types), str(step.results)]
            for step in self.steps
        ]
        return json_digest([options, self.function_digests()])


def with_passthrough(step: BoundTransform, batch: pa.RecordBatch, result: pa.RecordBatch) -> pa.RecordBatch:
    """Add to a step's result the columns of `batch` that it passes through."""
    if not step.passthrough:
        return result
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    columns.update(zip(result.schema.names, result.columns, strict=True))
    return pa.RecordBatch.from_pydict(columns)
