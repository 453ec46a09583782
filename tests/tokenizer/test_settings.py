"""A tokenizer's settings, and the tokens that start and end a text."""

import json

import pytest
from tokenizers import processors

import launcher
from launcher import InputError
from tests.command import refusal
from tests.model_settings import FINE_TUNES, in_transformers, needs_shared, needs_transformers, with_files
from tests.opening import converted, opened
from tests.originals import write_json
from tests.serving import serving
from tests.tiny import END, TOKENS, byte_tokenizer, make_tiny, vocabulary

STOCK = "<|endoftext|>"


def encoded(config, text, **options):
    preflight = opened(config)
    return preflight.input_processor(preflight.sampling_defaults.resolve(options)).encode(text)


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
    assert cases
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
        ({"special_tokens_map": {"eos_token": 5}}, "cannot be used with .*special_tokens_map.json"),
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
        with pytest.raises(InputError, match=r"merges\.txt is cut short"):
            opened(tiny)
    path.write_bytes(whole.rstrip().replace(b"\n", b"\r\n"))
    write_json(
        tmp_path / "vocab.json", vocabulary() | {"<pad>": TOKENS, "thin": TOKENS + 1}
    )  # no merge ever made these
    assert encoded(tiny, "in the") == byte_tokenizer().encode("in the").ids


def test_a_tokenizer_that_is_not_read_is_named_and_no_other_stands_in(tmp_path, tiny):
    own = make_tiny(tmp_path / "own", "gpt_neo", tokenizer=False)
    (own.folder / "spiece.model").write_bytes(b"\n\x0e\n\x05<unk>")
    write_json(own.folder / "tokenizer_config.json", {"tokenizer_class": "XLMRobertaTokenizer"})
    config = ("--config", tiny.folder / "config.json", "--checkpoint", own)
    assert f"does not read {own.folder}/spiece.model" in refusal("predict", *config, "a")
