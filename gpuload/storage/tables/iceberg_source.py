"""From what a user passes for an Iceberg table to its metadata, and to the options for its store.

Nothing here imports pyiceberg, since every source is examined.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeGuard

from gpuload.errors import OptionError
from gpuload.storage import names
from gpuload.storage.files import File

METADATA_FILE = re.compile(r"\.metadata\.json(\.gz)?$")
# A file-system table's names, as in v3.metadata.json; and a catalog's, as in 00003-<uuid>.metadata.json.
_NUMBERED_NAME = re.compile(r"(v?)([0-9]+)[-.]")

# Each option of an fsspec file system, with the properties of pyiceberg that give it, in order of preference.
_S3_OPTIONS = {
    "endpoint_url": ("s3.endpoint",),
    "key": ("s3.access-key-id", "client.access-key-id"),
    "secret": ("s3.secret-access-key", "client.secret-access-key"),
    "token": ("s3.session-token", "client.session-token"),
    "profile": ("s3.profile-name", "client.profile-name"),
}
_GCS_OPTIONS = {"token": ("gcs.oauth2.token",), "project": ("gcs.project-id",), "endpoint_url": ("gcs.service.host",)}
_AZURE_OPTIONS = {
    name.replace("-", "_"): (f"adls.{name}",)
    for name in (
        *("connection-string", "account-name", "account-key", "account-host", "sas-token"),
        *("tenant-id", "client-id", "client-secret"),
    )
}
_OTHER_LOGINS = {"s3": ("s3.signer", "s3.role-arn", "client.role-arn"), "abfs": ("adls.token", "adls.credential")}


class IcebergTable(Protocol):
    """What is used of a `pyiceberg.table.Table`."""

    metadata: Any
    metadata_location: str
    io: Any


def is_table_object(source: object) -> TypeGuard[IcebergTable]:
    module = sys.modules.get("pyiceberg.table")
    return module is not None and isinstance(source, module.Table)


def plain_path(location: str) -> str:
    """Spell one of a table's locations as a source. Those are not URLs: a `%` in them is part of the name."""
    return re.sub("^s3n://", "s3://", re.sub("^file:(//(localhost)?)?", "", location))


def store_kind(path: str) -> str:
    """Return the protocol of a URL, with one name for its variants, or "" for a plain path."""
    protocol = path.partition("://")[0] if "://" in path else ""
    return {"s3a": "s3", "gcs": "gs", "az": "abfs", "abfss": "abfs"}.get(protocol, protocol)


def store_options(table: IcebergTable) -> dict[str, Any]:
    """Translate the settings and credentials that a table has from its catalog into `storage_options`."""
    properties, path = table.io.properties, plain_path(table.metadata.location)
    kind = store_kind(path)
    if login := next((name for name in _OTHER_LOGINS.get(kind, ()) if properties.get(name)), None):
        raise OptionError(
            f"The Iceberg table reaches its files through {login!r}, which gpuload cannot use. Pass credentials for "
            "its store in storage_options=, or a file system as filesystem=."
        )
    if kind == "s3":
        return _s3_options(properties)
    if kind == "gs":
        pays = {"requester_pays": True} if _is_true(properties, "gcs.requester-pays") else {}
        return _translate(properties, _GCS_OPTIONS) | pays
    if kind == "abfs":  # A REST catalog names its token for the account's host.
        host = path.split("/")[2].rpartition("@")[2]
        tokens = ("adls.sas-token", f"adls.sas-token.{host}", f"adls.sas-token.{host.partition('.')[0]}")
        return _translate(properties, _AZURE_OPTIONS | {"sas_token": tokens})
    return _translate(properties, {"token": ("hf.token",), "endpoint": ("hf.endpoint",)}) if kind == "hf" else {}


def current_metadata_file(folder: str, listed_files: Sequence[File], version: int | None) -> File | None:
    """Find the metadata file of the table in `folder`, or return None if that is not an Iceberg table.

    A file-system table commits by creating the file. With a catalog, a writer creates the file first, and may never
    commit it. So then the newest will do only to look up a snapshot that the user has named.
    """
    by_name = {
        names.basename(file.path): file for file in listed_files if names.parent(file.path) == f"{folder}/metadata"
    }
    matches = {name: _NUMBERED_NAME.match(name) for name in by_name if METADATA_FILE.search(name)}
    if not matches:
        return None
    numbers = {name: int(match[2]) if match else -1 for name, match in matches.items()}
    highest = max(numbers.values())
    newest = sorted(name for name, number in numbers.items() if number == highest)
    if hint := by_name.get("version-hint.text"):
        hinted = bytes(hint.read(0, hint.size)).decode(errors="replace").strip()
        if current := next((name for name in newest if hinted in (name, METADATA_FILE.sub("", name))), None):
            return by_name[current]
    is_file_system_table = all(match and match[1] for match in matches.values())
    if len(newest) == 1 and (is_file_system_table or len(matches) == 1 or version is not None):
        return by_name[newest[0]]
    raise OptionError(
        f"{folder!r} is an Iceberg table, and only its catalog knows which metadata file is current. Pass the table "
        "that pyiceberg's catalog.load_table() returns, or the path of a metadata file. The newest is "
        f"{' or '.join(repr(by_name[name].path) for name in newest[:3])}."
    )


def _s3_options(properties: Mapping[str, Any]) -> dict[str, Any]:
    options, config = _translate(properties, _S3_OPTIONS), dict[str, Any]()
    if region := _translate(properties, {"region_name": ("s3.region", "client.region")}):
        options["client_kwargs"] = region
    if _is_true(properties, "s3.anonymous"):
        options["anon"] = True
    if proxy := properties.get("s3.proxy-uri"):
        config["proxies"] = {"http": proxy, "https": proxy}
    if _is_true(properties, "s3.force-virtual-addressing"):
        config["s3"] = {"addressing_style": "virtual"}
    return options | {"config_kwargs": config} if config else options


def _translate(properties: Mapping[str, Any], options: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    values = {option: [properties[key] for key in keys if properties.get(key)] for option, keys in options.items()}
    return {option: given[0] for option, given in values.items() if given}


def _is_true(properties: Mapping[str, Any], key: str) -> bool:
    return str(properties.get(key)).lower() in ("true", "t", "yes", "y", "on", "1")
