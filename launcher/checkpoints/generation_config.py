"""Finds a model's own settings for generating."""

from launcher.checkpoints.source import Source
from launcher.config.generation import GENERATION_CONFIG, GenerationConfig


def find_generation_config(source: Source) -> GenerationConfig:
    if source.options.generation_config == "none":
        return GenerationConfig()
    # Beside a config of another dialect, it would be some other model's.
    folders = source.folders_with_config if source.config.dialect == "huggingface" else source.folders
    for folder in folders:
        if folder.first_of(GENERATION_CONFIG):
            return GenerationConfig.read(folder.file(GENERATION_CONFIG))
    for config in source.configs:
        if config.generation:
            return GenerationConfig(config.path, config.generation)
        if config.dialect == "huggingface":
            older = GenerationConfig.within(config)
            if older.values:
                return older
    return GenerationConfig()
