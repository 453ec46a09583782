"""The decode loop's one step: schedule, run, record. Drafts join and leave between steps."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from launcher.engine.completion import Draft
from launcher.engine.programs import Programs
from launcher.engine.sampling import RowSettings, Stages, grid_side
from launcher.errors import LaunchError
from launcher.mesh.axes import DATA
from launcher.mesh.shapes import WorkShape
from launcher.model.arrays import Batch


@dataclass(frozen=True)
class _Run:
    """A draft's tokens `start` to `stop`, in the rows of its replica from `row` on."""

    draft: Draft
    replica: int
    slot: int
    row: int
    start: int
    stop: int

    @property
    def end_row(self) -> int:
        return self.row + self.stop - self.start

    @property
    def wants_token(self) -> bool:
        return self.stop == len(self.draft.tokens) < self.draft.longest

    @property
    def scored_tokens(self) -> list[int]:
        """The prompt tokens that this run's rows predict, if their log-probabilities are wanted."""
        stop = min(self.stop + 1, self.draft.prompt_length)
        return self.draft.tokens[self.start + 1 : stop] if self.draft.generation.logprobs else []


class Batcher:
    def __init__(self, programs: Programs, shape: WorkShape) -> None:
        self._programs, self._shape = programs, shape
        self._cache = programs.empty_cache(shape)
        self._replicas: list[dict[int, Draft]] = [{} for _ in range(programs.mesh.shape[DATA])]  # oldest first

    @property
    def has_room(self) -> bool:
        return any(len(drafts) < self._shape.slots for drafts in self._replicas)

    def admit(self, draft: Draft) -> None:
        assert draft.longest <= self._shape.capacity
        drafts = min(self._replicas, key=len)
        drafts[next(slot for slot in range(self._shape.slots) if slot not in drafts)] = draft

    def step(self) -> None:
        """Gives each decoding draft a token, and reads as much of the waiting prompts as a step holds."""
        runs = self._schedule()
        only_decoding = all(run.stop - run.start == 1 for run in runs)
        batch, wanted = self._batch(runs, self._shape.slots if only_decoding else self._shape.prefill_rows)
        self._cache, hidden, logits = self._programs.step(self._shape, self._cache, batch)
        if any(run.scored_tokens for run in runs):
            self._score_prompts(runs, hidden, batch)
        if wanted:
            self._pick_tokens(wanted, logits, batch)
        for run in runs:
            draft = run.draft
            draft.cached = run.stop
            if draft.cached == draft.longest:  # no new token was asked for
                draft.finish("length")
            if draft.finish_reason:
                del self._replicas[run.replica][run.slot]

    def _schedule(self) -> list[_Run]:
        """Oldest first, which puts decoding drafts ahead of prompts: a long prompt never stalls them."""
        runs = []
        for replica, drafts in enumerate(self._replicas):
            row = 0
            for slot, draft in drafts.items():
                if count := min(len(draft.tokens) - draft.cached, self._shape.prefill_rows - row):
                    runs.append(_Run(draft, replica, slot, row, draft.cached, draft.cached + count))
                    row += count
        return runs

    def _batch(self, runs: list[_Run], rows: int) -> tuple[Batch, dict[int, Draft]]:
        """The step's input, and the draft behind each row of its logits."""
        copies, slots = len(self._replicas), self._shape.slots
        tokens, positions, owners = np.zeros((3, copies, rows), np.int32)
        owners[:] = slots
        run_starts, wanted = np.zeros((copies, slots + 1), np.int32), np.zeros((copies, slots), np.int32)
        run_count, wanted_count = np.zeros((2, copies), np.int32)
        waiting = {}
        for run in runs:
            replica, place = run.replica, (run.replica, slice(run.row, run.end_row))
            tokens[place] = run.draft.tokens[run.start : run.stop]
            positions[place] = range(run.start, run.stop)
            owners[place] = run.slot
            run_count[replica] += 1
            run_starts[replica, run_count[replica] :] = run.end_row
            if run.wants_token:
                wanted[replica, wanted_count[replica]] = run.end_row - 1
                waiting[replica * slots + int(wanted_count[replica])] = run.draft
                wanted_count[replica] += 1
        arrays: tuple[Any, ...] = (tokens, positions, owners, run_starts, run_count, wanted, wanted_count)
        return Batch(*(array.ravel() for array in arrays)), waiting

    def _score_prompts(self, runs: list[_Run], hidden: Array, batch: Batch) -> None:
        copies = len(self._replicas)
        following = np.zeros_like(batch.tokens).reshape(copies, -1)
        for run in runs:
            following[run.replica, run.row :][: len(run.scored_tokens)] = run.scored_tokens
        live = batch.run_starts.reshape(copies, -1)[:, -1]
        scores = self._programs.score(hidden, following.ravel(), live)
        for run in runs:
            own = scores.reshape(copies, -1)[run.replica, run.row :][: len(run.scored_tokens)]
            run.draft.prompt_logprobs += map(_finite, own.tolist())

    def _pick_tokens(self, wanted: dict[int, Draft], logits: Array, batch: Batch) -> None:
        stages = Stages.needed_by(draft.generation for draft in wanted.values())
        settings = self._row_settings(wanted, stages, len(logits))
        tokens, logprobs = self._programs.pick(stages, logits, settings, batch.wanted_count)
        for row, draft in wanted.items():
            draft.accept(tokens[row], _finite(logprobs[row]))

    def _row_settings(self, wanted: dict[int, Draft], stages: Stages, rows: int) -> RowSettings:
        def setting(needed: bool, name: str) -> Any:
            if not needed:
                return None
            values = np.ones(rows, np.float32)
            values[list(wanted)] = [min(getattr(draft.generation, name), 1e30) for draft in wanted.values()]
            return values

        history: Any = None
        noise: Any = None
        if stages.penalty:
            spec = self._programs.spec
            history = np.full((rows, spec.context), spec.vocab_size, np.int32)
            for row, draft in wanted.items():
                history[row, : len(draft.tokens)] = draft.tokens
        if stages.draw:
            noise = np.ones((rows, 2, grid_side(self._programs.real_size)), np.float32)
            for row, draft in wanted.items():
                noise[row] = draft.random.standard_exponential(noise.shape[1:]) + 1e-20  # it is a divisor
        return RowSettings(
            penalty=setting(stages.penalty, "repetition_penalty"),
            history=history,
            temperature=setting(stages.draw, "temperature"),
            noise=noise,
            top_k=setting(stages.top_k, "top_k"),
            top_p=setting(stages.top_p, "top_p"),
            entmax=setting(stages.entmax, "entmax"),
        )


def _finite(logprob: float) -> float:
    if not math.isfinite(logprob):
        raise LaunchError(
            "the model's logits are not finite, so the run has stopped. The checkpoint probably holds NaN or "
            "infinity, as a training run that diverged leaves: try an earlier step."
        )
    return logprob
