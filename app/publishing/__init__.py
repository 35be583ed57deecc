"""Static pages for readers who have no Python. They open from a disk or any web host, and need no network."""

import tempfile
from os import PathLike
from pathlib import Path

from neuroncat.app.publishing.local_paths import named_paths
from neuroncat.app.publishing.rendering import FILES, INDEX, Website
from neuroncat.app.publishing.run_pages import RunPages
from neuroncat.catalog.browsing.showcase import PUBLISHED
from neuroncat.catalog.errors import NeuroncatError, check_count, option
from neuroncat.catalog.store.reader import Catalog, RunName
from neuroncat.catalog.studies.results import stored_results


def publish(
    catalog: Catalog,
    folder: str | PathLike[str],
    run: RunName = None,
    top: int = PUBLISHED,
    overwrite: bool = False,
) -> Path:
    """Write the pages of one run, or of all, and give the first page. `top` neurons of each place get a page.

    The folder gains that page and one folder of further files. Nothing else in it is ever touched.
    """
    check_count(top, option("top"))
    folder = Path(folder).expanduser()
    taken = [path for path in (folder / FILES, folder / INDEX) if path.exists() or path.is_symlink()]
    if taken and not overwrite:
        raise NeuroncatError(
            f"{taken[-1]} exists: name another folder, or pass {option('overwrite')} to replace the pages"
        )
    if (folder / INDEX).is_dir() or catalog.path.resolve().is_relative_to(folder.resolve() / FILES):
        raise NeuroncatError(f"{folder} holds more than pages under {INDEX} or {FILES}: name another folder")
    runs = catalog.runs() if run is None else [catalog.run(run)]
    on_pairs = [] if runs else list(stored_results(catalog, None).values())
    if not runs and not on_pairs:
        raise NeuroncatError(f"{catalog.path} has no runs or studies to publish")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".neuroncat-", dir=folder) as scratch:
            site = Website(draft := Path(scratch) / "new", named_paths(catalog))
            written = [
                RunPages(site, catalog, each, at + 1, top, len(runs) == 1) for at, each in enumerate(runs)
            ]
            for pages in written:
                pages.write()
            if len(runs) > 1:
                site.page(INDEX, "runs.html", title="Runs", runs=written)
            elif on_pairs:
                site.page(INDEX, "studies.html", title="Studies", results=on_pairs)
            for path in taken:
                path.rename(Path(scratch) / path.name)
            for name in (FILES, INDEX):
                (draft / name).rename(folder / name)
    except OSError as error:
        raise NeuroncatError(f"cannot write to {folder}: {error.strerror}") from error
    return folder / INDEX
