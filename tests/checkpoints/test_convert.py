"""`launch convert`: what it writes runs here, and in the programs that it is for."""

import itertools
import json
import resource
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import gguf
import numpy as np
import pytest

import launcher
from launcher.checkpoints.writers.earlier import require_earlier_output
from tests.command import LAUNCH, SHARED, environment, launch, records, refusal
from tests.opening import check_predictions, converted, converted_here, needs_orbax, opened
from tests.originals import flax_tree, save_as_gpt_neo, write_json
from tests.reference.numpy_model import log_softmax
from tests.tiny import END, TOKENS, Tiny, byte_tokenizer, make_tiny

PROMPT = [3, 0, 250, 7, 9]


def tensors_of(config):
    return {name: tensor.read() for name, tensor in opened(config).tensors.items()}


@pytest.mark.parametrize(
    ("family", "dtype", "target"),
    [
        ("gpt2", "float32", ["safetensors"]),
        ("gpt_neo", "bfloat16", ["orbax"]),
        ("gpt2", "float16", ["orbax"]),
        ("gptj", "bfloat16", ["mtj", "--shards", 4]),
        ("gptj", "float32", ["mtj", "--shards", 3]),
    ],
)
def test_nothing_is_rounded_and_the_output_runs_by_itself(tmp_path, family, dtype, target):
    tiny = make_tiny(tmp_path / "source", family, dtype=dtype, layers=11, heads=12, head_dim=4, vocab=264)
    output = converted(tiny, tmp_path / "output", *target)
    check_predictions(tiny, output)
    before, after = tensors_of(tiny), tensors_of(output)
    assert not after.pop("embedding.bias", np.zeros(1)).any()
    assert before.keys() == after.keys()
    for name, values in before.items():
        np.testing.assert_array_equal(values.astype("f"), after[name].astype("f"))
        assert values.ndim == 1 or values.dtype == after[name].dtype
    assert (opened(output).vocabulary.tokenizer.get_vocab(), opened(output).vocabulary.end_tokens) == (
        byte_tokenizer().get_vocab(),
        (END,),
    )


def test_dtype_rounds_and_mtj_has_the_originals_files(tmp_path):
    tiny = make_tiny(tmp_path / "source", "gptj", vocab=264)
    output = converted(tiny, tmp_path / "output", "mtj", "--dtype", "bfloat16")
    leaves = [leaf for number in range(16) for leaf in np.load(output / f"step_0/shard_3/{number}.npz").values()]
    assert [leaf.dtype.str for leaf in leaves] == ["|V2"] * 26 + ["<i4"]
    assert [leaf.shape for leaf in leaves[:3]] == [(48,), (66, 48), (48, 12)]
    tiny.tensors = {name: values.astype("bfloat16") for name, values in tiny.tensors.items()}
    check_predictions(tiny, output)


