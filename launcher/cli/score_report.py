"""What `launch score` prints."""

import json
import math
import sys
from dataclasses import dataclass
from typing import Any

from launcher.cli.console import printable
from launcher.cli.documents import Document
from launcher.engine.token_sums import TokenSums

_LARGEST_EXPONENT = math.floor(math.log(sys.float_info.max))  # JSON has no infinity


@dataclass(frozen=True)
class ScoreReport:
    documents: list[Document]
    sums: list[TokenSums]  # for each
    context: int
    stride: int
    precision: str
    against: str | None
    more_exact: str  # of those two

    def as_json(self) -> str:
        settings = {"context": self.context, "stride": self.stride, "precision": self.precision}
        if self.against:
            settings["against"] = self.against
        return json.dumps(self._total() | settings | {"files": self._files()})

    def as_table(self) -> str:
        # Each column's key, heading and format.
        columns = [
            ("tokens", "tokens", ","),
            ("perplexity", "perplexity", ",.3f"),
            ("bits_per_byte", "bits per byte", ".4f"),
        ]
        if self.against:
            columns += [
                ("against_perplexity", f"perplexity at {self.against}", ",.3f"),
                ("kl", "KL", ".3g"),
                ("top1_agreement", "top-1 agreement", ".2%"),
            ]
        entries = self._files()
        if len(entries) > 1:
            entries.append({"file": "total"} | self._total())
        rows = [["file", *(heading for _, heading, _ in columns)]]
        for entry in entries:
            name = printable(entry["file"].encode(errors="backslashreplace").decode())
            rows.append([name, *(format(entry[key], style) for key, _, style in columns)])
        return _aligned(rows)

    def _files(self) -> list[dict[str, Any]]:
        pairs = zip(self.documents, self.sums, strict=True)
        return [{"file": document.name} | self._figures(sums, document.num_bytes) for document, sums in pairs]

    def _total(self) -> dict[str, Any]:
        fields = zip(*self.sums, strict=True)
        total = TokenSums(*map(math.fsum, fields))
        return self._figures(total, sum(document.num_bytes for document in self.documents))

    def _figures(self, sums: TokenSums, num_bytes: int) -> dict[str, Any]:
        is_exact = self.precision == self.more_exact
        own = sums.logprob if is_exact else sums.rounded_logprob
        other = sums.rounded_logprob if is_exact else sums.logprob
        figures = {
            "tokens": int(sums.tokens),
            "bytes": num_bytes,
            "logprob": own,
            "perplexity": _perplexity(own, sums.tokens),
            "bits_per_byte": -own / math.log(2) / num_bytes,
        }
        if self.against:
            figures["against_perplexity"] = _perplexity(other, sums.tokens)
            figures["kl"] = max(0.0, sums.kl / sums.tokens)  # rounding can take a tiny one below 0
            figures["top1_agreement"] = sums.agreements / sums.tokens
        return figures


def _perplexity(logprob: float, tokens: float) -> float:
    return math.exp(min(-logprob / tokens, _LARGEST_EXPONENT))


def _aligned(rows: list[list[str]]) -> str:
    """A table whose first column is on the left, and whose others are on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *figures in rows:
        cells = [figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=True)]
        lines.append("  ".join([name.ljust(widths[0]), *cells]))
    return "\n".join(lines)
