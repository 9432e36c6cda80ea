"""States for tests at a URL."""

import dist_ckpt
from dist_ckpt.testing.samples import blank, matches, model_state, slab, values

TOP_FILES = {".metadata", "common.pt", "metadata.json"}
ROWS = 2200  # Of 4 KB, which makes a file of two parts.
PLAIN_ROWS = 20  # A common state that is too large to be stored twice.


def state_of(rank, size, step, large=0, plain=0):
    """With `large`, each of that many ranks has a file that is uploaded in parts.

    The common state gets a tensor of `plain` rows.
    """
    state = model_state(rank, size, step)
    if plain:
        state["plain"] = values("plain", (plain, 1), step=step) + values("row", (1024,))
    if large:
        whole = values("large", (1, 1024), step=step).repeat(ROWS * large, 1)
        whole[:, 0] = values("column", (len(whole),), step=step)
        share = len(whole) // size
        state["large"] = slab("large", whole, 0, rank * share, (rank + 1) * share)
    return state


def save_at(rank, size, url, options, step, large=0, plain=0, **arguments):
    state = state_of(rank, size, step, large, plain)
    return dist_ckpt.save(state, url, storage_options=options, **arguments)


def step_at(url, options, large=0, **arguments):
    """The step that is stored, all of whose values must be that step's."""
    wanted = blank(state_of(0, 1, 0, large))
    loaded = dist_ckpt.load(wanted, url, storage_options=options, **arguments)
    plain = len(loaded.get("plain", ()))
    assert matches(loaded, state_of(0, 1, loaded["step"], large, plain))
    return loaded["step"]


def common_copies(s3, url):
    return sum(key.endswith("common.pt") for key in s3.keys(url))


def is_tidy(s3, url):
    """Whether there is one whole save, and nothing else."""
    keys = set(s3.keys(url))
    folders = {key.partition("/")[0] for key in keys - TOP_FILES}
    leftovers = s3.open_uploads(url) + [key for key in keys if "/claim" in key or "/probe" in key]
    return keys >= TOP_FILES and len(folders) == 1 and not leftovers
