"""The names of a folder cache's entries. A name covers everything that decides what the entry holds.

Stored caches depend on every detail here. Each record's key spells out the fields that version 1 had, names those that
cannot change a block, and ends with `fields_beyond`. So a new field is covered unless someone says that it need not be.
"""

import hashlib
import json
from collections.abc import Sequence

from gpuload.columns.outputs import CastGroup, DenseOutput, InputColumn, ListOutput, NumericOutput, Output
from gpuload.decode.load import SampleSlice
from gpuload.decode.spec import DecodeSpec
from gpuload.digests import fields_beyond
from gpuload.storage.files import File
from gpuload.transform.spec import BoundTransform

_OUTPUT_FIELDS = ("key", "inputs")  # the key matters only when gathering
_FEATURE_FIELDS = ("name", "is_weight", "max_length", "keeps_end")
_PADDING_FIELDS = ("length", "value", "left", "truncate", "max_length", "multiple_of", "width_group")


def recipe_key(spec: DecodeSpec, kind_key: Sequence[object], function_digests: Sequence[str]) -> str:
    """Digest all that decides what is in a block, apart from its rows. Each step of the transform has a digest."""
    outputs, transform = spec.layout.outputs, spec.transform
    reads = transform.reads if transform else [column.path[0] for output in outputs for column in output.inputs]
    steps = [_step_key(*pair) for pair in zip(transform.steps, function_digests, strict=True)]
    if len(steps) > 1 or any(step.passthrough for step in transform.steps):
        # One function's column names follow from `reads` and the outputs. Here they also say which column is whose.
        steps.append([(step.reads, list(step.results), step.format) for step in transform.steps])
    recipe: list[object] = [
        list(map(_output_key, outputs)),
        [(name, str(spec.view.types[name])) for name in reads],
        steps[0] if len(steps) == 1 else steps or None,
    ]
    return _digest([*recipe, kind_key] if kind_key else recipe)


def file_key(recipe: str, file: File, by_content: bool = True) -> str:
    """Release 0.1.0 knew a file by its footer, and not by its content."""
    identity = file.content_digest if by_content else file.footer_digest
    mapping = [file.column_mapping.digest] if file.column_mapping else []  # it says which column a name means
    return _digest([recipe, file.path, file.size, file.version, identity, file.partition, *mapping])


def entry_name(recipe: str, samples: SampleSlice, by_content: bool = True) -> str:
    shard, rows = samples.rows[0], f"{samples.rows[0].digest:x}"
    if samples.placement:
        shards = [(file_key(recipe, one.file, by_content), one.group, one.digest) for one in samples.rows]
        rows = _digest([shards, samples.shard_samples, *samples.placement.key()])
    return f"{file_key(recipe, shard.file, by_content)}-{shard.group}-{samples.start}-{samples.stop}-{rows}.blocks"


def _output_key(output: Output) -> list[object]:
    match output:
        case DenseOutput():
            later = fields_beyond(output, *_OUTPUT_FIELDS, "dtype", "groups", "shape", "width", "mask")
            return ["dense", output.mask, output.dtype, _inputs_key(output), *later]
        case ListOutput():
            later = fields_beyond(output, *_OUTPUT_FIELDS, "dtype", "groups", "padding", *_FEATURE_FIELDS)
            if output.padding:  # of these fields, only those behind `longest_allowed` matter before the gather
                later += fields_beyond(output.padding, *_PADDING_FIELDS)
            return ["lists", output.longest_allowed, output.dtype, _inputs_key(output), *later]
    later = fields_beyond(output, *_OUTPUT_FIELDS, "value_type", "is_seed", "seed_bits")
    for column in output.inputs:
        later += fields_beyond(column, "path", "form")
    return [*(column.path for column in output.inputs), *later]


def _inputs_key(output: NumericOutput) -> list[list[object]]:
    members = {
        position: [position, group.widths[member], *_input_key(group.inputs[member], group, member)]
        for group in output.groups
        for member, position in enumerate(group.positions)
    }
    return [members[position] for position in sorted(members)]


def _input_key(column: InputColumn, group: CastGroup, member: int) -> list[object]:
    coder, conversion, cast = column.coder, column.conversion, group.cast
    fill = group.fills[member] if group.fills else cast.fill
    ids = coder and [
        coder.seed,
        coder.digest or coder.buckets,
        coder.unknown,
        *fields_beyond(coder, "seed", "buckets", "vocabulary", "unknown", "digest"),
    ]
    key: list[object] = [
        column.path,
        column.form,
        column.dtype,
        ids,
        fill.tobytes().hex() if cast.has_fill else None,
    ]
    if conversion:
        key += [conversion.unit, conversion.checks_digits, conversion.inner_sides]
        key += [conversion.stored_shape, conversion.permutation, conversion.spelled_key]
        key += fields_beyond(
            conversion, "unit", "checks_digits", "inner_sides", "stored_shape", "permutation", "spelled_key"
        )
    key += fields_beyond(column, "path", "form", "dtype", "coder", "conversion", "crossed")
    if column.crossed:
        key.append(["crossed", [_input_key(hashes, group, member) for hashes in column.crossed]])
    key += fields_beyond(group, "cast", "inputs", "widths", "positions", "fills")
    return key + fields_beyond(cast, "mode", "low", "high", "fill", "has_fill")  # the two dtypes decide the first three


def _step_key(transform: BoundTransform, digest: str) -> list[object]:
    """`digest` stands for the function. The result's types, which follow from its options, are spelled out."""
    covered = ("function", "version", "schema", "time_types", "reads", "declared", "keeps_stored_type", "format")
    only_for_checks_or_sizes = (
        "read_bytes",
        "may_reorder",
        "counted_lists",
        "mutated_values",
        "is_versioned",
        "renames",
    )
    later = fields_beyond(transform, *covered, *only_for_checks_or_sizes)
    result_types = [str(field.type) for field in transform.schema or ()]
    return [transform.version, digest, result_types, str(transform.time_types), *later]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
