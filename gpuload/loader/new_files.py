"""Telling whether a data set is the one that a state was saved for, with more files."""

import base64
import glob
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from gpuload.dataset.index import ShardIndex
from gpuload.digests import json_digest
from gpuload.storage.files import File

_TAG_BYTES = 6  # A lost file goes unnoticed only if one of the new files happens to have its tag.
_MOST_EXCLUDED = 50  # that one message adds


def tag_files(index: ShardIndex) -> list[str]:
    """Give each file a short digest of its name, its contents and the rows that are selected from it.

    Saved states depend on this. It leaves out the folders, so that the data may move, or gain a folder beside its own.
    """
    by_file = zip(index.files, index.by_file(index.counts), index.by_file(index.digests), strict=True)
    digests = (
        json_digest([file.path.rpartition("/")[2], _partition_of(file), file.size, file.content_digest, *rows])
        for file, *rows in by_file
    )
    return [base64.urlsafe_b64encode(bytes.fromhex(digest)[:_TAG_BYTES]).decode() for digest in digests]


def compare_files(saved_tags: Sequence[str], tags: Sequence[str], files: Sequence[File]) -> tuple[list[File], int]:
    """Return those of `files` that a state does not know, and the number of its own that are not among them."""
    unmatched, new_files = Counter(saved_tags), []
    for tag, file in zip(tags, files, strict=True):
        if unmatched[tag]:
            unmatched[tag] -= 1
        else:
            new_files.append(file)
    return new_files, unmatched.total()


def exclude_option(files: Sequence[File], new_files: Sequence[File], excluded: Sequence[str]) -> str:
    """Spell the option that leaves out the new files too. A folder stands for its files if all of them are new."""
    old_folders = {folder for file in set(files).difference(new_files) for folder in _folders_of(file)}
    patterns = dict.fromkeys(
        next((f"{glob.escape(folder)}*" for folder in _folders_of(file) if folder not in old_folders), file.path)
        for file in new_files
    )
    option, others = f"exclude={[*excluded, *list(patterns)[:_MOST_EXCLUDED]]!r}", len(patterns) - _MOST_EXCLUDED
    return f"{option}. Later errors add the other {others:,}" if others > 0 else option


def _partition_of(file: File) -> Sequence[object]:
    """A table with a column mapping may rename or drop its keys, and its files never change their partitions."""
    return [] if file.column_mapping else sorted(file.partition)


def _folders_of(file: File) -> Iterator[str]:
    """List the folders that a file lies in, the outermost first. Each ends with a slash."""
    return itertools.accumulate(f"{name}/" for name in file.path.split("/")[:-1])
