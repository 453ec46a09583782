"""The order in which a front end wants its samplers. It is taken if ours can give the same distribution."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any, NoReturn

from launcher.errors import brief
from launcher.sampling_params import SamplingParams
from launcher.server.errors import APIError
from launcher.server.uncomputed import has_penalty

_LISTS = ("sampler_order", "samplers", "sampler_priority")  # Kobold's, llama.cpp's and text-generation-webui's
ORDER_PARAMETERS = frozenset({*_LISTS, "temperature_last"})

_OUR_ORDER = ("penalties", "temperature", "top_k", "top_p", "min_p", "typical_p")
_STAGES: dict[str | int, tuple[str, ...]] = {
    **{stage: (stage,) for stage in _OUR_ORDER},
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty", 6), ("penalties",)),
    "typ_p": ("typical_p",),
    0: ("top_k",),
    2: ("top_p", "min_p"),
    4: ("typical_p",),
    5: ("temperature",),
}
# Swaps that change nothing, or that `with_order` makes up for.
_SWAPS = {("top_k", "temperature"), ("min_p", "top_k"), ("top_p", "temperature"), ("min_p", "temperature")}


def with_order(params: SamplingParams, given: Mapping[str, Any]) -> SamplingParams:
    """The parameters that, in our order, do what `params` would in the client's."""
    names = [name for name in (*_LISTS, "temperature_last") if given.get(name)]
    if not names or params.temperature == 0:
        return params
    name = names[0]
    active = _active_stages(params)
    order = [stage for stage in _clients_order(name, given) if stage in active]
    swapped = {pair for pair in combinations(order, 2) if _OUR_ORDER.index(pair[0]) > _OUR_ORDER.index(pair[1])}
    if swapped - _SWAPS or len(order) < len(active):
        _refuse(name, given[name], active)
    if ("top_p", "temperature") in swapped:
        params = replace(params, top_p_first=True)
    if ("min_p", "temperature") in swapped:  # a temperature raises each ratio of probabilities to this power
        params = replace(params, min_p=params.min_p ** (1 / params.temperature))
    return params


def _active_stages(params: SamplingParams) -> list[str]:
    is_on = {
        "penalties": has_penalty(params),
        "temperature": params.temperature != 1,
        "top_k": params.top_k > 0,
        "top_p": params.top_p < 1,
        "min_p": params.min_p > 0,
        "typical_p": params.typical_p < 1,
    }
    return [stage for stage in _OUR_ORDER if is_on[stage]]


def _clients_order(name: str, given: Mapping[str, Any]) -> list[str]:
    """Our stages in the client's order. Its other samplers are off, or the request is refused for them."""
    listed = given[name] if name in _LISTS else list(_OUR_ORDER)
    if isinstance(listed, str):
        listed = listed.replace(",", " ").replace(";", " ").split()
    if not isinstance(listed, list) or not all(isinstance(entry, str | int) for entry in listed):
        raise APIError(400, f"{name} is {brief(listed)}, but it must be a list of samplers.", name)
    order = list(dict.fromkeys(stage for entry in listed for stage in _STAGES.get(entry, ())))
    if "penalties" not in order:  # older lists leave them out, since they always came first
        order.insert(0, "penalties")
    if given.get("temperature_last") and "temperature" in order:
        order.remove("temperature")
        order.append("temperature")
    return order


def _refuse(name: str, value: Any, active: list[str]) -> NoReturn:
    message = f"{name} is {brief(value)}, but these samplers run in the order {', '.join(active)}. Leave it out."
    raise APIError(400, message, name, "unsupported_parameter")
