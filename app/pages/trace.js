// Shows a drawn trace, which st.html would strip. Every text in it was escaped where it was drawn.
export default function ({ data: svg, parentElement }) {
  const holder = parentElement.querySelector("div");
  holder.innerHTML = svg;
  // While the pointer is on a node, only its own edges stay.
  holder.onpointerover = (event) => {
    const node = event.target.closest("[data-node]")?.dataset.node;
    for (const edge of holder.querySelectorAll(".nc-edge")) {
      edge.classList.toggle("nc-aside", Boolean(node) && ![edge.dataset.source, edge.dataset.target].includes(node));
    }
  };
}
