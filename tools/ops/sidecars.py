"""The config and tokenizer files that travel with a Hugging Face model's weights."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from dist_ckpt import CheckpointCorruptError
from dist_ckpt.commit.files import Content, delete_drafts, draft_file
from dist_ckpt.commit.record import COMMON_PT, MEGATRON_JSON, is_save_folder
from dist_ckpt.memory import dtype_name
from dist_ckpt.storage.store import Store, copy_into

from .source import Source
from .wording import abridge

CONFIG = "config.json"
_CONFIGS = {CONFIG, "adapter_config.json"}
_VERL_CONFIG, VERL_FOLDER = "fsdp_config.json", "huggingface"
_MODEL_FILE = re.compile(r"(adapter_|(diffusion_)?pytorch_)?model[.-].*")
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot|onnx|onnx_data|tflite|gguf|distcp)"
    r"|.*\.index(\.\w+)?\.json|metadata\.json|integrity\.json"
)
TOKENIZER = re.compile(r"(tokenizer|tekken|vocab)\.json|vocab\.txt|.*\.(model(\.v\w+)?|tiktoken)")
_ABOUT_MODEL = re.compile(
    r"(generation_|tokenizer_)?config\.json|(special_tokens_map|added_tokens)\.json|merges\.txt"
    r"|chat_template\.(jinja|json)|(configuration|modeling|tokenization)_\w+\.py|(LICENSE|NOTICE).*"
)
LARGEST_CONFIG = 16 << 20
MODEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def files_beside(source: Source, dtype: torch.dtype | None) -> SidecarFiles:
    """All that lies beside a Hugging Face model travels, except other weights."""
    store = source.store
    own = {file.name.partition("/")[0] for file in source.checkpoint.files()}
    is_file = source.checkpoint.is_file
    # A file in a folder of unrelated ones has no companions.
    listed = store.list() if not is_file or any(map(_MODEL_FILE.fullmatch, own)) else []
    beside = [name for name in listed if name not in own and _is_visible(name)]
    bookkeeping = (MEGATRON_JSON, "integrity.json", COMMON_PT)
    folder, held = "", beside
    if not is_file and _VERL_CONFIG in beside and store.size(f"{VERL_FOLDER}/{CONFIG}"):
        folder, held = f"{VERL_FOLDER}/", store.list(VERL_FOLDER)
        beside = [name for name in beside if name not in (_VERL_CONFIG, VERL_FOLDER)]
    is_model = not _CONFIGS.isdisjoint(held)
    names = [
        name
        for name in held
        if is_model and not _WEIGHTS.fullmatch(name) and store.size(folder + name) is not None
    ]
    if folder:
        beside += [folder + name for name in held if name not in names]
    others = [] if is_file else [name for name in beside if name not in (*names, *bookkeeping)]
    return SidecarFiles(store, folder, names, others, dtype)


def config_and_tokenizer(store: Store, folder: str, dtype: torch.dtype | None) -> SidecarFiles:
    """Of another model's folder, only what also describes these weights travels."""
    held = store.list(folder.rstrip("/"))
    held = [name for name in held if _is_visible(name) and not _WEIGHTS.fullmatch(name)]
    known = (name for name in held if TOKENIZER.fullmatch(name) or _ABOUT_MODEL.fullmatch(name))
    names = [name for name in known if store.size(folder + name) is not None]
    others = [name for name in held if name not in names]
    label = f"Files in {store.path(folder.rstrip('/'))}"
    return SidecarFiles(store, folder, names, others, dtype, label)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and not is_save_folder(name)


class SidecarFiles:
    """`names` are the files in `folder` that travel, and `others` what else lies there."""

    def __init__(
        self,
        store: Store,
        folder: str,
        names: list[str],
        others: list[str],
        dtype: torch.dtype | None,
        label: str = "Files beside the checkpoint",
    ) -> None:
        self.names, self.others = names, others
        self._store, self._folder, self._label = store, folder, label
        self._dtype = dtype if dtype in MODEL_DTYPES else None
        self._drafts: list[Callable[[], None]] = []

    def left_out(self, *, travel: bool) -> list[str]:
        names = self.others if travel else self.names + self.others
        return [f"{self._label}: {abridge(names)}"] if names else []

    def draft(self, store: Store, stack: ExitStack) -> None:
        """Copy the files now, so that little can fail once the weights are replaced."""
        delete_drafts(store)
        for name in self.names:
            size = self._store.existing_size(self._folder + name)
            content: Content = partial(copy_into, self._store, self._folder + name)
            if name == CONFIG and self._dtype is not None and size <= LARGEST_CONFIG:
                content = self._config_with(self._dtype)
            self._drafts.append(stack.enter_context(draft_file(store, name, content, size)))

    def publish(self) -> None:
        for publish in self._drafts:
            publish()

    def _config_with(self, dtype: torch.dtype) -> bytes:
        """transformers casts the weights to the dtype that the config names."""

        def retyped(fields: dict[str, object]) -> dict[str, object]:
            named = [key for key in ("dtype", "torch_dtype") if isinstance(fields.get(key), str)]
            return fields | dict.fromkeys(named, dtype_name(dtype))

        try:
            config = json.loads(self._store.read_bytes(self._folder + CONFIG), object_hook=retyped)
        except (ValueError, RecursionError) as error:
            raise CheckpointCorruptError(
                f"{self._store.path(self._folder + CONFIG)} is damaged ({error})"
            ) from error
        return json.dumps(config, indent=2).encode() + b"\n"
