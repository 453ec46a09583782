"""A loaded model: the Python interface, and the loop that the command line shares."""

import contextlib
import math
import random
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from launcher.checks.prompts import Prompt, PromptRules, Vocabulary
from launcher.engine.batcher import Batcher
from launcher.engine.completion import Completion, Draft, Score
from launcher.engine.lifetime import RUNTIME
from launcher.engine.peers import Peers
from launcher.engine.programs import Programs
from launcher.engine.speculation import Guesser
from launcher.errors import InputError
from launcher.mesh.planner import Plan
from launcher.mesh.shapes import Work
from launcher.options import Generation, GenerationDefaults

T = TypeVar("T")


def _each(name: str, items: Iterable[Any], encode: Callable[[Any], T]) -> list[T]:
    encoded = []
    for index, item in enumerate(items):
        try:
            encoded.append(encode(item))
        except InputError as error:
            raise InputError(f"{name}[{index}]: {error}") from None
    return encoded


class Model:
    """Made by `launcher.load`. No two calls share a cache at one time, so they may overlap."""

    def __init__(
        self,
        programs: Programs,
        plan: Plan,
        vocabulary: Vocabulary,
        defaults: GenerationDefaults,
        weight_bytes: int,
        peers: Peers,
    ) -> None:
        self.programs, self.plan, self.vocabulary, self.weight_bytes = programs, plan, vocabulary, weight_bytes
        self.defaults, self.peers = defaults, peers
        self.guesser = Guesser(programs, plan.sketch_bytes > 0)
        self._idle: deque[Batcher] = deque(maxlen=1)  # the last call's, whose cache the next may continue
        self._chance = random.Random(peers.from_first(secrets.randbits(128)))  # every process draws alike

    def generate(self, prompts: str | Iterable[Prompt], **options: Any) -> list[Completion]:
        """One completion for each prompt and sample, in order. Options are those of `launch predict`."""
        rules = self.prompt_rules(self.defaults.resolve(options))
        encoded = _each("prompts", [prompts] if isinstance(prompts, str) else prompts, rules.encode)
        if not encoded:
            return []
        samples = range(rules.generation.samples)
        drafts = (self.draft(prompt, sample, rules) for prompt in encoded for sample in samples)
        longest = rules.longest(max(map(len, encoded)))
        heads = self.decode(drafts, Work(len(encoded) * len(samples), longest, rules.generation.logprobs))
        return [draft.completion() for draft in heads if draft.finish_reason]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Pieces of one completion's text, as they become final."""
        rules = self.prompt_rules(self.defaults.resolve({"samples": 1} | options))
        self.vocabulary.require_tokenizer("streaming text")
        if rules.generation.samples > 1:
            raise InputError(f"samples is {rules.generation.samples}, but a stream is one completion. Use generate.")
        draft = self.draft(rules.encode(prompt), 0, rules)
        heads = self.decode([draft], Work(1, draft.longest, rules.generation.logprobs))
        return filter(None, (head.release_text() for head in heads))

    def score(self, pairs: Iterable[tuple[Prompt, Prompt]], *, truncate: bool = False) -> list[Score]:
        """One score for each context and continuation, in order."""
        rules = self.prompt_rules(Generation(max_new_tokens=0, logprobs=True, truncate=truncate))
        encoded = _each("pairs", pairs, rules.encode_pair)
        drafts = (self.draft(tokens, 0, rules, scored_from=context_length) for tokens, context_length in encoded)
        work = Work(len(encoded), max((len(tokens) for tokens, _ in encoded), default=1), scoring=True)
        scored = (draft.prompt_scores for draft in self.decode(drafts, work) if draft.finish_reason)
        return [
            Score(math.fsum(each.logprob for each in own), all(each.token == each.likeliest[0] for each in own))
            for own in scored
        ]

    def prompt_rules(self, generation: Generation) -> PromptRules:
        return PromptRules(self.vocabulary, self.plan.demand.context, generation, self.defaults.new_tokens)

    def draft(
        self, prompt: list[int], sample: int, rules: PromptRules, scored_from: int = 1, alternatives: int = 0
    ) -> Draft:
        return Draft(prompt, sample, rules, self._chance.getrandbits(128), scored_from, alternatives)

    def batcher(self, work: Work) -> Batcher:
        shape = self.plan.shape_for(work)
        with contextlib.suppress(IndexError):
            if (idle := self._idle.pop()).shape == shape:
                return idle
            del idle  # before its successor takes memory
        with RUNTIME.in_use():
            return Batcher(self.programs, shape, self.guesser)

    def decode(self, drafts: Iterable[Draft], work: Work) -> Iterator[Draft]:
        """Runs the drafts that `work` describes, taking each only when a slot is free.

        After each step it yields the drafts that are finished and have no unfinished one before them, and then
        the oldest unfinished one. So each is seen finished exactly once, in order.
        """
        batcher = self.batcher(work)
        waiting = iter(drafts)
        started: deque[Draft] = deque()
        while True:
            while batcher.room and (draft := next(waiting, None)):
                batcher.admit(draft)
                started.append(draft)
            if not started:
                self._idle.append(batcher)
                return
            with RUNTIME.in_use(), self.peers.watched():
                batcher.step()
            while started and started[0].finish_reason:
                yield started.popleft()
            yield from islice(started, 1)
