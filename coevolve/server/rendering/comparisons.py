"""A comparison of two runs in words, for its page and for the terminal."""

import math
import textwrap
from collections.abc import Callable
from typing import NamedTuple

from coevolve.gate.comparison_shapes import Paired
from coevolve.gate.estimates import Estimate
from coevolve.server.queries.comparisons import RunComparison, Side
from coevolve.server.rendering.filters import compact, counted, money, number, percent, points

WIDTH, NAMED_TASKS, SHOWN_K = 100, 5, (2, 3, 4, 5, 8, 10, 16)
Format = Callable[[float], str]


class Measure(NamedTuple):
    name: str
    a: str
    b: str
    difference: str
    tasks: int


def in_points(result: RunComparison) -> bool:
    return result.reward_range == (0, 1)


def headline(result: RunComparison) -> str:
    if result.verdict == "inconclusive":
        return "Inconclusive."
    return f"{result.b.run} is {result.verdict} than {result.a.run}."


def measures(result: RunComparison) -> list[Measure]:
    rows = []
    level, signed, unit = (percent, points, " pts") if in_points(result) else (number, _signed(number), "")
    if result.score_a and result.score_b and result.difference:
        a, b = (f"{level(s.mean)} ({level(s.low)} to {level(s.high)})" for s in (result.score_a, result.score_b))
        rows.append(Measure("Mean reward", a, b, _change(result.difference, signed, unit), result.shared_tasks))
    if (result.a.unscored or result.b.unscored) and (harsh := result.difference_unscored_as_zero):
        rows.append(Measure("Unscored as zero", "", "", _change(harsh, signed, unit), harsh.tasks))
    # With pass-or-fail rewards, all of them scored, pass@1 is the mean reward.
    once, first, second = result.pass_at_k.get("1"), result.score_a, result.score_b
    if once and first and second and not (math.isclose(once.a, first.mean) and math.isclose(once.b, second.mean)):
        rows.append(_measure("pass@1", once, percent, points, " pts"))
    for sign, by_k in (("@", result.pass_at_k), ("^", result.pass_hat_k)):
        shown = [k for k in list(by_k)[1:] if int(k) in SHOWN_K or int(k) == len(by_k)]
        rows += [_measure(f"pass{sign}{k}", by_k[k], percent, points, " pts") for k in shown if result.shared_tasks]
    if result.tokens:
        rows.append(_measure("Tokens a trial", result.tokens, compact, _signed(compact)))
    if result.cost:
        rows.append(_measure("Cost a trial", result.cost, money, _signed(money)))
    return rows


def _measure(name: str, paired: Paired, level: Format, signed: Format, unit: str = "") -> Measure:
    gap = paired.difference
    return Measure(name, level(paired.a), level(paired.b), _change(gap, signed, unit), gap.tasks)


def _change(gap: Estimate, signed: Format, unit: str) -> str:
    # One task shows nothing of how tasks vary.
    return f"{signed(gap.mean)}{unit}" + (f" ({signed(gap.low)} to {signed(gap.high)})" if gap.tasks > 1 else "")


def _signed(level: Format) -> Format:
    return lambda value: f"{'+' if value > 0 else '−'}{level(abs(value))}" if value else "0"


def flips(result: RunComparison) -> str:
    """How the tasks that changed compare with what chance would do."""
    changed = len(result.changes)
    if not changed or result.sign_test_p is None:
        return ""
    p = "p < 0.001" if result.sign_test_p < 0.001 else f"p = {result.sign_test_p:.2g}"
    split = f"Sign test on the {changed:,} that changed: {p}."
    if result.changes_from_noise is None:
        return f"{split} Without repeats, any one of them may be noise."
    noise = round(result.changes_from_noise)
    return f"Going by the repeats, noise alone would change about {counted(noise, 'task')}. {split}"


def advice(result: RunComparison) -> str:
    """What would settle an inconclusive comparison."""
    if result.verdict != "inconclusive" or not result.shared_tasks:
        return ""
    if result.verdict_scored != result.verdict_unscored_as_zero:
        return f"To settle it, run the {counted(result.a.unscored + result.b.unscored, 'unscored trial')} again."
    if not (needs := result.to_settle):
        return "The means are equal. More tasks would narrow the interval." if result.shared_tasks > 1 else ""
    text = (
        f"If the difference is as large as measured, about {counted(_rough(needs.more_tasks), 'more task')} "
        f"({counted(_rough(needs.more_trials), 'trial')} over both runs) would show it four times in five."
    )
    if needs.more_trials_as_repeats:
        return f"{text} So would {counted(_rough(needs.more_trials_as_repeats), 'more trial')} of the same tasks."
    return text if result.changes_from_noise is None else f"{text} More repeats of the same tasks would not."


def _rough(count: int) -> int:
    return round(count, 2 - len(str(count)))


def cautions(result: RunComparison) -> list[str]:
    found = []
    for side, only in ((result.a, result.only_in_a), (result.b, result.only_in_b)):
        if side.unscored:
            running = f", {side.running:,} of them still running" if side.running else ""
            cause = f" The commonest cause: {side.commonest_error}" if side.commonest_error else ""
            tally = f"{side.scored:,} of {side.trials:,} scored; {side.unscored:,} unscored"
            found.append(f"{side.run}: {tally}{running}.{cause}")
        if side.without_task:
            found.append(f"{side.run}: {counted(side.without_task, 'trial')} without a task id, left out.")
        if only:
            found.append(f"{side.run}: {counted(only, 'task')} that the other run lacks, left out.")
    if result.a.task_sets and result.b.task_sets and set(result.a.task_sets).isdisjoint(result.b.task_sets):
        a, b = (", ".join(side.task_sets) for side in (result.a, result.b))
        found.append(f"The runs name different task sets ({a}; {b}). The figures hold only if equal ids are one task.")
    if result.clashing_ids:
        found.append(
            f"{counted(result.clashing_ids, 'task id')} stand for different tasks in the two runs "
            "(another input, split or domain), so they are not paired."
        )
    return found


def describe_side(side: Side) -> str:
    return f"{counted(side.tasks, 'task')}, {side.scored:,} of {counted(side.trials, 'trial')} scored"


def as_text(result: RunComparison) -> str:
    lines = [*_wrap(f"{headline(result)} {result.reason}"), ""]
    lines += [f"{letter}  {side.run}: {describe_side(side)}" for letter, side in (("A", result.a), ("B", result.b))]
    if rows := measures(result):
        table = [("", "A", "B", "B − A (95% interval)", "Tasks"), *((*row[:4], f"{row.tasks:,}") for row in rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in table)]
    if result.shared_tasks:
        tally = (
            f"Tasks: {result.tasks_better:,} better ({result.tasks_fixed:,} fixed), "
            f"{result.tasks_worse:,} worse ({result.tasks_broken:,} broken), {result.tasks_same:,} the same."
        )
        lines += ["", tally, *_wrap(flips(result))]
    broken = [task.task_id for task in result.changes if task.status == "broken"]
    lines += [f"  Broken: {' '.join(task.split())}" for task in broken[:NAMED_TASKS]]
    if len(broken) > NAMED_TASKS:
        lines.append(f"  … and {len(broken) - NAMED_TASKS:,} more, which --json lists.")
    if notes := [text for text in (advice(result), *(f"! {text}" for text in cautions(result))) if text]:
        lines += ["", *(line for text in notes for line in _wrap(text))]
    return "\n".join(lines)


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, break_on_hyphens=False)
