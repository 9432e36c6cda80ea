"""torchdata's StatefulDataLoader goes on from the same sample at another world size."""

from itertools import islice

import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import dist_ckpt
from dist_ckpt import CheckpointLayoutError, CheckpointWarning, PerRank, resize_loader

DATA = list(range(96))
SAMPLERS = [DistributedSampler, StatefulDistributedSampler]


def loader_for(rank, size, kind=DistributedSampler, data=DATA, **options):
    sampler = kind(data, size, rank, seed=5)
    sampler.set_epoch(2)
    return StatefulDataLoader(data, sampler=sampler, **{"batch_size": 2} | options)


def take(loader, batches=None):
    return [
        n for batch in islice(loader, batches) for n in torch.as_tensor(batch).view(-1).tolist()
    ]


def dealt(shares):
    return [n for turn in zip(*shares, strict=True) for n in turn]


def go_on(rank, size, path, batches, kind, options):
    loader = loader_for(rank, size, kind, **options)
    state = {"loader": PerRank(loader, on_resize=resize_loader(loader))}
    if path.exists():
        dist_ckpt.load(state, path)
    taken = take(loader, batches)
    dist_ckpt.save(state, path)
    return taken


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("workers", [(0, 0, 0), (2, 0, 1)])
def test_an_epoch_is_the_same_across_three_world_sizes(ranks, path, kind, workers):
    seen = []
    for size, batch, batches, count in zip(
        (2, 3, 4), (3, 2, 5), (4, 4, None), workers, strict=True
    ):
        options = {"batch_size": batch, "num_workers": count}
        options |= {"multiprocessing_context": "fork"} if count else {}
        seen += dealt(ranks(size).run(go_on, size, path, batches, kind, options))
    assert seen == take(loader_for(0, 1))


def resized(old, new, batches, **options):
    """What the old ranks take, and the new ranks' loaders."""
    loaders = [loader_for(rank, old, **options) for rank in range(old)]
    taken = dealt([take(loader, batches) for loader in loaders])
    states = [loader.state_dict() for loader in loaders]
    loaders = [loader_for(rank, new, **options) for rank in range(new)]
    for loader in loaders:
        loader.load_state_dict(resize_loader(loader)(states))
    return taken, loaders


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("batch_size", [None, 4])
def test_the_next_epoch_is_whole(kind, batch_size):
    taken, loaders = resized(2, 3, 6, kind=kind, batch_size=batch_size)
    order = take(loader_for(0, 1))
    assert taken + dealt(map(take, loaders)) == order
    assert dealt(map(take, loaders)) == order


def test_samples_that_cannot_be_dealt_evenly_come_again_with_a_warning():
    with pytest.warns(CheckpointWarning, match="last 2 again"):
        taken, loaders = resized(2, 3, 5)
    assert taken[:-2] + dealt(map(take, loaders)) == take(loader_for(0, 1))


@pytest.mark.parametrize("kind", SAMPLERS)
def test_at_the_end_of_an_epoch_it_does_as_at_the_same_size(kind):
    data = list(range(13))  # Padded to 14, and then to 15.
    for batches in (4, None):  # With None, the loader has seen its end.
        control = loader_for(0, 2, kind, data)
        control.load_state_dict(state_after(loader_for(0, 2, kind, data), batches))
        loaders = resized(2, 3, batches, kind=kind, data=data)[1]
        for _ in range(2):  # Whether an empty pass comes first is torchdata's choice.
            assert {*dealt(map(take, loaders))} == ({*data} if take(control) else set())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Blocks(DistributedSampler):
    def __iter__(self):
        return iter(DATA[self.rank * 48 :][:48])


def state_after(loader, batches):
    take(loader, batches)
    return loader.state_dict()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: StatefulDataLoader(Stream()), "only a DistributedSampler"),
        (lambda: StatefulDataLoader(DATA, shuffle=True), "only a DistributedSampler"),
        (lambda: loader_for(0, 2, Blocks), "only a DistributedSampler"),
        (lambda: StatefulDataLoader(DATA, batch_sampler=BatchSampler(DATA, 2, False)), "batch_s"),
        (lambda: loader_for(0, 2, num_workers=1, snapshot_every_n_steps=2), "between two"),
    ],
)
def test_other_samplers_are_refused(make, message):
    with pytest.raises(CheckpointLayoutError, match=message):
        resize_loader(make())([state_after(make(), 3)])


def test_positions_that_are_no_start_of_the_order_are_refused():
    resize = resize_loader(loader_for(0, 3))
    with pytest.raises(CheckpointLayoutError, match="different numbers"):
        resize([state_after(loader_for(rank, 2), 1 + rank) for rank in range(2)])
    for other in (StatefulDataLoader(DATA, shuffle=True), StatefulDataLoader(Stream())):
        with pytest.raises(CheckpointLayoutError, match="had no DistributedSampler"):
            resize([state_after(other, 3)])
