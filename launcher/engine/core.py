"""The engine's one step: schedule, propose, run, record. Sequences join and leave between steps."""

from collections.abc import Callable
from dataclasses import replace

from launcher.engine.chunk import ScheduledChunk
from launcher.engine.executor import MOST_STEPS, Executor
from launcher.engine.model_runner import ModelRunner
from launcher.engine.outputs import TokenScore
from launcher.engine.scheduled_batch import ScheduledBatch
from launcher.engine.scheduler import Scheduler
from launcher.engine.speculative import Proposer
from launcher.mesh.axes import DATA
from launcher.mesh.shapes import WorkShape, cache_windows
from launcher.model.weights import Weights

_SECONDS_A_DISPATCH = 0.06  # text reaches the user, and new sequences get in, only between them


class Engine:
    """A scheduler and the cache that it schedules. One thread uses it at a time."""

    def __init__(self, executor: Executor, shape: WorkShape, proposer: Proposer) -> None:
        self.shape = shape
        windows = cache_windows(executor.spec)
        self.scheduler = Scheduler(shape, windows, executor.mesh.shape[DATA], executor.kernels.is_dynamic)
        self.runner = ModelRunner(executor, shape)
        self.before_running: Callable[[ScheduledBatch], object] = lambda _: None  # where process 0 tells the others
        self._executor = executor
        self._proposer = proposer
        self._most_steps = MOST_STEPS

    def step(self) -> None:
        """Gives each decoding sequence a token or more, or computes as much of the waiting prompts as a step holds."""
        chunks = self.scheduler.schedule()
        if any(chunk.is_prefill for chunk in chunks):
            self._run_once(chunks)
        elif chunks:
            with self._proposer.proposing(chunks, self._draft) as proposed:
                if any(chunk.draft_tokens for chunk in proposed):
                    self._run_once(proposed)
                else:
                    self._decode(proposed)

    def _run_once(self, chunks: list[ScheduledChunk]) -> None:
        for chunk, scores in zip(chunks, self._execute(chunks), strict=True):
            self.scheduler.update(chunk, scores)

    def _decode(self, chunks: list[ScheduledChunk]) -> None:
        """Steps past an end-of-text token are wasted, so their number grows only as the text does."""
        longest = max(chunk.sequence.new_tokens for chunk in chunks)
        steps = min(self._most_steps, 1 + longest // 4, 1 + min(chunk.room for chunk in chunks))
        if any(chunk.sequence.constraint for chunk in chunks):  # only the host knows what may follow a token
            steps = 1
        started = self._executor.programs.clock()
        for chunk, scores in zip(chunks, self._execute(chunks, steps), strict=True):
            fed_back = [score.token for score in scores[:-1]]
            self.scheduler.update(chunk.with_draft_tokens(fed_back), scores)
        if self._executor.follows_the_clock:
            seconds_a_step = (self._executor.programs.clock() - started) / steps
            self._most_steps = min(MOST_STEPS, 1 + int(_SECONDS_A_DISPATCH / seconds_a_step))

    def _draft(self, chunks: list[ScheduledChunk], steps: int, weights: Weights) -> list[list[int]]:
        """The tokens that these weights would pick for each chunk."""
        if not any(chunk.sequence.constraint for chunk in chunks):
            return self._pick(chunks, steps, weights)
        for _ in range(steps):
            last_tokens = [replace(chunk, start=chunk.stop - 1) for chunk in chunks]
            picked = self._pick(last_tokens, 1, weights)
            before = chunks
            chunks = [chunk.with_draft_tokens(tokens) for chunk, tokens in zip(chunks, picked, strict=True)]
            if chunks == before:
                break
        return [chunk.draft_tokens for chunk in chunks]

    def _pick(self, chunks: list[ScheduledChunk], steps: int, weights: Weights) -> list[list[int]]:
        batch = self.scheduler.batch_of(chunks, steps)
        unscored = [entry._replace(options=entry.options._replace(logprobs=0)) for entry in batch.entries]
        results = self.runner.execute(batch._replace(entries=unscored), weights)
        return [[score.token for score in scores] for scores in results]

    def _execute(self, chunks: list[ScheduledChunk], steps: int = 1) -> list[list[TokenScore]]:
        batch = self.scheduler.batch_of(chunks, steps)
        self.before_running(batch)
        return self.runner.execute(batch)
