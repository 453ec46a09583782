"""Takes the text of special tokens out of a completion, after stop strings have had their chance to match it."""

from collections.abc import Mapping

from launcher.engine.outputs import CompletionDelta


class SpecialTextFilter:
    """One completion's filter. `skipped` has the text of each token that is to have none."""

    def __init__(self, skipped: Mapping[int, str]) -> None:
        self._skipped = skipped
        self._characters_kept = 0  # of the earlier deltas
        self._characters_dropped = 0

    def apply(self, delta: CompletionDelta) -> CompletionDelta:
        text = delta.text
        offsets = []
        for score, offset in zip(delta.scores, delta.offsets, strict=True):
            offsets.append(offset - self._characters_dropped)
            if score.token in self._skipped:
                start = max(0, offsets[-1] - self._characters_kept)
                shorter = text[:start] + text[start:].replace(self._skipped[score.token], "", 1)
                self._characters_dropped += len(text) - len(shorter)
                text = shorter
        self._characters_kept += len(text)
        return delta._replace(text=text, offsets=offsets)
