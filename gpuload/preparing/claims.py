"""Letting one of several callers work on a target, while the others wait. They may be on different machines.

Object stores have no locks, but they do list a file as soon as it is written. So each caller writes a *claim*, and then
lists the claims: whoever sees no other may work. Of two that see each other, the one with the later name withdraws.
The holder rewrites its claim every few seconds, so that the claim of a killed process can be told from a live one.
"""

import hashlib
import os
import re
import socket
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from gpuload.errors import Error, ReadError, WriteError
from gpuload.preparing.folders import WORK, TargetFolder

CLAIMS = f"{WORK}/claims"
_CLAIM_NAME = re.compile(r"[0-9a-f]{32}-(?P<machine>[0-9a-f]{16})-(?P<pid>[0-9]+)\.claim")
_RENEW_SECONDS = 3
_EXPIRY_SECONDS = 60  # by the watcher's own clock, so the machines' clocks need not agree
_WRITE_TRIES = 3


class Claim:
    def __init__(self, folder: TargetFolder) -> None:
        self._folder, self._machine = folder, _machine_id()
        self.name = f"{CLAIMS}/{uuid.uuid4().hex}-{self._machine}-{os.getpid()}.claim"
        self._is_written = False
        self._last_changes: dict[str, tuple[bytes, float]] = {}  # others' contents, and when we first saw them
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="gpuload-claim", daemon=True)

    def try_to_hold(self) -> bool:
        """Return whether this caller may now work. If not, call this again after a pause."""
        if not self._is_written and self._live_rivals():
            return False
        self._write()
        if rivals := self._live_rivals():
            if min(rivals) < self.name:
                self._withdraw()
            return False
        if not self._is_written:  # we stalled for so long that a rival removed it
            return False
        self._renewer.start()
        return True

    def check_held(self) -> None:
        if not self._folder.has(self.name):
            raise WriteError(
                f"Another process has taken over the work on {self._folder.path!r}, since this one gave no sign of "
                f"life for {_EXPIRY_SECONDS} seconds, or the folder was deleted. Call prepare again."
            )

    def release(self) -> None:
        """Give up any claim, and remove what is left of the work folder, such as the claim of a killed caller."""
        self._released.set()
        if self._renewer.is_alive():
            self._renewer.join()
        with suppress(Error):  # It will expire, and this must not hide the error that ended the work.
            self._withdraw()
            self._live_rivals()
            self._folder.remove_if_empty(CLAIMS)
            self._folder.remove_if_empty(WORK)

    def _write(self) -> None:
        for tries_left in reversed(range(_WRITE_TRIES)):
            try:
                self._folder.publish(self.name, uuid.uuid4().hex.encode())
                break
            except WriteError:  # A caller that is leaving may just have removed the empty folder.
                if not tries_left:
                    raise
        self._is_written = True

    def _withdraw(self) -> None:
        if self._is_written:
            self._folder.remove(self.name)
            self._is_written = False

    def _renew(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with suppress(Error):  # the work itself will report a full disk or a lost store
                if self._folder.has(self.name):
                    self._write()

    def _live_rivals(self) -> list[str]:
        """List the other callers' claims, and remove those whose owners are gone."""
        claims = {f"{CLAIMS}/{name}": _CLAIM_NAME.fullmatch(name) for name in self._folder.names(CLAIMS)}
        if self._is_written and self.name not in claims:
            if self._folder.has(self.name):
                raise WriteError(f"prepare must be able to list {self._folder.path!r}. Check the permissions.")
            self._is_written = False
        rivals = []
        for name, match in claims.items():
            if not match or name == self.name:
                continue
            if (match["machine"] == self._machine and not _is_running(int(match["pid"]))) or self._has_expired(name):
                self._folder.remove(name)
            else:
                rivals.append(name)
        return rivals

    def _has_expired(self, name: str) -> bool:
        contents = None
        with suppress(ReadError):
            contents = self._folder.read(name)
        if contents is None:
            return False  # It was withdrawn, and its owner may write it again at any moment.
        if name not in self._last_changes or self._last_changes[name][0] != contents:
            self._last_changes[name] = contents, time.monotonic()
        return time.monotonic() - self._last_changes[name][1] > _EXPIRY_SECONDS


def _machine_id() -> str:
    """Identify the processes that share our process ids. Containers on one machine may share a host name."""
    parts = [socket.gethostname()]
    with suppress(OSError):  # only Linux has these
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
