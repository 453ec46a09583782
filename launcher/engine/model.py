"""A loaded model: the Python interface, and the loop that the command line shares."""

import contextlib
import math
import random
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from launcher.engine.core import Engine
from launcher.engine.executor import Executor
from launcher.engine.forward import ForwardOutput, forward_outputs, mean_hidden_states
from launcher.engine.outputs import Completion, Score, TokenScore
from launcher.engine.prefill_runner import PrefillRunner, prefill_shape
from launcher.engine.sequence import Sequence
from launcher.engine.speculative import Proposer
from launcher.errors import Given, InputError
from launcher.mesh.planner import Plan
from launcher.mesh.shapes import Work
from launcher.runtime.lifetime import RUNTIME
from launcher.runtime.process_group import ProcessGroup
from launcher.sampling_params import SamplingDefaults, SamplingParams
from launcher.tokenizer.input_processor import InputProcessor, Prompt
from launcher.tokenizer.text_tokenizer import TextTokenizer
from launcher.tokenizer.vocabulary import Vocabulary

T = TypeVar("T")


def _each(name: str, items: Iterable[Any], encode: Callable[[Any], T]) -> list[T]:
    """Encodes each item. An error says which of the argument's items it is about."""
    encoded = []
    for index, item in enumerate(items):
        try:
            encoded.append(encode(item))
        except InputError as error:
            raise InputError(f"{name}[{index}]: ", *error.parts) from None
    return encoded


def _total(scores: list[TokenScore]) -> Score:
    logprob = math.fsum(score.logprob for score in scores)
    return Score(logprob, greedy=all(score.token == score.likeliest[0] for score in scores))