@pytest.mark.skipif(not find_spec("transformers"), reason="transformers is not installed")
def test_transformers_loads_our_safetensors_and_agrees(tmp_path):
    sources = [make_tiny(tmp_path / family, family) for family in ("gpt2", "gpt_neo", "gptj")]
    names = ("gptj-mtj-slim", "gpt2-h5-2021-vocab50255", "neo-mtf-bf16", "gpt2-openai-tf1", "orbax-aggregate")
    sources += [folder for name in names if (folder := SHARED / "checkpoints" / name).exists()]
    outputs = [converted(source, tmp_path / f"output{index}", "safetensors") for index, source in enumerate(sources)]
    script = f"""
import json, sys, torch, transformers
for folder in sys.argv[1:]:
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    print(json.dumps(model.float()(torch.tensor([{PROMPT}])).logits[0].tolist()))
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
assert tokenizer("in the 灯").input_ids == {byte_tokenizer().encode("in the 灯").ids}
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script, *outputs], text=True, env=environment(HF_HUB_OFFLINE=1)
    )
    for source, logits in zip(sources, records(printed), strict=True):
        (ours,) = launcher.load(source).generate([PROMPT], max_new_tokens=0, logprobs=True)
        theirs = log_softmax(np.array(logits))[range(len(PROMPT) - 1), PROMPT[1:]]
        np.testing.assert_allclose(ours.prompt_logprobs, theirs, atol=5e-5, rtol=0)


@needs_orbax
@pytest.mark.parametrize(("family", "dtype"), [("gpt2", "float32"), ("gptj", "bfloat16")])
def test_orbax_restores_our_output(tmp_path, family, dtype):
    import jax
    import orbax.checkpoint as orbax

    tiny = make_tiny(tmp_path / "source", family, dtype=dtype)
    output = converted(tiny, tmp_path / "output", "orbax")
    for checkpointer in (orbax.PyTreeCheckpointer(), orbax.StandardCheckpointer()):
        jax.tree.map(np.testing.assert_array_equal, checkpointer.restore(output), flax_tree(tiny))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-2), ("q8_0", 0.5)])
def test_a_gpt_neo_in_gguf_is_the_gpt2_that_equals_it_within_its_window(tmp_path, dtype, tolerance):
    tiny = make_tiny(tmp_path / "source", "gpt_neo", head_dim=8, vocab=TOKENS + 2)
    result = launch("convert", "--config", tiny, "--to", "gguf", "--dtype", dtype, "--output", tmp_path / "a.gguf")
    reader, tensors = gguf.GGUFReader(tmp_path / "a.gguf"), {}
    assert "context is limited to 7" in result.stderr
    assert reader.fields["gpt2.context_length"].contents() == 7
    # The table ends with the window, so llama.cpp cannot go past it.
    assert [each.shape[1] for each in reader.tensors if each.name == "position_embd.weight"] == [7]
    version = reader.fields.get("general.quantization_version")
    assert (version and version.contents()) == (2 if dtype == "q8_0" else None)
    assert reader.fields["tokenizer.ggml.tokens"].contents()[END:] == ["<|endoftext|>", "[PAD262]", "[PAD263]"]
    names = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f", "blk": "h", "attn_norm": "ln_1"}
    names |= {"attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj", "ffn_norm": "ln_2"}
    names |= {"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}
    for tensor in reader.tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        tensors[".".join(names.get(word, word) for word in tensor.name.split("."))] = (
            values.T if "blk" in tensor.name else values
        )
    as_gpt2 = Tiny(tmp_path, {"model_type": "gpt2", "n_head": 4, "n_layer": 2}, tensors)
    np.testing.assert_allclose(as_gpt2.logits(PROMPT), tiny.logits(PROMPT), atol=tolerance, rtol=0)


@pytest.mark.hub
@pytest.mark.skipif(
    not find_spec("llama_cpp"), reason="llama-cpp-python, which takes minutes to build, is not installed"
)
@pytest.mark.parametrize(
    ("source", "dtype"),
    [
        ("gpt2", "float32"),
        ("gpt2", "q8_0"),
        ("gpt-neo-125m", "float16"),
        (SHARED / "checkpoints/gpt2-h5-2021-vocab50255", "float32"),
    ],
)
def test_llama_cpp_tokenizes_and_generates_as_we_do(tmp_path, source, dtype):
    import llama_cpp

    if not isinstance(source, str) and not source.exists():
        pytest.skip("../shared is not here")
    text, output = "One, two, three, four, five,", converted(source, tmp_path / "a.gguf", "gguf", "--dtype", dtype)
    (ours,) = launcher.load(source).generate(text, max_new_tokens=8, temperature=0, ignore_eos=True)
    theirs = llama_cpp.Llama(str(output), n_ctx=0, verbose=False)
    assert theirs.tokenize(text.encode()) == ours.prompt_tokens
    assert list(itertools.islice(theirs.generate(ours.prompt_tokens, temp=0), 8)) == ours.tokens


@pytest.mark.skipif(not shutil.which("llama-completion"), reason="llama.cpp's programs are not on the PATH")
@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("-p", "a", "-n", "300"), "context full"),
        (("-p", "z" * 300, "-n", "1"), "prompt is too long"),
        (("-p", "z" * 300, "-n", "1", "-c", "1024"), "GGML_ASSERT"),
    ],
)
def test_llama_cpp_never_takes_a_gpt_neo_past_its_window(tmp_path, options, words):
    tiny = make_tiny(tmp_path / "source", "gpt_neo", head_dim=8, window=256, context=1024)
    output = converted_here(tiny, tmp_path / "a.gguf", "gguf")
    command = ["llama-completion", "-m", output, "-t", "1", "-no-cnv", "--ignore-eos", *options]
    settings = environment(GGML_NO_BACKTRACE=1)
    result = subprocess.run(
        command, capture_output=True, stdin=subprocess.DEVNULL, env=settings, cwd=tmp_path, check=False
    )
    assert words.encode() in result.stderr


def test_what_a_target_cannot_express_is_refused(tiny, tmp_path):
    gpt_j, output = make_tiny(tmp_path / "j", "gptj", vocab=264), ("--output", tmp_path / "out")
    assert "GPT-J's architecture" in refusal("convert", "--config", gpt_j, "--to", "gguf", *output)
    assert "Use one of: 1, 2, 4" in refusal("convert", "--config", gpt_j, "--to", "mtj", "--shards", 3, *output)
    assert "gpt-neo's layers" in refusal("convert", "--config", tiny, "--to", "mtj", *output)
    assert "--dtype q8_0" in refusal("convert", "--config", tiny, "--to", "orbax", "--dtype", "q8_0", *output)
    rotary = make_tiny(tmp_path / "neo", "gpt_neo")
    del rotary.tensors["transformer.wpe.weight"]
    config = save_as_gpt_neo(rotary, tmp_path / "run", rotary_emb=True)
    assert "rotary positions" in refusal("convert", "--config", config, "--to", "safetensors", *output)
    assert not (tmp_path / "out").exists()


def test_only_an_earlier_output_is_replaced_and_only_when_asked(tmp_path):
    tiny = make_tiny(tmp_path / "models/source")
    start, output = (
        ("convert", "--config", tiny, "--to", "safetensors", "--output"),
        converted(tiny, tmp_path / "out", "orbax"),
    )
    assert "--overwrite" in refusal(*start, output)
    assert "would replace the input" in refusal(*start, tiny, "--overwrite")
    assert "does not hold an earlier output" in refusal(*start, tmp_path / "models", "--overwrite")
    (output / "notes.txt").touch()
    assert "notes.txt" in refusal(*start, output, "--overwrite")
    (output / "notes.txt").unlink()
    launch(*start, output, "--overwrite")
    assert {path.name for path in output.iterdir()} == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    }


def test_a_full_disk_leaves_the_earlier_output_and_nothing_else(tiny, tmp_path):
    output = converted(tiny, tmp_path / "out", "safetensors")
    command = [
        *LAUNCH,
        "convert",
        "--config",
        tiny,
        "--to",
        "safetensors",
        "--output",
        output,
        "--overwrite",
        "--dtype",
        "float16",
    ]
    result = subprocess.run(
        command, env=environment(), capture_output=True, text=True, check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )  # fmt: skip
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "error: File too large.")
    assert list(tmp_path.iterdir()) == [output]
    assert json.loads((output / "config.json").read_text())["dtype"] == "float32"


def test_a_disk_that_fills_in_the_last_bytes_of_a_gguf_leaves_the_earlier_one(tiny, tmp_path):
    output = converted(tiny, tmp_path / "a.gguf", "gguf")
    whole, command = output.read_bytes(), [*LAUNCH, "convert", "--config", tiny, "--to", "gguf", "--output", output]
    for missing in (1, 100, 3000):
        result = subprocess.run(
            [*command, "--overwrite"], env=environment(), capture_output=True, check=False,
            preexec_fn=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (len(whole) - missing,) * 2),
        )  # fmt: skip
        assert b"File too large" in result.stderr
        assert (result.returncode, list(tmp_path.iterdir()), output.read_bytes()) == (1, [output], whole)


@pytest.mark.parametrize("target", ["safetensors", "orbax", "mtj"])
def test_a_stranger_at_any_depth_of_an_earlier_output_is_found(tmp_path, target):
    output = converted(make_tiny(tmp_path / "source", "gptj", layers=1), tmp_path / "out", target)
    require_earlier_output(output)
    for folder in [output, *filter(Path.is_dir, output.rglob("*"))]:
        for name, make, remove in [("notes", Path.touch, Path.unlink), ("step_9", Path.mkdir, Path.rmdir)]:
            make(folder / name)
            with pytest.raises(launcher.InputError, match=f"did not write .*{name}"):
                require_earlier_output(output)
            remove(folder / name)
    write_json(output / "generation_config.json", {"eos_token_id": 5, "top_k": 4})
    with pytest.raises(launcher.InputError, match="generation_config"):
        require_earlier_output(output)


def test_what_only_has_our_names_is_not_replaced_and_the_flag_is_not_advised(tiny, tmp_path):
    fine_tune = make_tiny(tmp_path / "fine-tune").folder
    run = converted(make_tiny(tmp_path / "j", "gptj"), tmp_path / "run", "mtj")
    write_json(run / "meta.json", {"step": 0, "checkpoints": [0], "aux": {"0": {"train_loader": {}}}})
    source_code = write_json(tmp_path / "code/transformer.py", {}).parent
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "gpt2")
    writer.add_type("model")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for output in (fine_tune, run, source_code, fine_tune / "model.safetensors", tmp_path / "theirs.gguf"):
        command = ("convert", "--config", tiny, "--to", "gguf" if output.is_file() else "orbax", "--output", output)
        assert "launch did not write" in refusal(*command, "--overwrite")
    assert "--overwrite" not in refusal(*command)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_file_that_is_added_during_converting_is_kept(tiny, tmp_path):
    output = converted(tiny, tmp_path / "out", "safetensors")
    script = "import os, sys; os.fsync = lambda _: open(sys.argv[-2] + '/notes', 'w').close()\n"
    start = [sys.executable, "-c", script + "from launcher.cli.app import main; main()"]
    arguments = ("convert", "--config", tiny, "--to", "orbax", "--output", output, "--overwrite")
    assert "did not write notes" in launch(*arguments, start=start, status=2).stderr
    assert (output / "notes").exists() and (output / "model.safetensors").exists()


def members(step):
    """Each array of a step's files, as its bytes."""
    found = {}
    for path in step.glob("shard_*/*.npz"):
        with zipfile.ZipFile(path) as archive:
            found |= {(path.relative_to(step), name): archive.read(name) for name in archive.namelist()}
    return found


@pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is not here")
@pytest.mark.parametrize("name", ["gptj-mtj-slim", "gptj-mtj-vocab50400"])
def test_mtj_output_is_the_originals_byte_for_byte(tmp_path, name):
    (step,) = (SHARED / "checkpoints" / name).glob("step_*")
    output = converted(step.parent, tmp_path / "out", "mtj")
    assert members(output / step.name) == members(step) != {}


def test_only_shard_0_has_the_norms_and_copies_in_the_others_still_read_rightly(tmp_path):
    tiny = make_tiny(tmp_path / "source", "gptj", vocab=264)
    step = converted(tiny, tmp_path / "out", "mtj", "--shards", 2) / "step_0"
    first, second = ([dict(np.load(step / f"shard_{n}/{file}.npz")) for file in range(16)] for n in range(2))
    places = [(file, name) for file in range(16) for name in first[file]]
    for leaf in (10, 11, 20, 21, 24, 25):  # each norm's offset, then its scale
        file, name = places[leaf]
        assert (second[file][name] == leaf % 2).all()
        second[file][name] = first[file][name]  # as the first form of converted checkpoints has it
        np.savez(step / f"shard_1/{file}.npz", **second[file])
    check_predictions(tiny, step.parent)
