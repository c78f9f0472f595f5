"""Files of named arrays, in NumPy's `.npz` format and never with pickle.

ZIP checksums cover the entries but not the headers, so the archive comment holds a CRC-32 of the whole file.
"""

import contextlib
import os
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np

_CHECKSUM_PREFIX = b"jaxgp crc32 "
_COMMENT_SIZE = len(_CHECKSUM_PREFIX) + 8
_END_RECORD_SIGNATURE = b"PK\x05\x06"
_END_RECORD_SIZE = 22
_BLOCK_SIZE = 2**20


def write_arrays(path: str | os.PathLike[str], arrays: dict[str, np.ndarray]) -> None:
    """Replace `path` atomically and durably, keeping the permissions of an existing file. No suffix is added."""
    target = Path(path).resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("w+b") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, temporary)
            np.savez(file, allow_pickle=False, **arrays)
            _append_checksum(file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_directory(target.parent)


def read_arrays(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Read an `.npz` archive. Raises `ValueError` if it is truncated, damaged or in another format."""
    with open(path, "rb") as file:
        try:
            _verify_archive(file)
            return dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
        # `zipfile` raises RuntimeError, or its subclass NotImplementedError, for unexpected flags in a header.
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OSError, RuntimeError) as error:
            raise ValueError(f"{path} is truncated, damaged or not a jaxgp file: {error}.") from error


def _compute_checksum_comment(file: IO[bytes], byte_count: int) -> bytes:
    """The archive comment for the first `byte_count` bytes of `file`."""
    file.seek(0)
    checksum = 0
    for start in range(0, byte_count, _BLOCK_SIZE):
        checksum = zlib.crc32(file.read(min(_BLOCK_SIZE, byte_count - start)), checksum)
    return _CHECKSUM_PREFIX + b"%08x" % checksum


def _append_checksum(file: IO[bytes]) -> None:
    file.seek(-2, os.SEEK_END)  # The last field of the end record is the comment's length.
    file.write(_COMMENT_SIZE.to_bytes(2, "little"))
    comment = _compute_checksum_comment(file, file.tell())
    file.seek(0, os.SEEK_END)
    file.write(comment)


def _verify_archive(file: IO[bytes]) -> None:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - _END_RECORD_SIZE, 0))
    tail = file.read()
    if tail.startswith(_END_RECORD_SIGNATURE) and tail.endswith(b"\0\0"):
        # An archive without a comment, as in format version 1, has only an entry count and per-entry checksums.
        with zipfile.ZipFile(file) as archive:
            entry_count = min(len(archive.namelist()), 0xFFFF)
            if entry_count != int.from_bytes(tail[10:12], "little") or archive.testzip() is not None:
                raise zipfile.BadZipFile("an entry is missing or does not match its checksum")
    elif tail[-_COMMENT_SIZE:] != _compute_checksum_comment(file, size - _COMMENT_SIZE):
        raise zipfile.BadZipFile("the checksum is missing or does not match")


def _sync_directory(directory: Path) -> None:
    """Flush a rename to disk. Windows, some network file systems and write-only directories do not allow it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
