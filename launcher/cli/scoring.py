"""`launch score`: the stages of one run, from its checks to its report."""

from collections.abc import Iterator
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from launcher.cli.console import progress, reserve_standard_output
from launcher.cli.documents import DocumentList
from launcher.cli.score_report import ScoreReport
from launcher.engine.sliding_window import sliding_windows
from launcher.engine.startup import start_models
from launcher.engine.token_sums import TokenSums
from launcher.errors import Given, InputError, Option
from launcher.mesh.shapes import Work
from launcher.options import ModelOptions, RunOptions
from launcher.preflight.admission import check_devices
from launcher.preflight.purposes import ScoringPreflight
from launcher.runtime.process_group import ProcessGroup
from launcher.storage import PRECISIONS
from launcher.util.validation import require_number

if TYPE_CHECKING:
    from launcher.engine.model import Model


def run_scoring(
    model: ModelOptions, run: RunOptions, files: list[Path], stride: int | None, against: str | None, as_json: bool
) -> None:
    if against is not None and against not in PRECISIONS:
        raise InputError(Given("against", against), f", which is not available. Use one of: {', '.join(PRECISIONS)}.")
    group = ProcessGroup.of(run)
    if group.cluster:
        reserve_standard_output()
    preflight = ScoringPreflight(model, run, against=against)
    check_devices(preflight)
    virtual_tokens = preflight.vocabulary.virtual_tokens
    context = preflight.context - virtual_tokens
    stride = _checked_stride(stride, context)
    documents = DocumentList(files, preflight.vocabulary)

    work = scoring_work(documents, context, stride, virtual_tokens)
    precisions = sorted(preflight.precisions, key=PRECISIONS.index)
    models = start_models(preflight, precisions, work, (documents.identity, stride, against), progress)
    sums = score_documents(models, documents, work, context, stride)
    if group.is_first:
        report = ScoreReport(documents.documents, sums, context, stride, run.precision, against, precisions[0])
        print(report.as_json() if as_json else report.as_table())


def scoring_work(documents: DocumentList, context: int, stride: int, virtual_tokens: int) -> Work:
    lengths = [document.num_tokens for document in documents.documents]
    count = sum(1 for length in lengths for _ in sliding_windows(length, context, stride))
    return Work(count, virtual_tokens + min(context, max(lengths)), scoring=True)


def score_documents(
    models: list["Model"], documents: DocumentList, work: Work, context: int, stride: int
) -> list[TokenSums]:
    """The sums over each document's tokens."""
    from launcher.engine.perplexity import Scorer

    def windows() -> Iterator[tuple[int, list[int], int]]:
        for index, document in enumerate(documents.documents):
            for window in sliding_windows(document.num_tokens, context, stride):
                yield index, documents.tokens(document, window.start, window.stop), window.stop - window.first_scored

    sums = np.zeros((len(documents.documents), len(TokenSums._fields)))
    total = sum(document.num_tokens - 1 for document in documents.documents)
    done = 0
    with progress("scoring") as report:
        for index, part in Scorer(models, work).run(windows()):
            sums[index] += part
            done += TokenSums(*part).tokens
            report(done / total)
    return [TokenSums(*row) for row in sums.tolist()]


def _checked_stride(stride: int | None, context: int) -> int:
    if stride is None:
        return max(1, context // 2)
    if stride > context:
        raise InputError(
            Option("stride", stride), f" would skip tokens, since the context has {context}. Use {context} or less."
        )
    require_number("stride", stride, Integral, 1, context)
    return stride
