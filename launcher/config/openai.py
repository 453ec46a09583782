"""The hparams.json of OpenAI's GPT-2."""

from pathlib import Path

from launcher.config.fields import MOST_LAYERS, Config, Fields
from launcher.spec import ModelSpec

NAME = "openai"


def recognises(fields: Fields) -> bool:
    return "n_vocab" in fields.values and "n_embd" in fields.values


def read(path: Path, fields: Fields) -> Config:
    layers = fields.integer("n_layer", most=MOST_LAYERS)
    width = fields.integer("n_embd")
    spec = ModelSpec(
        family="gpt2",
        layers=layers,
        heads=fields.integer("n_head"),
        width=width,
        mlp_width=4 * width,
        vocab_size=fields.integer("n_vocab"),
        context=fields.integer("n_ctx"),
        windows=(None,) * layers,
        rotary_dims=0,
        activation="gelu_tanh",
        norm_epsilon=1e-5,
        scaled_attention=True,
        tied_head=True,
    )
    return Config(path, spec, NAME, fields, implies_gpt2_tokens=True)
