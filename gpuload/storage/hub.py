"""Reads a repository on the Hugging Face Hub, at the commit that its revision named when the source was opened.

The Hub limits API calls much more tightly than downloads. A commit never changes, so each process lists its files once,
and after that only downloads.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from huggingface_hub import HfApi, constants, get_session, hf_hub_url
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from gpuload.storage import names
from gpuload.storage.backends import FsspecBackend, PathInfo, walk_files
from gpuload.storage.files import Data

_CACHED_COMMITS = 256


class _PinnedCommit(NamedTuple):
    endpoint: str
    repo_type: str
    repo_id: str
    sha: str


class _TreeListing:
    """What this process has listed of one commit. Paths are relative to the repository's root, which is ""."""

    def __init__(self) -> None:
        self.folders: dict[str, dict[str, PathInfo]] = {}
        self.walked: set[str] = set()  # the folders that were listed recursively

    def covers(self, folder: str, recursive: bool) -> bool:
        return (not recursive and folder in self.folders) or not self.walked.isdisjoint(_path_and_parents(folder))


# The listings belong to the process and not to a store, since every Dask task brings its own copy of the store.
@functools.lru_cache(_CACHED_COMMITS)
def _cached_tree(commit: _PinnedCommit) -> _TreeListing:
    return _TreeListing()


_listing_locks: dict[int, threading.Lock] = {}  # by process id, because a fork may copy a held lock


class HubBackend:
    """Has the methods of FsspecBackend, but reads each repository at one commit.

    Paths keep the revision as the user spelled it, and a file's version is its blob id. Neither names the commit, so an
    index or a cache stays valid after a push that leaves its files alone.
    """

    def __init__(self, unpinned_backend: FsspecBackend) -> None:
        self._unpinned_backend = unpinned_backend
        self._commits: dict[str, _PinnedCommit] = {}  # by the repository's path, with any revision
        self._source_folders: set[str] = set()
        self._unpinned_paths: set[str] = set()

    def native_path(self, public: str) -> str:
        """Return the path without its protocol, and pin its repository to a commit.

        Every source passes through here before the store can be pickled, so all copies read the same commit.
        """
        path = self._unpinned_backend.native_path(public)
        if self._commits.keys().isdisjoint(_path_and_parents(path)):
            self._pin(path)
        if names.GLOB.search(path):
            self._source_folders.add(names.glob_root(path))
        elif not names.is_named_as_parquet(path):  # Recording a long list of files would make every Dask task large.
            self._source_folders.add(path)
        return path

    def unpin(self, path: str) -> None:
        """Follow the branch for this file from now on, since writing it makes a new commit."""
        self._unpinned_paths.add(path)

    def info(self, path: str) -> PathInfo:
        if path in self._unpinned_paths:
            return self._unpinned_backend.info(path)
        root, name = self._split(path)
        if not name:
            return PathInfo(path, 0, "", is_folder=True)
        if not (info := self._folder_listing(root, names.parent(name)).get(name)):
            raise FileNotFoundError(path)
        return info._replace(path=path)

    def children(self, folder: str) -> list[PathInfo]:
        root, name = self._split(folder)
        return [info._replace(path=f"{root}/{info.path}") for info in self._folder_listing(root, name).values()]

    def find(self, folder: str) -> list[PathInfo]:
        self._list_tree(*self._split(folder), recursive=True)
        self._source_folders.add(folder)
        return walk_files(self.children, folder)

    def reader(self, path: str, size: int) -> Callable[[int, int], Data]:
        if path in self._unpinned_paths:
            return self._unpinned_backend.reader(path, size)
        root, name = self._split(path)
        commit, headers = self._commits[root], build_hf_headers(token=self._unpinned_backend.fs.token)
        url = hf_hub_url(
            commit.repo_id, name, repo_type=commit.repo_type, revision=commit.sha, endpoint=commit.endpoint
        )

        # HfFileSystem would ask the API for the revision and the file's size before it downloads.
        def download(start: int, stop: int) -> Data:
            range_headers = headers | {"Range": f"bytes={start}-{stop - 1}"}
            response = get_session().get(url, headers=range_headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
            hf_raise_for_status(response)
            return bytes(response.content)

        return download

    def write(self, path: str, contents: bytes) -> None:
        self._unpinned_backend.write(path, contents)

    def _api(self) -> Any:
        return HfApi(endpoint=self._unpinned_backend.fs.endpoint, token=self._unpinned_backend.fs.token)

    def _pin(self, path: str) -> None:
        fs = self._unpinned_backend.fs
        fs.invalidate_cache()  # It may remember that the repository was missing.
        try:
            parsed = fs.resolve_path(path)
        except ValueError as error:  # The path does not contain a valid repository name.
            raise FileNotFoundError(path) from error
        repository = self._api().repo_info(
            parsed.repo_id,
            repo_type=parsed.repo_type,
            revision=parsed.revision,
            expand=["sha"],
            timeout=constants.HF_HUB_ETAG_TIMEOUT,
        )
        root = path.removesuffix(parsed.path_in_repo).rstrip("/")
        self._commits[root] = _PinnedCommit(fs.endpoint, parsed.repo_type, parsed.repo_id, repository.sha)

    def _split(self, path: str) -> tuple[str, str]:
        """Return the repository's path, and the path inside it."""
        for root in _path_and_parents(path):
            if root in self._commits:
                return root, path[len(root) + 1 :]
        raise FileNotFoundError(path)

    def _folder_listing(self, root: str, folder: str) -> dict[str, PathInfo]:
        tree = _cached_tree(self._commits[root])
        if not tree.covers(folder, recursive=False):
            # Below a source, one listing of the whole source costs less than one for each of its partitions.
            parents = list(_path_and_parents(folder))[1:]
            source = next((path for path in parents if f"{root}/{path}".rstrip("/") in self._source_folders), None)
            tree = self._list_tree(root, folder if source is None else source, recursive=source is not None)
        if folder not in tree.folders:
            raise FileNotFoundError(folder)
        return tree.folders[folder]

    def _list_tree(self, root: str, folder: str, recursive: bool) -> _TreeListing:
        commit = self._commits[root]
        with _listing_locks.setdefault(os.getpid(), threading.Lock()):  # Only one thread should list it.
            tree = _cached_tree(commit)
            if tree.covers(folder, recursive):
                return tree
            folders: dict[str, dict[str, PathInfo]] = {folder: {}}
            for item in self._api().list_repo_tree(
                commit.repo_id, folder or None, recursive=recursive, repo_type=commit.repo_type, revision=commit.sha
            ):
                folders.setdefault(names.parent(item.path), {})[item.path] = _path_info(item)
            tree.folders.update(folders)  # This comes last, so that a listing that fails half-way is not kept.
            if recursive:
                tree.walked.add(folder)
            return tree


def _path_info(item: Any) -> PathInfo:
    if isinstance(item, RepoFile):
        return PathInfo(item.path, item.size, item.blob_id, is_folder=False)
    return PathInfo(item.path, 0, "", is_folder=True)


def _path_and_parents(path: str) -> Iterator[str]:
    """Yield `path` and the folders above it, ending with ""."""
    yield path
    while path:
        yield (path := names.parent(path))
