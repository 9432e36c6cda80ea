"""Damages one file of a checkpoint at a time. A load must fail, or give exactly what was saved."""

import random
import re
import tempfile
from collections import Counter
from pathlib import Path

import dist_ckpt
from dist_ckpt.strategies.zarr import ZarrSaveShardedStrategy
from dist_ckpt.testing.samples import blank, matches
from dist_ckpt.tools import verify
from tests.stress.oracle import Fault, state_of
from tests.support.ranks import Ranks
from tests.support.s3 import BUCKET, prefix_of

TARGETS = ["torch_dist", "zarr", "zarr with zstd", "torch_dist on s3", "zarr on s3"]
KINDS = ["flip", "truncate", "delete", "swap", "zero", "append"]


class _Folder:
    def __init__(self, location):
        self.location, self.options = location, None

    def read_all(self):
        files = sorted(file for file in Path(self.location).rglob("*") if file.is_file())
        return {str(file.relative_to(self.location)): file.read_bytes() for file in files}

    def put(self, name, content):
        Path(self.location, name).unlink(missing_ok=True)
        if content is not None:
            Path(self.location, name).write_bytes(content)


class _Prefix:
    def __init__(self, s3):
        self.location, self.options, self._s3 = s3.url(), s3.options, s3

    def read_all(self):
        get = self._s3.client.get_object
        return {
            name: get(**self._key(name))["Body"].read() for name in self._s3.keys(self.location)
        }

    def put(self, name, content):
        if content is None:
            self._s3.client.delete_object(**self._key(name))
        else:
            self._s3.client.put_object(**self._key(name), Body=content)

    def _key(self, name):
        return {"Bucket": BUCKET, "Key": prefix_of(self.location) + name}


def strategy_of(target):
    return ZarrSaveShardedStrategy(zstd_level=3) if "zstd" in target else target.split()[0]


def _save(rank, target, location, options, serial):
    strategy = strategy_of(target)
    dist_ckpt.save(state_of(rank, 2, serial), location, strategy, storage_options=options)


def _role(name):
    return re.sub(r"^save-[^/]+", "save", name)


def _damaged(rng, kind, content, twin):
    """The file's new content, or None for no file."""
    # Headers and footers are a small part of a file, and have the most ways to go wrong.
    near = int(rng.expovariate(1 / 40))
    start = rng.choice([rng.randrange(1 << 30), near, -1 - near]) % max(len(content), 1)
    length = 1 << rng.randrange(13)
    before, after = content[:start], content[start:]
    if kind == "flip":
        return before + bytes(byte ^ 1 << rng.randrange(8) for byte in after[:1]) + after[1:]
    if kind == "zero":
        return before + bytes(len(after[:length])) + after[length:]
    if kind == "append":
        return content + rng.choice([rng.randbytes(length), bytes(length), twin])
    return {"truncate": rng.choice([before, before, b""]), "delete": None, "swap": twin}[kind]


def _loads(place, rank, size, **options):
    expected = state_of(rank, size, 2)
    options |= {"storage_options": place.options, "validate_access_integrity": False}
    try:
        loaded = dist_ckpt.load(blank(expected), place.location, **options)
    except dist_ckpt.CheckpointingException:
        return False
    if not matches(loaded, expected):
        raise Fault(f"Wrong values for rank {rank} of {size}")
    return True


def _judge(rng, place, load_options):
    is_loaded = _loads(place, 0, 1, **load_options)
    size = rng.randrange(2, 6)
    _loads(place, rng.randrange(size), size, **load_options)  # It reads only parts of the files.
    try:
        is_approved = verify(place.location, storage_options=place.options).ok
    except dist_ckpt.CheckpointingException:
        is_approved = False
    if is_approved and not is_loaded:
        raise Fault("verify finds nothing wrong with a checkpoint that does not load")
    if not is_loaded:
        return "error"
    return "right values" if is_approved else "right values, and verify objects"


def run_corruptions(target, count, seed, folder, s3, **load_options):
    """Returns counts by (heading, name)."""
    rng, counts = random.Random(f"{seed} {target}"), Counter()
    place = _Prefix(s3) if "s3" in target else _Folder(tempfile.mkdtemp(dir=folder))
    with Ranks(2) as world:
        world.run(_save, target, place.location, place.options, 1)
        twins = {_role(name): content for name, content in place.read_all().items()}
        world.run(_save, target, place.location, place.options, 2)
    files = place.read_all()
    while counts["corruptions", "all"] < count:
        name, kind = rng.choice(list(files)), rng.choice(KINDS)
        content = _damaged(rng, kind, files[name], twins[_role(name)])
        if content == files[name]:
            continue
        place.put(name, content)
        try:
            outcome = _judge(rng, place, load_options)
        except Exception as error:
            number = counts["corruptions", "all"] + 1
            raise Fault(f"{target}, corruption {number}, {kind} {name}: {error!r}") from error
        place.put(name, files[name])
        names = {"corruptions": "all", "damage": kind, "format": target, "outcome": outcome}
        counts.update(names.items())
    if _judge(rng, place, load_options) != "right values":
        raise Fault(f"{target}: the checkpoint is refused although it is whole again")
    return counts
