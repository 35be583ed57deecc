"""Time each page and filter of the app in Chromium, and watch the server's memory. It changes nothing.

Every view is opened once, by one of the app's own links, in a server that has drawn each page of another
run or place before: imports are done, and no answer is remembered.
"""

import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import psutil
import typer
from playwright.sync_api import Page, sync_playwright

from neuroncat import Catalog
from neuroncat.app.server import HOST, free_port
from neuroncat.catalog.bags import list_bags
from neuroncat.catalog.store.rows import Rows
from neuroncat.catalog.store.runs import Run
from neuroncat.catalog.tasks.built_in import OPERATORS
from neuroncat.catalog.traces.requests import list_traces

# Follows a link, and gives the seconds until the server's script has ended and until every chart is drawn.
VISIT = """async (address) => {
    const until = async (done) => { while (!done()) await new Promise((wake) => setTimeout(wake, 10)); };
    const all = (selector) => [...document.querySelectorAll(selector)];
    const link = Object.assign(document.createElement("a"), { href: address, className: "nc-link" });
    const idle = () => all("[data-test-script-state=notRunning]").length;
    await until(idle);
    const start = performance.now();
    document.body.appendChild(link).click();
    await until(() => !idle());
    await until(idle);
    const answered = performance.now();
    await until(() => all("[data-testid=stPlotlyChart]").every((chart) => chart.querySelector(".main-svg")));
    await new Promise((wake) => requestAnimationFrame(() => setTimeout(wake)));
    return [(answered - start) / 1000, (performance.now() - start) / 1000];
}"""


def views(catalog: Catalog, run: Run) -> list[tuple[str, dict[str, object]]]:
    def ranked(rank: int) -> str:
        query = "SELECT layer, neuron FROM neurons WHERE run = $run AND place = 0 AND rank = $rank ORDER BY layer DESC"
        return "{layer}:{neuron}".format(**catalog.sql(query, run=run.run, rank=rank)[0])

    a, b, symbol = run.operand_hi - 3, run.operand_lo + 7, OPERATORS[run.operator].symbol
    filters: list[dict[str, object]] = [
        {},
        {"page": 50},
        {"as": "Table"},
        *({"sort": order} for order in ("strength", "explained")),
        {"family": "modulo"},
        {"variable": "result", "layers": f"{run.layers // 2};{run.layers - 1}"},
        {"strength": 0.05},
        {"primary": True, "grids": True},
        *({"search": text} for text in (ranked(2), "mod 10", a, f"{a}{symbol}{b}", "ends in")),
    ]
    return [
        ("overview", {}),
        *(("neurons", chosen) for chosen in filters),
        *(("neuron", {"neuron": ranked(rank)}) for rank in (1, run.neurons_per_layer)),
        *(("heuristics", chosen) for chosen in ({}, {"search": "mod 10"})),
        *(("prompt", {"prompt": f"{a}{symbol}{b}", "by": by}) for by in ("family", "heuristic")),
        ("prompt", {"prompt": f"{a - 1}{symbol}{b}"}),
        *(("prompt", {"prompt": row["prompt"]}) for row in list_traces(catalog, run)[:1]),
        *(
            ("bags", {"bag": row["bag"]})
            for row in [row for row in list_bags(catalog) if row["run"] == run.run][-1:]
        ),
        *((page, {}) for page in ("errors", "heads", "studies", "sql")),
    ]


class Server:
    def __init__(self, db: Path) -> None:
        port = free_port(None)
        self.url, self.peak = f"http://{HOST}:{port}", 0
        command = [sys.executable, "-m", "neuroncat", "app", "--db", str(db), "--port", str(port)]
        self.process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        threading.Thread(target=self._watch, daemon=True).start()
        while self.process.poll() is None:
            with suppress(OSError), urlopen(f"{self.url}/_stcore/health"):
                return
            time.sleep(0.1)
        sys.exit("the app did not start")

    def family(self) -> list[psutil.Process]:
        return [self.process, *self.process.children()]

    def cpu(self) -> float:
        return sum(self.process.cpu_times()[:4])  # with the SQL console's finished processes

    def _watch(self) -> None:
        while self.process.poll() is None:
            with suppress(psutil.Error):
                self.peak = max(self.peak, sum(each.memory_info().rss for each in self.family()))
            time.sleep(0.02)


def visit(server: Server, tab: Page, run: Run, page: str, parameters: dict[str, object]) -> dict[str, object]:
    before = server.cpu()
    answered, drawn = tab.evaluate(VISIT, f"./{page}?" + urlencode({"run": run.run, "place": 0} | parameters))
    if faults := tab.locator(".nc-error, [data-testid=stException]").all_inner_texts():
        sys.exit(f"{page} {parameters}: {faults}")
    shown = " ".join(f"{name}={value}" for name, value in parameters.items())
    seconds = {"server CPU, s": server.cpu() - before, "answered, s": answered, "drawn, s": drawn}
    return {"view": f"{page} {shown}".strip(), **{name: round(value, 2) for name, value in seconds.items()}}


def main(db: Path = Path("neuroncat.duckdb"), run: str | None = None) -> None:
    catalog = Catalog(db)
    timed, server = catalog.run(run or catalog.runs()[0].run), Server(db)
    others = [other for other in catalog.runs() if other != timed]
    warming, place = (others[-1], 0) if others else (timed, timed.places - 1)
    try:
        with sync_playwright() as playwright:
            tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            tab.goto(f"{server.url}/heads")
            tab.wait_for_selector(".main-svg", timeout=120_000)
            for page, parameters in dict(views(catalog, warming)).items():
                visit(server, tab, warming, page, parameters | {"place": place})
            rows = Rows(visit(server, tab, timed, *view) for view in views(catalog, timed))
    finally:
        server.process.terminate()
    print(
        rows.to_markdown(),
        f"\nPeak memory of the server and its SQL process: {server.peak / 1e9:.2f} GB",
        sep="",
    )


if __name__ == "__main__":
    typer.run(main)
