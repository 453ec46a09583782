"""One completion: its state while it is made, and the result."""

import hashlib
import math

import numpy as np

from launcher.engine.outputs import Completion, CompletionDelta, FinishReason, TokenScore
from launcher.errors import LaunchError
from launcher.tokenizer.detokenizer import Detokenizer
from launcher.tokenizer.input_processor import InputProcessor


class Sequence:
    """A completion in the making."""

    def __init__(
        self,
        prompt: list[int],
        sample: int,
        processor: InputProcessor,
        chance: int,
        scored_from: int,
        alternatives: int,
    ) -> None:
        """`chance` is a fresh random number, which stands in for a seed that was not given."""
        params, vocabulary = processor.params, processor.vocabulary
        self.params = params
        self.tokens = list(prompt)  # the prompt, then what has been generated
        self.prompt_length = len(prompt)
        self.longest = processor.longest(len(prompt))
        self.cached = 0  # how many of the tokens the model has read
        self.reused = 0  # how many of those were in the cache already
        self.scored_from = scored_from if params.logprobs else len(prompt)  # the first token that gets a score
        self.alternatives = alternatives  # how many of the likeliest tokens each score lists
        self.prompt_scores: list[TokenScore] = []
        self.scores: list[TokenScore] = []
        self.finish_reason: FinishReason | None = None
        self._stream = Detokenizer(vocabulary.tokenizer, params.stop) if vocabulary.tokenizer else None
        self._end_score: list[TokenScore] = []
        self._released_tokens = 0
        self._end_tokens = () if params.ignore_eos else vocabulary.end_tokens
        # A seeded draw depends on the prompt and not on its place, so no batch, order or resume changes it.
        seed = chance if params.seed is None else params.seed
        self.key = np.frombuffer(hashlib.sha256(f"{seed} {sample} {prompt}".encode()).digest(), "<u4", 2)

    @property
    def unscored_prefix(self) -> list[int]:
        """The tokens whose outputs nobody needs, so that a cache can stand in for reading them."""
        return self.tokens[: self.scored_from - 1]

    def record(self, position: int, score: TokenScore) -> None:
        if not math.isfinite(score.logprob):
            raise LaunchError(
                "the model's logits are not finite, so the run has stopped. The checkpoint probably holds NaN or "
                "infinity, as a training run that diverged leaves: try an earlier step."
            )
        if len(score.likeliest) > (kept := max(1, self.alternatives)):
            score = TokenScore(score.token, score.logprob, score.likeliest[:kept], score.their_logprobs[:kept])
        if position < self.prompt_length:
            self.prompt_scores.append(score)
        elif score.token in self._end_tokens:
            self._end_score.append(score)
            self.finish("stop")
        else:
            self.tokens.append(score.token)
            self.scores.append(score)
            if self._stream:
                self._stream.add(score.token)
            if self._met_stop_string or len(self.tokens) == self.longest:
                self.finish("length")

    def finish(self, reason: FinishReason) -> None:
        if self._stream:
            self._stream.close()
        self.finish_reason = "stop" if self._met_stop_string else reason

    def release_text(self) -> str:
        """The text that has become final since the last call."""
        return self._stream.release() if self._stream else ""

    def release_delta(self) -> CompletionDelta | None:
        """As `release_text`, with its tokens. None if nothing is new."""
        text, start = self.release_text(), self._released_tokens
        self._released_tokens = self._stream.released_tokens if self._stream else len(self.scores)
        scores = self.scores[start : self._released_tokens] + ([] if self._met_stop_string else self._end_score)
        offsets = self._stream.offsets[start:][: len(scores)] if self._stream else [0] * len(scores)
        return (
            CompletionDelta(text, scores, offsets, self.finish_reason) if text or scores or self.finish_reason else None
        )

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        kept, scored = slice(self._stream.kept_tokens if self._stream else None), self.params.logprobs
        return Completion(
            prompt_tokens=self.tokens[: self.prompt_length],
            tokens=self.tokens[self.prompt_length :][kept],
            text=self._stream.text if self._stream else None,
            finish_reason=self.finish_reason,
            logprobs=[score.logprob for score in self.scores[kept]] if scored else None,
            prompt_logprobs=[score.logprob for score in self.prompt_scores] if scored else None,
        )

    @property
    def new_tokens(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def _met_stop_string(self) -> bool:
        return self._stream is not None and self._stream.kept_tokens is not None
