"""The files beside the weights: generation_config.json, the tokenizer's settings, and adapters."""

import json
import subprocess
import sys
from importlib.util import find_spec

import gguf
import pytest
from tokenizers import processors

import launcher
from launcher import InputError
from tests.command import SHARED, environment, launch, records, refusal
from tests.opening import converted, opened
from tests.originals import write_json
from tests.serving import serving
from tests.tiny import END, MERGES, TOKENS, byte_tokenizer, make_tiny, vocabulary

FINE_TUNES = SHARED / "fine-tunes"
needs_shared = pytest.mark.skipif(not FINE_TUNES.is_dir(), reason="../shared is not here")
needs_transformers = pytest.mark.skipif(not find_spec("transformers"), reason="transformers is not installed")
STOCK = "<|endoftext|>"
# What transformers 2 and 3 wrote into every config.json.
OLD_DEFAULTS = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}
OLD_DEFAULTS |= {"num_beams": 1, "min_length": 0, "max_length": 20, "no_repeat_ngram_size": 0, "bad_words_ids": None}


def with_files(folder, *, slow=False, spare_rows=3, config=None, **files):
    tiny = make_tiny(folder, "gpt_neo", vocab=TOKENS + spare_rows, tokenizer=not slow, **config or {})
    if slow:
        write_json(folder / "vocab.json", vocabulary())
        (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in MERGES), "utf-8")
    for name, values in files.items():
        write_json(folder / f"{name}.json", values)
    return tiny


def encoded(config, text, **options):
    preflight = opened(config)
    return preflight.input_processor(preflight.sampling_defaults.resolve(options)).encode(text)


def in_transformers(script, *folders):
    command = [sys.executable, "-c", f"import json, sys, torch, transformers\n{script}", *folders]
    return records(subprocess.check_output(command, text=True, env=environment(HF_HUB_OFFLINE=1)))


def test_a_models_settings_are_the_defaults_of_every_interface(tmp_path):
    own = {"do_sample": False, "repetition_penalty": 1.7, "top_k": 3, "max_new_tokens": 20, "max_length": 5}
    tiny = with_files(tmp_path, generation_config=own)
    model, plain = launcher.load(tiny), launcher.load(tiny, generation_config="none")
    spelt_out = {"temperature": 0, "repetition_penalty": 1.7, "top_k": 3, "max_new_tokens": 20}
    (expected,) = plain.generate("in the", **spelt_out)
    assert model.generate("in the") == [expected] != plain.generate("in the", temperature=0, max_new_tokens=20)
    assert "".join(model.stream("in the")) == expected.text
    chosen = {"temperature": 2, "seed": 1, "repetition_penalty": 1}
    assert model.generate("a", **chosen) == plain.generate("a", **spelt_out | chosen)
    assert len(model.generate([[1] * 90], ignore_eos=True)[0].tokens) == 6  # its length gives way to the context

    result = launch("predict", "--config", tiny, "in the", "--format", "jsonl", "--top-k", 9)
    assert records(result.stdout)[0]["tokens"] == expected.tokens
    assert "generation_config.json: repetition_penalty 1.7, temperature 0, max_new_tokens 20\n" in result.stderr
    with serving(tiny, "--batch", 1) as server:
        assert server.call("/v1/completions", {"prompt": "in the"})[1]["choices"][0]["text"] == expected.text
        answer = server.call("/v1/completions", {"prompt": "a", "max_tokens": 4, **chosen})[1]
    assert answer["choices"][0]["text"] == model.generate("a", max_new_tokens=4, **chosen)[0].text


def test_an_old_config_gives_only_what_somebody_chose(tmp_path):
    sampled = {"task_specific_params": {"text-generation": {"do_sample": True, "top_k": 1}}}
    assert opened(with_files(tmp_path, config=OLD_DEFAULTS | sampled)).sampling_defaults.options == {}
    chosen = with_files(tmp_path, config=OLD_DEFAULTS | {"top_k": 7, "repetition_penalty": 1.2})
    assert opened(chosen).sampling_defaults.options == {"top_k": 7, "repetition_penalty": 1.2}
    assert opened(converted(chosen, tmp_path / "out", "orbax")).sampling_defaults == opened(chosen).sampling_defaults
    write_json(tmp_path / "generation_config.json", {"top_p": 0.5, "num_return_sequences": 2, "stop_strings": "x"})
    assert opened(chosen).sampling_defaults.options == {"top_p": 0.5, "samples": 2, "stop": "x"}


