"""The bytes before and after a tensor's own that make it a `torch.save` archive."""

from __future__ import annotations

import pickle
import struct
from functools import lru_cache

from zlib_ng.zlib_ng import crc32, crc32_combine

from dist_ckpt.geometry import Shape, row_major_strides
from dist_ckpt.serialization.archive import FIXED_MEMBERS, PICKLE

from . import opcodes

_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_DESCRIPTOR = struct.Struct("<4sIII")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_END = struct.Struct("<4sHHHHIIH")
_ZIP_VERSION = 20
_CRC_FOLLOWS_DATA = 0x08
_EPOCH = (0, 0x21)  # Midnight, 1 January 1980.
_ALIGNMENT = 64


class Frame:
    """Frames every tensor of one dtype and shape. Chunks are small enough not to need zip64."""

    def __init__(self, dtype: str, sizes: Shape, nbytes: int) -> None:
        head = directory = b""
        members = {PICKLE: _tensor_pickle(dtype, sizes, nbytes), **FIXED_MEMBERS}
        for member, data in members.items():
            name = f"archive/{member}".encode()
            directory += _central_entry(name, 0, crc32(data), len(data), len(head))
            head += _local_header(name, 0, crc32(data), len(data), b"") + data

        # The data goes last, so that its CRC is needed only after it has been written.
        name = b"archive/data/0"
        padding = -(len(head) + _LOCAL.size + len(name) + 4) % _ALIGNMENT
        extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
        entry = _central_entry(name, _CRC_FOLLOWS_DATA, 0, nbytes, len(head))
        self.head = head + _local_header(name, _CRC_FOLLOWS_DATA, 0, 0, extra)
        descriptor = _DESCRIPTOR.pack(b"PK\7\x08", 0, nbytes, nbytes)
        count, start = len(members) + 1, len(self.head) + nbytes + len(descriptor)
        end = _END.pack(b"PK\5\6", 0, 0, count, count, len(directory + entry), start, 0)
        self._around_crcs = (
            descriptor[:4],
            descriptor[8:] + directory + entry[:16],
            entry[20:] + end,
        )
        self.length = start + len(directory + entry + end)
        self._head_share = crc32_combine(crc32(self.head), 0, nbytes)

    def tail(self, crc_of_head_and_data: int) -> bytes:
        # CRCs are linear, so the head's share can be taken out without a second pass.
        data_crc = crc_of_head_and_data ^ self._head_share
        return data_crc.to_bytes(4, "little").join(self._around_crcs)


frame_for = lru_cache(maxsize=4096)(Frame)


def _local_header(name: bytes, flags: int, crc: int, size: int, extra: bytes) -> bytes:
    fields = (_ZIP_VERSION, flags, 0, *_EPOCH, crc, size, size, len(name), len(extra))
    return _LOCAL.pack(b"PK\3\4", *fields) + name + extra


def _central_entry(name: bytes, flags: int, crc: int, size: int, offset: int) -> bytes:
    fields = (_ZIP_VERSION, _ZIP_VERSION, flags, 0, *_EPOCH, crc, size, size, len(name))
    return _CENTRAL.pack(b"PK\1\2", *fields, 0, 0, 0, 0, 0, offset) + name


def _tensor_pickle(dtype: str, sizes: Shape, nbytes: int) -> bytes:
    storage = opcodes.tuple_of(
        [
            opcodes.string("storage"),
            opcodes.named("torch.storage", "UntypedStorage"),
            opcodes.string("0"),
            opcodes.string("cpu"),
            opcodes.integer(nbytes),
        ]
    )
    tensor = opcodes.call(
        opcodes.named("torch._utils", "_rebuild_tensor_v3"),
        storage + pickle.BINPERSID,
        opcodes.integer(0),
        opcodes.integers(sizes),
        opcodes.integers(row_major_strides(sizes)),
        pickle.NEWFALSE,
        opcodes.call(opcodes.named("collections", "OrderedDict")),
        opcodes.named("torch", dtype),
    )
    return opcodes.START + tensor + pickle.STOP
