// Draws the figures, and searches the cards. Nothing is fetched, so it all works from a disk.

async function draw(chart) {
  const bytes = Uint8Array.from(atob(chart.dataset.figure), (letter) => letter.charCodeAt(0));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const { data, layout } = await new Response(unpacked).json();
  if (layout.width) chart.style.maxWidth = `${layout.width + 40}px`;
  delete layout.width;
  const name = chart.dataset.name;
  const download = () => {
    const title = { text: name.replaceAll("&", "&amp;").replaceAll("<", "&lt;"), font: { size: 13 }, y: 1, pad: { t: 10 }, yanchor: "top" };
    const titled = { ...chart.layout, title, margin: { ...layout.margin, t: 80 } };
    const filename = name.replace(/[^\p{L}\p{N}]+/gu, "-");
    Plotly.downloadImage({ data, layout: titled }, { format: "svg", filename, width: chart.clientWidth, height: chart.clientHeight + 70 });
  };
  await Plotly.newPlot(chart, data, layout, {
    responsive: true,
    displaylogo: false,
    modeBarButtons: [[{ name: "Download as SVG", icon: Plotly.Icons.camera, click: download }, "resetScale2d"]],
  });
}

const wordsOf = (text) => text.toLowerCase().replace(/\bmod\b/g, "%").match(/\d+:\d+|[\p{L}\p{N}]+|[%<>=+]/gu) ?? [];

const clausesOf = (text) => text.split(/\sand\s(?!\d)/i); // but not the AND of a BETWEEN

// Whole words, so that 7 finds "is from 0 to 59" but neither "ends in 70 to 79" nor "ends in 05 to 19".
function says(clause, wanted) {
  const words = wordsOf(clause);
  const inRange = (word) =>
    [...clause.matchAll(/(\d+) to (\d+)/g)].some(
      ([, low, high]) => +low <= +word && +word <= +high && (!words.includes("ends") || low.length === word.length),
    );
  const begins = (word) => /^\p{L}{3,}$/u.test(word) && words.some((own) => own.startsWith(word));
  return wanted.every((word) => words.includes(word) || inRange(word) || begins(word));
}

// One rule of a card must have a clause, in words or in SQL, for each clause of the search.
function search(text) {
  const wanted = clausesOf(text).map(wordsOf);
  const items = [...document.querySelectorAll("[data-item]")];
  for (const item of items) {
    const rules = [...item.querySelectorAll("[data-rule]")];
    const found = rules.find((rule) => {
      const opening = `${item.dataset.item} ${rule.textContent.split(" ", 2).join(" ")}`; // its name, and "High when"
      const clauses = [rule.textContent, rule.dataset.rule].flatMap(clausesOf);
      return wanted.every((words) => clauses.some((clause) => says(`${opening} ${clause}`, words)));
    });
    item.hidden = !found;
    for (const rule of rules.slice(1)) rule.hidden = rule !== found;
  }
  const shown = items.filter((item) => !item.hidden).length;
  document.getElementById("found").textContent = text.trim() ? `${shown} of the ${items.length} on this page match.` : "";
}

document.addEventListener("DOMContentLoaded", async () => {
  const field = document.getElementById("search");
  if (field) {
    search((field.value = new URLSearchParams(location.search).get("search") ?? ""));
    field.addEventListener("input", () => {
      history.replaceState(null, "", `?${new URLSearchParams({ search: field.value })}`);
      search(field.value);
    });
  }
  for (const chart of document.querySelectorAll("[data-figure]")) await draw(chart);
});
