"""The JSON of EleutherAI's gpt-neo. It ignores unknown keys, and its mesh keys say nothing about the weights."""

from pathlib import Path

from launcher.config.families import FEATURES
from launcher.config.fields import MOST_LAYERS, Config, Fields
from launcher.spec import Activation, ModelSpec

NAME = "gpt-neo"
_ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu_tanh", "relu": "relu", "silu": "silu", "swish": "silu"}
_UNSUPPORTED = ("share_parameters", "moe_layers", "mlp_glu", "num_mem_kv", "mlm_training")
# The dataset files that its repository has for GPT-2's tokenizer. Their ids overwrite the config's own.
GPT2_DATASETS = ("pile", "openwebtext2_new_inputs")


def recognises(fields: Fields) -> bool:
    has_own_key = any(key in fields.values for key in ("attention_types", "mesh_shape", "model_path"))
    return has_own_key and "n_vocab" in fields.values


def read(path: Path, fields: Fields) -> Config:
    fields.refuse_any(_UNSUPPORTED)
    width = fields.integer("n_embd")
    heads = fields.integer("n_head")
    rotary = fields.values.get("rotary_emb") is not None  # even `false` turns it on
    untied = fields.flag("no_weight_tie", False)
    spec = ModelSpec(
        family="gpt-neo",
        layers=fields.integer("n_layer", most=MOST_LAYERS),
        heads=heads,
        width=width,
        mlp_width=4 * width,
        vocab_size=fields.integer("n_vocab"),
        context=fields.integer("n_ctx"),
        windows=fields.repeated_windows("attention_types", fields.integer("local_attention_radius", 256), none=True),
        rotary_dims=width // heads if rotary else 0,
        activation=fields.choice("activation_fn", _ACTIVATIONS, "gelu"),  # it never reads activation_function
        norm_epsilon=1e-5,
        scaled_attention=False,
        tied_head=not untied,
        head_bias=untied,
        final_norm=not untied,  # its own output layer has no norm before it
        rotary_pairing="halves" if rotary else "adjacent",
        rezero=fields.flag("rezero", False),
        macaron=fields.flag("macaron", False),
        **FEATURES["gpt-neo"],
    )
    datasets = dataset_ids(fields)
    uses_gpt2 = bool(datasets) and datasets[0] in GPT2_DATASETS
    return Config(
        path,
        spec,
        NAME,
        fields,
        end_tokens=None if uses_gpt2 else fields.token_ids("eos_id"),
        checkpoint=fields.text("model_path"),
        checkpoint_may_start_from_cwd=True,
        implies_gpt2_tokens=uses_gpt2,
        stored_bytes=2 if fields.values.get("precision") == "bfloat16" else 4,
        batch=fields.integer("predict_batch_size", 1, most=4096),
    )


def dataset_ids(fields: Fields) -> list[str]:
    """The names of the config's datasets. An entry is a name, or a list that starts with one."""
    entries = fields.values.get("datasets")
    listed = entries if isinstance(entries, list) else []
    return [str(entry[0] if isinstance(entry, list) and entry else entry) for entry in listed]
