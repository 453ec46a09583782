"""`launch convert` carries a model's settings and special tokens."""

import json

import gguf

from tests.command import launch
from tests.model_settings import with_files
from tests.opening import converted
from tests.tiny import END, TOKENS


def test_convert_keeps_special_tokens_the_template_and_the_settings(tmp_path):
    settings = {"add_bos_token": True, "model_max_length": 77, "chat_template": "older", "auto_map": {"a": "b.C"}}
    special = {"eos_token": "<|end|>", "pad_token": "<pad>", "additional_special_tokens": ["<user>"]}
    own = {"eos_token_id": [TOKENS, END], "top_k": 7, "repetition_penalty": 1.25, "max_new_tokens": 9}
    tiny = with_files(tmp_path / "source", tokenizer_config=settings, special_tokens_map=special, generation_config=own)
    (tiny.folder / "chat_template.jinja").write_text("{{ messages }} é", "utf-8")
    output = converted(tiny, tmp_path / "out", "safetensors")
    assert json.loads((output / "generation_config.json").read_text()) == own
    assert json.loads((output / "tokenizer_config.json").read_text()) == {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|endoftext|>",
        "chat_template": "{{ messages }} é",
        "add_bos_token": True,
        "model_max_length": 77,
        **special,
    }
    converted(tiny, output, "safetensors", "--overwrite")
    result = launch("convert", "--config", tiny, "--to", "gguf", "--output", tmp_path / "a.gguf")
    assert "no place for max_new_tokens" in result.stderr
    expected = {"add_bos_token": True, "bos_token_id": END, "eos_token_id": TOKENS, "eot_token_id": END}
    expected = {f"tokenizer.ggml.{key}": value for key, value in (expected | {"padding_token_id": TOKENS + 1}).items()}
    expected |= {"tokenizer.chat_template": "{{ messages }} é", "general.sampling.top_k": 7}
    fields = gguf.GGUFReader(tmp_path / "a.gguf").fields
    assert {key: fields[key].contents() for key in expected} == expected
