"""From templates to HTML. Whatever a template prints is escaped and cleared of local paths, so none has to ask."""

import base64
import gzip
import hashlib
import json
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from neuroncat.app import captions, figures, study_figures
from neuroncat.app.pages.terms import TERMS
from neuroncat.app.publishing.local_paths import without_paths
from neuroncat.catalog.places import numbered_place
from neuroncat.catalog.store.formats import numeric_columns, printable, shown
from neuroncat.catalog.store.grids import Grid
from neuroncat.catalog.store.runs import for_unit
from neuroncat.catalog.studies.results import compact

INDEX, FILES = "index.html", "neuroncat-pages"


def assets() -> dict[str, str]:
    folder = files(__package__) / "templates"
    texts = {name: (folder / name).read_text(encoding="utf-8") for name in ("site.js", "site.css")}
    return {"plotly.js": get_plotlyjs()} | texts


def environment(paths: Sequence[str]) -> Environment:
    hide = partial(without_paths, known=paths)

    def packed(figure: go.Figure) -> Markup:
        """site.js unpacks it. A grid takes a third of the room of its JSON."""
        text = json.dumps(hide(json.loads(figure.to_json())))
        return Markup(base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode())

    made = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        finalize=lambda value: "" if value is None else hide(value),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters |= {
        "packed": packed,
        "compact": compact,
        "percent": captions.percent,
        "number": captions.number,
    }
    # Paths go first: once text is spelled out, a path in it may no longer look like one.
    made.filters |= {
        "shown": lambda value: shown(hide(value)),
        "printable": lambda text: printable(hide(text)),
    }
    made.globals |= {"captions": captions, "figures": figures, "study_figures": study_figures, "TERMS": TERMS}
    made.globals |= {
        "numeric_columns": numeric_columns,
        "numbered_place": numbered_place,
        "for_unit": for_unit,
    }
    return made


def single_file(template: str, **context: Any) -> str:
    """A page that holds its scripts and styles itself."""
    inline = {name: Markup(text) for name, text in assets().items()}
    return environment(()).get_template(template).render(inline=inline, **context)


class Website:
    """A folder that is being filled: the first page, and beside it one flat folder of everything else."""

    def __init__(self, folder: Path, paths: Sequence[str]) -> None:
        self.folder, self.environment = folder, environment(paths)
        (folder / FILES).mkdir(parents=True)
        for name, text in assets().items():
            (folder / FILES / name).write_text(text, encoding="utf-8")

    def page(self, name: str, template: str, **context: Any) -> None:
        def link(target: str) -> str:
            if name == INDEX:
                return target if target == INDEX else f"{FILES}/{target}"
            return Markup(f"../{INDEX}") if target == INDEX else target

        def picture(grid: Grid) -> str:
            png = base64.b64decode(grid.thumbnail().partition(",")[2])
            (self.folder / FILES / (file := f"{hashlib.sha256(png).hexdigest()[:16]}.png")).write_bytes(png)
            return link(file)

        text = self.environment.get_template(template).render(link=link, picture=picture, **context)
        (self.folder / ("" if name == INDEX else FILES) / name).write_text(text, encoding="utf-8")
