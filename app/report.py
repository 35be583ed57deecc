"""Studies as one HTML file that needs no network. Text from the catalog is escaped wherever it goes."""

from collections.abc import Sequence
from html import escape

from plotly.offline import get_plotlyjs
from tabulate import tabulate

from neuroncat.app.study_figures import figures
from neuroncat.catalog.studies.results import Result, compact

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 66rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin: 3rem 0 0; border-top: 1px solid #ddd; padding-top: 1.5rem; }
h3 { font-size: 0.95rem; margin: 1rem 0 0; }
p { margin: 0.3rem 0; } .note { color: #666; } nav { columns: 2; } nav a { display: block; color: #0072b2; }
.figures { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(28rem, 100%), 1fr)); gap: 0 2rem; }
table { border-collapse: collapse; margin-top: 1rem; font-size: 0.88rem; font-variant-numeric: tabular-nums; }
th, td { border-bottom: 1px solid #e8e8e8; padding: 0.2rem 0.6rem; text-align: left; }
"""
POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
READING = (
    "Heads and neurons are chosen on one half of the prompts, and every figure is measured on the other."
    " Intervals are 95%. Layers and heads count from 0; place 0 is the answer's last token."
)


def report_html(results: Sequence[Result]) -> str:
    first = results[0]
    title = escape(f"Studies of {first.run or first.pairs}")
    links = "".join(f'<a href="#study-{at}">{escape(result.title)}</a>' for at, result in enumerate(results))
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<style>{STYLE}</style><script>{get_plotlyjs()}</script></head>\n"
        f"<body><h1>{title}</h1><p>{escape(first.model)}</p><p class=note>{READING}</p><nav>{links}</nav>\n"
        + "\n".join(_section(at, result) for at, result in enumerate(results))
        + "\n</body></html>\n"
    )


def _section(at: int, result: Result) -> str:
    config = {"displaylogo": False, "toImageButtonOptions": {"format": "svg"}}
    drawn = "".join(
        f"<div><h3>{escape(heading)}</h3>"
        + figure.to_html(config=config, full_html=False, include_plotlyjs=False, div_id=f"figure-{at}-{turn}")
        + "</div>"
        for turn, (heading, figure) in enumerate(figures(result).items())
    )
    notes = "".join(f"<p class=note>{escape(note)}</p>" for note in result.notes)
    table = tabulate(compact(result.digest), "keys", "html", disable_numparse=True) if result.rows else ""
    return (
        f'<section id="study-{at}"><h2>{escape(result.title)}</h2><p>{escape(result.caption)}</p>{notes}'
        f"<div class=figures>{drawn}</div>{table}</section>"
    )
