"""GPT-NeoX and CodeGen in Hugging Face's form: their fused matrices, and what `convert` makes of them."""

import json
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import gguf
import numpy as np
import pytest

import launcher
from launcher import InputError
from launcher.checkpoints.layouts.interleaved import join_turns, split_turns
from launcher.checkpoints.tensor import sliceable
from launcher.checkpoints.writers.earlier import require_earlier_output
from launcher.config.dialects import bundled_configs, read_config
from tests.command import launch, refusal
from tests.gpt_neox_files import save_native
from tests.opening import check_predictions, converted, opened
from tests.tiny import TOKENS, make_tiny

PROMPT = [3, 0, 250, 7, 9]


def test_a_devices_heads_are_read_without_the_others_and_without_a_copy():
    spec = read_config(bundled_configs()["pythia-70m"]).spec
    values, boxes = np.arange(2 * 1536, dtype="f").reshape(2, 1536), []

    def read(box):
        boxes.append(box)
        return values[box]

    parts = split_turns(sliceable(Path(), values.shape, "f", read), spec, 8)
    assert boxes == []
    pieces = parts[1][:, 128:256].pieces()  # the keys of heads 2 and 3
    assert [box[1] for box in boxes] == [slice(448, 512), slice(640, 704)]
    assert all(np.shares_memory(piece, values) for _, piece in pieces)
    for place, part in enumerate(parts):
        np.testing.assert_array_equal(
            part[:, 5:300].read(), values.reshape(2, 8, 3, 64)[:, :, place].reshape(2, -1)[:, 5:300]
        )
    np.testing.assert_array_equal(join_turns(parts, spec, 8).read(), values)


@pytest.mark.parametrize(
    ("family", "buffers"),
    [
        (
            "gpt_neox",
            [f"gpt_neox.layers.0.attention.{name}" for name in ("bias", "masked_bias", "rotary_emb.inv_freq")],
        ),
        ("codegen", [f"transformer.h.0.attn.{name}" for name in ("bias", "masked_bias", "causal_mask")]),
    ],
)
def test_buffers_are_ignored_and_a_wrong_config_is_refused(tmp_path, family, buffers):
    tiny = make_tiny(tmp_path / "weights", family)
    tiny.tensors |= dict.fromkeys(buffers, np.ones((1, 1, 4, 4), bool))
    assert opened(tiny.save()).tensors.keys() == opened(tiny).spec.tensors().keys()
    tiny.config = make_tiny(tmp_path / "wide", family, head_dim=16).config
    with pytest.raises(InputError, match="the weights are 48 wide"):
        opened(tiny.save())
    tiny.config = make_tiny(tmp_path / "other", "gptj").config
    with pytest.raises(InputError, match="has no place for"):
        opened(tiny.save())


@pytest.mark.parametrize(
    "sign", [{"auto_map": {"AutoConfig": "own.Config"}}, {"head_dim": 4}, {"_name_or_path": "a/codegen2-1B"}]
)
def test_a_codegen_with_code_of_its_own_must_state_its_cores(tmp_path, sign):
    tiny = make_tiny(tmp_path, "codegen", heads=8, head_dim=4)
    tiny.config |= sign
    with pytest.raises(InputError, match='Add "mp_num": N'):
        opened(tiny.save())
    sizes = f"family: codegen\nlayers: 2\nheads: 8\nwidth: 32\nvocab_size: {TOKENS}\ncontext: 96\nrotary_dims: 4\n"
    (ours := tmp_path / "ours.yaml").write_text(sizes)
    with pytest.raises(InputError, match="Add qkv_cores: N"):
        opened(ours)
    ours.write_text(sizes + "qkv_cores: 8")
    tiny.config["mp_num"] = 8
    check_predictions(tiny, ours)
    assert opened(tiny.save()).spec.qkv_cores == 8
    ours.write_text(sizes + "qkv_cores: 4")
    with pytest.raises(InputError, match="qkv_cores 4 against 8"):
        opened(ours)


