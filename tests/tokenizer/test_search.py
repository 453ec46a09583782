"""Finding and reading a model's tokenizer."""

import json
import shutil

from tests.opening import opened
from tests.tiny import END, MERGES, TOKENS, byte_tokenizer, make_tiny, vocabulary


def test_a_tokenizer_from_vocabulary_merges_and_added_tokens(tmp_path):
    tiny = make_tiny(tmp_path, vocab=TOKENS + 1, tokenizer=False, eos_token_id=50256)
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary()))
    (tmp_path / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in MERGES), "utf-8")
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<sep>": TOKENS}))
    found, text = opened(tiny).vocabulary, "in the 灯<|endoftext|>"
    assert found.tokenizer.encode(text + "<sep>").ids == [*byte_tokenizer().encode(text).ids, TOKENS]
    assert found.end_tokens == (END,)  # the config's 50256 is only the library's default


def test_a_tokenizers_training_settings_do_not_cut_or_pad_prompts(tmp_path):
    tiny, tokenizer = make_tiny(tmp_path), byte_tokenizer()
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=50)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert opened(tiny).vocabulary.tokenizer.encode("0123456789").ids == [vocabulary()[digit] for digit in "0123456789"]


def test_a_tokenizer_is_never_guessed(tmp_path, tiny):
    bare = make_tiny(tmp_path / "bare", vocab=50257, tokenizer=False)
    assert opened(bare).vocabulary.tokenizer is None
    shutil.copy(tiny.folder / "tokenizer.json", tmp_path / "elsewhere.json")
    named = opened(bare, tokenizer=tmp_path / "elsewhere.json").vocabulary
    assert (named.real_size, named.tokenizer.get_vocab()) == (TOKENS, vocabulary())
