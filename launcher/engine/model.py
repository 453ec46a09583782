"""A loaded model: the Python interface, and the loop that the command line shares."""

import random
import secrets
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from launcher.checks.prompts import Prompt, PromptRules, Vocabulary
from launcher.engine.batcher import Batcher
from launcher.engine.completion import Completion, Draft
from launcher.engine.peers import Peers
from launcher.engine.programs import Programs
from launcher.errors import InputError
from launcher.mesh.planner import Plan
from launcher.mesh.shapes import Work
from launcher.options import Generation


class Model:
    """Made by `launcher.load`. Each call has a cache of its own, so calls may overlap."""

    def __init__(self, programs: Programs, plan: Plan, vocabulary: Vocabulary, weight_bytes: int, peers: Peers) -> None:
        self.programs, self.plan, self.vocabulary, self.weight_bytes = programs, plan, vocabulary, weight_bytes
        self.peers = peers
        self._chance = random.Random(peers.from_first(secrets.randbits(128)))  # every process draws alike

    def generate(self, prompts: str | Iterable[Prompt], **options: Any) -> list[Completion]:
        """One completion for each prompt and sample, in order. Options are those of `launch predict`."""
        rules = self.prompt_rules(Generation.from_keywords(options))
        encoded = []
        for index, prompt in enumerate([prompts] if isinstance(prompts, str) else prompts):
            try:
                encoded.append(rules.encode(prompt))
            except InputError as error:
                raise InputError(f"prompts[{index}]: {error}") from None
        if not encoded:
            return []
        samples = range(rules.generation.samples)
        drafts = (self.draft(prompt, sample, rules) for prompt in encoded for sample in samples)
        longest = rules.longest(max(map(len, encoded)))
        heads = self.decode(drafts, Work(len(encoded) * len(samples), longest, rules.generation.logprobs))
        return [draft.completion() for draft in heads if draft.finish_reason]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Pieces of one completion's text, as they become final."""
        rules = self.prompt_rules(Generation.from_keywords(options))
        self.vocabulary.require_tokenizer("streaming text")
        if rules.generation.samples > 1:
            raise InputError(f"samples is {rules.generation.samples}, but a stream is one completion. Use generate.")
        draft = self.draft(rules.encode(prompt), 0, rules)
        heads = self.decode([draft], Work(1, draft.longest, rules.generation.logprobs))
        return filter(None, (head.release_text() for head in heads))

    def prompt_rules(self, generation: Generation) -> PromptRules:
        return PromptRules(self.vocabulary, self.plan.demand.context, generation)

    def draft(self, prompt: list[int], sample: int, rules: PromptRules) -> Draft:
        return Draft(prompt, sample, rules, self._chance.getrandbits(128))

    def decode(self, drafts: Iterable[Draft], work: Work) -> Iterator[Draft]:
        """Runs the drafts that `work` describes, taking each only when a slot is free.

        After each step it yields the drafts that are finished and have no unfinished one before them, and then
        the oldest unfinished one. So each is seen finished exactly once, in order.
        """
        batcher = Batcher(self.programs, self.plan.shape_for(work))
        waiting = iter(drafts)
        started: deque[Draft] = deque()
        while True:
            while batcher.has_room and (draft := next(waiting, None)):
                batcher.admit(draft)
                started.append(draft)
            if not started:
                return
            with self.peers.watched():
                batcher.step()
            while started and started[0].finish_reason:
                yield started.popleft()
            yield from islice(started, 1)
