"""A trial compile of a grammar, for `run_limited`. llguidance bounds each step's work, but not its compiler's."""

import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 1 << 20  # less than any thread of the parent has, so what compiles here cannot overflow there


def answer(grammar: str) -> str:
    """What is wrong with the grammar, or the empty text."""
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_compile, grammar).result()


def _compile(grammar: str) -> str:
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    matcher.compute_bitmask()
    return matcher.get_error()
