"""The hidden manifest in each output directory, which records the provenance of its files."""

import collections
import contextlib
import hashlib
import json
import os
import threading
from pathlib import Path
from typing import NamedTuple

_MANIFEST_NAME = ".nighthaze.jsonl"
_DIGEST_LENGTH = 32


class Provenance(NamedTuple):
    """The input and settings that produced an output file.

    Attributes:
        source_path: The digest of the input's resolved path. A published output directory
            therefore discloses no local paths.
        source_content: The digest of the input's content.
        settings: The package version, the model's digest and the inference options.
    """

    source_path: str
    source_content: str
    settings: str


_Entries = dict[str, dict[str, Provenance]]  # By file name, then by the digest of its content.


def hash_bytes(content: bytes) -> str:
    """Returns the truncated SHA-256 hex digest of `content`."""
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def hash_file(path: Path) -> str:
    """Returns `hash_bytes` of a file's content, which it reads in chunks."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]


def compute_provenance(source: Path, settings: str) -> Provenance:
    """Returns the provenance of an output that is computed from `source` with `settings`."""
    return Provenance(hash_bytes(os.fsencode(source.resolve())), hash_file(source), settings)


class OutputManifest:
    """Thread-safe access to the manifests of any number of directories. Each is read once."""

    def __init__(self) -> None:
        self._entries_by_directory: dict[Path, _Entries] = {}
        self._lock = threading.Lock()

    def get_provenance(self, path: Path) -> Provenance | None:
        """Returns the provenance of `path`, or None unless it is an unmodified output."""
        directory = path.parent
        with self._lock:
            if directory not in self._entries_by_directory:
                self._entries_by_directory[directory] = _read_manifest(directory / _MANIFEST_NAME)
            versions = self._entries_by_directory[directory].get(path.name)
        return versions.get(hash_file(path)) if versions and path.is_file() else None

    def record_output(self, path: Path, content: bytes, provenance: Provenance) -> None:
        """Appends an entry. Call it before writing `path`, so a crash leaves no unrecorded file."""
        entry = {"name": path.name, "content": hash_bytes(content), "origin": provenance}
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._lock, (path.parent / _MANIFEST_NAME).open("a") as file:
            file.write(f"\n{json.dumps(entry)}")  # The newline terminates any truncated line.


def _read_manifest(path: Path) -> _Entries:
    entries: _Entries = collections.defaultdict(dict)
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with contextlib.suppress(ValueError):  # An empty or truncated line.
            entry = json.loads(line)
            entries[entry["name"]][entry["content"]] = Provenance(*entry["origin"])
    return entries