@pytest.mark.parametrize(
    "values",
    [
        *({"num_beams": 4}, {"no_repeat_ngram_size": 2}, {"bad_words_ids": [[5]]}, {"suppress_tokens": [0]}),
        *({"min_new_tokens": 3}, {"typical_p": 0.9}, {"forced_eos_token_id": 0}, {"sequence_bias": [[[5], 1.0]]}),
        *({"top_p": 1.5}, {"top_k": "many"}, {"do_sample": "no"}, {"eos_token_id": "</s>"}),
    ],
    ids=str,
)
def test_a_setting_that_is_not_computed_is_refused_by_name(tmp_path, values):
    tiny = with_files(tmp_path, generation_config=values)
    with pytest.raises(InputError, match=f"generation_config.json: {next(iter(values))} is .*generation_config='none'"):
        opened(tiny)
    assert opened(tiny, generation_config="none").sampling_defaults.options == {}


def test_doctor_reports_such_a_setting_and_convert_carries_it(tmp_path):
    tiny = with_files(tmp_path / "source", config={"no_repeat_ngram_size": 3})
    assert "config.json: no_repeat_ngram_size is 3" in refusal("predict", "--config", tiny, "a")
    assert "no_repeat_ngram_size" in launch("doctor", "checkpoint", "--config", tiny, status=1).stdout
    output = converted(tiny, tmp_path / "out", "safetensors")
    assert json.loads((output / "generation_config.json").read_text())["no_repeat_ngram_size"] == 3


OWN_END = {"added_tokens": {"<|end|>": TOKENS}, "special_tokens_map": {"eos_token": {"content": "<|end|>"}}}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"generation_config": {"eos_token_id": [5, 9]}}, (5, 9)),
        ({"generation_config": {"eos_token_id": 5, "_from_model_config": True}}, (5,)),
        ({"generation_config": {"eos_token_id": None}}, (END,)),
        ({"generation_config": {"eos_token_id": 50256}}, (END,)),
        (OWN_END, (TOKENS, END)),
        (OWN_END | {"config": {"eos_token_id": 50256}}, (TOKENS, END)),
        (OWN_END | {"config": {"eos_token_id": 5}}, (5,)),
        (OWN_END | {"generation_config": {"eos_token_id": END, "_from_model_config": True}}, (TOKENS, END)),
        (OWN_END | {"generation_config": {"eos_token_id": END}}, (END,)),
    ],
)
def test_which_tokens_end_a_text(tmp_path, files, expected):
    assert opened(with_files(tmp_path, **files)).vocabulary.end_tokens == expected


@needs_shared
@pytest.mark.parametrize("name", ["generation-config-eos-list", "tok-add-bos-json"])
def test_the_cases_that_transformers_ran(tmp_path, name):
    cases = json.loads((FINE_TUNES / name / "expected.json").read_text("utf-8"))["cases"]
    for folder in (FINE_TUNES / name, converted(FINE_TUNES / name, tmp_path / "out", "safetensors")):
        model = launcher.load(folder)
        for case in cases:
            prompt, options = [case.get("prompt", case["prompt_tokens"])], {"temperature": 0, "max_new_tokens": 16}
            (whole,) = model.generate(prompt, ignore_eos=True, logprobs=True, **options)
            assert (whole.prompt_tokens, whole.tokens) == (case["prompt_tokens"], case["tokens"])
            assert whole.prompt_logprobs == pytest.approx(case["prompt_logprobs"], abs=1e-4)
            if "finish_reason" in case:
                (ended,) = model.generate(prompt, **options)
                assert (ended.tokens, ended.finish_reason) == (case["tokens_until_end"], case["finish_reason"])


