"""The one disk store, for compiled kernels and tuning results.

A record is a checksum and its content, in a file named after the hash of its key. A damaged or
unreadable record counts as absent, and a failed write costs only speed.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def root() -> Path:
    return Path(
        os.environ.get("PRIMDISPATCH_CACHE_DIR") or platformdirs.user_cache_dir("primdispatch")
    )


class Store:
    """A folder of records. Past `max_bytes`, the oldest are deleted."""

    def __init__(self, name: str, max_bytes: int) -> None:
        self.name, self.max_bytes = name, max_bytes
        self._unchecked_bytes = max_bytes  # so that a process's first write checks the size

    @property
    def folder(self) -> Path:
        return root() / self.name

    def get(self, key: str) -> bytes | None:
        try:
            record = self._path(key).read_bytes() if self._is_private() else b""
        except OSError:
            return None
        digest, content = record[:_DIGEST_BYTES], record[_DIGEST_BYTES:]
        return content if digest == _digest(key, content) else None

    def put(self, key: str, content: bytes) -> bool:
        """Whether the record was written. Readers see all of it or none."""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._is_private():
                return False
            handle, temporary = tempfile.mkstemp(dir=self.folder, suffix=".record")
            try:
                with os.fdopen(handle, "wb") as file:
                    file.write(_digest(key, content) + content)
                os.replace(temporary, self._path(key))
            finally:
                Path(temporary).unlink(missing_ok=True)
        except OSError:
            return False
        self._unchecked_bytes += len(content)
        if self._unchecked_bytes >= self.max_bytes // 16:
            self._unchecked_bytes = 0
            self.shrink(self.max_bytes)
        return True

    def shrink(self, max_bytes: int) -> None:
        records = []
        for path in self.folder.glob("*.record"):
            with contextlib.suppress(OSError):  # another process may be shrinking too
                status = path.stat()
                records.append((status.st_mtime, max(status.st_size, 1), path))
        total = 0
        for _, nbytes, path in sorted(records, reverse=True):
            total += nbytes
            if total > max_bytes:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _path(self, key: str) -> Path:
        return self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:40]}.record"

    def _is_private(self) -> bool:
        """Whoever can write here can make us run their machine code."""
        if not hasattr(os, "getuid"):
            return True
        status = self.folder.stat()
        return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + b"\0" + content).digest()


KERNELS = Store("kernels", 256 << 20)
TUNING = Store("tuning", 64 << 20)
