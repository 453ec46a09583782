"""Our engine, decoding far into a context whose prompt it has not computed."""

from typing import Any

import numpy as np

from launcher.mesh.shapes import PAGE, Work, cache_windows
from launcher.sampling_params import SamplingParams


class PlacedDecoder:
    """One greedy sequence without speculation. Every page of its cache starts as a copy of one that was computed.

    Pages that were never written would all be the system's one page of zeros, which the processor's cache would hold.
    """

    def __init__(self, model: Any, work: Work) -> None:
        self._model = model
        self._engine = model.engine(work)
        self._sequence = self._added(PAGE, 1)
        while not self._sequence.is_ended:
            self._engine.step()
        self._copy_first_page()

    def place(self, length: int, most_tokens: int) -> None:
        """Begins a sequence after `length` tokens, of which only the last is computed."""
        scheduler = self._engine.scheduler
        if not self._sequence.is_ended:
            scheduler.remove(self._sequence)
        self._sequence = self._added(length, most_tokens)
        (manager,) = scheduler.managers
        manager.start(self._sequence, 0)
        for stop in (*range(PAGE, length - 1, PAGE), length - 1):  # by pages, since a local layer has few
            is_reserved = manager.reserve(self._sequence, stop)
            assert is_reserved
            manager.advance(self._sequence, stop)

    def decode(self, count: int) -> int:
        """Makes at least `count` tokens, and returns how many. One step of the engine may make several."""
        sequence = self._sequence
        before = sequence.new_tokens
        while sequence.new_tokens < before + count:
            if sequence.is_ended:
                raise sequence.error or RuntimeError("the sequence has no room for more tokens")
            self._engine.step()
        return sequence.new_tokens - before

    def _added(self, length: int, most_tokens: int) -> Any:
        params = SamplingParams(max_new_tokens=most_tokens, temperature=0, no_speculation=True)
        prompt = [position % self._model.vocabulary.size for position in range(length)]
        sequence = self._model.new_sequence(prompt, 0, self._model.input_processor(params))
        self._engine.scheduler.add(sequence)
        return sequence

    def _copy_first_page(self) -> None:
        executor = self._model.executor
        shape = self._engine.shape
        kinds = len(cache_windows(executor.spec))
        pages = np.arange(1, shape.pages, dtype=np.int32)
        targets = np.repeat(pages[:, None], kinds, axis=1)  # those past a local layer's pool are dropped
        executor.copy_pages(shape, self._engine.runner._cache, np.zeros_like(targets), targets)
