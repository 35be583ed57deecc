// What Streamlit cannot do from Python: follow the app's own links without reloading, hear a click on a
// heatmap's cell, and save a figure as SVG from a button.

// As the browser's Forward button would. st.switch_page leaves a stray entry in the history, which breaks Back.
function open(link) {
  history.pushState({}, "", link);
  dispatchEvent(new PopStateEvent("popstate"));
  document.querySelector('[data-testid="stMain"]')?.scrollTo(0, 0);
}

export default function ({ data: destination }) {
  if (destination && destination.turn !== window.neuroncatTurn) {
    window.neuroncatTurn = destination.turn;
    open(destination.link);
  }

  function click(event) {
    const link = event.target.closest("a.nc-link");
    const svg = event.target.closest('[class*="st-key-svg-"] button');
    if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
      event.preventDefault();
      open(link.getAttribute("href"));
    } else if (svg) {
      event.stopPropagation();
      svg.closest('[class*="st-key-chart-"]').querySelector('.modebar-btn[data-title^="Download"]')?.click();
    }
  }

  function hover(event) {
    const plot = event.target.closest(".js-plotly-plot");
    if (!plot?.layout?.meta?.link) return;
    // A word on an axis was escaped for Plotly.
    const linked = (tick) => encodeURIComponent(`${tick}`.replaceAll("&lt;", "<").replaceAll("&gt;", ">").replaceAll("&amp;", "&"));
    if (plot.openCell) plot.removeListener("plotly_click", plot.openCell);
    plot.openCell = ({ points: [{ x, y }] }) =>
      open(plot.layout.meta.link.replaceAll("{x}", linked(x)).replaceAll("{y}", linked(y)));
    plot.on("plotly_click", plot.openCell);
  }

  // Streamlit may run this again without unmounting it, and each click must be answered once.
  window.neuroncatListeners?.abort();
  window.neuroncatListeners = new AbortController();
  const options = { capture: true, signal: window.neuroncatListeners.signal };
  document.addEventListener("click", click, options);
  document.addEventListener("pointermove", hover, options);
}
