"""A completion's place in its grammar."""

from typing import TYPE_CHECKING

from launcher.tokenizer.vocabulary import WORD_BITS

if TYPE_CHECKING:
    from launcher.tokenizer.grammar import Matcher


class Constraint:
    """It never changes, so draft tokens and beams can look ahead from it. Each place's mask is computed once."""

    def __init__(self, matcher: "Matcher") -> None:
        """Raises InputError if the grammar is over its limit of work here."""
        self._matcher = matcher
        self._following: dict[int, Constraint] = {}
        self.is_finished = matcher.is_finished
        self.allowed = matcher.allowed()

    def allows(self, token: int) -> bool:
        word, bit = divmod(token, WORD_BITS)
        return word < len(self.allowed) and bool(int(self.allowed[word]) >> bit & 1)

    def after(self, token: int) -> "Constraint":
        """The place after an allowed token that does not end the text."""
        if token not in self._following:
            matcher = self._matcher.copy()
            matcher.advance(token)
            self._following[token] = Constraint(matcher)
        return self._following[token]
