"""What identifies a call, so that the same one can go on, and a different one is refused."""

from collections.abc import Sequence
from typing import Any

from gpuload.dataset.index import ShardIndex
from gpuload.dataset.runner import FileRunner
from gpuload.dataset.transform_trial import MappedTable, try_transforms
from gpuload.digests import json_digest
from gpuload.errors import OptionError
from gpuload.preparing.ordering import RowOrder
from gpuload.preparing.source_files import SourceFiles
from gpuload.transform.inspection import FunctionInspector, ValuePath
from gpuload.transform.spec import BoundTransform, Transform, function_name


class PrepareCall:
    """Making one tries the transforms on the first rows. `own` is prepare's, which may drop and add rows."""

    def __init__(
        self, index: ShardIndex, maps: Sequence[Transform], own: Transform | None, order: RowOrder, runner: FileRunner
    ) -> None:
        self.index, self.order = index, order
        self.source_files = SourceFiles(index.files, runner)
        self._transforms, self._keeps_rows = [*maps, *([own] if own else [])], own is None
        self.table = self.bind(index)
        self._snapshots = [FunctionInspector(step.function).snapshot() for step in self.table.steps]

    def bind(self, index: ShardIndex) -> MappedTable:
        return try_transforms(self._transforms, index, identify=True, last_keeps_rows=self._keeps_rows)

    def record(self) -> dict[str, Any]:
        """Describe the call as JSON. The workers are left out, since the result does not depend on them."""
        identity, schema = self.index.identity, self.index.info.schema
        source: list[object] = [identity.fingerprint, identity.contents, schema.names, list(map(str, schema.types))]
        if mapping := self.index.column_mapping:  # a column may have been dropped, and added again
            source.append(mapping.digest)
        return {
            "source": {
                "rows": identity.samples,
                "files": identity.files,
                "digest": json_digest(source),
            },
            "shuffle": self.order.seed is not None,
            "seed": self.order.seed,
            "sort_by": list(map(list, self.order.sort_by)),
            "transforms": list(map(_record_transform, self._transforms, self.table.steps, self._snapshots)),
        }

    def check_same(self, stored: dict[str, Any], path: str, is_complete: bool) -> None:
        if difference := self._difference(stored):
            state = "the output" if is_complete else "the unfinished output"
            use = f", or read it as it is with gpuload.Dataset({path!r})" if is_complete else ""
            raise OptionError(
                f"{path!r} holds {state} of a different call: {difference}. prepare never replaces files. Name "
                f"another folder, or delete this one{use}."
            )

    def _difference(self, stored: dict[str, Any]) -> str | None:
        now = self.record()
        if (source := stored["source"]) != now["source"]:
            if source["rows"] == now["source"]["rows"] and source["files"] == now["source"]["files"]:
                return "its source had as many rows, but other files, values or filters"
            return (
                f"its source had {source['rows']:,} rows in {source['files']:,} files, and this one has "
                f"{now['source']['rows']:,} in {now['source']['files']:,}"
            )
        for option in "shuffle", "seed", "sort_by":
            if stored[option] != now[option]:
                was, given = (_format_option(call[option]) for call in (stored, now))
                return f"it had {option}={was}, and this one has {option}={given}"
        if len(stored["transforms"]) != len(now["transforms"]):
            was, given = (" and ".join(repr(step["name"]) for step in call["transforms"]) for call in (stored, now))
            return f"its transforms were {was or 'none'}, and this one's are {given or 'none'}"
        for number, (old, new) in enumerate(zip(stored["transforms"], now["transforms"], strict=True)):
            step, name = self.table.steps[number], new["name"]
            # A value that the function changes itself, such as a counter, may not have changed in this process.
            if old["code"] != FunctionInspector(step.function).digest(without=list(map(tuple, old["mutable"]))):
                return f"the code of transform {name!r}, or a value that it uses, has changed"
            if old["version"] != new["version"]:
                return f"transform {name!r} had another version, {old['version']!r}"
            if old["options"] != new["options"]:
                return f"the options of transform {name!r}, or the types of its results, have changed"
            # A function that draws random numbers gives other results in every trial, and is still the same.
            if old["first_results"] != step.version and self.bind(self.index).steps[number].version == step.version:
                return f"transform {name!r} has another name, or gives other results for the first rows"
        if self.source_files.differ_from(stored["source_files"]):
            return "a file of its source has been changed or written again"
        return None


def _record_transform(transform: Transform, step: BoundTransform, snapshot: dict[ValuePath, str]) -> dict[str, Any]:
    inspector = FunctionInspector(step.function)
    mutable = sorted({*step.mutated_values, *inspector.changed_since(snapshot)})
    types = [{name: str(arrow_type) for name, arrow_type in named.items()} for named in (step.time_types, step.results)]
    return {
        "name": function_name(step.function),
        "version": transform.version,
        "code": inspector.digest(without=mutable),
        "mutable": mutable,
        "options": json_digest([step.format, step.reads, step.passthrough, types]),
        "first_results": step.version,
    }


def _format_option(value: object) -> str:
    if isinstance(value, list):
        value = [path[0] if len(path) == 1 else tuple(path) for path in value] or None
    return repr(value)
