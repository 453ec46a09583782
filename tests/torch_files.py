"""Writes the two forms of torch.save without torch."""

import collections
import io
import pickle
import sys
import types
import zipfile
from dataclasses import dataclass
from unittest import mock

import numpy as np

_TORCH, _UTILS = types.ModuleType("torch"), types.ModuleType("torch._utils")
_TORCH.FloatStorage = type("FloatStorage", (), {"__module__": "torch"})
_UTILS._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})


@dataclass
class _Storage:
    key: str


@dataclass
class _Instance:
    name: str
    attributes: dict


class _Pickler(pickle.Pickler):
    def __init__(self, file, storages, one_storage):
        super().__init__(file, protocol=2)
        self.storages = storages
        self.one_storage = one_storage  # of which every tensor is a view, as DeepSpeed saves them

    def persistent_id(self, value):
        return ("storage", _TORCH.FloatStorage, value.key, "cpu", 0) if isinstance(value, _Storage) else None

    def reducer_override(self, value):
        """Arrays of float32 become tensors. Others stay NumPy's."""
        if isinstance(value, _Instance):
            module, _, name = value.name.rpartition(".")
            kind = type(name, (), {"__module__": module})
            sys.modules.setdefault(module.partition(".")[0], types.SimpleNamespace())
            sys.modules[module] = types.SimpleNamespace(**{name: kind})  # until `save_torch` returns
            return kind, (), value.attributes
        if not isinstance(value, np.ndarray) or value.dtype != np.float32:
            return NotImplemented
        stored, key = np.asfortranarray(value), str(len(self.storages))  # a transposed view, after a spare item
        key = "0" if self.one_storage else key
        before = self.storages.get(key, b"") + bytes(4)
        self.storages[key] = before + stored.tobytes("F")
        first = len(before) // 4
        strides = tuple(stride // 4 for stride in stored.strides)
        return _UTILS._rebuild_tensor_v2, (_Storage(key), first, value.shape, strides, False, collections.OrderedDict())


def save_torch(state, path, legacy=False, one_storage=False):
    pickled, storages = io.BytesIO(), {}
    with mock.patch.dict(sys.modules, {"torch": _TORCH, "torch._utils": _UTILS}):
        _Pickler(pickled, storages, one_storage).dump(
            collections.OrderedDict(state) if isinstance(state, dict) else state
        )
    if legacy:
        header = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}))
        data = b"".join((len(content) // 4).to_bytes(8, "little") + content for content in storages.values())
        path.write_bytes(header + pickled.getvalue() + pickle.dumps(list(storages), 2) + data)
        return
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", pickled.getvalue())
        for key, content in storages.items():
            archive.writestr(f"model/data/{key}", content)


def pickled_object(name, **attributes):
    """What pickles as an instance of a class that is not installed, such as __main__.GPTConfig."""
    return _Instance(name, attributes)
