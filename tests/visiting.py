"""The app's pages without a browser."""

import csv
import re
import threading
from html import unescape
from unittest.mock import patch

from streamlit.testing.v1 import AppTest

from neuroncat.app.pages import parts


def script(title, path):
    from neuroncat import Catalog
    from neuroncat.app.pages import address, main

    address.arrive(title.lower())
    [show] = [show for name, _, show in main.PAGES if name == title]
    main.frame(show, Catalog(path), read_only=False)


def visit(catalog, title, **parameters):
    page = AppTest.from_function(script, args=(title, str(catalog.path)), default_timeout=60)
    page.query_params.update(parameters)
    # Each new AppTest would read the metadata of every installed package, in search of components. We use none.
    with patch("streamlit.components.v2.manifest_scanner.scan_component_manifests", list):
        return page.run()


def words(page):
    assert not page.exception
    return unescape(re.sub("<[^>]*>", "", "\n".join(each.proto.body for each in page.get("html"))))


def errors(page):
    assert not page.exception
    return [each.proto.body for each in page.get("html") if "nc-error" in each.proto.body]


def labelled(widgets, label):
    return next(widget for widget in widgets if widget.label.startswith(label))


def finish_job(page, label):
    labelled(page.button, label).click().run()
    for thread in threading.enumerate():
        if thread.name == "neuroncat-job":
            thread.join()
    return page.run()


def address(page):
    """The parameters that the browser would show."""
    return page.session_state["address"].values


def tables_offered(catalog, title, **parameters):
    """The rows of each CSV that a page offers, by its file's name."""
    with patch.object(parts, "download") as download:
        assert errors(visit(catalog, title, **parameters)) == []
    offered = [call.args[1:] for call in download.call_args_list if call.args[0] == "CSV"]
    tables = {name: list(csv.DictReader(make().splitlines())) for make, name in offered}
    assert len(tables) == len(offered)
    return tables