class Model:
    """A loaded model, made by `launcher.load`. No two calls share a cache at one time, so they may overlap."""

    def __init__(
        self,
        executor: Executor,
        plan: Plan,
        vocabulary: Vocabulary,
        defaults: SamplingDefaults,
        weight_bytes: int,
        group: ProcessGroup,
    ) -> None:
        self.executor = executor
        self.plan = plan
        self.vocabulary = vocabulary
        self.tokenizer = TextTokenizer(vocabulary)
        self.defaults = defaults
        self.weight_bytes = weight_bytes
        self.group = group
        self.proposer = Proposer(executor, plan.draft_model_bytes > 0)
        self._idle: deque[Engine] = deque(maxlen=1)  # the last call's, whose cache the next may continue
        self._seeds = random.Random(group.broadcast(secrets.randbits(128)))  # every process draws alike

    def generate(self, prompts: str | Iterable[Prompt], **options: Any) -> list[Completion]:
        """One completion for each prompt and sample, in order. Options are those of `launch predict`."""
        processor = self.input_processor(self.defaults.resolve(options))
        listed = [prompts] if isinstance(prompts, str) else prompts
        encoded = _each("prompts", listed, processor.encode)
        if not encoded:
            return []
        samples = range(processor.params.samples)
        sequences = (self.new_sequence(prompt, sample, processor) for prompt in encoded for sample in samples)
        longest = processor.longest(max(map(len, encoded)))
        work = Work(len(encoded) * len(samples), longest, processor.params.logprobs, processor.params.beams)
        return [sequence.completion() for sequence in self.run(sequences, work) if sequence.finish_reason]

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Pieces of one completion's text, as they become final."""
        processor = self.input_processor(self.defaults.resolve({"samples": 1} | options))
        self.vocabulary.require_tokenizer("streaming text")
        if processor.params.samples > 1:
            raise InputError(
                Given("samples", processor.params.samples), ", but a stream is one completion. Use generate."
            )
        sequence = self.new_sequence(processor.encode(prompt), 0, processor)
        heads = self.run([sequence], Work(1, sequence.longest, processor.params.logprobs, processor.params.beams))
        return filter(None, (head.release_text() for head in heads))

    def score(self, pairs: Iterable[tuple[Prompt, Prompt]], *, truncate: bool = False) -> list[Score]:
        """One score for each context and continuation, in order."""
        processor = self.input_processor(SamplingParams(max_new_tokens=0, logprobs=True, truncate=truncate))
        encoded = _each("pairs", pairs, processor.encode_pair)
        sequences = (
            self.new_sequence(tokens, 0, processor, scored_from=context_length) for tokens, context_length in encoded
        )
        longest = processor.longest(max((len(tokens) for tokens, _ in encoded), default=1))
        work = Work(len(encoded), longest, scoring=True)
        return [_total(sequence.prompt_scores) for sequence in self.run(sequences, work) if sequence.finish_reason]

    def forward(
        self, prompts: str | Iterable[Prompt], *, hidden_states: bool = False, truncate: bool = False
    ) -> list[ForwardOutput]:
        """Each prompt's logits at every position, and its hidden states if they are asked for."""
        encoded = self._whole_prompts(prompts, truncate)
        with RUNTIME.in_use(), self.group.watched():
            return forward_outputs(self._prefill_runner(encoded, scoring=True), encoded, hidden_states)

    def embed(self, prompts: str | Iterable[Prompt], *, truncate: bool = False) -> np.ndarray:
        """The mean of each prompt's last hidden states, as float32 [prompts, width]. No logits are computed."""
        encoded = self._whole_prompts(prompts, truncate)
        with RUNTIME.in_use(), self.group.watched():
            return mean_hidden_states(self._prefill_runner(encoded, scoring=False), encoded)

    def _whole_prompts(self, prompts: str | Iterable[Prompt], truncate: bool) -> list[list[int]]:
        """The ids of prompts that may fill the context, since nothing follows them."""
        processor = self.input_processor(SamplingParams(max_new_tokens=0, truncate=truncate))
        listed = [prompts] if isinstance(prompts, str) else prompts
        return _each("prompts", listed, processor.encode)

    def _prefill_runner(self, prompts: list[list[int]], scoring: bool) -> PrefillRunner:
        longest = self.vocabulary.virtual_tokens + max(map(len, prompts), default=1)
        return PrefillRunner(self.executor, prefill_shape(self.plan, Work(len(prompts), longest, scoring)))

    def input_processor(self, params: SamplingParams) -> InputProcessor:
        return InputProcessor(self.vocabulary, self.plan.demand.context, params, self.defaults.new_tokens)

    def new_sequence(
        self,
        prompt: list[int],
        sample: int,
        processor: InputProcessor,
        scored_from: int = 1,
        cache_scope: str = "",
    ) -> Sequence:
        return Sequence(prompt, sample, processor, self._seeds.getrandbits(128), scored_from, cache_scope)

    def engine(self, work: Work) -> Engine:
        """An engine for this work that no other call is using."""
        shape = self.plan.shape_for(work)
        with contextlib.suppress(IndexError):
            idle = self._idle.pop()
            if idle.shape == shape:
                return idle
            del idle  # before its successor takes memory
        with RUNTIME.in_use():
            return Engine(self.executor, shape, self.proposer)

    def run(self, sequences: Iterable[Sequence], work: Work) -> Iterator[Sequence]:
        """Runs the sequences that `work` describes, taking each only when there is room for it.

        After each step it yields the sequences that are finished and have no unfinished one before them, and then
        the oldest unfinished one. So each is seen finished exactly once, in order.
        """
        engine = self.engine(work)
        waiting = iter(sequences)
        started: deque[Sequence] = deque()
        while True:
            for sequence in islice(waiting, engine.scheduler.room):
                engine.scheduler.add(sequence)
                started.append(sequence)
            if not started:
                self._idle.append(engine)
                return
            with RUNTIME.in_use(), self.group.watched():
                engine.step()
            while started and started[0].finish_reason:
                yield started.popleft()
            if started and started[0].error:
                raise started[0].error
            yield from islice(started, 1)
