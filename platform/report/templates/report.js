"use strict";
const collator = new Intl.Collator(undefined, { numeric: true });

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const compare = "numeric" in heading.dataset ? (a, b) => a - b : collator.compare;
  const keyed = Array.from(body.rows, (row) => [row.cells[heading.cellIndex].textContent, row]);
  // Blank cells stay last in both directions.
  keyed.sort(([a], [b]) => (a === "") - (b === "") || sign * compare(a, b));
  body.replaceChildren();
  for (const [, row] of keyed) body.append(row);
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
}

function filterBy(input) {
  const words = input.value.toLowerCase().split(/\s+/);
  for (const row of input.closest("section").querySelector("tbody").rows) {
    const text = Array.from(row.cells, (cell) => cell.textContent.toLowerCase()).join(" ");
    row.hidden = !words.every((word) => text.includes(word));
  }
}

for (const heading of document.querySelectorAll(".sortable th")) heading.addEventListener("click", () => sortBy(heading));
for (const input of document.querySelectorAll("input")) input.addEventListener("input", () => filterBy(input));
