"""A stand-in for CUDA whose copies finish as late as they may, and the same helpers for a real GPU.

The stand-in's tensors lie on the host, and only say that they are on device 1. A copy runs when
something waits for it, and not before, so a missing fence shows as a wrong value.
"""

import threading
import weakref
from collections import deque
from contextlib import contextmanager

import torch

DEVICE = torch.device("cuda", 1)
_BASE = torch._C.TensorBase


def _is_on_device(tensor):
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_plain and hasattr(tensor.untyped_storage(), "is_on_device")


class RealGpu:
    def put(self, tensor):
        return tensor.cuda()

    def adopt(self, module):
        return module.cuda()

    def adopt_state(self, optimizer):
        pass

    def get(self, tensor):
        return tensor.cpu()

    def later(self, work):
        matrix = torch.ones(4096, 4096, device="cuda")
        for _ in range(20):
            matrix @ matrix
        work()

    @contextmanager
    def slow(self):
        yield


class _Thread(threading.local):
    device = 0
    stream = None
    error = 0


class _Stream:
    def __init__(self):
        self.queue = deque()
        self.given = self.done = 0

    def add(self, work):
        self.queue.append(work)
        self.given += 1

    def run_until(self, count):
        while self.done < count:
            self.done += 1
            self.queue.popleft()()


