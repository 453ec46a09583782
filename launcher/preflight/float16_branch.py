"""Saves half the download of a float32 model on the hub that has a branch in float16."""

import logging
from dataclasses import replace

from launcher.checkpoints.adapters.search import locate_model
from launcher.checkpoints.source import Source
from launcher.errors import LaunchError, Option

log = logging.getLogger(__name__)


def smaller_download(source: Source, precision: str) -> Source:
    """The source to run: the float16 branch where that precision is asked for and the weights are not here yet.

    An adapter keeps its float32 base, since a merge is rounded only once it is made.
    """
    branch = source.config.float16_revision
    is_chosen = source.options.checkpoint is not None or source.options.revision is not None
    if not branch or is_chosen or source.adapter or precision != "float16" or source.checkpoint.is_downloaded():
        return source
    notice = LaunchError(
        f"using the branch {branch} of {source.checkpoint.folder}, which is half the download. Its norms and biases "
        "are rounded too; ",
        Option("revision", source.config.revision or "main"),
        " keeps them in float32",
    )
    log.warning("%s", notice)
    return locate_model(replace(source.options, revision=branch)).find_source(local_only=False)
