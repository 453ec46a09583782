"""Beam search, as transformers does it. It knows nothing of pages or of JAX.

Callers hold one `Sequence` for each completion that they want. The scheduler runs a search's `Beam`s in their place,
and when the search ends, the sequence of sample k is given the tokens of the k-th best hypothesis.
"""

import copy
import math
from typing import NamedTuple

from launcher.engine.outputs import TokenScore
from launcher.engine.sequence import NO_TOKEN_LEFT, Sequence
from launcher.errors import Given, InputError, LaunchError
from launcher.tokenizer.detokenizer import anchor_of


class Beam(Sequence):
    """One running hypothesis. Once it has its next token's candidates, it waits for the search's other beams."""

    def __init__(self, origin: Sequence, search: "BeamSearch") -> None:
        super().__init__(origin.prompt, 0, origin.processor, 0, origin.scored_from, origin.cache_scope)
        self.search = search
        self.total = 0.0  # of its tokens' log-probabilities, as the logits processors leave them
        self.outcome: TokenScore | None = None

    @property
    def is_waiting(self) -> bool:
        return self.outcome is not None or self.error is not None

    def record(self, score: TokenScore) -> None:
        if self.next_scored < self.prompt_length or math.isnan(score.logprob):
            super().record(score)
        else:
            self.outcome = score

    def extended(self, score: TokenScore, total: float) -> "Beam":
        """A new beam with one more token."""
        beam = copy.copy(self)
        beam.tokens = [*self.tokens, score.token]
        beam.scores = [*self.scores, score]
        beam._page_hashes = list(self._page_hashes)
        beam.constraint = self.constraint and self.constraint.after(score.token)
        beam.next_scored += 1
        beam.total = total
        beam.outcome = None
        return beam


class _Continuation(NamedTuple):
    total: float
    parent: Beam
    score: TokenScore


class _Hypothesis(NamedTuple):
    merit: float
    scores: list[TokenScore]  # with that of any end token


class BeamSearch:
    """The search for one prompt's completions."""

    def __init__(self, origin: Sequence) -> None:
        self._origin = origin
        self._params = origin.params
        self._first = Beam(origin, self)
        self._hypotheses: list[_Hypothesis] = []  # that have ended, best first
        self._error: LaunchError | None = None
        self._last_sample = origin.sample
        self._stop_bytes = max((len(stop.encode(errors="replace")) for stop in self._params.stop), default=0)
        tokenizer = origin.processor.vocabulary.tokenizer
        self._anchor = anchor_of(tokenizer) if tokenizer and self._params.stop else []
        self.beams = [self._first]  # none, once the search is over
        self.sequences = [origin]  # which wait for its results

    def join(self, sequence: Sequence) -> bool:
        """Takes on a later sample of the same prompt and request. Returns whether the sequence is one."""
        origin = self._origin
        is_same = sequence.processor is origin.processor and sequence.cache_scope == origin.cache_scope
        if not (is_same and sequence.prompt == origin.prompt and sequence.sample > self._last_sample):
            return False
        self._last_sample = sequence.sample
        if self.beams:
            self.sequences.append(sequence)
        else:
            self._deliver(sequence)
        return True

    def advance(self) -> list[Beam]:
        """Replaces the beams, which all wait, by the next ones. Returns the parent of each of those."""
        continuations: list[_Continuation] = []
        self._error = next((beam.error for beam in self.beams if beam.error), None)
        if self._error is None:
            try:
                continuations = self._select()
            except InputError as error:  # a grammar is over its limit
                self._error = error
        self.beams = [each.parent.extended(each.score, each.total) for each in continuations]
        self._first.constraint = None  # which leads to every place in the grammar that the search has tried
        for sequence in self.sequences:
            if self.beams:
                sequence.num_computed = self.beams[0].num_computed  # which shows progress
            else:
                self._deliver(sequence)
        return [each.parent for each in continuations]

    def _select(self) -> list[_Continuation]:
        """The continuations that go on. Those that end become hypotheses, if they are among the step's best."""
        width = self._params.beams
        length = self.beams[0].new_tokens + 1
        going_on: list[_Continuation] = []
        for rank, each in enumerate(self._ranked_continuations()):
            if len(going_on) == width:
                break
            if not self._ends(each.parent, each.score.token):
                going_on.append(each)
            elif rank < width:
                self._hypotheses.append(_Hypothesis(self._merit(each.total, length), [*each.parent.scores, each.score]))
        self._hypotheses.sort(key=lambda hypothesis: -hypothesis.merit)
        del self._hypotheses[width:]
        return going_on if going_on and self._may_improve(going_on[0].total, length) else []

    def _ranked_continuations(self) -> list[_Continuation]:
        """The best of all the beams' candidates: enough that some go on, though each beam may end."""
        continuations = []
        for beam in self.beams:
            assert beam.outcome is not None
            for token, value, logprob in beam.outcome.candidates:
                if value > -math.inf:
                    score = TokenScore(token, logprob, beam.outcome.likeliest, beam.outcome.their_logprobs)
                    continuations.append(_Continuation(beam.total + value, beam, score))
        continuations.sort(key=lambda each: -each.total)
        return continuations[: self._params.beams * max(2, 1 + len(self._origin.end_tokens))]

    def _ends(self, beam: Beam, token: int) -> bool:
        if token in beam.end_tokens or len(beam.tokens) + 1 == beam.longest:
            return True
        if beam.constraint and beam.constraint.after(token).is_finished:
            return True
        return bool(self._params.stop) and self._completes_stop_string(beam, token)

    def _completes_stop_string(self, beam: Beam, token: int) -> bool:
        tokenizer = beam.processor.vocabulary.require_tokenizer("a stop string")
        first = max(beam.prompt_length, len(beam.tokens) - self._stop_bytes)  # a token has a byte or more
        text = tokenizer.decode([*self._anchor, *beam.tokens[first:], token], skip_special_tokens=False)
        own_text = text[len(tokenizer.decode(self._anchor, skip_special_tokens=False)) :]
        return any(stop in own_text for stop in self._params.stop)

    def _merit(self, total: float, length: int) -> float:
        return total / math.pow(length, self._params.length_penalty)

    def _may_improve(self, best_total: float, length: int) -> bool:
        """transformers' guess at whether a running beam can still pass the worst hypothesis."""
        params = self._params
        if len(self._hypotheses) < params.beams:
            return True
        if params.early_stopping == "never":
            if params.length_penalty > 0:
                length = self._origin.longest - self._origin.prompt_length
        elif params.early_stopping:
            return False
        return self._merit(best_total, length) > self._hypotheses[-1].merit

    def _deliver(self, sequence: Sequence) -> None:
        """Ends a caller's sequence, with its hypothesis or with the reason that there is none."""
        found = len(self._hypotheses)
        sequence.num_reused = self._first.num_reused
        if self._error:
            sequence.error = self._error
        elif not found:
            sequence.error = InputError(NO_TOKEN_LEFT)
        elif sequence.sample >= found:
            sequence.error = InputError(
                Given("samples", self._params.samples), f", but the search found only {found}. Ask for no more."
            )
        else:
            for score in self._first.prompt_scores + self._hypotheses[sequence.sample].scores:
                if not sequence.is_ended:
                    sequence.record(score)
            if not sequence.is_ended:  # its stop string is in a token that ends in half a character
                sequence.finish("stop")