class StandIn:
    def __init__(self, monkeypatch):
        self.contexts, self.faults, self.windows = set(), [], {}
        self.bus_copies = self.most_queued = self.most_streams = 0
        self.used, self.peak = {"device": 0, "pinned": 0}, {"device": 0, "pinned": 0}
        self.limit = {"device": 1 << 40, "pinned": 1 << 40}
        self.pinning_threads = set()
        self.thread = _Thread()
        self._default, self._streams = _Stream(), weakref.WeakSet()
        self._lock, self._gate = threading.RLock(), threading.Event()
        self._gate.set()
        self._empty = torch.empty
        self._patch(monkeypatch)

    def put(self, tensor):
        tensor = self._empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
        tensor.untyped_storage().is_on_device = True
        return tensor

    def adopt(self, module):
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.untyped_storage().is_on_device = True
        return module

    def adopt_state(self, optimizer):
        for state in optimizer.state.values():
            for tensor in (own for own in state.values() if own.ndim):
                tensor.untyped_storage().is_on_device = True

    def get(self, tensor):
        """As a kernel on the default stream would see it: other streams' copies stay undone."""
        self._drain(self._default)
        return _BASE.copy_(self._empty(tensor.shape, dtype=tensor.dtype), tensor.detach())

    def later(self, work):
        self._default.add(work)

    @contextmanager
    def slow(self):
        """For a moment, no other thread sees a copy end."""
        self._gate.clear()
        timer = threading.Timer(0.5, self._gate.set)
        timer.start()
        yield
        timer.join()

    def is_slow(self):
        return not self._gate.is_set()

    # What a thread does with torch.cuda.

    def _touch(self):
        self.contexts.add(self.thread.device)

    def _current(self):
        return self.thread.stream or self._default

    def _drain(self, stream, count=None):
        with self._lock, torch.inference_mode():
            own, self.thread.stream = self.thread.stream, self._RUNNING
            try:
                stream.run_until(stream.given if count is None else count)
            finally:
                self.thread.stream = own

    _RUNNING = object()

    def _patch(self, monkeypatch):
        cuda = self

        class Stream(_Stream):
            def __init__(self, device):
                super().__init__()
                cuda._touch()
                cuda._streams.add(self)
                cuda.most_streams = max(cuda.most_streams, len(cuda._streams))

            def wait_stream(self, other):
                count = other.given
                self.add(lambda: other.run_until(count))

        class Event:
            def __init__(self, blocking):
                pass

            def record(self, stream):
                self.stream, self.count = stream, stream.given

            def synchronize(self):
                cuda._touch()
                if threading.current_thread() is not threading.main_thread():
                    cuda._gate.wait()
                cuda._drain(self.stream, self.count)

        @contextmanager
        def setting(name, value):
            before = getattr(self.thread, name)
            setattr(self.thread, name, value)
            try:
                yield
            finally:
                setattr(self.thread, name, before)

        def on_stream(stream):
            self._touch()
            return setting("stream", stream)

        for name, value in {
            "Stream": Stream,
            "Event": Event,
            "stream": on_stream,
            "device": lambda device: setting("device", device.index),
            "set_device": lambda device: setattr(self.thread, "device", device.index),
            "current_stream": lambda device: self._current(),
            # Only the trainer's, which is stricter: what we queue needs a fence of its own.
            "synchronize": lambda device: self._drain(self._default),
            "cudart": lambda: self,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        for name, value in {
            "is_cuda": property(_is_on_device),
            "is_cpu": property(lambda own: not _is_on_device(own) and _BASE.is_cpu.__get__(own)),
            "device": property(lambda own: DEVICE if own.is_cuda else _BASE.device.__get__(own)),
            "get_device": lambda own: DEVICE.index if own.is_cuda else -1,
            "copy_": lambda *arguments, **options: self._copy(*arguments, **options),
        }.items():
            monkeypatch.setattr(torch.Tensor, name, value, raising=False)
        monkeypatch.setattr(torch, "empty", self._allocate)
        monkeypatch.setattr(torch, "_foreach_copy_", lambda *lists: [*map(self._copy, *lists)])

    def cudaHostRegister(self, address, length, flags):
        self._touch()
        self.pinning_threads.add(threading.current_thread())
        if sum(self.windows.values()) + length > self.limit["pinned"]:
            self.thread.error = 2
            return 2
        self.windows[address] = length
        return 0

    def cudaHostUnregister(self, address):
        self._touch()
        del self.windows[address]
        return 0

    def _allocate(self, *size, device=None, pin_memory=False, **options):
        kind = "pinned" if pin_memory else "device" if device == DEVICE else None
        tensor = self._empty(*size, device="cpu" if kind else device, **options)
        if kind:
            self._touch()
            if self.used[kind] + tensor.nbytes > self.limit[kind]:
                raise (RuntimeError if pin_memory else torch.cuda.OutOfMemoryError)("No memory")
            tensor.view(-1).view(torch.uint8).fill_(0xA5)
            setattr(tensor.untyped_storage(), "is_slab" if pin_memory else "is_on_device", True)
            self._count(kind, tensor.nbytes)
            weakref.finalize(tensor.untyped_storage(), self._count, kind, -tensor.nbytes)
        return tensor

    def _count(self, kind, nbytes):
        self.used[kind] += nbytes
        self.peak[kind] = max(self.peak[kind], self.used[kind])

    def _is_pinned(self, tensor):
        start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        met = [(at, n) for at, n in list(self.windows.items()) if at < end and start < at + n]
        if met and not met[0][0] <= start <= end <= met[0][0] + met[0][1]:
            raise RuntimeError("CUDA error: invalid argument")
        return bool(met) or hasattr(tensor.untyped_storage(), "is_slab")

    def _copy(self, target, source, non_blocking=False):
        stream = self._current()
        if stream is self._RUNNING or not (target.is_cuda or source.is_cuda):
            return _BASE.copy_(target, source)
        if hosted := [own for own in (target, source) if not own.is_cuda]:
            self.bus_copies += 1
            if not (self._is_pinned(hosted[0]) and non_blocking):
                self._drain(stream)
                return _BASE.copy_(target, source)
        if stream is self._default:  # The allocator keeps to this stream's order.
            stream.add(lambda: _BASE.copy_(target, source))
            self._drain(stream, None if len(stream.queue) == 1 else 0)
        else:
            ends = self._unowned(target), self._unowned(source)
            stream.add(lambda: _BASE.copy_(ends[0](), ends[1]()))
            self.most_queued = max(self.most_queued, len(stream.queue))
        return target

    def _unowned(self, tensor):
        """A queued copy keeps no device memory alive."""
        if not tensor.is_cuda:
            return lambda: tensor
        storage, dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
        place, is_conj = (tensor.storage_offset(), tensor.shape, tensor.stride()), tensor.is_conj()

        def again():
            if storage() is None:
                self.faults.append("A copy has used memory that was freed")
                return self._empty(place[1], dtype=dtype)
            found = self._empty(0, dtype=dtype).set_(storage(), *place)
            return found.conj() if is_conj else found

        return again
