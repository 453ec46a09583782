"""What `compare` has measured, and the Markdown table of it, which `chart` reads."""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean, median

from benchmarks.peers.engines import Prompts
from benchmarks.peers.entrants import Entrant
from launcher.cli.workloads import WORKLOADS, Workload

DECODE, BATCH, PREFILL = WORKLOADS
SAMPLED = replace(DECODE, name="sampled")
COLUMNS = DECODE, SAMPLED, BATCH, PREFILL
HEADINGS = "Engine", "Decode", "Sampled", "Batch", "Prefill", "Start", "Peak memory", "Same tokens"


class Results:
    def __init__(self, field: list[Entrant]) -> None:
        """The first of the field is ours without speculation, with whose tokens the others' are compared."""
        self.field = field
        self.start_seconds: dict[Entrant, float] = {}
        self.peak_bytes: dict[Entrant, float] = {}
        self._first = field[0]
        self._ours = [each for each in field if each.is_ours and each.precision == self._first.precision]
        self._int4 = [each for each in field if each.is_ours and each not in self._ours]
        self._peers = [each for each in field if not each.is_ours]
        self._seconds: dict[tuple[Entrant, Workload], list[float]] = {}
        self._greedy_tokens: dict[tuple[Entrant, Workload], Prompts] = defaultdict(list)

    def add(self, entrant: Entrant, work: Workload, seconds: float, tokens: Prompts) -> None:
        self._seconds.setdefault((entrant, work), []).append(seconds)
        if work != SAMPLED:
            self._greedy_tokens[entrant, work] += tokens

    def table(self, prefill_limit: float) -> str:
        """The engines' rows, and then bold ones that sum them up. `prefill_limit` is in tokens a second."""
        rows = [self._row(entrant) for entrant in self.field]
        leads = self._leads(self._ours, self._peers)
        if not any(peer.speculates for peer in self._peers):
            leads[COLUMNS.index(DECODE)] = ""  # greedy text flatters speculation, which only we would have
        rows.append(_bold("launch over the best peer", *leads))
        plain_peers = [peer for peer in self._peers if not peer.speculates]
        rows.append(_bold("launch over the best peer, nobody speculating", *self._leads([self._first], plain_peers)))
        if self._int4:
            memory = _ratio(self.peak_bytes.get(self._int4[0]), self.peak_bytes.get(self._first))
            rows.append(_bold("int4 over our int8", *self._leads(self._int4, self._ours), "", memory))
        if rate := self._rate(self._first, PREFILL):
            limit = f"{prefill_limit:.0f} (launch: {rate / prefill_limit:.0%})"
            rows.append(_bold("What the float32 peak allows", "", "", "", limit))
        lines = [_line(list(HEADINGS)), "|---" * len(HEADINGS) + "|", *map(_line, rows)]
        return "\n".join(lines)

    def memory_beside(self, engine: str) -> str:
        """A sentence on our peak memory over this peer's, or nothing if that was not measured."""
        peer = replace(self._first, engine=engine)
        if peer not in self.peak_bytes:
            return ""
        at_start = _ratio(self.peak_bytes[self._first], self.peak_bytes[peer])
        sentence = f"Our peak memory at the first token is {at_start} {peer.label}'s."
        if speculating := _ratio(self.peak_bytes.get(self._ours[-1]), self.peak_bytes[peer]):
            sentence += f" After speculating through its workloads, ours is {speculating} that figure."
        return sentence

    def _rate(self, entrant: Entrant, work: Workload) -> float | None:
        """The median passes over the machine's stalls. Speculation's gain differs by prompt, so there all count."""
        times = self._seconds.get((entrant, work))
        if not times:
            return None
        return work.counted_tokens / (fmean if entrant.speculates else median)(times)

    def _default_rates(self, entrants: list[Entrant], work: Workload) -> list[float]:
        """The rates of those that ran a workload. Of our own, only the default counts, which is to speculate."""
        ran = [entrant for entrant in entrants if (entrant, work) in self._seconds]
        if ran and ran[0].is_ours:
            ran = ran[-1:]
        return [self._rate(entrant, work) for entrant in ran]

    def _leads(self, ours: list[Entrant], others: list[Entrant]) -> list[str]:
        leads = []
        for work in COLUMNS:
            own = max(self._default_rates(ours, work), default=None)
            best = max(self._default_rates(others, work), default=None)
            leads.append(_ratio(own, best))
        return leads

    def _row(self, entrant: Entrant) -> list[str]:
        is_same_model = entrant.model == self._first.model
        label = entrant.label if is_same_model else f"{entrant.label} ({entrant.model})"
        rates = [self._rate(entrant, work) for work in COLUMNS]
        start = self.start_seconds.get(entrant)
        peak = self.peak_bytes.get(entrant)
        return [
            label,
            *(f"{rate:.0f}" if rate else "" for rate in rates),
            f"{start:.1f} s" if start else "",
            f"{peak / 1e6:.0f} MB" if peak else "",
            self._agreement(entrant) if is_same_model and entrant not in self._int4 else "",
        ]

    def _agreement(self, entrant: Entrant) -> str:
        agreeing = []
        for work in COLUMNS:
            if theirs := self._greedy_tokens[entrant, work]:
                ours = self._greedy_tokens[self._first, work]
                agreeing += [own == other for own, other in zip(ours, theirs, strict=True)]
        return f"{sum(agreeing)} of {len(agreeing)}" if agreeing else ""


def _ratio(first: float | None, second: float | None) -> str:
    return f"{first / second:.2f}x" if first and second else ""


def _bold(*cells: str) -> list[str]:
    return [cell and f"**{cell}**" for cell in cells]


def _line(cells: list[str]) -> str:
    padded = cells + [""] * (len(HEADINGS) - len(cells))
    return f"| {' | '.join(padded)} |"