def test_a_run_with_other_cores_is_not_resumed(tmp_path):
    tiny = make_tiny(tmp_path / "model", "codegen", heads=8, head_dim=4)
    (prompts := tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n')
    command = ("predict", "--config", tiny, "--prompts", prompts, "--output", tmp_path / "out.jsonl", "--resume")
    launch(*command, "--max-new-tokens", 1)
    (tiny.folder / "config.json").write_text(json.dumps(tiny.config | {"mp_num": 8}))
    assert "qkv_cores 4, not 8" in refusal(*command, "--max-new-tokens", 1)
    record = json.loads((tmp_path / ".out.jsonl.run").read_text())
    for key in ("rotary_base", "parallel_block", "shared_norm", "qkv_cores"):  # as version 0.2.0 wrote it
        del record["settings"][key]
    (tmp_path / ".out.jsonl.run").write_text(json.dumps(record))
    (tiny.folder / "config.json").write_text(json.dumps(tiny.config))
    assert "1 of the 1" in refusal(*command, "--max-new-tokens", 1, status=0)


def with_one_norm(tiny):
    """Makes the reference compute what gpt_j_tied does."""
    for name in [name for name in tiny.tensors if "input_layernorm" in name]:
        tiny.tensors[name.replace("input", "post_attention")] = tiny.tensors[name]


@pytest.mark.skipif(not find_spec("transformers"), reason="transformers is not installed")
def test_transformers_runs_our_safetensors_as_the_reference_runs_their_sources(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    codegen = make_tiny(tmp_path / "a", "codegen", heads=8, head_dim=4, mp_num=8)
    sequential = make_tiny(tmp_path / "b", "gpt_neox", vocab=264, use_parallel_residual=False, rotary_emb_base=50)
    tied = make_tiny(tmp_path / "c", "gpt_neox", vocab=264, tie_word_embeddings=True, attention_bias=False)
    sources = [
        (codegen, codegen),
        (sequential, save_native(sequential, tmp_path / "d", pipeline=False, rotary_emb_base=50)),
        (tied, save_native(tied, tmp_path / "e", ranks=4, gpt_j_tied=True, use_bias_in_attn_linear=False)),
    ]
    with_one_norm(tied)
    for index, (tiny, source) in enumerate(sources):
        output = converted(source, tmp_path / f"output{index}", "safetensors")
        require_earlier_output(output)
        model, report = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
        assert not any(report.values())
        logits = model(torch.tensor([PROMPT])).logits[0].detach().numpy()
        np.testing.assert_allclose(logits, tiny.logits(PROMPT), atol=5e-5, rtol=0)


def test_a_codegen_converts_to_mesh_transformer_jax_but_not_to_gguf(tmp_path):
    tiny = make_tiny(tmp_path / "source", "codegen", vocab=264)
    check_predictions(tiny, converted(tiny, tmp_path / "output", "mtj"))
    assert "CodeGen's architecture" in refusal("convert", "--config", tiny, "--to", "gguf", "--output", tmp_path / "a")


def test_gguf_has_whole_queries_then_keys_then_values_and_reads_back(tmp_path):
    tiny = make_tiny(
        tmp_path / "source", "gpt_neox", tie_word_embeddings=True, rotary_emb_base=50, hidden_act="gelu_new"
    )
    output = converted(tiny, tmp_path / "a.gguf", "gguf")
    require_earlier_output(output)
    reader = gguf.GGUFReader(output)
    keys = ("rope.dimension_count", "rope.freq_base", "use_parallel_residual")
    assert [reader.fields[f"gptneox.{key}"].contents() for key in keys] == [6, 50, True]
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    fused = tiny.tensors["gpt_neox.layers.1.attention.query_key_value.weight"]
    np.testing.assert_array_equal(
        tensors["blk.1.attn_qkv.weight"], fused.reshape(4, 3, -1).swapaxes(0, 1).reshape(144, 48)
    )
    np.testing.assert_array_equal(tensors["output.weight"], tiny.tensors["gpt_neox.embed_in.weight"])
    check_predictions(tiny, output)


@pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp's programs are not on the PATH")
@pytest.mark.parametrize(
    "settings", [{}, {"use_parallel_residual": False, "rotary_emb_base": 50, "attention_bias": False}]
)
def test_llama_cpp_continues_as_the_reference_does(tmp_path, settings):
    tiny = make_tiny(tmp_path / "source", "gpt_neox", head_dim=16, hidden_act="gelu_new", **settings)
    # Only letters can win, so that the text shows the tokens.
    head = tiny.tensors["embed_out.weight"]
    head[:64] = head[90:] = 0
    text = "in the rain a thin"
    (ours,) = launcher.load(tiny.save()).generate(text, max_new_tokens=12, temperature=0, logprobs=True)
    tiny.check(ours)
    output = converted(tiny, tmp_path / "a.gguf", "gguf")
    command = ["llama-completion", "-m", output, "-p", text, "-n", "12", "--temp", "0", "-t", "1", "-no-cnv"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL).stdout
    assert printed.strip() == text + ours.text