GENERATE = """
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(model.generate(torch.tensor([[3, 0, 250]]))[0, 3:].tolist())
"""


@needs_transformers
def test_transformers_generates_the_same_from_the_same_settings(tmp_path):
    own = {"do_sample": False, "repetition_penalty": 1.5, "max_new_tokens": 30}
    tiny = with_files(tmp_path / "source", spare_rows=0, generation_config=own)
    unended = launcher.load(tiny).generate([[3, 0, 250]])[0].tokens
    write_json(tiny.folder / "generation_config.json", own | {"eos_token_id": [END, unended[12]]})
    (ours,) = launcher.load(tiny).generate([[3, 0, 250]])
    (theirs,) = in_transformers(GENERATE, converted(tiny, tmp_path / "out", "safetensors"))
    assert ([*ours.tokens, unended[12]], ours.finish_reason) == (theirs, "stop")


TEXT = "in the<sep> a <pad>thin<|end|> <|endoftext|>"
TOKENIZERS = {
    "a space": {"tokenizer_config": {"add_prefix_space": True}},
    "added": {"added_tokens": {"<sep>": TOKENS, "<pad>": TOKENS + 1}},
    "described": {"tokenizer_config": {"added_tokens_decoder": {TOKENS: {"content": "<pad>", "lstrip": True}}}},
    "only named": {"special_tokens_map": {"pad_token": "<pad>", "additional_special_tokens": ["<sep>", "thin"]}},
    "an end": OWN_END | {"tokenizer_config": {"eos_token": STOCK}},
    "split": {"tokenizer_config": {"split_special_tokens": True}},
    "a start": {"tokenizer_config": {"add_bos_token": True}, "slow": True},
    "its own start": {"tokenizer_config": {"add_bos_token": True, "bos_token": "<a $start:1>"}},
}
TOKENIZE = f"""
for folder in sys.argv[1:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    print(json.dumps([tokenizer({TEXT!r}).input_ids, tokenizer.eos_token_id]))
"""


@needs_transformers
def test_tokenizer_settings_give_transformers_ids_before_and_after_converting(tmp_path):
    folders = [with_files(tmp_path / name, **files).folder for name, files in TOKENIZERS.items()]
    folders += [
        with_files(tmp_path / f"slow {name}", slow=True, **TOKENIZERS[name]).folder for name in [*TOKENIZERS][:5]
    ]
    outputs = [converted(folder, folder.with_suffix(".out"), "safetensors") for folder in folders[:8]]
    del folders[7]  # transformers 5 leaves add_bos_token unread beside a tokenizer.json
    every = [*folders, *outputs]
    ours = [[encoded(folder, TEXT), opened(folder).vocabulary.end_tokens[0]] for folder in every]
    assert ours == in_transformers(TOKENIZE, *every)
    assert len({str(each) for each in ours}) == len(TOKENIZERS)


@pytest.mark.parametrize("form", ["config", "post-processor"])
def test_a_start_token_goes_before_text_alone(tmp_path, form):
    tiny = with_files(tmp_path, tokenizer_config={"add_bos_token": form == "config", "add_eos_token": True})
    tokenizer, plain = byte_tokenizer(), byte_tokenizer().encode("in the").ids
    if form == "post-processor":
        tokenizer.post_processor = processors.TemplateProcessing(f"{STOCK} $A {STOCK}", None, [(STOCK, END)])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert [encoded(tiny, prompt) for prompt in ("in the", plain, "")] == [[END, *plain], plain, [END]]
    assert encoded(tiny, "x" * 200 + "in the", truncate=True, max_new_tokens=93) == [END, *plain]
    model = launcher.load(tiny)
    assert model.score([("in", " the"), ("", "in")]) == model.score([([END, plain[0]], plain[1:]), ([END], plain[:1])])
    if form == "config":
        with serving(tiny, "--batch", 1) as server:
            answer = server.call("/v1/completions", {"prompt": "in the", "echo": True, "logprobs": 0, "max_tokens": 0})
        (choice,) = answer[1]["choices"]
        assert (choice["text"], choice["logprobs"]["text_offset"]) == ("in the", [0, 0, 2])


