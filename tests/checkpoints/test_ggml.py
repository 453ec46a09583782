"""GGML, GGUF and llm.c: files that hold their own config and tokenizer."""

import shutil

import gguf
import numpy as np
import pytest

from launcher import InputError
from launcher.tokenizer.byte_level import token_bytes
from tests.ggml_files import F16, F32, GPT2_MATRICES, Q4_0, Q4_1, Q5_0, Q8_0, save_ggml, save_llmc, save_llmc_tokenizer
from tests.opening import assert_same_model, converted_here, opened
from tests.originals import write_json
from tests.tiny import END, TOKENS, byte_tokenizer, make_tiny, vocabulary

TEXT = "in the thin 灯 a<|endoftext|>"


def assert_has_our_tokenizer(model):
    assert model.vocabulary.tokenizer.encode(TEXT).ids == byte_tokenizer().encode(TEXT).ids
    assert model.vocabulary.end_tokens == (END,)


@pytest.mark.parametrize("family", ["gpt2", "gptj"])
@pytest.mark.parametrize(
    ("kind", "version"),
    [(F32, 0), (F16, 0), (Q5_0, 2), *((kind, version) for kind in (Q4_0, Q4_1, Q8_0) for version in (0, 1, 2))],
)
def test_each_type_of_block(tmp_path, family, kind, version):
    tiny = make_tiny(tmp_path / "source", family, layers=1, head_dim=16)
    tiny.tensors = save_ggml(tiny, tmp_path / "model.bin", kind, version)
    model = opened(tmp_path / "model.bin")
    assert_same_model(model, opened(tiny.save()))
    assert_has_our_tokenizer(model)
    matrix = model.tensors["layers.0.mlp_out.weight"]
    assert matrix.quantized_bits == {Q4_0: 4, Q4_1: 4, Q5_0: 5, Q8_0: 8}.get(kind)
    np.testing.assert_array_equal(matrix[21:70, 3:45].read(), matrix.read()[21:70, 3:45])  # it cuts through blocks


@pytest.mark.parametrize("transposed", [GPT2_MATRICES, ("mlp.c_proj",), ()])
def test_each_converters_orientation(tmp_path, transposed):
    tiny = make_tiny(tmp_path / "source")
    save_ggml(tiny, tmp_path / "model.bin", transposed=transposed)
    assert_same_model(opened(tmp_path), opened(tiny))


def test_what_ggml_leaves_ambiguous_or_launch_does_not_compute_is_refused(tmp_path):
    tiny, path = make_tiny(tmp_path / "source", "gptj", head_dim=8), tmp_path / "model.bin"
    save_ggml(tiny, path, transposed=("fc_in", "q_proj"))
    with pytest.raises(InputError, match=r"fc_in\.weight transposed.*square"):
        opened(path)
    save_ggml(tiny, path, Q5_0)
    path.write_bytes(path.read_bytes().replace((2006).to_bytes(4, "little"), (6).to_bytes(4, "little"), 1))
    with pytest.raises(InputError, match="type 6, in version 0"):
        opened(path)


def test_merges_that_do_not_follow_from_the_ids_are_not_guessed(tmp_path, caplog):
    tokens = list(map(token_bytes, vocabulary()))
    tokens[256], tokens[257] = tokens[257], tokens[256]
    save_ggml(make_tiny(tmp_path / "source"), tmp_path / "model.bin", tokens=tokens)
    assert opened(tmp_path / "model.bin").vocabulary.tokenizer is None
    assert "cannot be worked out" in caplog.text


def test_a_files_own_config_and_tokenizer_win_over_those_beside_it(tmp_path):
    tiny = make_tiny(tmp_path / "source")
    other = make_tiny(tmp_path / "other", heads=2, head_dim=24, tokenizer=False)
    (other.folder / "tokenizer.json").write_text("another model's")
    path = other.folder / "ggml-model.bin"
    save_ggml(tiny, path)
    assert_same_model(opened(path), opened(tiny))
    assert_has_our_tokenizer(opened(path))
    with pytest.raises(InputError, match="heads 2 against 4"):
        opened(other.folder / "config.json", checkpoint=path)


