"""Works out which adapter the model options mean, and on which base."""

import logging
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from launcher.checkpoints.adapters.adapter import ADAPTER_FILES, ADAPTER_WEIGHTS, Adapter, holds_adapter, open_adapter
from launcher.checkpoints.adapters.base_model import is_at_hand, named_base, same_folder
from launcher.checkpoints.adapters.config import ADAPTER_CONFIG
from launcher.checkpoints.adapters.names import adapter_part
from launcher.checkpoints.addresses import without_secrets
from launcher.checkpoints.folders import Folder, HubFolder, PlainFolder
from launcher.checkpoints.gpt_neox_runs import named_files
from launcher.checkpoints.pinned import SeenFiles, sharing_files
from launcher.checkpoints.remote import children_of
from launcher.checkpoints.search import has_own_weights, has_weights, step_of, usual_files
from launcher.checkpoints.source import (
    Place,
    Source,
    as_folder,
    config_at,
    find_source,
    locate,
    locate_config,
    require_no_revision,
)
from launcher.config.fields import Config
from launcher.config.merged import read_merged
from launcher.errors import InputError, Option, Part, brief
from launcher.options import ModelOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NamedModel:
    """What the options name, before any weights are looked at."""

    options: ModelOptions  # those that are left for the base
    place: Place  # of the base's config
    adapter: Adapter | None = None  # None may still become one that lies beside the weights
    seen: SeenFiles = field(default_factory=dict, compare=False)

    @cached_property
    def config(self) -> Config | None:
        with sharing_files(self.seen):
            files = named_files(self.options.config)
            return read_merged(files) if self.place in files else config_at(self.place)

    def find_source(self, *, local_only: bool) -> Source:
        with sharing_files(self.seen):
            return self._source(local_only)

    def _source(self, local_only: bool) -> Source:
        source = find_source(self.options, self.place, self.config, local_only=local_only)
        if self.adapter:
            _note_other_adapter(source, self.adapter)
            return source.with_adapter(self.adapter)
        if self.options.adapter is None:
            return _with_own_adapter(source, local_only)
        if self.options.adapter == "none":
            return source
        return source.with_adapter(_adapter_beside(source, _asked_folders(self.options.adapter)))


def locate_model(options: ModelOptions) -> NamedModel:
    seen: SeenFiles = {}
    with sharing_files(seen):
        return replace(_located(options), seen=seen)


def _located(options: ModelOptions) -> NamedModel:
    place = locate_config(options)
    if options.adapter == "none":
        return NamedModel(options, place)
    _refuse_adapter_as_checkpoint(options)
    lone = _lone_adapter(place, options.step)
    asked = None if options.adapter is None else _asked_folders(options.adapter)
    if lone is None:
        has_own_file = asked and asked[0].first_of(*ADAPTER_WEIGHTS)
        return NamedModel(options, place, open_adapter(asked) if asked and has_own_file else None)
    if options.checkpoint is not None or (asked and not same_folder(asked[0], lone[0])):
        raise InputError(f"{place} holds only an adapter. To run it on other weights, use ", *_on_a_base(place), ".")
    require_no_revision(options, place)
    adapter = open_adapter(lone)
    base = _required_base(adapter)
    return NamedModel(_without_selection(options), _as_place(base), adapter)


def _refuse_adapter_as_checkpoint(options: ModelOptions) -> None:
    if options.checkpoint is None:
        return
    path = Path(options.checkpoint).expanduser()
    if os.path.exists(path) and (path.name in ADAPTER_FILES or _lone_adapter(path, options.step)):
        raise InputError(
            Option("checkpoint", options.checkpoint),
            " is only an adapter. Give it as ",
            Option("adapter"),
            " to run it on the weights of ",
            Option("config"),
            ", or as ",
            Option("config"),
            " to run it on the base that it names.",
        )


def _lone_adapter(place: Place, step: int | None) -> tuple[Folder, ...] | None:
    """The folders of the adapter at a place that has no full weights, or None."""
    if isinstance(place, HubFolder):
        is_lone = holds_adapter(place) and not usual_files(place)
        return _adapter_folders(place, step) if is_lone else None
    path = place.parent if place.name in ADAPTER_FILES else place
    if not path.is_dir():
        return None
    folder = PlainFolder(path)
    steps = _steps_with_adapters(folder)
    if not (steps or holds_adapter(folder)) or has_own_weights(path):
        return None
    if step is not None and step not in steps and has_weights(path):
        return None
    folders = _adapter_folders(folder, step)
    chosen = folders[0]
    return None if isinstance(chosen, PlainFolder) and has_own_weights(chosen.path) else folders


def _asked_folders(text: str) -> tuple[Folder, ...]:
    place = locate(text, Path(), None, Option("adapter"))
    folder = as_folder(place)
    if isinstance(place, HubFolder) or place.is_dir():
        return _adapter_folders(folder, None)
    if place.name not in (ADAPTER_CONFIG, folder.first_of(*ADAPTER_WEIGHTS)):
        raise InputError(Option("adapter", without_secrets(text)), " is a file. Give the adapter's folder.")
    return _adapter_folders(folder, None)


