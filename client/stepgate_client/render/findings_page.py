"""The findings as one page that needs no other file, no network and no script."""

from __future__ import annotations

from datetime import datetime
from importlib.metadata import version

from stepgate_client.api.comparison import Comparison
from stepgate_client.api.report import Report
from stepgate_client.render.comparison import comparison_body
from stepgate_client.render.markup import Content, Html, join, tag
from stepgate_client.render.notebook import finding_card, stylesheet

_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_STYLE = Html("""
:root { color-scheme: light dark; }
body { max-width: 860px; margin: 40px auto; padding: 0 20px; font: 14px/1.5 system-ui, sans-serif; }
h1 { margin: 0 0 4px; font-size: 24px; }
h2 { margin: 28px 0 8px; font-size: 15px; }
footer { margin-top: 32px; font-size: 12px; }
""")


def findings_page(report: Report) -> str:
    examined = report.examined
    cards, warnings = (list(map(finding_card, each)) for each in (report.findings, report.warnings))
    scope = f" Stepgate examined {examined}." * bool(examined.steps)
    unseen = [tag("li", sentence) for sentence in examined.unseen]
    return _page(
        report.headline.capitalize(),
        tag("pre.faint", ", ".join(report.programs)) if report.programs else None,
        tag("p", f"The command {report.outcome}.{scope}"),
        [tag("h2", "Root cause"), cards[0]] if cards else None,
        [tag("h2", "Other findings"), cards[1:]] if cards[1:] else None,
        [tag("h2", "Warnings"), warnings] if warnings else None,
        [tag("h2", "Not examined"), tag("ul", unseen)] if unseen else None,
    )


def comparison_page(comparison: Comparison) -> str:
    headline = "The runs agree" if comparison.agree else "The runs differ"
    return _page(headline, comparison_body(comparison))


def _page(headline: str, *content: Content) -> str:
    made = f"Stepgate {version('stepgate')} · {datetime.now().astimezone():%Y-%m-%d %H:%M %Z}"
    body = tag("body.stepgate", tag("h1", headline), content, tag("footer.faint", made))
    head = tag(
        "head", _HEAD, tag("title", f"Stepgate: {headline}"), tag("style", stylesheet(), _STYLE)
    )
    return join(Html("<!doctype html>"), tag("html", head, body, lang="en"))
