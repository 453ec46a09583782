"""nanoGPT's character tables."""

import io

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from launcher.checkpoints.formats.pickles import MOST_PICKLE_BYTES, entries_in, unpickle


def from_character_table(content: bytes) -> Tokenizer:
    """The tokenizer in a meta.pkl. It has no token for a character that the training text lacked."""
    if len(content) > MOST_PICKLE_BYTES:
        raise ValueError(f"it is over {MOST_PICKLE_BYTES:,} bytes")
    ids = entries_in(entries_in(unpickle(io.BytesIO(content))).get("stoi"))
    has_characters = all(isinstance(character, str) and len(character) == 1 for character in ids)
    numbers = sorted(index for index in ids.values() if type(index) is int)
    if not (ids and has_characters and numbers == list(range(len(ids)))):
        raise ValueError("it has no stoi that numbers single characters from 0")
    tokenizer = Tokenizer(models.WordLevel(dict(ids)))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return tokenizer
