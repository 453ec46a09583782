"""The JSON bodies that the server takes: their keys and types. SamplingParams checks the ranges."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from launcher.server.json_bodies import Integer, Number, StrictBody, Switch, Text

Stop = Annotated[str | list[Any] | None, Field(description="each stop string must be text")]
StreamOptions = Annotated[dict[str, bool | None], Field(description='only {"include_usage": true} is supported')]
List = Annotated[list[Any] | None, Field(description="it must be a list")]
Limit = Annotated[int | None, Field(gt=0, description="it must be a whole number of 1 or more")]


class GenerationBody(StrictBody):
    """What completions and chat completions share. None leaves a value to the model or to OpenAI's default."""

    # OpenAI's.
    max_tokens: Integer = None
    n: Integer = None
    temperature: Number = None
    top_p: Number = None
    presence_penalty: Number = None
    frequency_penalty: Number = None
    logit_bias: Any = None
    seed: Integer = None
    stop: Stop = None
    top_logprobs: Integer = None
    stream: Switch = False
    stream_options: StreamOptions = Field(default_factory=dict)
    model: Any = None
    user: Any = None
    prompt_cache_key: Text = None

    # vLLM's.
    top_k: Integer = None
    min_p: Number = None
    repetition_penalty: Number = None
    min_tokens: Integer = None
    stop_token_ids: List = None
    bad_words: List = None
    ignore_eos: Switch = False
    use_beam_search: Switch = False
    length_penalty: Number = None
    skip_special_tokens: Switch = False
    truncate_prompt_tokens: Limit = None

    # text-generation-webui's.
    do_sample: Switch = True
    ban_eos_token: Switch = False
    truncation_length: Limit = None

    # As in `launch predict`.
    typical_p: Number = None
    no_repeat_ngram: Integer = None
    min_length: Integer = None
    ban: List = None
    beams: Integer = None
    early_stopping: Any = None
    json_schema: Any = None
    regex: Text = None
    truncate: Switch = False

    @field_validator("stream_options")
    @classmethod
    def _only_usage_is_on(cls, options: dict[str, bool | None]) -> dict[str, bool | None]:
        if any(is_on and name != "include_usage" for name, is_on in options.items()):
            raise ValueError("another option is on")
        return options

    @property
    def has_grammar(self) -> bool:
        return self.json_schema is not None or self.regex is not None


class CompletionBody(GenerationBody):
    """The body of OpenAI's `POST /v1/completions`."""

    prompt: Any = ""  # InputProcessor checks it, as for every other interface
    logprobs: Integer = None
    echo: Switch = False


class Conversation(StrictBody):
    """The part of a body that a chat template reads."""

    messages: list[Any] = Field(min_length=1, description="it must be a list of one message or more")
    add_generation_prompt: Switch = True
    continue_final_message: Switch = False


class ChatBody(GenerationBody, Conversation):
    """The body of OpenAI's `POST /v1/chat/completions`."""

    logprobs: Switch = False
    skip_special_tokens: Switch = True


class EmbeddingBody(StrictBody):
    """The body of OpenAI's `POST /v1/embeddings`."""

    input: Any = Field(description="it must be text, token ids, or a list of either")
    encoding_format: Literal["float", "base64"] = Field("float", description="it must be 'float' or 'base64'")
    dimensions: Integer = None
    truncate: Switch = False
    model: Any = None
    user: Any = None


class MtjBody(StrictBody):
    """The body of mesh-transformer-jax's `POST /complete`."""

    context: str
    top_p: Number
    temp: Number


class TokenizeBody(StrictBody):
    """The body of vLLM's `POST /tokenize`, for a text."""

    prompt: str = Field(description="it must be text")
    add_special_tokens: Switch = True
    return_token_strs: Switch = False
    model: Any = None


class TokenizeChatBody(Conversation):
    """The body of vLLM's `POST /tokenize`, for messages."""

    return_token_strs: Switch = False
    model: Any = None


class DetokenizeBody(StrictBody):
    """The body of vLLM's `POST /detokenize`."""

    tokens: list[Any] = Field(description="it must be a list of token ids")
    model: Any = None
