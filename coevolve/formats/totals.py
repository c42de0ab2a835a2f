"""Rows that sum a table up, and are no task's."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Literal

from coevolve.formats.delimited import column_key

Likelihood = Literal["sure", "likely", "possible", ""]
_SURE = {
    *("total", "totals", "subtotal", "overall", "gesamt", "gesamtergebnis", "totale", "totaal", "итого"),
    *("合计", "总计", "合計", "総計", "합계"),
}
_LIKELY = {
    *("average", "averages", "avg", "mean", "sum", "median", "stdev", "stddev", "std", "stderr", "all", "summary"),
    *("accuracy", "rate", "summe", "mittelwert", "durchschnitt", "moyenne", "somme", "promedio", "suma", "média"),
    *("gemiddelde", "среднее", "平均", "平均值", "평균"),
}
_POSSIBLE = {"min", "max", "minimum", "maximum", "count", "n", "sd", "dev", "deviation", "variance", "passed", "failed"}
_FILLERS = {
    *("grand", "general", "général", "macro", "micro", "weighted", "standard", "of", "score", "scores", "reward"),
    *("result", "results", "pass", "success", "resolve", "resolved", "solved", "correct", "task", "tasks", "cost"),
}
_KNOWN = _SURE | _LIKELY | _POSSIBLE | _FILLERS
_START = re.compile(rf"[\W_]*(?:{'|'.join(_KNOWN)})", re.IGNORECASE)
_ASIDE = re.compile(r"\s*\(.*\)|: .*")


def likelihood(label: str) -> Likelihood:
    """That a row called, say, `Total (50 tasks)` or `Pass rate` is a total. `sum` and `max` also name coding tasks."""
    if not _START.match(label):
        return ""
    words = set(column_key(_ASIDE.sub("", label[:100])).split("_"))
    if not words <= _KNOWN:
        return ""
    if words & _SURE or label.startswith(("Average", "AVERAGE", "Avg", "AVG", "Mean", "MEAN")):
        return "sure"
    return "likely" if words & _LIKELY else "possible" if words & _POSSIBLE else ""


def without_totals[Row](
    rows: Callable[[], Iterator[Row]], label: Callable[[Row], str], leave_out: Callable[[Row], None]
) -> Callable[[], Iterator[Row]]:
    """A label that the table ends with is a total wherever it stands, as under each model's rows.

    A last row may have no label at all, as after AutoSum.
    """

    @cache
    def ending() -> tuple[int, set[str]]:
        body, last = 0, set[str]()
        for number, row in enumerate(rows(), 1):
            if (text := label(row)) and not likelihood(text):
                body, last = number, set()
            else:
                last.add(text)
        if not body or not any(likelihood(text) in ("sure", "likely") or not text for text in last):
            last.clear()
        return body, last

    def kept() -> Iterator[Row]:
        for number, row in enumerate(rows(), 1):
            kind = likelihood(text := label(row))
            if kind == "sure" or ((kind or (not text and number == ending()[0] + 1)) and text in ending()[1]):
                leave_out(row)
            else:
                yield row

    return kept
