// What Streamlit cannot do from Python: keep the address bar in step with the page (see address.py), follow the
// app's own links without reloading, hear a click on a grid, save a figure as SVG, and keep one theme for all pages.

const DOUBLE_CLICK_MS = 350;
const PATIENCE_MS = 5000;
const REPEAT_MS = 2000;

// Streamlit runs this file once for each place that it is mounted, and again with all new data.
const tab = (window.neuroncat ??= { visit: new URLSearchParams(location.search).get("visit"), steps: 0, turn: 0 });

// Streamlit reads the address at a popstate event. The number in it lets the script tell a new visit from a rerun.
function visit(link, how) {
  const address = new URL(link, location);
  Object.assign(tab, { visit: `${Date.now()}`, steps: 0, leaving: null, began: null });
  address.searchParams.set("visit", tab.visit);
  history[how]({}, "", address);
  announce(tab.visit, true);
}

// A rerun that the script starts itself, as when the catalog changes, can swallow the visit. So repeat it until it is answered.
function announce(number, first) {
  if (number !== tab.visit || tab.began) return;
  if (first || document.querySelector('[data-test-script-state="notRunning"]')) dispatchEvent(new PopStateEvent("popstate", { state: "numbered" }));
  setTimeout(announce, REPEAT_MS, number, false);
}

// As the browser's Forward button would. st.switch_page leaves a stray entry in the history, which breaks Back.
function open(link) {
  visit(link, "pushState");
  document.querySelector('[data-testid="stMain"]')?.scrollTo(0, 0);
}

// A control may have moved a moment ago. The script answers in order, so Back will find that change too.
function leave(link) {
  const leaving = (tab.leaving = { link, asked: Date.now() });
  tab.tell("asked", leaving.asked);
  setTimeout(() => tab.leaving === leaving && open(link), PATIENCE_MS);
}

function mirror({ visit: number, began, turn, steps, query, destination, answered }) {
  if (number !== tab.visit || turn <= tab.turn) return;
  // After a long sleep or a restart, the new session knows only the address that the visit began with.
  if (began !== (tab.began ??= began)) return visit(location.href, "replaceState");
  const address = location.pathname + (query && `?${query}`);
  history[steps > tab.steps ? "pushState" : "replaceState"]({}, "", address);
  Object.assign(tab, { turn, steps });
  if (tab.leaving && tab.leaving.asked === answered) open(tab.leaving.link);
  else if (destination) open(destination);
}

function saveSvg(plot) {
  const { file, title, about } = plot.layout.meta;
  const { width, height, margin, paper_bgcolor } = plot._fullLayout;
  const heading = { text: `<b>${title}</b><br>${about}`, font: { size: 13, weight: 400 }, x: 0.01, xanchor: "left" };
  const room = 50 + (plot._fullLayout._size.t - margin.t); // a legend is above the plot too
  const layout = {
    ...plot.layout,
    paper_bgcolor,
    font: { ...plot.layout.font, family: "Arial, Helvetica, sans-serif" }, // a reader lacks the app's, and wider letters would collide
    title: { ...heading, yref: "container", y: 1, yanchor: "top", pad: { t: 20 } },
    margin: { ...plot.layout.margin, t: margin.t + room },
  };
  const size = { width: Math.max(width, 7 * about.length), height: height + 50 };
  Plotly.downloadImage({ data: plot.data, layout }, { format: "svg", filename: file, ...size });
}

// Streamlit's link to the first page has no path, so by itself it would lead to the page that is open.
const target = (link) => new URL(link.getAttribute("href").replace(/^(?=\?|$)/, "./"), location).href;

function click(event) {
  const link = event.target.closest('a.nc-link, a[data-testid="stPageLink-NavLink"]');
  const svg = event.target.closest('[class*="st-key-svg-"] button');
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault();
    event.stopPropagation();
    leave(target(link));
  } else if (svg) {
    event.stopPropagation();
    const plot = svg.closest('[class*="st-key-chart-"]').querySelector(".js-plotly-plot");
    if (plot?._fullLayout) saveSvg(plot);
  }
  setTimeout(shareTheme, 100);
}

function hover(event) {
  const plot = event.target.closest(".js-plotly-plot");
  if (!plot?.layout?.meta?.link) return;
  // A word on an axis was escaped for Plotly.
  const linked = (tick) => encodeURIComponent(`${tick}`.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&"));
  if (plot.openCell) plot.removeListener("plotly_click", plot.openCell);
  plot.openCell = ({ points: [{ x, y }], event }) => {
    const link = plot.layout.meta.link.replaceAll("{x}", linked(x)).replaceAll("{y}", linked(y));
    // A double click undoes a zoom.
    if (event.timeStamp - tab.doubled > DOUBLE_CLICK_MS || !tab.doubled) tab.opening = setTimeout(leave, DOUBLE_CLICK_MS, link);
  };
  plot.on("plotly_click", plot.openCell);
}

function press(event) {
  clearTimeout(tab.opening);
  tab.doubled = event.detail > 1 ? event.timeStamp : 0;
}

// Streamlit keeps the theme under the path that the tab was loaded at, so a reload on another page would lose it.
function shareTheme() {
  const key = (address) => `stActiveTheme-${new URL(address).pathname}-v2`;
  const theme = localStorage.getItem(key(performance.getEntriesByType("navigation")[0].name));
  if (!theme || theme === tab.theme) return;
  tab.theme = theme;
  for (const link of document.querySelectorAll('a[data-testid="stPageLink-NavLink"]')) localStorage.setItem(key(target(link)), theme);
}

export default function ({ data, setStateValue }) {
  if (data.listens) tab.tell = setStateValue;
  if (!tab.listening) {
    tab.listening = true;
    addEventListener("popstate", ({ state }) => state === "numbered" || visit(location.href, "replaceState"));
    addEventListener("pagehide", shareTheme);
    document.addEventListener("click", click, true);
    document.addEventListener("mousedown", press, true);
    document.addEventListener("pointermove", hover, true);
  }
  mirror(data);
}
