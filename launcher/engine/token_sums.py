"""What scoring adds up. Importing this module does not import JAX."""

from typing import Any, NamedTuple


class TokenSums(NamedTuple):
    """Sums over scored tokens, on the host or on the device. With one model, the last three are 0."""

    tokens: Any
    logprob: Any
    rounded_logprob: Any  # by the second model
    kl: Any  # KL(first || second), in nats
    agreements: Any  # on the likeliest token
