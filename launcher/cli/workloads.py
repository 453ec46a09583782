"""The standard workloads, shared by `launch bench` and the comparison with other engines."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Workload:
    """A number of prompts of one length, each continued by the same number of tokens."""

    name: str
    prompts: int
    prompt_tokens: int
    new_tokens: int

    @property
    def counted_tokens(self) -> int:
        """The number of tokens that the rate counts. The time always includes the prefill."""
        return self.prompts * (self.prompt_tokens if self.name == "prefill" else self.new_tokens)

    def within(self, context: int) -> "Workload":
        """This workload, shortened to fit a context."""
        new_tokens = min(self.new_tokens, context // 2)
        return replace(self, new_tokens=new_tokens, prompt_tokens=min(self.prompt_tokens, context - new_tokens))


WORKLOADS = (Workload("decode", 1, 32, 128), Workload("batch", 16, 32, 64), Workload("prefill", 1, 896, 1))
