"""Starting Streamlit so that only this machine can reach it, and nothing is sent anywhere."""

import socket
from pathlib import Path

from neuroncat.catalog.errors import NeuroncatError, check_count
from neuroncat.catalog.store.paths import DEFAULT_PATH
from neuroncat.catalog.store.reader import Catalog

HOST = "127.0.0.1"
PORTS = range(8501, 8601)
SETTINGS = {
    "server.address": HOST,
    "server.allowedHosts": [HOST, "localhost"],  # or a web page could reach it by rebinding its own name
    "server.headless": True,
    "server.fileWatcherType": "none",
    "server.enableStaticServing": False,
    "server.enableCORS": True,
    "browser.gatherUsageStats": False,
    "client.toolbarMode": "viewer",
    "client.showErrorDetails": "type",  # the traceback goes to the terminal
    "client.showErrorLinks": False,
    "global.disableWidgetStateDuplicationWarning": True,  # st.pagination always has a default of its own
    "logger.hideWelcomeMessage": True,
    "logger.level": "warning",
    "runner.magicEnabled": False,
    "runner.postScriptGC": False,  # a full collection after each click takes longer than most pages
    "theme.light.primaryColor": "#0b6bb0",
    "theme.dark.primaryColor": "#2b83c6",
    "theme.baseFontSize": 15,
}


def serve(db: str | Path = DEFAULT_PATH, port: int | None = None, read_only: bool = False) -> None:
    """Serve the app until interrupted: on `port`, or on the first free one from 8501."""
    catalog = Catalog(db)
    if catalog.path.exists():
        catalog.runs()  # a file that is not a catalog is refused here; a missing one may be on its way
    from streamlit.web import bootstrap

    options = SETTINGS | {"server.port": (port := free_port(port))}
    bootstrap.load_config_options(options)
    print(f"Open http://{HOST}:{port} in a browser. Ctrl-C stops the app.", flush=True)
    arguments = [str(catalog.path), "read-only" if read_only else "writable"]
    bootstrap.run(str(Path(__file__).parent / "pages" / "main.py"), False, arguments, options)


def free_port(wanted: int | None) -> int:
    if wanted is not None:
        check_count(wanted, "--port", most=65_535)
    for port in PORTS if wanted is None else [wanted]:
        try:
            socket.create_server((HOST, port)).close()
            return port
        except OSError as error:
            reason = (error.strerror or "").split(" (")[0].lower()
    raise NeuroncatError(f"cannot listen on port {port} ({reason}): choose another with --port")
