"""Interprets a pickle as data. Nothing that it names is imported or called.

`pickle.Unpickler` will not do, even with `find_class` replaced: it sizes its memo by a number in the file.
"""

import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any

from launcher.checkpoints.formats.damage import require, require_counts, require_few

MOST_PICKLE_BYTES = 16 << 20  # GPT-J-6B's is under 100 kB
_OPCODES_AN_ENTRY = 12  # a tensor takes at least as many
_LONGEST_NAME = 1000
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = {
    *("INT", "LONG", "BININT", "BININT1", "BININT2", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "STRING", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_TUPLES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_DICTS = ("collections.OrderedDict", "collections.defaultdict")

Builder = Callable[..., Any]


@dataclass(eq=False, repr=False, slots=True)
class Placeholder:
    """What stands for a class or function that a pickle names, or for the result of calling one."""

    name: str  # such as argparse.Namespace
    arguments: Any = None  # of the call; None for the class or function itself
    state: Any = None  # usually a dictionary of the object's attributes
    items: dict[Any, Any] = field(default_factory=dict)  # of a subclass of dict, or by position of one of list

    def __repr__(self) -> str:
        return f"<{self.name}>"


def entries_in(value: object) -> Mapping[Any, Any]:
    """A dictionary's entries, or an object's attributes. Other values have none."""
    if isinstance(value, Placeholder):
        value = value.items or value.state
    return value if isinstance(value, dict) else {}


def unpickle(
    pickled: IO[bytes], builders: Mapping[str, Builder] | None = None, load_persistent: Builder | None = None
) -> Any:
    """A pickle's value. `builders` stand in for functions, by name. Sets become lists. The value may hold itself."""
    machine = _Machine(builders or {}, load_persistent)
    for count, (opcode, argument, _) in enumerate(pickletools.genops(pickled)):
        require_few(count // _OPCODES_AN_ENTRY)
        machine.run(opcode.name, argument)
    return machine.stack.pop()


class _Machine:
    """The stack machine that a pickle is a program for."""

    def __init__(self, builders: Mapping[str, Builder], load_persistent: Builder | None) -> None:
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._builders = builders
        self._load_persistent = load_persistent
        self._objects = 0

    def run(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "BINPUT" | "LONG_BINPUT" | "PUT":
                require_counts(argument)
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._take()
            case "APPEND" | "APPENDS" | "ADDITEMS":
                self._append(self._take(1 if opcode == "APPEND" else None))
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if opcode == "SETITEM" else None)
                self._set_items(stack[-1], items)
            case "BUILD":
                state = stack.pop()
                if isinstance(stack[-1], Placeholder):  # a state dict's own state is only its _metadata
                    stack[-1].state = state
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                stack.append(self._value(opcode, argument))

    def _value(self, opcode: str, argument: Any) -> Any:
        """The value that an opcode pushes."""
        if opcode in _LITERALS:
            return argument
        if opcode in _CONSTANTS:
            return _CONSTANTS[opcode]
        if opcode in _TUPLES:
            return tuple(self._take(_TUPLES[opcode]))
        match opcode:
            case "TUPLE":
                return tuple(self._take())
            case "LIST" | "FROZENSET":
                return self._take()
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "EMPTY_DICT":
                return {}
            case "DICT":
                return self._set_items({}, self._take())
            case "GLOBAL":
                return self._named(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._named(*self._take(2))
            case "REDUCE" | "NEWOBJ":
                return self._called(*self._take(2))
            case "NEWOBJ_EX":
                function, arguments, _keywords = self._take(3)
                return self._called(function, arguments)
            case "BINPERSID" if self._load_persistent:
                self._count(1)
                return self._load_persistent(self.stack.pop())
        raise ValueError(f"its pickle has the opcode {opcode}")

    def _take(self, count: int | None = None) -> list[Any]:
        """Removes the top `count` values from the stack, or all since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        require(start >= 0, "its pickle uses a value that it never made")
        taken = self.stack[start:]
        del self.stack[start:]
        return taken

    def _count(self, objects: int) -> None:
        """Counts what costs more memory than its opcode shows."""
        self._objects += objects
        require_few(self._objects // 3)  # a tensor is a storage, a dictionary of hooks and a call

    def _named(self, module: object, name: object) -> Placeholder:
        is_name = all(isinstance(part, str) and len(part) <= _LONGEST_NAME for part in (module, name))
        require(is_name, "its pickle has a name that is not one")
        self._count(3)
        return Placeholder(f"{module}.{name}")

    def _called(self, function: object, arguments: Any) -> Any:
        require(isinstance(arguments, tuple), "its pickle has arguments that are not a tuple")
        if not isinstance(function, Placeholder):
            raise ValueError("its pickle calls what is not a function")
        if function.name in _DICTS:
            return self._dictionary(arguments[0] if arguments else None)
        self._count(2)
        if builder := self._builders.get(function.name):
            return builder(*arguments[:8])
        return Placeholder(function.name, arguments)

    def _dictionary(self, pairs: object) -> dict[Any, Any]:
        """An OrderedDict. Python 2 passed its pairs as an argument, and Python 3 sets them afterwards."""
        if not isinstance(pairs, list):
            return {}
        self._count(len(pairs))
        return {self._key(key): value for key, value in pairs}

    def _append(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Placeholder):
            target.items.update(enumerate(values, len(target.items)))
        else:
            require(isinstance(target, list), "its pickle appends to what is not a list")
            target.extend(values)

    def _set_items(self, target: Any, items: list[Any]) -> Any:
        entries = target.items if isinstance(target, Placeholder) else target
        require(isinstance(entries, dict), "its pickle sets a key in what is not a dictionary")
        for key, value in zip(items[::2], items[1::2], strict=True):
            entries[self._key(key)] = value
        return target

    def _key(self, key: object) -> object:
        """A key that is safe to hash. A nest of tuples can take for ever, and long integers can all collide."""
        is_short_integer = isinstance(key, int) and key.bit_length() <= 60
        is_short_text = isinstance(key, str | bytes) and len(key) <= _LONGEST_NAME
        if is_short_integer or is_short_text or isinstance(key, float | Placeholder | None):
            return key
        self._count(1)
        return Placeholder("key", (key,))
