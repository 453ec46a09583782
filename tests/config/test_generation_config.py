"""generation_config.json, and the same keys in an old config.json."""

import json

import pytest

import launcher
from launcher import InputError
from tests.command import launch, records, refusal
from tests.model_settings import in_transformers, needs_transformers, with_files
from tests.opening import converted, opened
from tests.originals import write_json
from tests.serving import serving
from tests.tiny import END

# What transformers 2 and 3 wrote into every config.json.
OLD_DEFAULTS = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}
OLD_DEFAULTS |= {"num_beams": 1, "min_length": 0, "max_length": 20, "no_repeat_ngram_size": 0, "bad_words_ids": None}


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
