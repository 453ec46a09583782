"""Works out which config and weights the model options mean."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from launcher.checkpoints import gpt_neox_runs
from launcher.checkpoints.adapters.adapter import Adapter
from launcher.checkpoints.addresses import without_secrets
from launcher.checkpoints.containers import USUAL_NAMES, Checkpoint, is_weight_file
from launcher.checkpoints.folders import Folder, HubFolder, PlainFolder, is_hub_id, is_on_hub
from launcher.checkpoints.formats import tf_bundle
from launcher.checkpoints.hub_errors import NotOnHub
from launcher.checkpoints.remote import AnyPath, NoAccess, RemotePath
from launcher.checkpoints.search import NoWeights, has_weights, pick_checkpoint, step_of
from launcher.checkpoints.training_runs import global_step_of, run_folders
from launcher.config import gpt_neox, huggingface
from launcher.config.dialects import UnknownDialect, bundled_configs, read_config
from launcher.config.fields import Config
from launcher.config.files import CONFIG_SUFFIXES
from launcher.config.published import bundled_like
from launcher.errors import InputError, Option, Part, brief, suggest
from launcher.options import ModelOptions

log = logging.getLogger(__name__)

Place = AnyPath | HubFolder
CONFIG_NAMES = ("config.json", "hparams.json")
_OLD_BUCKETS = ("gs://neo-models/", "gs://neo-d/", "gs://test-bucket-neo/")  # EleutherAI's, long closed
_SAMPLE_BUCKETS = ("gs://your-bucket/", "gs://your-cloud-bucket/")  # in the originals' examples; anyone may own them


@dataclass(frozen=True)
class Source:
    """The config and the weights of a run, and the folders in which its other files may lie."""

    options: ModelOptions
    config: Config
    checkpoint: Checkpoint
    saved_config: Config | None  # the one that lies with the weights
    folders: tuple[Folder, ...]  # the weights' own, then those of its step and its run
    config_folder: Folder  # where the named config lies
    adapter: Adapter | None = None  # the other fields are then those of its base

    def __str__(self) -> str:
        return f"{self.checkpoint} with the adapter in {self.adapter}" if self.adapter else str(self.checkpoint)

    def with_adapter(self, adapter: Adapter) -> "Source":
        """The source with an adapter, whose own tokenizer and settings come before its base's."""
        return replace(self, adapter=adapter, folders=(*adapter.folders, *self.folders))

    @property
    def configs(self) -> list[Config]:
        return [self.config] if self.saved_config is None else [self.config, self.saved_config]

    @property
    def folders_with_config(self) -> tuple[Folder, ...]:
        return (*self.folders, self.config_folder)

    @property
    def is_on_hub(self) -> bool:
        return isinstance(self.checkpoint.folder, HubFolder)

    @property
    def can_wait_for_weights(self) -> bool:
        """Whether the weights are transformers' files on the hub, whose config tells enough until they are fetched."""
        return self.is_on_hub and self.checkpoint.name in USUAL_NAMES


def config_at(named: Place) -> Config | None:
    """The config that a file is, or that a folder holds. A weight file's is found with its weights."""
    if isinstance(named, HubFolder):
        return _config_on_hub(named)
    if named.is_dir():
        return _config_in([as_folder(named)])
    return None if is_weight_file(named) else read_config(named)


def _config_on_hub(named: HubFolder) -> Config | None:
    name = named.named_file
    if name is None:
        return _config_in([named])
    if not name.endswith(CONFIG_SUFFIXES):
        return None
    if not named.first_of(name):
        raise InputError(f"{named} has no {name}. Correct the path.")
    return read_config(named.file(name))


