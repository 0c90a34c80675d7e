"""Writes scalars for TensorBoard: Event messages of protobuf, each framed as a TFRecord."""

import array
import functools
import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path

_PREFIX, _SUFFIX = "events.out.tfevents.", ".fullbore"

# The fields of event.proto and summary.proto, each with its way of being written.
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_WALL_TIME, _STEP, _FILE_VERSION = (1, _FIXED64), (2, _VARINT), (3, _SIZED)  # Of an Event,
_SUMMARY, _SESSION_LOG = (5, _SIZED), (7, _SIZED)  # as are these.
_STATUS = (1, _VARINT)  # Of a SessionLog.
_VALUE = (1, _SIZED)  # Of a Summary.
_TAG, _SIMPLE_VALUE = (1, _SIZED), (2, _FIXED32)  # Of a Value.
_STATUS_START = 1


class EventFile:
    """A new file in the folder, in place of those that this class wrote there before."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        earlier = sorted(folder.glob(f"{_PREFIX}{'[0-9]' * 10}{_SUFFIX}"))
        # A TensorBoard that is running only moves on to a later name.
        stamp = max([int(time.time()), *(int(path.suffixes[-2][1:]) + 1 for path in earlier)])
        for path in earlier:
            _retire(path)
        self._file = (folder / f"{_PREFIX}{stamp:010}{_SUFFIX}").open("wb")
        self._add_event(0, time.time(), _field(_FILE_VERSION, b"brain.Event:2"))
        # And this makes it forget what it has read.
        self._add_event(0, time.time(), _field(_SESSION_LOG, _field(_STATUS, _varint(_STATUS_START))))

    def add(self, step: int, clock: float, scalars: Mapping[str, float]) -> None:
        values = b"".join(_value(tag, number) for tag, number in scalars.items())
        self._add_event(step, clock, _field(_SUMMARY, values))

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _add_event(self, step: int, clock: float, content: bytes) -> None:
        event = _field(_WALL_TIME, struct.pack("<d", clock)) + _field(_STEP, _varint(step)) + content
        length = struct.pack("<Q", len(event))
        self._file.write(length + _checksum(length) + event + _checksum(event))


def _retire(path: Path) -> None:
    """TensorBoard's Python loader never gets past a file that vanishes under it. So one start empties a file,
    and the next removes it."""
    if path.stat().st_size > 0:
        os.truncate(path, 0)
    else:
        path.unlink()


def _value(tag: str, number: float) -> bytes:
    fp32 = array.array("f", [number]).tobytes()  # Where struct would raise, this overflows to infinity.
    return _field(_VALUE, _field(_TAG, tag.encode()) + _field(_SIMPLE_VALUE, fp32))


def _field(field: tuple[int, int], content: bytes) -> bytes:
    number, kind = field
    return _varint(number << 3 | kind) + (_varint(len(content)) if kind == _SIZED else b"") + content


@functools.lru_cache(maxsize=256)
def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _checksum(data: bytes) -> bytes:
    """CRC-32C, which zlib lacks, masked as TFRecord wants it."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
