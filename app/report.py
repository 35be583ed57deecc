"""Studies as one HTML file that needs no network: the page of studies that `publish` writes, by itself."""

from collections.abc import Sequence

from neuroncat.app.publishing.rendering import single_file
from neuroncat.catalog.studies.results import Result


def report_html(results: Sequence[Result]) -> str:
    return single_file(
        "studies.html", title=f"Studies of {results[0].run or results[0].pairs}", results=results
    )
