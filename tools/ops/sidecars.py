"""The config and tokenizer files that travel with a Hugging Face model's weights."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from dist_ckpt import CheckpointCorruptError
from dist_ckpt.commit.files import delete_drafts, draft_file
from dist_ckpt.commit.record import COMMON_PT, MEGATRON_JSON, is_save_folder
from dist_ckpt.memory import dtype_name
from dist_ckpt.storage.store import FileWriter, Store

from .source import Source
from .wording import some_of

_CONFIG = "config.json"
_CONFIGS = {_CONFIG, "adapter_config.json"}
_VERL_CONFIG, _VERL_FOLDER = "fsdp_config.json", "huggingface"
_MODEL_FILE = re.compile(r"(adapter_|(diffusion_)?pytorch_)?model[.-].*")
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|onnx|onnx_data|tflite|gguf|distcp)"
    r"|.*\.index(\.\w+)?\.json|metadata\.json|integrity\.json"
)
_LARGEST_CONFIG = 16 << 20
_MODEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class SidecarFiles:
    """`names` are the files that travel, and `others` what else lies beside the checkpoint."""

    def __init__(self, source: Source, dtype: torch.dtype | None) -> None:
        self._store = store = source.store
        self._piece_bytes = source.piece_bytes
        self._dtype = dtype if dtype in _MODEL_DTYPES else None
        self._drafts: list[Callable[[], None]] = []
        own = {file.name.partition("/")[0] for file in source.checkpoint.files()}
        is_file = source.checkpoint.is_file
        # A file in a folder of unrelated ones has no companions.
        listed = store.list() if not is_file or any(map(_MODEL_FILE.fullmatch, own)) else []
        beside = [
            name
            for name in listed
            if name not in own and not name.startswith(".") and not is_save_folder(name)
        ]
        bookkeeping = (MEGATRON_JSON, "integrity.json", COMMON_PT)
        self._folder, held = "", beside
        if not is_file and _VERL_CONFIG in beside and store.size(f"{_VERL_FOLDER}/{_CONFIG}"):
            self._folder, held = f"{_VERL_FOLDER}/", store.list(_VERL_FOLDER)
            beside = [name for name in beside if name not in (_VERL_CONFIG, _VERL_FOLDER)]
        is_model = not _CONFIGS.isdisjoint(held)
        self.names = [
            name
            for name in held
            if is_model
            and not _WEIGHTS.fullmatch(name)
            and store.size(self._folder + name) is not None
        ]
        if self._folder:
            beside += [self._folder + name for name in held if name not in self.names]
        others = [name for name in beside if name not in (*self.names, *bookkeeping)]
        self.others = [] if is_file else others

    def left_out(self, *, travel: bool) -> list[str]:
        names = self.others if travel else self.names + self.others
        return [f"Files beside the checkpoint: {some_of(names)}"] if names else []

    def draft(self, store: Store, stack: ExitStack) -> None:
        """Copy the files now, so that little can fail once the weights are replaced."""
        delete_drafts(store)
        for name in self.names:
            size = self._store.existing_size(self._folder + name)
            draft = draft_file(store, name, partial(self._copy, name, size), size)
            self._drafts.append(stack.enter_context(draft))

    def publish(self) -> None:
        for publish in self._drafts:
            publish()

    def _copy(self, name: str, size: int, file: FileWriter) -> None:
        if name == _CONFIG and self._dtype is not None and size <= _LARGEST_CONFIG:
            file.write([self._config_with(self._dtype)])
            return
        for offset in range(0, size, self._piece_bytes):
            length = min(self._piece_bytes, size - offset)
            file.write([self._store.read_bytes(self._folder + name, offset, length)])

    def _config_with(self, dtype: torch.dtype) -> bytes:
        """transformers casts the weights to the dtype that the config names."""

        def retyped(fields: dict[str, object]) -> dict[str, object]:
            named = [key for key in ("dtype", "torch_dtype") if isinstance(fields.get(key), str)]
            return fields | dict.fromkeys(named, dtype_name(dtype))

        try:
            config = json.loads(self._store.read_bytes(self._folder + _CONFIG), object_hook=retyped)
        except (ValueError, RecursionError) as error:
            raise CheckpointCorruptError(
                f"{self._store.path(self._folder + _CONFIG)} is damaged ({error})"
            ) from error
        return json.dumps(config, indent=2).encode() + b"\n"
