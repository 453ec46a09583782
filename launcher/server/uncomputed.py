"""Other servers' parameters that we do not compute. Front ends send them all, so each is taken while it is idle."""

from collections.abc import Mapping
from typing import Any, NoReturn

from launcher.errors import brief
from launcher.sampling_params import SamplingParams
from launcher.server.errors import APIError
from launcher.server.spellings import as_json, is_same


def _off_at(names: str, *values: Any) -> dict[str, tuple[Any, ...]]:
    return dict.fromkeys(names.split(), values)


# Each with the values at which it does nothing.
_SWITCHES = {
    # Samplers.
    **_off_at("mirostat mirostat_mode dynatemp_range dynatemp_mode dynamic_temperature", 0, False),
    **_off_at("top_a epsilon_cutoff eta_cutoff smoothing_factor skew penalty_alpha", 0),
    **_off_at("dry_multiplier xtc_probability", 0),
    **_off_at("nsigma top_n_sigma top_nsigma adaptive_target", 0, -1, -0.01),
    **_off_at("tfs tfs_z guidance_scale cfg_scale encoder_repetition_penalty", 1),
    **_off_at("min_keep", 0, 1),
    # Bans, grammars and extra inputs.
    **_off_at("custom_token_bans banned_tokens banned_strings allowed_token_ids logits_processors", [], ""),
    **_off_at("grammar grammar_string guided_grammar guided_whitespace_pattern suffix memory chat_template", ""),
    **_off_at("use_default_badwordsids bypass_eos token_healing auto_max_new_tokens", False),
    **_off_at("tools functions documents images lora", []),
    **_off_at("tool_choice function_call", "none", "auto"),
    **_off_at("chat_template_kwargs", {}),
    **_off_at("reasoning_effort", "none", "auto"),
    **_off_at("verbosity", "medium", "auto"),
    **_off_at("n_keep n_indent", 0),
    # The response's form.
    **_off_at("echo include_stop_str_in_output return_tokens_as_token_ids post_sampling_probs store", False),
    **_off_at("prompt_logprobs", None),
    **_off_at("trim_stop", True),
    **_off_at("modalities", ["text"]),
}
# These shape a penalty, so they matter only while one is on.
_PENALTY_SHAPES = {
    **_off_at("penalize_nl", True),
    **_off_at("rep_pen_slope", 0, 1),
    **_off_at("repetition_decay", 0),
}
_PENALTY_RANGES = _off_at("repetition_penalty_range rep_pen_range repeat_last_n penalty_range", 0, -1)
_START_TOKEN_SWITCHES = ("add_bos_token", "add_special_tokens")
# Any value will do: each only tunes a switch that must be off, or has no bearing on the text.
_IDLE = _off_at(
    "mirostat_tau mirostat_eta dynatemp_low dynatemp_high dynatemp_min dynatemp_max dynatemp_exponent "
    "smoothing_curve dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers xtc_threshold "
    "adaptive_decay negative_prompt grammar_retain_state guided_decoding_backend parallel_tool_calls "
    "include_reasoning reasoning_format spaces_between_special_tokens return_token_ids api_type api_server "
    "cache_prompt id_slot timings_per_token max_tokens_second speculative_ngram prompt_lookup_num_tokens prediction "
    "priority request_id genkey quiet metadata service_tier safety_identifier prompt_cache_retention"
)

UNCOMPUTED = frozenset({*_SWITCHES, *_PENALTY_SHAPES, *_PENALTY_RANGES, *_START_TOKEN_SWITCHES, *_IDLE, "best_of"})


def require_idle(given: Mapping[str, Any], params: SamplingParams, longest: int) -> None:
    """Refuses a parameter that would change the result. `longest` is the most tokens that a sequence can come to."""
    off_values = {**_SWITCHES, "best_of": (1, max(params.samples, params.beams))}  # the best n of n are all of them
    if has_penalty(params):
        off_values |= _PENALTY_SHAPES | _PENALTY_RANGES
    for name, value in given.items():
        covers_the_text = name in _PENALTY_RANGES and type(value) is int and value >= longest
        if name in off_values and not covers_the_text and not any(is_same(value, off) for off in off_values[name]):
            refuse_unsupported(name, value, off_values[name][0])


def require_own_start(given: Mapping[str, Any], is_chat: bool) -> None:
    """For a tokenizer that adds a start token: a text gets it, and a chat has only what its template writes."""
    for name, ours in {"add_bos_token": True, "add_special_tokens": not is_chat}.items():
        if not is_same(given.get(name, ours), ours):
            refuse_unsupported(name, given[name], ours)


def has_penalty(params: SamplingParams) -> bool:
    return params.repetition_penalty != 1 or bool(params.presence_penalty or params.frequency_penalty)


def refuse_unsupported(name: str, value: Any, supported: Any) -> NoReturn:
    message = f"{name} is {brief(value)}, but only {as_json(supported)} is supported. Send that, or leave it out."
    raise APIError(400, message, name, "unsupported_parameter")
