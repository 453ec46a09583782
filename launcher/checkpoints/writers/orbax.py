"""An Orbax tree of transformers' Flax parameters. It is written with TensorStore, a chunk at a time."""

import json
from pathlib import Path

import numpy as np

from launcher.checkpoints.writers.description import write_description
from launcher.checkpoints.writers.export import Export
from launcher.checkpoints.writers.huggingface import check, stored_form

__all__ = ["check", "write"]

_DICT_KEY = 2  # Orbax's code for a key of a dict, as against an index of a list


def _zarr_type(dtype: np.dtype) -> str:
    return "bfloat16" if dtype.name == "bfloat16" else dtype.str


def write(export: Export, folder: Path) -> None:
    import tensorstore

    tensors, config = stored_form(export, flax=True)
    folder.mkdir()
    for (name, tensor), chunks in zip(tensors.items(), export.chunks(tensors), strict=True):
        dtype = export.type_of(tensor)
        row = 0
        for chunk in chunks:
            if row == 0:
                array = tensorstore.open(
                    {
                        "driver": "zarr",
                        "kvstore": {"driver": "file", "path": f"{(folder / name).resolve()}/"},
                        "context": {"file_io_sync": False},  # the whole folder is synced
                        "metadata": {
                            "chunks": chunk.shape,
                            "compressor": None,
                            "dtype": _zarr_type(dtype),
                            "fill_value": None,
                        },
                    },
                    create=True,
                    shape=tensor.shape,
                    dtype=dtype,
                ).result()
            array[row : row + len(chunk)].write(chunk).result()
            row += len(chunk)
    tree = {
        str(tuple(name.split("."))): {
            "key_metadata": [{"key": key, "key_type": _DICT_KEY} for key in name.split(".")],
            "value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False},
        }
        for name in tensors
    }
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": tree, "use_ocdbt": False, "use_zarr3": False}))
    write_description(export, folder, config)
