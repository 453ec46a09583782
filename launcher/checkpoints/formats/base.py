"""What a format declares about itself."""

from collections.abc import Callable
from dataclasses import dataclass

from launcher.checkpoints.formats.description import Description
from launcher.checkpoints.pinned import PinnedFile, PinnedFiles
from launcher.checkpoints.remote import AnyPath
from launcher.checkpoints.tensor import Tensor

START_BYTES = 512  # of a file, which `FileFormat.recognises` is given


@dataclass(frozen=True)
class FileFormat:
    """A format whose checkpoint is named by one file. It is recognised by its content."""

    recognises: Callable[[PinnedFile, bytes], bool]  # from the file and its first bytes
    read_headers: Callable[[PinnedFile, PinnedFiles], dict[str, Tensor]]  # it opens other files through the second
    usual_names: tuple[str, ...] = ()  # looked for in a folder or on the hub, alone or with a shard index
    suffixes: tuple[str, ...] = ()  # of a file that is taken under any name, if it is the folder's only one
    describe: Callable[[PinnedFile], Description | None] = lambda _: None  # if a file may carry its own config


@dataclass(frozen=True)
class FolderFormat:
    """A format whose checkpoint is a whole folder."""

    recognises: Callable[[AnyPath], bool]
    read_headers: Callable[[AnyPath, PinnedFiles], dict[str, Tensor]]
    marks: Callable[[str], object] = lambda _: False  # whether an entry's name shows the format, even if files are lost
    item_names: tuple[str, ...] = ()  # if it may lie in a subfolder of its step: the usual names, best first
    count_shards: Callable[[AnyPath], int] | None = None  # if it is cut by model-parallel rank
    read_heads: Callable[[AnyPath, PinnedFiles], int | None] | None = None  # if it records what no shape shows
    is_part: Callable[[str], object] = lambda _: False  # whether a file is read, if the hub may have the format
    implies_gpt2_tokens: bool = False  # for when no tokenizer lies with the weights
