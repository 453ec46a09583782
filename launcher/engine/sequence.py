"""The state of one completion while it is made."""

import hashlib
import math
import struct
from typing import Any

from launcher.engine.constraint import Constraint
from launcher.engine.outputs import Completion, CompletionDelta, FinishReason, TokenScore
from launcher.engine.scheduled_batch import RowOptions
from launcher.errors import InputError, LaunchError
from launcher.mesh.shapes import PAGE
from launcher.sampling_params import SamplingParams
from launcher.tokenizer.detokenizer import Detokenizer
from launcher.tokenizer.input_processor import InputProcessor

_LARGEST_OPTION = 1e30  # float32 must hold it
NO_TOKEN_LEFT = "the bans, the biases and any schema or pattern together leave no token that may come next. Relax one."


class Sequence:
    """A prompt, the tokens generated after it so far, and their scores and text."""

    def __init__(
        self,
        prompt: list[int],
        sample: int,
        processor: InputProcessor,
        fresh_seed: int,
        scored_from: int = 1,
        cache_scope: str = "",
    ) -> None:
        """`fresh_seed` stands in for a seed that was not given. Only sequences of one `cache_scope` share pages."""
        params, vocabulary = processor.params, processor.vocabulary
        self.params = params
        self.processor = processor
        self.sample = sample
        self.scored_from = scored_from
        self.cache_scope = cache_scope
        self.prompt = list(prompt)
        # The model knows a soft prompt's tokens by their positions. Past the vocabulary, no penalty falls on their id.
        self.virtual_tokens = vocabulary.virtual_tokens
        self.tokens = [vocabulary.size] * self.virtual_tokens + self.prompt  # and then what has been generated
        self.prompt_length = len(self.tokens)  # with the virtual tokens
        self.longest = processor.longest(len(prompt))
        self.num_computed = 0  # how many of the tokens have their keys and values in the cache
        self.num_reused = 0  # how many of the prompt's were there already
        # The first token that still needs logits.
        self.next_scored = self.virtual_tokens + scored_from if params.logprobs else self.prompt_length
        self.end_tokens = processor.end_tokens
        self.options = self._row_options()
        self.rules = None if _is_basic(params) else processor.rules
        self.constraint = Constraint(processor.grammar.matcher()) if processor.grammar else None
        self.prompt_scores: list[TokenScore] = []
        self.scores: list[TokenScore] = []
        self.finish_reason: FinishReason | None = None
        self.error: LaunchError | None = None  # if it has failed, which ends it without a finish reason
        self._detokenizer = Detokenizer(vocabulary.tokenizer, params.stop) if vocabulary.tokenizer else None
        self._end_score: list[TokenScore] = []
        self._released_tokens = 0
        self._page_hashes = [hashlib.sha256(ascii(cache_scope).encode()).digest()]  # the scope's, then each page's
        # A seeded draw depends on the prompt and not on its place, so no batch, order or resume changes it.
        seed = fresh_seed if params.seed is None else params.seed
        digest = hashlib.sha256(f"{seed} {sample} {prompt}".encode()).digest()
        self.key = list(struct.unpack_from("<2I", digest))

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_ended(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def is_waiting(self) -> bool:
        """Whether it cannot go on until other sequences have, as only a beam may."""
        return False

    @property
    def reusable_pages(self) -> int:
        """How many leading pages hold only tokens whose logits nobody needs, so that a cache can stand in for them."""
        return (self.next_scored - 1) // PAGE

    def page_hash(self, index: int) -> bytes:
        """A name for a full page, which stands for the scope and for every token up to the page's end."""
        while len(self._page_hashes) <= index + 1:
            start = (len(self._page_hashes) - 1) * PAGE
            content = struct.pack(f"{PAGE}I", *self.tokens[start : start + PAGE])
            self._page_hashes.append(hashlib.sha256(self._page_hashes[-1] + content).digest())
        return self._page_hashes[index + 1]

    def record(self, score: TokenScore) -> None:
        """Takes the score of the token at `next_scored`. Past the prompt, that token is a new one."""
        if score.logprob == -math.inf:
            self.error = InputError(NO_TOKEN_LEFT)
            return
        if not math.isfinite(score.logprob):
            self.error = LaunchError(
                "the model's logits are not finite, so the run has stopped. The checkpoint probably holds NaN or "
                "infinity, as a training run that diverged leaves: try an earlier step."
            )
            return
        self.next_scored += 1
        if self.next_scored <= self.prompt_length:
            self.prompt_scores.append(score)
        elif score.token in self.end_tokens:
            self._end_score.append(score)
            self.finish("stop")
        else:
            self._append(score)

    def allowed_part(self, draft_tokens: list[int]) -> list[int]:
        """The draft tokens up to the first that the grammar forbids, or after which nothing follows."""
        constraint = self.constraint
        if constraint is None:
            return draft_tokens
        for count, token in enumerate(draft_tokens):
            if token in self.end_tokens or not constraint.allows(token):
                return draft_tokens[:count]
            try:
                constraint = constraint.after(token)
            except InputError:  # which fails the sequence only if the model picks this token
                return draft_tokens[:count]
            if constraint.is_finished:
                return draft_tokens[:count]
        return draft_tokens

    def allowed_masks(self, draft_tokens: list[int]) -> list[Any]:
        """The grammar's bitmask for the next token, and for the one after each of these allowed draft tokens."""
        if self.constraint is None:
            return []
        constraints = [self.constraint]
        for token in draft_tokens:
            constraints.append(constraints[-1].after(token))
        return [constraint.allowed for constraint in constraints]

    def finish(self, reason: FinishReason) -> None:
        if self._detokenizer:
            self._detokenizer.close()
        self.finish_reason = "stop" if self._met_stop_string else reason

    def release_text(self) -> str:
        """The text that has become final since the last call."""
        return self._detokenizer.release() if self._detokenizer else ""

    def release_delta(self) -> CompletionDelta | None:
        """The text and the tokens that have become final since the last call, or None if nothing is new."""
        text = self.release_text()
        start = self._released_tokens
        self._released_tokens = self._detokenizer.released_tokens if self._detokenizer else len(self.scores)
        scores = self.scores[start : self._released_tokens]
        if not self._met_stop_string:
            scores += self._end_score
        if not (text or scores or self.finish_reason):
            return None
        offsets = self._detokenizer.offsets[start : start + len(scores)] if self._detokenizer else [0] * len(scores)
        return CompletionDelta(text, scores, offsets, self.finish_reason)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        kept = self.scores[: self._detokenizer.kept_tokens if self._detokenizer else None]
        is_scored = self.params.logprobs
        is_listed = self.params.top_logprobs > 0
        return Completion(
            prompt_tokens=list(self.prompt),
            tokens=[score.token for score in kept],
            text=self._detokenizer.text if self._detokenizer else None,
            finish_reason=self.finish_reason,
            logprobs=[score.logprob for score in kept] if is_scored else None,
            prompt_logprobs=[score.logprob for score in self.prompt_scores] if is_scored else None,
            top_logprobs=[score.alternatives() for score in kept] if is_listed else None,
            prompt_top_logprobs=[score.alternatives() for score in self.prompt_scores] if is_listed else None,
        )

    def _append(self, score: TokenScore) -> None:
        self.tokens.append(score.token)
        self.scores.append(score)
        if self._detokenizer:
            self._detokenizer.add(score.token)
        if self.constraint:
            try:
                self.constraint = self.constraint.after(score.token)
            except InputError as error:
                self.error = error
                return
        if self._met_stop_string or (self.constraint and self.constraint.is_finished):
            self.finish("stop")
        elif len(self.tokens) == self.longest:
            self.finish("length")

    @property
    def _met_stop_string(self) -> bool:
        return self._detokenizer is not None and self._detokenizer.kept_tokens is not None

    def _row_options(self) -> RowOptions:
        params = self.params
        min_length = max(self.prompt_length + params.min_new_tokens, self.virtual_tokens + params.min_length)
        # Enough that a search has a continuation for every beam, though all are this one's and some end the text.
        candidates = params.beams + max(params.beams, len(self.end_tokens))
        return RowOptions(
            temperature=float(min(params.temperature, _LARGEST_OPTION)),
            top_k=int(params.top_k),
            top_p=float(params.top_p),
            penalty=float(params.repetition_penalty),
            top_p_first=int(params.top_p_first),
            entmax=int(params.entmax),
            logprobs=int(max(1, params.top_logprobs)) if params.logprobs else 0,
            # Rounded, so that the host and the device's float32 agree on whether each is in use.
            min_p=round(float(params.min_p), 30),
            typical_p=round(float(params.typical_p), 7),
            processed=int(params.has_logits_processors),
            presence_penalty=float(params.presence_penalty),
            frequency_penalty=float(params.frequency_penalty),
            no_repeat_ngram=int(params.no_repeat_ngram),
            prompt_length=self.prompt_length,
            min_length=int(min_length),
            candidates=int(candidates) if params.beams > 1 else 0,
        )


def _is_basic(params: SamplingParams) -> bool:
    """Whether the basic sampler will do, which is quicker to compile."""
    truncates = params.temperature > 0 and (params.min_p > 0 or params.typical_p < 1)
    return not (params.has_logits_processors or truncates or params.beams > 1)
