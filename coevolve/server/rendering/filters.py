"""How numbers, times and states read on every page."""

from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from django import template
from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.safestring import SafeString

register = template.Library()
UNKNOWN = "–"
_STATES = {
    ("good", "✓"): "pass passed succeeded finished approved approve better delivered shipped done",
    ("bad", "✕"): "fail failed rejected reject worse lost error stopped",
    ("warn", "!"): "review held stalled stale changes_requested override steered undelivered",
    ("warn", "?"): "inconclusive unscored incomplete",
    ("info", "●"): "running gating",
    ("plain", "○"): "queued registered pending idle",
    ("plain", "‖"): "paused",
    ("plain", "⊘"): "cancelled superseded",
    ("harness", "◆"): "harness",
    ("model", "■"): "model checkpoint",
}
_LOOKS = {state: look for look, states in _STATES.items() for state in states.split()}


def _missing(value: object) -> bool:
    """A template gives "" for a name that it cannot resolve."""
    return value is None or value == ""


def _field(estimate: Any, name: str) -> Any:
    return estimate[name] if isinstance(estimate, dict) else getattr(estimate, name)


@register.filter
def percent(share: float | None) -> str:
    return UNKNOWN if _missing(share) else f"{share:.1%}"


@register.filter
def points(difference: float | None) -> str:
    if difference is None or _missing(difference):
        return UNKNOWN
    rounded = round(difference * 100, 1)
    return f"{rounded:+.1f}".replace("-", "−") if rounded else "0.0"


@register.filter
def score(estimate: Any) -> SafeString:
    """An Estimate, or its dict, with its 95% interval and sample size."""
    if _missing(estimate):
        return SafeString('<span class="muted">no rewards received</span>')
    mean, low, high = (percent(_field(estimate, name)) for name in ("mean", "low", "high"))
    return format_html(
        '<span class="score"><b>{}</b> <small title="95% interval, clustered by task">{}–{}</small> {}</span>',
        *(mean, low.rstrip("%"), high, _sample(estimate)),
    )


@register.filter
def delta(estimate: Any) -> SafeString:
    """A difference in points. It takes a colour only when its interval excludes zero."""
    if _missing(estimate):
        return SafeString('<span class="muted">not measured</span>')
    # A run set against itself rests on no trials.
    if not _field(estimate, "trials"):
        return SafeString('<span class="muted">unchanged</span>')
    mean, low, high = (_field(estimate, name) for name in ("mean", "low", "high"))
    tone, sign = ("good", "▲ ") if low > 0 else ("bad", "▼ ") if high < 0 else ("", "")
    return format_html(
        '<span class="score"><b class="{}">{}{} pts</b> <small title="95% interval, paired by task">{} to {}</small> '
        "{}</span>",
        *(tone, sign, points(mean), points(low), points(high), _sample(estimate)),
    )


def _sample(estimate: Any) -> SafeString:
    tasks, trials = _field(estimate, "tasks"), _field(estimate, "trials")
    return format_html('<small title="{}">{}</small>', counted(trials, "trial"), counted(tasks, "task"))


@register.filter
def count(number: float | None) -> str:
    return UNKNOWN if _missing(number) else f"{number:,.0f}"


@register.filter
def counted(number: int, nouns: str) -> str:
    """`nouns` is "step", or "trajectory,trajectories"."""
    one, _, many = nouns.partition(",")
    return f"{count(number)} {one if number == 1 else many or one + 's'}"


@register.filter
def compact(number: float | None) -> str:
    if number is None or _missing(number):
        return UNKNOWN
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.0f}"


@register.filter
def number(value: float | None) -> str:
    return UNKNOWN if _missing(value) else f"{value:.4g}"


@register.filter
def money(dollars: float | None) -> str:
    """Agents that report no cost leave it at zero, which is not the same as free."""
    if not dollars:
        return UNKNOWN
    return f"${dollars:,.2f}" if dollars >= 0.1 else f"${dollars:.2g}"


@register.filter
def duration(span: Any) -> str:
    """Seconds or a timedelta."""
    if _missing(span):
        return UNKNOWN
    seconds = max(span if isinstance(span, int | float) else span.total_seconds(), 0)
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} d {hours % 24} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s" if minutes else f"{rest} s"


@register.filter
def when(moment: datetime | float | str | None) -> str:
    """A datetime, Unix time or ISO text. The browser words it as "3 min ago", so the HTML does not change."""
    if moment is None or moment == "":
        return UNKNOWN
    try:
        if isinstance(moment, str):
            moment = datetime.fromisoformat(moment)
        utc = moment.astimezone(UTC) if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC)
    except OverflowError, OSError, ValueError:
        return UNKNOWN
    stamp = f"{utc:%Y-%m-%d %H:%M:%S} UTC"
    return format_html('<time datetime="{}" title="{}">{}</time>', utc.isoformat(timespec="seconds"), stamp, stamp)


@register.filter
def badge(state: str | None, label: str = "") -> str:
    """A state as an icon and a word. The state picks the look, and `label` may replace the word."""
    if not state:
        return UNKNOWN
    tone, icon = _LOOKS.get(state, ("plain", "•"))
    text = label or words(state)
    return format_html('<span class="badge {}"><span aria-hidden="true">{}</span> {}</span>', tone, icon, text)


@register.filter
def clock(seconds: float) -> str:
    """The time of day in UTC."""
    minutes, second = divmod(int(seconds) % 86_400, 60)
    return f"{minutes // 60:02}:{minutes % 60:02}:{second:02}"


@register.filter
def first_items(mapping: dict[str, str], limit: int) -> list[tuple[str, str]]:
    """`mapping.items` in a template would find a user's key named "items" first."""
    return list(mapping.items())[:limit]


@register.filter
def words(name: str) -> str:
    return name.replace("_", " ").capitalize()


@register.filter
def outcome(trajectory: Any) -> str:
    """Of a Trajectory: passed, failed, unscored, running or idle."""
    if trajectory.passed is not None:
        return "passed" if trajectory.passed else "failed"
    return "unscored" if trajectory.status == "done" else str(trajectory.status)


@register.filter
def link(trajectory: Any) -> str:
    """The page of a Trajectory or a TrajectoryRow. Its number stands in for an id that a URL's path would alter."""
    is_row = isinstance(trajectory.run, str)
    run, key = (trajectory.run, trajectory.id) if is_row else (trajectory.run.name, trajectory.key)
    if not key.isprintable() or {".", "..", ""} & set(key.split("/")):
        return f"/trajectories/{trajectory.pk}"
    return f"/runs/{quote(run, safe='')}/trajectories/{quote(key)}"


@register.simple_tag
def current(request: HttpRequest, *prefixes: str) -> str:
    """Marks the link to the section that is open."""
    here = any(request.path == prefix or request.path.startswith(f"{prefix}/") for prefix in prefixes)
    return SafeString('aria-current="page"') if here else ""
