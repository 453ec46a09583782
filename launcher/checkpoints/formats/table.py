"""The formats that launch reads. Earlier ones are tried first, and win where a folder has several."""

from launcher.checkpoints.formats import (
    flax,
    ggml,
    gguf,
    gpt_neox_ranks,
    keras,
    llmc,
    mtj_shards,
    orbax,
    pytorch,
    safetensors,
    tf_bundle,
)
from launcher.config.files import CONFIG_SUFFIXES

FILE_FORMATS = (
    tf_bundle.FORMAT,  # first, since an index may start with any bytes
    safetensors.FORMAT,
    pytorch.FORMAT,
    gguf.FORMAT,
    ggml.FORMAT,
    llmc.FORMAT,
    flax.FORMAT,
    keras.FORMAT,
)
FOLDER_FORMATS = (
    mtj_shards.FORMAT,
    gpt_neox_ranks.FORMAT,
    orbax.FORMAT,
)
WEIGHT_SUFFIXES = tuple(suffix for each in FILE_FORMATS for suffix in each.suffixes)
# What tells a file from a folder where nothing else can: on the web, and in a hub id.
FILE_SUFFIXES = (*WEIGHT_SUFFIXES, tf_bundle.SUFFIX, *CONFIG_SUFFIXES)
