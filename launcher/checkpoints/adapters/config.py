"""adapter_config.json. A key that is not known to leave the result alone is refused if it is set."""

from dataclasses import astuple, dataclass

from launcher.checkpoints.remote import AnyPath
from launcher.config.fields import Fields
from launcher.config.files import MOST_CONFIG_BYTES, read_mapping
from launcher.errors import InputError, brief

ADAPTER_CONFIG = "adapter_config.json"
MERGE_IN_PEFT = "If peft can merge it, save merge_and_unload's result in a folder of its own, and run that."
_KINDS = ("LORA", "PROMPT_TUNING")
_READ = (
    *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights", "ensure_weight_tying"),
    *("lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "num_virtual_tokens"),
)
_SHOWN_BY_TENSORS = (
    *("r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "fan_in_fan_out", "task_type", "token_dim", "num_transformer_submodules", "num_layers"),
    "num_attention_heads",
)
_NOT_FOR_INFERENCE = (
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config", "lora_dropout", "merge_weights"),
    *("prompt_tuning_init", "prompt_tuning_init_text", "tokenizer_name_or_path", "tokenizer_kwargs"),
    # Settings of features that another key turns on.
    *("megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config"),
    "lora_ga_config",
)
_KNOWN = {*_READ, *_SHOWN_BY_TENSORS, *_NOT_FOR_INFERENCE}
_PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal")  # the others also change the base


@dataclass(frozen=True)
class LoraSettings:
    alpha: float
    alpha_pattern: tuple[tuple[str, float], ...]  # regular expressions of module names; the first that matches wins
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    ensure_weight_tying: bool


@dataclass(frozen=True)
class AdapterConfig:
    path: AnyPath
    base: str | None  # a hub id, or a path relative to the adapter
    revision: str | None  # of the base
    lora: LoraSettings | None  # None for prompt tuning
    virtual_tokens: int  # 0 for a LoRA

    @property
    def arithmetic(self) -> tuple[object, ...]:
        """What decides results beside the tensors. Result files record its digest, so its form must never change."""
        return astuple(self.lora) if self.lora else ()


def read_adapter_config(path: AnyPath) -> AdapterConfig:
    fields = Fields(read_mapping(path, MOST_CONFIG_BYTES))
    try:
        _require_computed(fields)
        base = fields.text("base_model_name_or_path") if fields.values.get("base_model_name_or_path") else None
        revision = fields.text("revision")
        if fields.values["peft_type"] == "LORA":
            return AdapterConfig(path, base, revision, _lora_settings(fields), 0)
        return AdapterConfig(path, base, revision, None, fields.integer("num_virtual_tokens"))
    except InputError as error:
        raise InputError(f"{path}: ", *error.parts) from None


def _require_computed(fields: Fields) -> None:
    values = fields.values
    if values.get("peft_type") not in _KINDS:
        kind = brief(values.get("peft_type"))
        raise InputError(f"peft_type is {kind}, but launch computes only {' and '.join(_KINDS)}. {MERGE_IN_PEFT}")
    initialisation = values.get("init_lora_weights")
    if initialisation not in _PLAIN_INITIALISATIONS:
        raise InputError(
            f"init_lora_weights is {brief(initialisation)}, which may change the base as well, and launch does not "
            f"compute that. {MERGE_IN_PEFT}"
        )
    for key, value in values.items():
        if value and key not in _KNOWN:
            raise InputError(
                f"{brief(key)} is {brief(value)}, and launch does not compute that variant. {MERGE_IN_PEFT}"
            )


def _lora_settings(fields: Fields) -> LoraSettings:
    patterns = fields.values.get("alpha_pattern") or {}
    if not isinstance(patterns, dict):
        fields.refuse("alpha_pattern", "a mapping from regular expressions to numbers")
    alpha_pattern = []
    for pattern, alpha in patterns.items():
        key = f"alpha_pattern[{brief(pattern)}]"
        alpha_pattern.append((pattern, Fields({key: alpha}).number(key)))
    return LoraSettings(
        alpha=fields.number("lora_alpha"),
        alpha_pattern=tuple(alpha_pattern),
        use_rslora=fields.flag("use_rslora", False),
        use_dora=fields.flag("use_dora", False),
        lora_bias=fields.flag("lora_bias", False),
        ensure_weight_tying=fields.flag("ensure_weight_tying", False),
    )
