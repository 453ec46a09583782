"""BERT's vocab.txt, as Chinese GPT-2 models use it."""

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from launcher.checkpoints.formats.description import MOST_TOKENS
from launcher.config.fields import Fields
from launcher.tokenizer.settings import TokenizerSettings

_DEFAULT_TOKENS = {
    "unk_token": "[UNK]",
    "sep_token": "[SEP]",
    "pad_token": "[PAD]",
    "cls_token": "[CLS]",
    "mask_token": "[MASK]",
}


def from_wordpiece(text: str, settings: TokenizerSettings) -> tuple[Tokenizer, TokenizerSettings]:
    """The tokenizer, which adds neither [CLS] nor [SEP], and the settings with BERT's defaults."""
    vocabulary = _vocabulary(text)
    settings = settings.with_defaults({role: token for role, token in _DEFAULT_TOKENS.items() if token in vocabulary})
    unknown = settings.special_token("unk_token")
    if unknown not in vocabulary:
        raise ValueError("it has no line for the unknown token, [UNK]")
    fields = Fields(settings.values)
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    tokenizer.decoder = decoders.WordPiece(cleanup=fields.flag("clean_up_tokenization_spaces", True))
    if not fields.flag("do_basic_tokenize", True):
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return tokenizer, settings
    lower_case = fields.flag("do_lower_case", True)
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=fields.flag("tokenize_chinese_chars", True),
        strip_accents=fields.flag("strip_accents", lower_case),
        lowercase=lower_case,
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    whole_words = [word for word in settings.values.get("never_split") or () if word in vocabulary]
    tokenizer.add_tokens([AddedToken(word, single_word=True, normalized=False) for word in whole_words])
    return tokenizer, settings


def _vocabulary(text: str) -> dict[str, int]:
    """Each line's number. A repeated token has the last, as in transformers, and no text gives the earlier ones."""
    if text.count("\n") > MOST_TOKENS:
        raise ValueError(f"it has over {MOST_TOKENS:,} lines")
    vocabulary: dict[str, int] = {}
    for index, token in enumerate(text.removesuffix("\n").split("\n")):
        if token in vocabulary:
            vocabulary[f"[repeat of {index}]"] = vocabulary[token]
        vocabulary[token] = index
    return vocabulary
