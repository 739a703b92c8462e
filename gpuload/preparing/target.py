"""The life of a target folder: empty, unfinished, and complete. docs/formats.md describes its files.

While it is unfinished, it holds a file that is named as Parquet but is not, so every reader fails on the folder.
Deleting that file is the one step that makes it complete.
"""

import json
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from fsspec.utils import glob_translate

from gpuload.errors import DataError, OptionError, quoted_list
from gpuload.preparing.claims import CLAIMS
from gpuload.preparing.folders import WORK, TargetFolder
from gpuload.storage import names
from gpuload.storage.access import Location
from gpuload.storage.strays import UNFINISHED
from gpuload.threads import thread_map

MANIFEST = "_gpuload_prepared.json"
FORMAT, VERSION = "gpuload-prepared", 1
REQUESTS = 16  # at a time, for the many small steps that each take a request

_WORK_FILE = re.compile(r"[a-z]+-[0-9a-f]{32}(\.json|-[0-9a-f]{32}\.(blocks|staged))|[0-9a-f]{32}\.tmp")
_NOTE = "gpuload.prepare has not finished writing this folder. Call it again in the same way, and it will go on."


class StagedFile(NamedTuple):
    """A finished Parquet file, which is still in the work folder."""

    name: str
    rows: int
    size: int


class TargetState(NamedTuple):
    call: dict[str, Any] | None  # the call that the folder belongs to; None if it is empty
    files: list[dict[str, Any]] | None = None  # the manifest's entries, once all the rows are written
    is_complete: bool = False


def read_state(folder: TargetFolder) -> TargetState:
    """Find how far a folder has come, even while another process works on it. Refuse one that holds other files."""
    listed = set(folder.names()) - {WORK}
    # The marker comes before any other file, and the manifest before the marker goes. Hence the order of the reads.
    marker, manifest = _read_record(folder, UNFINISHED), _read_record(folder, MANIFEST)
    if manifest:
        return TargetState(manifest["call"], manifest["files"], is_complete=not folder.has(UNFINISHED))
    if marker:
        _refuse_other_files(folder, listed)
        return TargetState(marker["call"])
    if listed:
        raise OptionError(
            f"{folder.path!r} is not empty: it holds {quoted_list(sorted(listed), 3)}. prepare never replaces files, "
            "so give it a folder that is new or empty."
        )
    return TargetState(None)


def mark_unfinished(folder: TargetFolder, call: dict[str, Any]) -> None:
    """Any work that is there has lost its marker, as to `rm *.parquet`, so it may be that of a different call."""
    remove_work_files(folder, folder.names(WORK))
    _write_record(folder, UNFINISHED, {"note": _NOTE, "call": call})
    folder.sync()


def write_manifest(folder: TargetFolder, call: dict[str, Any], staged: Sequence[StagedFile]) -> list[dict[str, Any]]:
    """Give the files their final names on paper. Return the manifest's entries."""
    _refuse_other_files(folder, set(folder.names()))
    files = [
        {"name": f"part-{number:05}-of-{len(staged):05}.parquet", "rows": rows, "size": size, "staged": name}
        for number, (name, rows, size) in enumerate(staged)
    ]
    _write_record(folder, MANIFEST, {"call": call, "files": files})
    return files


def complete(folder: TargetFolder, files: Sequence[dict[str, Any]]) -> None:
    """Move the files into place, and delete the work. After a kill at any point, this can run again."""
    waiting = set(folder.names(WORK))
    moves = [(f"{WORK}/{file['staged']}", file["name"]) for file in files if file["staged"] in waiting]
    thread_map("gpuload-move", REQUESTS, lambda move: folder.move(*move), moves)
    check_files(folder, files)
    remove_work_files(folder, folder.names(WORK))
    for name in filter(_WORK_FILE.fullmatch, folder.names(CLAIMS)):  # what a kill left of a claim's renewal
        folder.remove(f"{CLAIMS}/{name}")
    folder.sync()
    folder.remove(UNFINISHED)


def remove_work_files(folder: TargetFolder, work_names: Sequence[str]) -> None:
    ours = [f"{WORK}/{name}" for name in work_names if _WORK_FILE.fullmatch(name)]
    thread_map("gpuload-remove", REQUESTS, folder.remove, ours)


def check_files(folder: TargetFolder, files: Sequence[dict[str, Any]]) -> None:
    """Check that the folder still has each of the manifest's files, with its size."""
    sizes = {file.path: file.size for file in folder.store.walk(folder.path)}
    if changed := [file["name"] for file in files if sizes.get(folder.path_of(file["name"])) != file["size"]]:
        raise DataError(
            f"{folder.path!r} has lost or changed {quoted_list(changed, 3)} since prepare wrote it. Delete the folder "
            "and call prepare again."
        )


def check_outside_source(folder: TargetFolder, source: Sequence[Location]) -> None:
    """Refuse a target whose files the source would take in, the next time that it is listed."""
    for location in source:
        spellings = [(location.path, folder.path)]
        if not location.store.remote and not folder.store.remote:
            spellings.append((os.path.realpath(location.path), os.path.realpath(folder.path)))
        elif location.store.remote and folder.store.remote:  # s3://, s3a:// and a `filesystem` may reach one bucket
            spellings.append((location.path.split("://")[-1], folder.path.split("://")[-1]))
        for pattern, target in spellings:
            output = f"{target}/part-00000-of-00001.parquet"
            paths = [output, *names.folders_above(output, "")]
            if pattern in paths or (names.GLOB.search(pattern) and any(map(_glob_regex(pattern).match, paths))):
                raise OptionError(
                    f"{folder.path!r} lies inside the source {location.path!r}, which would then have each row twice. "
                    "Give prepare a folder outside it."
                )


def _glob_regex(pattern: str) -> re.Pattern[str]:
    """fsspec refuses a `**` inside a name, which Python's glob takes for `*`."""
    return re.compile(
        glob_translate("/".join(name if name == "**" else re.sub(r"\*+", "*", name) for name in pattern.split("/")))
    )


def _refuse_other_files(folder: TargetFolder, listed: set[str]) -> None:
    if others := sorted(name for name in listed - {UNFINISHED} if not names.is_bookkeeping(name)):
        raise OptionError(
            f"{folder.path!r} holds an unfinished output, but also {quoted_list(others, 3)}, which prepare did not "
            "write. Move that away, and call prepare again."
        )


def _write_record(folder: TargetFolder, name: str, fields: dict[str, Any]) -> None:
    folder.publish(name, json.dumps({"format": FORMAT, "version": VERSION, **fields}, indent=1).encode() + b"\n")


def _read_record(folder: TargetFolder, name: str) -> dict[str, Any] | None:
    if (contents := folder.read(name)) is None:
        return None
    try:
        record: dict[str, Any] = json.loads(contents)
        if record["format"] == FORMAT and record["version"] > VERSION:
            raise OptionError(f"A later release of gpuload prepared {folder.path!r}. Upgrade, or name another folder.")
        if record["format"] == FORMAT and isinstance(record["call"], dict) and (name != MANIFEST or record["files"]):
            return record
    except OptionError:
        raise
    except (ValueError, KeyError, TypeError):
        pass
    raise DataError(f"{folder.path_of(name)!r} is damaged, or is not gpuload's. Give prepare a new or empty folder.")
