"""generation_config.json, and the same keys in an old config.json."""

import json
import math

import pytest

import launcher
from launcher import InputError
from launcher.config.generation import GenerationConfig
from launcher.sampling_params import SamplingParams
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


def test_each_computed_key_gives_its_option_and_yields_to_the_user():
    values = {"num_beams": 4, "length_penalty": 2.0, "early_stopping": True, "temperature": 0.7, "min_length": 9}
    values |= {"min_p": 0.1, "typical_p": 0.9, "no_repeat_ngram_size": 3, "bad_words_ids": [[5, 6]]}
    values |= {"suppress_tokens": [0], "sequence_bias": [[[7], 1.5]]}
    config = GenerationConfig("generation_config.json", values)
    assert config.uncomputed_keys() == []
    own = {"beams": 4, "length_penalty": 2, "early_stopping": True, "temperature": 0, "min_length": 9, "min_p": 0.1}
    own |= {"typical_p": 0.9, "no_repeat_ngram": 3, "ban": [[5, 6]], "logit_bias": {0: -math.inf, 7: 1.5}}
    for given, changes in [
        ({}, {}),
        ({"beams": 1}, {"temperature": 0.7}),
        ({"temperature": 1.2}, {"beams": 1}),
        ({"min_new_tokens": 2}, {"min_length": 0}),
        ({"ban": "a", "logit_bias": {"7": -1}}, {"ban": [[5, 6], "a"], "logit_bias": {0: -math.inf, 7: -1}}),
    ]:
        assert config.defaults().resolve(given) == SamplingParams(**own | given | changes)


@pytest.mark.parametrize(
    "values",
    [
        *({"num_beams": 4, "do_sample": True}, {"num_beam_groups": 2}, {"begin_suppress_tokens": [0]}),
        *({"penalty_alpha": 0.6}, {"forced_eos_token_id": 0}, {"sequence_bias": [[[5, 6], 1.0]]}),
        *({"num_beams": 99}, {"bad_words_ids": [5]}, {"sequence_bias": [[[5], "a"]]}, {"early_stopping": "soon"}),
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
    tiny = with_files(tmp_path / "source", config={"penalty_alpha": 3})
    assert "config.json: penalty_alpha is 3" in refusal("predict", "--config", tiny, "a")
    assert "penalty_alpha" in launch("doctor", "checkpoint", "--config", tiny, status=1).stdout
    output = converted(tiny, tmp_path / "out", "safetensors")
    assert json.loads((output / "generation_config.json").read_text())["penalty_alpha"] == 3


GENERATE = """
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(model.generate(torch.tensor([[3, 0, 250]]))[0, 3:].tolist())
"""


@needs_transformers
def test_transformers_generates_the_same_from_the_same_settings(tmp_path):
    own = {"do_sample": False, "repetition_penalty": 1.5, "max_new_tokens": 30, "no_repeat_ngram_size": 2}
    own |= {"min_length": 6, "suppress_tokens": list(range(100)), "bad_words_ids": [[250, 250], [END]]}
    tiny = with_files(tmp_path / "source", spare_rows=0, generation_config=own)
    unended = launcher.load(tiny).generate([[3, 0, 250]])[0].tokens
    write_json(tiny.folder / "generation_config.json", own | {"eos_token_id": [END, unended[12]]})
    (ours,) = launcher.load(tiny).generate([[3, 0, 250]])
    (theirs,) = in_transformers(GENERATE, converted(tiny, tmp_path / "out", "safetensors"))
    assert ([*ours.tokens, unended[12]], ours.finish_reason) == (theirs, "stop")
