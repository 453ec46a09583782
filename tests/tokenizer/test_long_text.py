"""A text that is tokenized in parts gets the ids of the whole, with each kind of tokenizer."""

import io
import random

import pytest
import sentencepiece
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from launcher import InputError
from launcher.tokenizer import long_text
from launcher.tokenizer.long_text import encode_in_parts
from launcher.tokenizer.sentencepiece import SentencePieceTokenizer
from launcher.tokenizer.settings import TokenizerSettings
from launcher.tokenizer.text_tokenizer import TextTokenizer
from launcher.tokenizer.vocabulary import Vocabulary

WORDS = ["the", " the", " keeper", "'s", "n't", " ", "   ", "\n", "\n\n", "...", "2021", "_"]
WORDS += ["。", "猫が川", "e\u0301", "🦊"]
TEXT = "".join(random.Random(0).choices([*WORDS, "<|endoftext|>"], k=6000))
PLAIN = TEXT.replace("<|endoftext|>", "")


def trained(model, trainer, splitter, normalizer=None):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = splitter
    if normalizer:
        tokenizer.normalizer = normalizer
    settings = {"vocab_size": 150, "special_tokens": ["<|endoftext|>", "[UNK]"], "show_progress": False}
    tokenizer.train_from_iterator(PLAIN.splitlines(keepends=True), trainer(**settings))
    return tokenizer


def byte_level():
    return trained(models.BPE(), trainers.BpeTrainer, pre_tokenizers.ByteLevel(add_prefix_space=True))


def across_words():
    return trained(models.BPE(), trainers.BpeTrainer, pre_tokenizers.Metaspace(split=False), normalizers.NFC())


def wordpiece():
    splitter = pre_tokenizers.BertPreTokenizer()
    return trained(models.WordPiece(), trainers.WordPieceTrainer, splitter, normalizers.BertNormalizer())


def unigram():
    content = io.BytesIO()
    options = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(PLAIN.split("\n")), model_writer=content, **options)
    return SentencePieceTokenizer(content.getvalue(), TokenizerSettings())


@pytest.mark.parametrize("make", [byte_level, across_words, wordpiece, unigram])
def test_the_parts_add_up_to_the_whole(make):
    tokenizer = make()
    whole = tokenizer.encode(TEXT, add_special_tokens=False).ids
    for size in (97, 1000):
        pieces = (TEXT[start : start + size] for start in range(0, len(TEXT), size))
        parts = list(encode_in_parts(tokenizer, pieces))
        assert [token for part in parts for token in part] == whole
        assert len(parts) > 15

    size = tokenizer.get_vocab_size()
    ours = TextTokenizer(Vocabulary(size + 3, size, (), tokenizer, start_tokens=(1,)))
    assert ours.encode(TEXT) == [1, *whole] and ours.encode(TEXT, add_special_tokens=False) == whole
    assert ours.decode([*whole, size + 2]) == tokenizer.decode(whole, skip_special_tokens=False)


def test_an_endless_word_is_refused(monkeypatch):
    monkeypatch.setattr(long_text, "MOST_PROMPT_CHARACTERS", 5000)
    with pytest.raises(InputError, match="no break between words in 5,000"):
        list(encode_in_parts(byte_level(), iter(lambda: "e" * 1000, None)))
