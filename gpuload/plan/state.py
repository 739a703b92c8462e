"""The saved state and its stored format. docs/formats.md describes the format.

Only this module and `mix_state` know the format. They spell out every key and name every field, so renaming or
reordering the fields of a class does not change what is stored.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpuload.errors import StateError, quoted_list
from gpuload.plan.order import MAX_LANES, MAX_SAMPLES, Order
from gpuload.plan.steps import EpochPosition

_PLAIN_VERSION = 1
MIX_VERSION = 2  # Only a mixture needs it, so the states of other sources still load in older releases.
_REQUIRED_KEYS = ("version", "fingerprint", "shuffle", "seed", "lanes", "window", "epoch", "position", "extra")


class PassPosition(NamedTuple):
    """A position in the data, and the same position as `taken` steps into pass `number`."""

    place: EpochPosition
    number: int
    taken: int


class DataIdentity(NamedTuple):
    """Identifies the data that a state belongs to. The first two fields decide; the others explain a mismatch."""

    fingerprint: str  # a digest of the files' names and sizes, and the samples' places in them
    contents: str  # a digest of what the files hold
    files: int
    samples: int
    names: str  # a digest of the relative paths
    sample_kind: str = ""  # how samples are made; empty if they are rows
    # The options of a Dataset that would list the same files again.
    table_version: int | None = None
    index_path: str | None = None
    metadata_path: str | None = None  # of an Iceberg table, if `table_version` would give older columns

    def dump(self) -> dict[str, Any]:
        """Write all the fields but the fingerprint."""
        saved = {"files": self.files, "samples": self.samples, "names": self.names, "contents": self.contents}
        optional = {"form": self.sample_kind or None, "table_version": self.table_version, "index": self.index_path}
        optional["metadata"] = self.metadata_path
        return saved | {key: value for key, value in optional.items() if value is not None}

    @classmethod
    def read(cls, fingerprint: Any, saved: Any) -> "DataIdentity":
        return cls(
            fingerprint=fingerprint,
            contents=saved.get("contents", ""),  # Release 0.1.0 did not save this key.
            files=saved.get("files"),
            samples=saved.get("samples"),
            names=saved.get("names"),
            sample_kind=saved.get("form", ""),
            table_version=saved.get("table_version"),
            index_path=saved.get("index"),
            metadata_path=saved.get("metadata"),
        )


@dataclass(frozen=True)
class State:
    """All that a loader of one source needs in order to resume."""

    order: Order
    mark: PassPosition
    steps: float | None  # the loader's `steps` option, which is the length of the passes that `mark` counts
    epoch_is_over: bool  # whether the loader that saved it had no step left in the epoch
    step: int | None = None  # what `seek` calls this position. Only a mixture stores it.

    def moved_to(self, place: EpochPosition) -> "State":
        return replace(self, mark=self.mark._replace(place=place))

    def dump(self, data: DataIdentity, file_tags: Sequence[str]) -> dict[str, Any]:
        """Write the stored format."""
        extra = data.dump() | {"tags": " ".join(file_tags)}
        return self.dump_with(_PLAIN_VERSION, data.fingerprint, extra, data.samples)

    def dump_with(self, version: int, fingerprint: str, extra: dict[str, Any], samples: int) -> dict[str, Any]:
        """`extra` describes the data, which has so many `samples` in an epoch."""
        if self.steps is not None:
            steps = "endless" if self.steps == math.inf else self.steps
            extra = extra | {"steps": steps, "pass": self.mark.number, "taken": self.mark.taken}
        if self.epoch_is_over and self.mark.place.position < samples:
            extra = extra | {"over": True}
        return {
            "version": version,
            "fingerprint": fingerprint,
            "shuffle": self.order.shuffle,
            "seed": self.order.seed,
            "lanes": self.order.lanes,
            "window": self.order.window,
            "epoch": self.mark.place.epoch,
            "position": self.mark.place.position,
            "extra": json.dumps(extra),
        }

    @classmethod
    def parse(cls, saved: Any) -> tuple["State", DataIdentity, list[str]]:
        """Read what `dump` has written. Release 0.1.0 wrote no tags."""
        extra = read_extra(saved)
        if saved["version"] == MIX_VERSION:
            raise StateError("The state was saved for a Mix, and this loader has one source. Load it into a Mix.")
        state = cls.read(saved, extra, read_int(extra, "samples", 1))
        return state, DataIdentity.read(saved["fingerprint"], extra), str(extra.get("tags", "")).split()

    @classmethod
    def read(cls, saved: Mapping[str, Any], extra: Mapping[str, Any], samples: int) -> "State":
        """Read the order and the position, for an epoch of so many samples."""
        if not isinstance(saved["shuffle"], bool) and saved["shuffle"] != "local":
            raise not_a_state_error(f"'shuffle' is {saved['shuffle']!r}")
        order = Order(
            shuffle=saved["shuffle"],
            lanes=read_int(saved, "lanes", 1, MAX_LANES),
            window=read_int(saved, "window", 1, MAX_SAMPLES),
            seed=read_int(saved, "seed", -math.inf),
        )
        place = EpochPosition(epoch=read_int(saved, "epoch"), position=read_int(saved, "position", 0, samples))
        if "steps" in extra:
            steps = math.inf if extra["steps"] == "endless" else read_int(extra, "steps", 1)
            mark = PassPosition(place=place, number=read_int(extra, "pass"), taken=read_int(extra, "taken"))
        else:
            steps, mark = None, PassPosition(place=place, number=place.epoch, taken=0)
        return cls(order=order, mark=mark, steps=steps, epoch_is_over=place.position == samples or "over" in extra)


def read_extra(saved: object) -> dict[str, Any]:
    """Check that `saved` is a state of a known version, and return the object in its "extra"."""
    if not isinstance(saved, Mapping):
        raise not_a_state_error(f"it is a {type(saved).__name__}")
    if "version" in saved and read_int(saved, "version", 1) > MIX_VERSION:
        raise StateError(
            f"The state has format version {saved['version']}, and this gpuload reads up to {MIX_VERSION}. "
            "Upgrade gpuload."
        )
    if missing := [key for key in _REQUIRED_KEYS if key not in saved]:
        raise not_a_state_error(f"it lacks {quoted_list(missing)}")
    try:
        return dict(json.loads(saved["extra"]))
    except (TypeError, ValueError) as error:
        raise not_a_state_error("'extra' is not a JSON object") from error


def read_int(saved: Mapping[str, Any], key: str, minimum: float = 0, maximum: float = math.inf) -> int:
    value = saved.get(key)
    if not isinstance(value, int) or isinstance(value, bool) or not minimum <= value <= maximum:
        raise not_a_state_error(f"{key!r} is {value!r}")
    return value


def not_a_state_error(why: str) -> StateError:
    return StateError(f"This is not a loader's state: {why}. Pass what Loader.state_dict() returned, unchanged.")


def other_data_error(difference: str, advice: str = "Load it over the original files") -> StateError:
    return StateError(
        f"The state was saved for other data: {difference}. Its position would mean other rows here. {advice}, or "
        "start an epoch on this data with set_epoch()."
    )


def option_for_saved_files(saved: DataIdentity, data: DataIdentity) -> str | None:
    """Spell the option of a Dataset that lists the files which a state was saved for, if there is one."""
    if saved.sample_kind != data.sample_kind:
        return None
    if saved.table_version not in (None, data.table_version):
        return f"source={saved.metadata_path!r}" if saved.metadata_path else f"version={saved.table_version!r}"
    return f"index={saved.index_path!r}" if saved.index_path not in (None, data.index_path) else None


def describe_difference(saved: DataIdentity, data: DataIdentity) -> str | None:
    """Say how `data` differs from the data that a state was saved for. Return None if it does not."""
    if saved.fingerprint == data.fingerprint:
        if saved.contents in ("", data.contents):
            return None
        return "the files have the same names and sizes, but other contents"
    if saved.sample_kind != data.sample_kind:
        return f"its samples were {saved.sample_kind or 'rows'!r}, and these are {data.sample_kind or 'rows'!r}"
    if (saved.files, saved.samples) != (data.files, data.samples):
        unit = "samples" if data.sample_kind else "rows"
        return (
            f"that had {saved.files!r} files and {saved.samples!r} {unit}, and this has {data.files} files and "
            f"{data.samples} {unit}"
        )
    if saved.names != data.names:
        return "the files have other names, or are of another partition"
    return "the files have the same names, but other sizes or row groups, or filters choose other rows"
