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
