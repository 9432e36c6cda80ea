"""Tensor subclasses of each kind, and models that hold torchao's."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_map

from dist_ckpt.testing.samples import same_bits


class Tagged(torch.Tensor):
    """Only adds a method."""

    def tag(self):
        return "tagged"


class Opaque(torch.Tensor):
    """As Transformer Engine's FP8 tensors: all but `copy_` and `detach` work on a temporary."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    copies = 0

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def of(cls, values):
        made = cls(torch.zeros(values.shape, dtype=torch.int8), 1.0)
        made.take(values)
        return made

    def take(self, values):
        self.scale = float(values.abs().max()) / 100
        self.codes.copy_((values / self.scale).round())

    def dense(self):
        return self.codes * self.scale

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        plain = tree_map(lambda x: x.dense() if isinstance(x, cls) else x, args)
        if op is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scale)
        if op is torch.ops.aten.copy_.default and isinstance(args[0], cls):
            Opaque.copies += 1
            args[0].take(plain[1])
            return args[0]
        return op(*plain, **(kwargs or {}))


class Flattening(Opaque):
    """Names its inner tensor, and keeps its scale in the context. Its `copy_` quantizes anew."""

    def __tensor_flatten__(self):
        return ["codes"], {"scale": self.scale}

    @classmethod
    def __tensor_unflatten__(cls, inner, context, size, stride):
        return cls(inner["codes"], context["scale"])


class Sealed(Opaque):
    """Gives its values to nobody."""

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scale)
        raise NotImplementedError(op)


def holding(tensor):
    model = nn.Module()
    model.weight = nn.Parameter(tensor, requires_grad=False)
    return model


def in_rows(local, mesh):
    """`DTensor.from_local` needs a view of it, which not all classes give."""
    spec = DTensor.from_local(torch.empty(local.shape, dtype=local.dtype), mesh, [Shard(0)])._spec
    return DTensor(local, spec, requires_grad=False)


def quantized(kind, seed, rows=64, block=64):
    from torchao import quantization
    from torchao.prototype import quantized_training
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, rows)).bfloat16()
    if kind == "NF4":
        model[0].weight = nn.Parameter(to_nf4(model[0].weight.detach(), block, 16), False)
    elif kind == "trainable":
        quantization.quantize_(model, quantized_training.int8_weight_only_quantized_training())
    elif kind != "plain":
        quantization.quantize_(model, getattr(quantization, f"{kind}WeightOnlyConfig")())
    return model


def identical(a, b):
    """In type and in every bit of this rank's part, down through inner tensors."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(identical(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(identical, a, b))
    if type(a) is not type(b):
        return False
    if isinstance(a, DTensor):
        return a.placements == b.placements and identical(a._local_tensor, b._local_tensor)
    if hasattr(a, "__tensor_flatten__"):
        return all(identical(getattr(a, n), getattr(b, n)) for n in a.__tensor_flatten__()[0])
    return same_bits(a, b) if isinstance(a, torch.Tensor) else a == b
