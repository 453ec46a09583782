"""A config is checked against the tensors, and against the config beside them."""

import itertools

import numpy as np
import pytest

from launcher import InputError
from tests.opening import GPT2_YAML, check_predictions, opened
from tests.tiny import FAMILIES, TOKENS, make_tiny


def test_a_stored_head_that_differs_is_used(tmp_path):
    tiny = make_tiny(tmp_path)
    tiny.tensors["lm_head.weight"] = tiny.tensors["transformer.wte.weight"].copy()
    tiny.tensors["lm_head.weight"][-1] *= 3
    check_predictions(tiny.save())


def test_bare_names_and_added_tokens(tmp_path):
    tiny = make_tiny(tmp_path, vocab=TOKENS + 3, vocab_size=TOKENS)
    tiny.tensors = {name.removeprefix("transformer."): tensor for name, tensor in tiny.tensors.items()}
    assert opened(tiny.save()).vocabulary.size == TOKENS + 3
    check_predictions(tiny)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_layer": 1}, r"no place for 'transformer\.h\.1\."),
        ({"n_layer": 3}, "lacks 16 of"),
        ({"n_embd": 64}, r"where the config needs \[64"),
        ({"n_positions": 128}, r"wpe\.weight"),
        ({"model_type": "gptj", "rotary_dim": 4}, "a gpt-j of 2 layers has no place"),
    ],
)
def test_a_config_of_another_model(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        opened(make_tiny(tmp_path, **settings))


def test_quantised_weights_are_refused(tmp_path):
    tiny = make_tiny(tmp_path)
    tiny.tensors["transformer.h.0.mlp.c_fc.weight"] = np.ones((48, 192), np.int8)
    with pytest.raises(InputError, match="unquantised"):
        opened(tiny.save())


def test_configs_that_disagree_on_the_maths_stop_the_run(tmp_path):
    tiny = make_tiny(tmp_path / "weights")
    (tmp_path / "mine.yaml").write_text(GPT2_YAML.replace("heads: 4", "heads: 6"))
    with pytest.raises(InputError, match="heads 6 against 4"):
        opened(tmp_path / "mine.yaml", checkpoint=tiny)


@pytest.mark.parametrize(("weights", "described"), list(itertools.permutations(FAMILIES, 2)))
def test_a_config_of_another_family_is_refused(tmp_path, weights, described):
    tiny = make_tiny(tmp_path / "weights", weights)
    tiny.config = make_tiny(tmp_path / "other", described).config
    with pytest.raises(InputError, match=r"does not match .*(has no place for|it lacks)"):
        opened(tiny.save())


def test_names_of_no_known_layout_are_refused_by_name(tmp_path):
    tiny = make_tiny(tmp_path)
    tiny.tensors = {"model.embed_tokens.weight": np.ones((4, 4), "f")}
    with pytest.raises(InputError, match=r"no place for 'model\.embed_tokens\.weight'"):
        opened(tiny.save())
