"""The frozen description of a model. Shapes, memory, validation and shardings all derive from it."""

from dataclasses import dataclass
from typing import Literal

from launcher.errors import InputError

Family = Literal["gpt2", "gpt-neo", "gpt-j", "gpt-neox", "codegen"]
Activation = Literal["gelu_tanh", "gelu_erf", "relu", "silu"]
RotaryPairing = Literal["adjacent", "halves"]  # feature 2i turns with 2i + 1, or i with i + rotary_dims / 2
Axis = Literal["embed", "heads", "mlp", "vocab", "position", "virtual"]


class UnevenHeads(InputError):
    """The width or the number of heads is wrong."""


@dataclass(frozen=True)
class TensorSpec:
    """A matrix is [inputs, outputs]. The `heads` axis holds each head's features in one run."""

    shape: tuple[int, ...]
    axes: tuple[Axis, ...]


@dataclass(frozen=True)
class ModelSpec:
    """What a model computes. A feature's default is GPT-2's."""

    family: Family  # its name in configs and messages. Only their readers and writers may test it.
    layers: int
    heads: int
    width: int
    mlp_width: int
    vocab_size: int
    context: int
    windows: tuple[int | None, ...]  # per layer: positions a query sees, itself included; None is all, 0 no attention
    rotary_dims: int  # leading features of each head that rotate; 0 means learned positions
    activation: Activation
    norm_epsilon: float
    scaled_attention: bool
    tied_head: bool
    rotary_pairing: RotaryPairing = "adjacent"
    rotary_base: float = 10000
    parallel_block: bool = False  # the MLP reads the layer's input, beside attention and not after it
    shared_norm: bool = False  # in a parallel block, attention's norm feeds the MLP too
    qkv_bias: bool = True
    out_bias: bool = True  # of attention's output projection
    head_bias: bool = False
    final_norm: bool = True
    qkv_cores: int | None = None  # how many runs of heads CodeGen's fused matrix is stored in, or None if nobody says
    virtual_tokens: int = 0  # of a soft prompt, whose vectors take the first positions of every sequence
    # Options of the original tools, which transformers lacks.
    rezero: bool = False  # layers have no norms, and scale each branch by a learnt number
    macaron: bool = False  # layers start with a second MLP, and both count half
    embedding_bias: bool = False

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UnevenHeads(f"a width of {self.width} does not divide into {self.heads} heads.")
        if self.rotary_dims % 2 or self.rotary_dims > self.head_dim:
            raise InputError(
                f"{self.rotary_dims} rotary dimensions do not fit: use an even number up to the head size, "
                f"{self.head_dim}."
            )
        if self.qkv_cores and self.heads % self.qkv_cores:
            raise InputError(f"{self.heads} heads do not divide among {self.qkv_cores} cores. Correct one of them.")
        if len(self.windows) != self.layers:
            raise InputError(
                f"the attention pattern covers {len(self.windows)} layers but the model has {self.layers}. "
                "Correct one of them."
            )

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def attention_scale(self) -> float:
        return self.head_dim**-0.5 if self.scaled_attention else 1.0

    @property
    def positions(self) -> Literal["learned", "rotary"]:
        return "rotary" if self.rotary_dims else "learned"

    def axis_size(self, axis: Axis) -> int:
        return {
            "embed": self.width,
            "heads": self.width,
            "mlp": self.mlp_width,
            "vocab": self.vocab_size,
            "position": self.context,
            "virtual": self.virtual_tokens,
        }[axis]

    def tensors(self) -> dict[str, TensorSpec]:
        """Every tensor of the model, by canonical name."""
        # Tables have a column for each entry: the embedding is the matrix that a tied head multiplies by.
        axes: dict[str, tuple[Axis, ...]] = {"embedding.weight": ("embed", "vocab")}

        def add_norm(name: str) -> None:
            axes[f"{name}.weight"] = axes[f"{name}.bias"] = ("embed",)

        def add_linear(name: str, inputs: Axis, outputs: Axis, bias: bool = True) -> None:
            axes[f"{name}.weight"] = (inputs, outputs)
            if bias:
                axes[f"{name}.bias"] = (outputs,)

        def add_branch(name: str) -> None:
            if self.rezero:
                axes[f"{name}_scale.weight"] = ()
            else:
                add_norm(f"{name}_norm")

        if self.embedding_bias:
            axes["embedding.bias"] = ("embed",)
        if self.virtual_tokens:
            axes["soft_prompt.weight"] = ("embed", "virtual")
        if self.positions == "learned":
            axes["positions.weight"] = ("embed", "position")
        for index, window in enumerate(self.windows):
            layer = f"layers.{index}"
            if window != 0:
                add_branch(f"{layer}.attention")
                for part in ("query", "key", "value"):
                    add_linear(f"{layer}.{part}", "embed", "heads", bias=self.qkv_bias)
                add_linear(f"{layer}.attention_out", "heads", "embed", bias=self.out_bias)
            if not self.shared_norm:
                add_branch(f"{layer}.mlp")
            for mlp in ("macaron", "mlp") if self.macaron else ("mlp",):
                add_linear(f"{layer}.{mlp}_in", "embed", "mlp")
                add_linear(f"{layer}.{mlp}_out", "mlp", "embed")
        if self.final_norm:
            add_norm("final_norm")
        if not self.tied_head:
            axes["head.weight"] = ("embed", "vocab")
        if self.head_bias:
            axes["head.bias"] = ("vocab",)
        return {name: TensorSpec(tuple(map(self.axis_size, along)), along) for name, along in axes.items()}
