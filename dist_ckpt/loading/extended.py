"""A checkpoint's tensors together with its plain tensors and the other names of tied ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..geometry import Box
from ..plugins.reading import CheckpointReader, ReadJob
from ..state.notes import TIES
from .common_file import CommonFile


class ExtendedReader(CheckpointReader):
    def __init__(self, reader: CheckpointReader, common: CommonFile) -> None:
        self._reader, self._common = reader, common
        tensors = {**reader.tensors, **{key: plain.info for key, plain in common.tensors.items()}}
        self.ties: Mapping[str, str] = {
            alias: key
            for alias, key in common.notes.get(TIES, {}).items()
            if alias not in tensors and key in reader.tensors
        }
        aliases = {alias: tensors[key] for alias, key in self.ties.items()}
        super().__init__(tensors | aliases, reader.object_keys)

    def chunks(self, key: str) -> Sequence[Box]:
        if key not in self._common.tensors:
            return self._reader.chunks(self.ties.get(key, key))
        shape = self.tensors[key].shape
        return () if 0 in shape else (Box.whole(shape),)

    def read(self, job: ReadJob) -> None:
        plain = self._common.tensors
        for read in job.tensors:
            read.key = self.ties.get(read.key, read.key)
        self._reader.read(replace(job, tensors=[r for r in job.tensors if r.key not in plain]))
        self._common.read_tensors([read for read in job.tensors if read.key in plain], job)
