"""The bytes before and after a tensor's own that make it a `torch.save` archive."""

from __future__ import annotations

import pickle
from functools import lru_cache

from zlib_ng.zlib_ng import crc32, crc32_combine

from dist_ckpt.plugins.toolkit import (
    CRC_FOLLOWS_DATA,
    FIXED_MEMBERS,
    PICKLE,
    Shape,
    aligned_header,
    descriptor,
    directory_entry,
    end_records,
    row_major_strides,
    whole_member,
)

from . import opcodes


class Frame:
    """Frames every tensor of one dtype and shape. Chunks are small enough not to need zip64."""

    def __init__(self, dtype: str, sizes: Shape, nbytes: int) -> None:
        head = directory = b""
        members = {PICKLE: _tensor_pickle(dtype, sizes, nbytes), **FIXED_MEMBERS}
        for member, data in members.items():
            name = f"archive/{member}".encode()
            directory += directory_entry(name, 0, crc32(data), len(data), len(head))
            head += whole_member(name, data)

        # The data goes last, so that its CRC is needed only after it has been written.
        name = b"archive/data/0"
        entry = directory_entry(name, CRC_FOLLOWS_DATA, 0, nbytes, len(head))
        self.head = head + aligned_header(name, nbytes, len(head))
        trailer = descriptor(0, nbytes)
        start = len(self.head) + nbytes + len(trailer)
        end = end_records(len(members) + 1, len(directory + entry), start)
        self._around_crcs = (trailer[:4], trailer[8:] + directory + entry[:16], entry[20:] + end)
        self.length = start + len(directory + entry + end)
        self.head_crc = crc32(self.head)
        self._head_share = crc32_combine(self.head_crc, 0, nbytes)

    def tail(self, crc_of_head_and_data: int) -> bytes:
        # CRCs are linear, so the head's share can be taken out without a second pass.
        data_crc = crc_of_head_and_data ^ self._head_share
        return data_crc.to_bytes(4, "little").join(self._around_crcs)


frame_for = lru_cache(maxsize=4096)(Frame)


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
