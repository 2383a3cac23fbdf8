"use strict";
const collator = new Intl.Collator(undefined, { numeric: true });

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  const compare = "numeric" in heading.dataset ? (a, b) => a - b : collator.compare;
  // A rounded number has its exact value as its title.
  const valueOf = (cell) => cell.title || cell.textContent;
  const keyed = Array.from(body.rows, (row) => [valueOf(row.cells[heading.cellIndex]), row]);
  // Blank cells stay last in both directions.
  keyed.sort(([a], [b]) => (a === "") - (b === "") || sign * compare(a, b));
  body.replaceChildren();
  for (const [, row] of keyed) body.append(row);
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
}

// A word that some row holds whole matches only whole, so that TC does not find TCIA. Any other matches in part.
function filterBy(input) {
  const rows = Array.from(input.closest("section").querySelector("tbody").rows);
  const texts = rows.map((row) => Array.from(row.cells, (cell) => cell.textContent).join(" "));
  const patterns = input.value.split(/\s+/).filter(Boolean).map((word) => {
    const literal = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    const whole = new RegExp(`(?<![\\p{L}\\p{N}])${literal}(?![\\p{L}\\p{N}])`, "iu");
    return texts.some((text) => whole.test(text)) ? whole : new RegExp(literal, "iu");
  });
  rows.forEach((row, index) => (row.hidden = !patterns.every((pattern) => pattern.test(texts[index]))));
}

function showSlice(slider) {
  slider.parentElement.querySelectorAll(".plane").forEach((plane, index) => (plane.hidden = index !== slider.valueAsNumber));
}

function enlarge(panels) {
  const view = panels.closest(".view");
  view.classList.toggle("large");
  view.scrollIntoView({ block: "nearest" });
  view.querySelector("input")?.focus({ preventScroll: true });
}

// The wheel turns the slices only of an enlarged view, so that it never traps a reader who scrolls down the page.
function turnSlices(slider, event) {
  if (!slider.parentElement.classList.contains("large") || event.ctrlKey || Math.abs(event.deltaY) <= Math.abs(event.deltaX)) return;
  event.preventDefault();
  slider.stepUp(-Math.sign(event.deltaY));
  showSlice(slider);
}

// A sheet cannot scroll, so a wide table is printed as several, which each repeat its first column.
function splitForPrint(table) {
  const SHEET_CHARACTERS = 150, WIDEST = 44, PADDING = 2;
  const rows = Array.from(table.rows).filter((row) => !row.hidden);
  const widths = Array.from(rows[0].cells, (heading, column) => {
    const longest = Math.max(...rows.slice(1).map((row) => row.cells[column].textContent.length));
    const words = heading.querySelector("wbr") ? heading.textContent.split("_") : [heading.textContent];
    return PADDING + Math.min(WIDEST, Math.max(longest, ...words.map((word) => word.length + 1)));
  });
  const parts = [[0]];
  for (let column = 1; column < widths.length; column++) {
    const width = parts.at(-1).reduce((sum, other) => sum + widths[other], widths[column]);
    if (width > SHEET_CHARACTERS) parts.push([0]);
    parts.at(-1).push(column);
  }
  const printed = Object.assign(document.createElement("div"), { className: "printed" });
  for (const columns of parts) {
    const part = printed.appendChild(document.createElement("table"));
    const head = part.createTHead(), body = part.createTBody();
    for (const row of rows) {
      const copy = Object.assign((row === rows[0] ? head : body).insertRow(), { className: row.className });
      for (const column of columns) {
        const cell = copy.appendChild(row.cells[column].cloneNode(true));
        cell.querySelector("button")?.replaceWith(...cell.querySelector("button").childNodes);
        cell.style.textAlign = "numeric" in rows[0].cells[column].dataset ? "right" : "left";
      }
    }
  }
  table.parentElement.after(printed);
}

function each(selector, act) {
  document.querySelectorAll(selector).forEach(act);
}

each(".sortable th", (heading) => heading.addEventListener("click", () => sortBy(heading)));
each("input[type=search]", (input) => input.addEventListener("input", () => filterBy(input)));
each(".panels", (panels) => panels.addEventListener("click", () => enlarge(panels)));
each("input[type=range]", (slider) => {
  slider.addEventListener("input", () => showSlice(slider));
  slider.parentElement.addEventListener("wheel", (event) => turnSlices(slider, event), { passive: false });
});
addEventListener("beforeprint", () => {
  each(".printed", (printed) => printed.remove());
  each(".sortable", splitForPrint);
  each("details", (details) => (details.open = true));
});