def _adapter_folders(folder: Folder, step: int | None) -> tuple[Folder, ...]:
    """A folder's own adapter, which a finished run leaves; else its newest step's; or that of the step asked for."""
    if step is None and holds_adapter(folder):
        if isinstance(folder, PlainFolder) and step_of(folder.path.absolute()) is not None:
            return folder, PlainFolder(folder.path.absolute().parent)
        return (folder,)
    steps = _steps_with_adapters(folder)
    if step is not None and step not in steps:
        known = ", ".join(map(str, sorted(steps))) or "none"
        raise InputError(Option("step", step), f" is not in {folder}. Its steps are: {known}.")
    if not steps:
        raise InputError(Option("adapter"), f" is {folder}, which has no {ADAPTER_CONFIG}. Give an adapter's folder.")
    return steps[max(steps) if step is None else step], folder


def _steps_with_adapters(folder: Folder) -> dict[int, Folder]:
    """The steps of a run whose adapter is saved whole. peft writes the config last."""
    if not isinstance(folder, PlainFolder):
        return {}
    steps: dict[int, Folder] = {}
    for child in children_of(folder.path):
        step = step_of(child)
        if step is not None and child.is_dir() and PlainFolder(child).first_of(ADAPTER_CONFIG):
            steps[step] = PlainFolder(child)
    return steps


def _required_base(adapter: Adapter) -> Folder:
    base = named_base(adapter)
    problem = "which is not a folder with weights here, or a model on the hub"
    try:
        if base and (usual_files(base) if isinstance(base, HubFolder) else is_at_hand(base)):
            return base
    except InputError:
        problem = "which is not a folder here, or a model that the hub will give us"
    stated = f"the base {brief(adapter.config.base, 300)}, {problem}" if adapter.config.base else "no base"
    raise InputError(f"{adapter.config.path} names {stated}. Name it with ", *_on_a_base(adapter), ".")


def _with_own_adapter(source: Source, local_only: bool) -> Source:
    """A source with the adapter that lies beside its weights, if any. They may or may not include it already."""
    start = next((place for place, folder in enumerate(source.folders) if holds_adapter(folder)), None)
    if start is None and not _is_whole_peft_model(source):
        return source
    adapter = _adapter_beside(source, source.folders[start or 0 :])
    if adapter.is_inside_base:
        return source.with_adapter(adapter)
    base = named_base(adapter)
    if base and any(same_folder(base, folder) for folder in source.folders):
        log.warning("applying the adapter in %s to the weights beside it, which it names as its base", adapter)
        return source.with_adapter(adapter)
    if not (base and is_at_hand(base)):
        raise _ambiguous(source, adapter)
    log.warning("applying the adapter in %s to %s, which it names as its base, not to %s", adapter, base, source)
    named = NamedModel(_without_selection(source.options), _as_place(base), adapter)
    return named.find_source(local_only=local_only)


def _adapter_beside(source: Source, folders: tuple[Folder, ...]) -> Adapter:
    """The adapter in the first of the folders, whose tensors may be among the source's."""
    is_inside = _is_whole_peft_model(source) or not folders[0].first_of(*ADAPTER_WEIGHTS)
    return open_adapter(folders, source.checkpoint if is_inside else None)


def _is_whole_peft_model(source: Source) -> bool:
    """Whether the weights are known, with no download, to hold an adapter as well."""
    checkpoint = source.checkpoint
    return not checkpoint.folder_format and checkpoint.is_downloaded() and bool(adapter_part(checkpoint.tensors))


def _note_other_adapter(source: Source, adapter: Adapter) -> None:
    folder = source.folders[0]
    if holds_adapter(folder) and not same_folder(folder, adapter.folders[0]):
        log.warning("%s has an adapter too, which is left out: only the one in %s is applied", folder, adapter)


def _ambiguous(source: Source, adapter: Adapter) -> InputError:
    base = adapter.config.base
    named = f"Its base, {brief(base, 300)}, is not on this machine" if base else "It names no base"
    return InputError(
        f"{adapter} holds an adapter, and nothing says whether {source} includes it already. ",
        f"{named}. Add one of:\n  ",
        Option("adapter", "none"),
        ", if these weights are the merged model\n  ",
        Option("adapter", str(adapter)),
        ", if they are its base",
    )


def _on_a_base(adapter: object) -> tuple[Part, ...]:
    return Option("config", "BASE"), " ", Option("adapter", str(adapter))


def _without_selection(options: ModelOptions) -> ModelOptions:
    """The options for a base that an adapter names. The step and the revision were the adapter's."""
    return replace(options, checkpoint=None, step=None, revision=None)


def _as_place(folder: Folder) -> Place:
    assert isinstance(folder, PlainFolder | HubFolder)
    return folder.path if isinstance(folder, PlainFolder) else folder
