"""Finds the folder that a name on the Hugging Face Hub stands for."""

from __future__ import annotations

import json
import os
import re
from functools import partial
from pathlib import Path

from transformers import utils
from transformers.utils.hub import cached_file, cached_files

from ..errors import CheckpointNotFoundError
from ..storage.location import Location

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# In the order in which transformers prefers them.
WEIGHT_FILES = (
    utils.SAFE_WEIGHTS_NAME,
    utils.SAFE_WEIGHTS_INDEX_NAME,
    utils.WEIGHTS_NAME,
    utils.WEIGHTS_INDEX_NAME,
)


def is_hub_name(location: Location) -> bool:
    is_name = isinstance(location, str) and _NAME.fullmatch(location)
    return bool(is_name) and not os.path.lexists(location)


def download(name: str, revision: str | None) -> Path:
    """Brings the config and one set of weights into the cache. The folder's name is the commit."""
    try:
        folder = Path(str(cached_file(name, utils.CONFIG_NAME, revision=revision))).parent
        fetch = partial(
            cached_file, name, revision=folder.name, _raise_exceptions_for_missing_entries=False
        )
        fetch(utils.GENERATION_CONFIG_NAME)
        weights = next(filter(None, map(fetch, WEIGHT_FILES)), "")
        if weights.endswith(".json"):
            shards = set(json.loads(Path(weights).read_bytes())["weight_map"].values())
            cached_files(name, sorted(shards), revision=folder.name)
    except OSError as error:
        raise CheckpointNotFoundError(
            f"There is no folder {name}, and the Hub does not give it: {error}"
        ) from error
    return folder