def find_source(options: ModelOptions, named: Place, found: Config | None, *, local_only: bool = False) -> Source:
    """The source of a run. `named` is what the option `config` names, and `found` the config that it is or holds."""
    config = None if _is_folder(named) else found
    try:
        checkpoint = pick_checkpoint(_weights_place(options, named, config, local_only), options.step)
    except (NoWeights, NoAccess, NotOnHub) as absence:
        if found is None or options.checkpoint is not None or local_only:
            raise
        raise type(absence)(*absence.parts, *_published_copy(found)) from None
    folders = _folders_around(checkpoint)
    saved = gpt_neox_runs.saved_config(checkpoint, folders, is_needed=found is None)
    saved = saved or _saved_config(checkpoint, folders, may_be_unknown=config is not None)
    if _is_folder(named) and _is_carried(saved, checkpoint):
        config = found or saved  # the folder's config.json is then checked against the file's own
    elif options.checkpoint is not None:
        config = found
    elif config is None:
        config = saved or found
    if config is None:
        raise InputError(
            f"{named} has no {' or '.join(CONFIG_NAMES)}. Describe the model with ",
            Option("config"),
            ", such as ",
            Option("config", "gpt2"),
            ", and give these weights with ",
            Option("checkpoint"),
            ".",
        )
    return Source(options, config, checkpoint, saved, folders, as_folder(named))


def _published_copy(config: Config) -> list[Part]:
    """The advice for a config whose weights are gone, if a published model has its sizes. It is never taken unasked."""
    names = [] if config.path in bundled_configs().values() else bundled_like(config.spec)
    if not names:
        return []
    advice: list[Part] = [
        " The config has the sizes of a published model. If you mean that one, and no fine-tune, use "
    ]
    for name in names:
        advice += [Option("config", name), " or "]
    return [*advice[:-1], "."]


def _saved_config(checkpoint: Checkpoint, folders: Sequence[Folder], *, may_be_unknown: bool) -> Config | None:
    """The config that is in the weight file or lies with it. A pickled one of transformers' is only a last resort."""
    carried = checkpoint.description.config if checkpoint.description else None
    if carried and carried.dialect != huggingface.NAME:
        return carried
    try:
        return _config_in(folders) or carried
    except UnknownDialect:
        if carried is None and not may_be_unknown:
            raise
        return carried


def _is_carried(config: Config | None, checkpoint: Checkpoint) -> bool:
    return checkpoint.description is not None and config is checkpoint.description.config


def _weights_place(options: ModelOptions, named: Place, config: Config | None, local_only: bool) -> Place:
    """Where to look for the weights. `config` is None if `named` is a folder."""
    if options.checkpoint is not None:
        if local_only and _is_remote(options.checkpoint):
            raise NoWeights(f"{without_secrets(options.checkpoint)} is remote, and a plan reads only local weights.")
        place = locate(options.checkpoint, Path(), options.revision, Option("checkpoint"))
    elif config is None or isinstance(named, HubFolder):
        place = named
    else:
        place = _own_weights(config, options.revision, local_only)
    if isinstance(place, HubFolder) and local_only:
        raise NoWeights(f"{place} is on the hub, and a plan reads only local weights.")
    require_no_revision(options, place)
    return place


def require_no_revision(options: ModelOptions, place: Place) -> None:
    """Refuses a revision for a place that is not on the hub."""
    if options.revision is not None and not isinstance(place, HubFolder):
        raise InputError(Option("revision"), f" is for models on the hub, but {place} is not there. Leave it out.")


def locate(text: str, base: AnyPath, revision: str | None, role: Part) -> Place:
    """The path, address or hub repository that a text names. `role` is the option or config key that gave it."""
    stated = (role, f" is {brief(without_secrets(text), 300)}")
    if text.startswith(_OLD_BUCKETS):
        raise NoWeights(*stated, ", a bucket that has closed. Give your copy with ", Option("checkpoint"), ".")
    if text.startswith(_SAMPLE_BUCKETS):
        raise NoWeights(*stated, ", a placeholder. Give your weights with ", Option("checkpoint"), ".")
    if "://" in text:
        return RemotePath.parse(text)
    if isinstance(base, RemotePath):
        return _on_hub(text, revision, role) if is_hub_id(text) else base / text
    path = base / os.path.expanduser(text)
    for candidate in (path, Path(f"{path}{tf_bundle.SUFFIX}")):  # TensorFlow names a bundle by its prefix
        if text and os.path.exists(candidate):
            return candidate
    if is_on_hub(text, base):
        return _on_hub(text, revision, role)
    kind = InputError if isinstance(role, Option) else NoWeights
    raise kind(*stated, f", but {path.absolute()} does not exist. Correct the path.")


