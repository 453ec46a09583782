"""The base that an adapter's config names."""

import os
from pathlib import Path

from launcher.checkpoints.adapters.adapter import Adapter
from launcher.checkpoints.folders import Folder, HubFolder, PlainFolder, is_hub_id
from launcher.checkpoints.search import has_weights, pick_checkpoint
from launcher.errors import LaunchError

# The hub's oldest models, which it still knows by a name without an owner.
_OWNERS = {
    **dict.fromkeys(("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"), "openai-community"),
    "distilgpt2": "distilbert",
}


def named_base(adapter: Adapter) -> Folder | None:
    """The folder or hub repository of the base, or None if there is no such folder.

    An adapter from elsewhere never leads to a path on this machine, and no adapter to an address of its choosing.
    """
    text = adapter.config.base
    folder = adapter.folders[0]
    if text is None or "://" in text:
        return None
    if os.path.normpath(text) == "." or (isinstance(folder, HubFolder) and text == folder.id_of("")):
        return folder
    here = folder.path if isinstance(folder, PlainFolder) else None
    if isinstance(here, Path) and os.path.isdir(here / text):
        return PlainFolder(here / text)
    if text in _OWNERS:
        return HubFolder(f"{_OWNERS[text]}/{text}", adapter.config.revision)
    if is_hub_id(text, here if isinstance(here, Path) else Path(os.devnull)):
        return HubFolder(text, adapter.config.revision)
    return None


def is_at_hand(base: Folder) -> bool:
    """Whether a base's weights can be read with no download."""
    if isinstance(base, PlainFolder):
        return has_weights(base.path)
    assert isinstance(base, HubFolder)
    try:
        return base.is_cached() and pick_checkpoint(base, None).is_downloaded()
    except LaunchError:
        return False


def same_folder(first: Folder, second: Folder) -> bool:
    paths = [each.path if isinstance(each, PlainFolder) else None for each in (first, second)]
    if isinstance(paths[0], Path) and isinstance(paths[1], Path):
        return paths[0].samefile(paths[1])
    return str(first) == str(second)
