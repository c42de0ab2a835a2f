"""Plotly figures as markup that static/js/charts.js draws."""

import html
from typing import Any

from django import template
from django.utils.html import format_html
from django.utils.safestring import SafeString
lazy from plotly.io.json import to_json_plotly

register = template.Library()


def plain(text: object) -> str:
    """Plotly reads tags and %{…} in labels, so text from users and models goes through this."""
    return html.escape(str(text), quote=False).replace("%{", "%&#123;").replace("\0", "␀")


@register.simple_tag
def chart(figure: Any, label: str, *, id: str, height: int = 280) -> SafeString:
    """`figure` is a plotly Figure or its dict. `label` says what it shows to someone who cannot see it."""
    return format_html(
        '<div class="chart" id="chart-{}" role="img" aria-label="{}" style="height:{}px" data-figure="{}"></div>',
        *(id, label, height, to_json_plotly(figure, engine="json")),
    )