def _on_hub(text: str, revision: str | None, role: Part) -> HubFolder:
    folder = HubFolder(text, revision)
    if folder.named_file and role in (Option("tokenizer"), Option("adapter")):
        raise InputError(
            role,
            f" is {brief(text, 300)}, which does not exist here. Correct the path, or if it is on the hub, name its "
            f"folder: {folder}.",
        )
    return folder


def is_dead_bucket(url: str) -> bool:
    return url.startswith((*_OLD_BUCKETS, *_SAMPLE_BUCKETS))


def _is_remote(text: str) -> bool:
    if os.path.exists(os.path.expanduser(text)):
        return False
    return "://" in text or is_on_hub(text)


def _is_folder(place: Place) -> bool:
    return place.named_file is None if isinstance(place, HubFolder) else place.is_dir()


def as_folder(place: Place) -> Folder:
    if isinstance(place, HubFolder):
        return place
    return PlainFolder(place if place.is_dir() else place.parent)


def _config_in(folders: Sequence[Folder]) -> Config | None:
    for folder in folders:
        if name := folder.first_of(*CONFIG_NAMES):
            return read_config(folder.file(name))
    return None


def _folders_around(checkpoint: Checkpoint) -> tuple[Folder, ...]:
    """The checkpoint's own folder, then those of its step and its run."""
    folder = checkpoint.folder
    if isinstance(folder, HubFolder):
        is_a_step = step_of(folder.path) is not None or global_step_of(folder.path) is not None
        return (folder, folder.parent) if is_a_step else (folder,)
    assert isinstance(folder, PlainFolder)
    paths = [folder.path.absolute()]
    may_be_item = checkpoint.folder_format and checkpoint.folder_format.item_names
    is_item = may_be_item and not folder.first_of(*CONFIG_NAMES)
    if is_item and step_of(paths[-1]) is None:  # an item stores no config, and may have any name
        paths.append(paths[-1].parent)
    if step_of(paths[-1]) is not None:
        paths.append(paths[-1].parent)
    paths += [path for path in run_folders(paths[0], checkpoint.name) if path not in paths]
    return tuple(map(PlainFolder, paths))


def locate_config(options: ModelOptions) -> Place:
    """The file, folder or hub repository that the option `config` names."""
    text = options.config
    bundled = bundled_configs()
    # A model saved in ./gpt2 wins over the bundled name, lest the base model stand in for it.
    if text.lower() in bundled and not (Path(text).is_dir() and has_weights(Path(text))):
        return bundled[text.lower()]
    if files := gpt_neox_runs.named_files(text):
        return files[0]
    if not os.path.exists(os.path.expanduser(text)) and "/" not in text:
        raise InputError(
            Option("config"),
            f" {brief(text)} is not a file or folder here, a bundled name, or a hub id (owner/name). ",
            suggest(text.lower(), bundled),
        )
    revision = options.revision if options.checkpoint is None else None
    return locate(text, Path(), revision, Option("config"))


def _own_weights(config: Config, revision: str | None, local_only: bool) -> Place:
    """Where the weights that a config names lie."""
    if config.dialect == gpt_neox.NAME:
        return gpt_neox_runs.weights_of(config)
    folder: AnyPath = config.path.parent
    named = config.checkpoint
    if named is None:
        return folder
    if config.checkpoint_may_start_from_cwd and "://" not in named:
        named = os.path.expanduser(named)
        found = (path for path in (folder / named, Path(named)) if path.is_dir())
        named = str(next(found, folder / named).absolute())
    is_here = isinstance(folder, Path) and "://" not in named and os.path.exists(folder / os.path.expanduser(named))
    if not is_here and has_weights(folder):
        own_name = folder.resolve().name if isinstance(folder, Path) else folder.name
        shown = without_secrets(named)
        if Path(shown).name != own_name and not named.startswith(_OLD_BUCKETS):
            raise NoWeights(
                f"{config.path} names the checkpoint {brief(shown, 300)}, which is not on this machine, while other "
                f"weights lie beside it in {folder.absolute()}. Say which you mean with ",
                Option("checkpoint"),
                ".",
            )
        log.warning("%s is not on this machine: using the weights beside the config, in %s", shown, folder.absolute())
        return folder
    if local_only and "://" in named:
        raise NoWeights(f"{without_secrets(named)} is remote, and a plan reads only local weights.")
    return locate(named, folder, revision or config.revision, f"the checkpoint of {config.path}")
