"""Zip archives, including those whose members hold several Zstandard frames, as Inspect writes them."""

import copy
import zipfile
import zlib
from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager
from typing import IO, Any, Self

from coevolve.formats.importers.files import File, at, check_size, check_unpacked
from coevolve.schema.errors import Invalid

_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD)
_FAULTS = (zipfile.BadZipFile, zlib.error, zstd.ZstdError, EOFError, NotImplementedError)


def is_archive(file: File) -> bool:
    with file.path.open("rb") as stream:
        return stream.read(4) == b"PK\x03\x04"


class Archive:
    def __init__(self, file: File) -> None:
        self._file = file
        try:
            self._zip = zipfile.ZipFile(file.path)
        except (*_FAULTS, ValueError) as error:
            raise Invalid(f"The archive is cut short or damaged ({error}).") from error
        # A name that was written twice means its later member.
        self.names = {member.filename: member for member in self._zip.infolist() if not member.is_dir()}

    def __enter__(self) -> Self:
        check_unpacked(sum(member.file_size for member in self.names.values()), self._file.path.stat().st_size)
        return self

    def __exit__(self, *exception: object) -> None:
        self._zip.close()

    @contextmanager
    def open(self, name: str) -> Iterator[_Checked]:
        member = self.names[name]
        if member.flag_bits & 1 or member.compress_type not in _METHODS:
            raise Invalid("The archive is encrypted, or packed with neither Deflate nor Zstandard. Unpack it first.")
        try:
            with self._unpacking(member) as stream:
                yield _Checked(stream, member)
        except (*_FAULTS, OSError, ValueError) as error:
            raise Invalid(f"The archive is cut short or damaged ({error}).") from error

    def _unpacking(self, member: zipfile.ZipInfo) -> IO[bytes] | zstd.ZstdFile:
        if member.compress_type != zipfile.ZIP_ZSTANDARD:
            return self._zip.open(member)
        # zipfile stops after a member's first frame, so ZstdFile decompresses the raw bytes instead.
        stored = copy.copy(member)
        stored.compress_type, stored.file_size = zipfile.ZIP_STORED, member.compress_size
        # The checksum is of the unpacked bytes, which zipfile will not see.
        del stored.CRC
        return zstd.ZstdFile(self._zip.open(stored))

    def document(self, name: str) -> Any:
        member = self.names[name]
        with at(name):
            check_size(member.file_size, "A member of an archive")
            with self.open(name) as stream:
                data = b"".join(iter(stream.read, b""))
            self._file.advance(member.header_offset)
            return self._file.parse(data)


class _Checked:
    """Holds a member to the size and checksum that the archive declared."""

    def __init__(self, stream: IO[bytes] | zstd.ZstdFile, member: zipfile.ZipInfo) -> None:
        self._stream, self._member = stream, member
        self._size = self._checksum = 0

    def read(self, size: int = 2**20) -> bytes:
        data = self._stream.read(size)
        self._size, self._checksum = self._size + len(data), zlib.crc32(data, self._checksum)
        if self._size > self._member.file_size or (not data and self._checksum != self._member.CRC):
            raise zipfile.BadZipFile("a member does not match its checksum")
        return data