def test_berts_marks_are_never_added(tmp_path):
    tiny, tokenizer = with_files(tmp_path), byte_tokenizer()
    tokenizer.add_special_tokens(["[CLS]", "[SEP]"])
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", TOKENS + 1), ("[CLS]", TOKENS))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert encoded(tiny, "in the") == byte_tokenizer().encode("in the").ids


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"added_tokens": {"<sep>": 7}}, "added_tokens.json: the added token '<sep>' cannot have the id 7"),
        ({"tokenizer_config": {"add_prefix_space": "perhaps"}}, "add_prefix_space is 'perhaps'"),
        ({"special_tokens_map": {"eos_token": 5}}, "special_tokens_map.json"),
        ({"tokenizer_config": {"tokenizer_class": "CLIPTokenizer"}, "slow": True}, "CLIPTokenizer"),
    ],
)
def test_tokenizer_settings_that_cannot_be_followed_are_refused(tmp_path, files, words):
    with pytest.raises(InputError, match=words):
        opened(with_files(tmp_path, **files))


def test_merges_cut_at_any_byte_are_refused(tmp_path):
    tiny, path = with_files(tmp_path, slow=True), tmp_path / "merges.txt"
    whole = path.read_bytes()
    for length in range(len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"merges\.txt"):
            opened(tiny)
    path.write_bytes(whole.rstrip().replace(b"\n", b"\r\n"))
    write_json(
        tmp_path / "vocab.json", vocabulary() | {"<pad>": TOKENS, "thin": TOKENS + 1}
    )  # no merge ever made these
    assert encoded(tiny, "in the") == byte_tokenizer().encode("in the").ids


def test_a_tokenizer_that_is_not_read_is_named_and_no_other_stands_in(tmp_path, tiny):
    own = make_tiny(tmp_path / "own", "gpt_neo", tokenizer=False)
    (own.folder / "spiece.model").write_bytes(b"\n\x0e\n\x05<unk>")
    config = ("--config", tiny.folder / "config.json", "--checkpoint", own)
    assert "does not read" in (message := refusal("predict", *config, "a")) and "spiece.model" in message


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
        "bos_token": STOCK,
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


def test_an_adapter_stops_every_command_unless_it_is_set_aside(tmp_path, tiny):
    base = with_files(tmp_path / "base", adapter_config={"peft_type": "LORA"})
    output = ("--to", "safetensors", "--output", tmp_path / "out")
    for command in (("predict", "a"), ("convert", *output), ("serve", "--port", 0)):
        assert "adapter_config.json" in refusal(*command, "--config", base)
    assert "adapter_config.json" in launch("doctor", "checkpoint", "--config", base, status=1).stdout
    launch("convert", "--config", base, "--adapter", "none", *output)
    write_json(tmp_path / "alone/adapter_config.json", {})
    for config, options in [
        (tmp_path / "alone", {}),
        (tmp_path / "alone", {"checkpoint": tiny}),
        (tiny, {"checkpoint": tmp_path / "alone"}),
        (base.folder / "config.json", {"checkpoint": base.folder / "model.safetensors"}),
    ]:
        with pytest.raises(InputError, match="PEFT adapter"):
            launcher.load(config, **options)


@needs_shared
def test_no_fine_tune_runs_with_wrong_numbers():
    """Each is either right or refused."""
    right = []
    for path in sorted(FINE_TUNES.glob("*/expected.json")):
        expected = json.loads(path.read_text("utf-8"))
        try:
            model = launcher.load(path.parent / expected["config"])
        except InputError:
            continue
        case = expected["cases"][0]
        (scored,) = model.generate([case["prompt_tokens"]], max_new_tokens=0, logprobs=True)
        assert scored.prompt_logprobs == pytest.approx(case["prompt_logprobs"], abs=expected["tolerance"]), path
        right.append(path)
    assert len(right) >= 4
