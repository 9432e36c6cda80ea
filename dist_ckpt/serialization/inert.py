"""Reads a large pickle of records as plain data, without calling or hashing anything it names.

The C unpickler can be made to allocate gigabytes or to overflow the stack, and the Python one is
much slower than this loop.
"""

from __future__ import annotations

import io
import pickletools
import struct
from typing import Any

from ..memory import find_dtype

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}
_int32 = struct.Struct("<i").unpack_from
_INTEGER_TYPES = ("i4", "i8")
_DICTS = ("collections.OrderedDict", "collections.defaultdict")


class Record:
    """A global, or what calling it would have made. `state` is what would have been set on that."""

    __slots__ = ("state", "type_name")

    def __init__(self, type_name: str) -> None:
        self.type_name = type_name
        self.state: Any = None


def unpickle_inert(data: bytes) -> Any:
    """All but containers, sizes and dtypes become `Record`s, and sets become lists. A dict's
    keys become records too unless they are strings. Use it under `parsing`."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    push, pop, file, at = stack.append, stack.pop, io.BytesIO(data), 0
    while True:  # The most frequent opcodes come first.
        code = data[at]
        at += 1
        if code == 0x94:  # MEMOIZE
            memo[len(memo)] = stack[-1]
        elif code == 0x68:  # BINGET
            push(memo[data[at]])
            at += 1
        elif code == 0x6A:  # LONG_BINGET
            push(memo[_int32(data, at)[0]])
            at += 4
        elif code == 0x4B:  # BININT1
            push(data[at])
            at += 1
        elif code in _CONSTANTS:
            push(_CONSTANTS[code])
        elif 0x85 <= code <= 0x87:  # TUPLE1 to TUPLE3
            stack[0x84 - code :] = [tuple(stack[0x84 - code :])]
        elif code == 0x28:  # MARK
            marks.append(len(stack))
        elif code == 0x81:  # NEWOBJ
            pop()
            stack[-1] = Record(stack[-1].type_name)
        elif code == 0x62:  # BUILD
            state = pop()
            if type(stack[-1]) is Record:
                stack[-1].state = state
        elif code == 0x7D:  # EMPTY_DICT
            push({})
        elif code in (0x75, 0x73):  # SETITEMS, SETITEM
            first = marks.pop() if code == 0x75 else len(stack) - 2
            if type(target := stack[first - 1]) is dict:
                for position in range(first, len(stack), 2):
                    is_safe = type(key := stack[position]) is str or type(key) is Record
                    target[key if is_safe else Record("key")] = stack[position + 1]
            del stack[first:]
        elif code == 0x52:  # REDUCE
            args = pop()
            stack[-1] = _call(stack[-1].type_name, args)
        elif code == 0x4D:  # BININT2
            push(data[at] | data[at + 1] << 8)
            at += 2
        elif code == 0x4A:  # BININT
            push(_int32(data, at)[0])
            at += 4
        elif code == 0x74:  # TUPLE
            first = marks.pop()
            stack[first:] = [tuple(stack[first:])]
        elif code == 0x2E:  # STOP
            [value] = stack
            return value
        elif code in _OPCODES:
            opcode = _OPCODES[code]
            file.seek(at)
            argument = opcode.arg.reader(file) if opcode.arg else None
            at = file.tell()
            _rare_step(opcode, argument, stack, marks, memo)
        else:
            raise ValueError(f"byte {at - 1} is no opcode of a pickle")


def _rare_step(
    opcode: pickletools.OpcodeInfo,
    argument: Any,
    stack: list[Any],
    marks: list[int],
    memo: dict[int, Any],
) -> None:
    name = opcode.name
    if name in ("BINPUT", "LONG_BINPUT"):
        memo[argument] = stack[-1]
    elif name == "GLOBAL":
        stack.append(_global(*argument.split(" ")))
    elif argument is not None and opcode.stack_after and opcode.proto and "EXT" not in name:
        stack.append(argument)  # A number, a string or bytes.
    elif name in ("EMPTY_LIST", "EMPTY_SET"):
        stack.append([])
    elif name in ("APPEND", "APPENDS", "ADDITEMS"):
        first = len(stack) - 1 if name == "APPEND" else marks.pop()
        if type(stack[first - 1]) is list:
            stack[first - 1] += stack[first:]
        del stack[first:]
    elif name in ("FROZENSET", "LIST"):
        first = marks.pop()
        stack[first:] = [stack[first:]]
    elif name == "STACK_GLOBAL":
        stack[-2:] = [_global(*stack[-2:])]
    elif name == "NEWOBJ_EX":
        stack[-3:] = [Record(stack[-3].type_name)]
    elif name in ("POP", "POP_MARK"):
        del stack[-1 if name == "POP" else marks.pop() :]
    elif name not in ("PROTO", "FRAME"):
        raise ValueError(f"the pickle uses {name}, which Python 3 does not write for records")


def _global(module: object, name: object) -> Any:
    if type(module) is not str or type(name) is not str or len(module) + len(name) > 1000:
        raise ValueError("the pickle names a global by something that is no name")
    return (find_dtype(name) if module == "torch" else None) or Record(f"{module}.{name}")


def _call(name: str, args: Any) -> Any:
    if name == "torch.Size":
        [sizes] = args
        return sizes if type(sizes) is tuple else tuple(sizes[:100])
    # Megatron's shapes can hold numpy's integers.
    if name == "numpy.dtype" and args[0] in _INTEGER_TYPES:
        return Record(args[0])
    if name.endswith(".multiarray.scalar") and args[0].type_name in _INTEGER_TYPES:
        return int.from_bytes(args[1][:8], "little", signed=True)
    if name == "_codecs.encode":
        return args[0][:8].encode("latin1")  # How protocol 2 spells the bytes of those integers.
    return {} if name in _DICTS else Record(name)