def test_our_own_gguf_runs_as_its_source(tmp_path):
    tiny = make_tiny(tmp_path / "source", vocab=TOKENS + 2, head_dim=8, n_inner=64, layer_norm_epsilon=3e-5)
    write_json(tiny.folder / "tokenizer_config.json", {"add_bos_token": True, "chat_template": "{{ messages }}"})
    write_json(tiny.folder / "generation_config.json", {"eos_token_id": [END, 7], "temperature": 0.7, "top_k": 50})
    source, ours = opened(tiny), opened(converted_here(tiny, tmp_path / "a.gguf", "gguf"))
    assert_same_model(ours, source)
    assert ours.vocabulary.tokenizer.encode(TEXT).ids == [END, *byte_tokenizer().encode(TEXT).ids]
    assert (ours.vocabulary.end_tokens, ours.vocabulary.real_size) == ((END, 7), TOKENS)
    assert ours.sampling_defaults == source.sampling_defaults
    assert ours.saved_tokenizer.chat_template() == "{{ messages }}"

    small = converted_here(tiny, tmp_path / "b.gguf", "gguf", dtype="q8_0")
    (theirs,) = (each for each in gguf.GGUFReader(small).tensors if each.name == "blk.1.attn_output.weight")
    matrix = opened(small).tensors["layers.1.attention_out.weight"]
    np.testing.assert_array_equal(matrix.read(), gguf.dequantize(theirs.data, theirs.tensor_type).T)


def test_gguf_without_a_tokenizer_and_of_another_architecture(tmp_path):
    tiny = make_tiny(tmp_path / "source", tokenizer=False)
    path = converted_here(tiny, tmp_path / "a.gguf", "gguf")
    assert_same_model(opened(path), opened(tiny))
    assert opened(path).vocabulary.tokenizer is None
    path.write_bytes(path.read_bytes().replace(b"gpt2", b"phi2", 1))
    with pytest.raises(InputError, match="architecture 'phi2'"):
        opened(path)


@pytest.mark.parametrize(("version", "dtype"), [(3, "float32"), (5, "bfloat16")])
def test_llmc_gives_the_last_finished_step(tmp_path, version, dtype):
    run = tmp_path / "llm.c/log124M"
    models = {step: make_tiny(tmp_path / str(step), dtype=dtype, seed=step) for step in (100, 200, 300)}
    for step, tiny in models.items():
        save_llmc(tiny, run / f"model_{step:08}.bin", version)
        (run / f"state_{step:08}_00000.bin").write_bytes((20240527).to_bytes(4, "little") + bytes(1020))
    for step in (100, 200):
        (run / f"DONE_{step:08}").touch()
    save_llmc_tokenizer(run.parent / "gpt2_tokenizer.bin")
    assert_same_model(opened(run), opened(models[200]))
    assert_same_model(opened(run, step=100), opened(models[100]))
    assert_has_our_tokenizer(opened(run))


def test_llmcs_other_files_are_not_weights(tmp_path):
    tiny, folder = make_tiny(tmp_path / "source"), tmp_path / "llm.c"
    save_llmc(tiny, folder / "gpt2_124M.bin")
    save_llmc_tokenizer(folder / "gpt2_tokenizer.bin")
    dump = folder / "gpt2_124M_debug_state.bin"
    dump.write_bytes((20240327).to_bytes(4, "little") + bytes(1020))
    assert_same_model(opened(folder), opened(tiny))
    with pytest.raises(InputError, match="debugging dump"):
        opened(dump)
    shutil.copy(folder / "gpt2_124M.bin", folder / "gpt2_124M_bf16.bin")
    with pytest.raises(InputError, match=r"gpt2_124M\.bin, gpt2_124M_bf16\.bin"):
        opened(folder)
