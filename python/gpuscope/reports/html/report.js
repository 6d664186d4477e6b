"use strict";
// Text from a trace reaches the page only as text nodes: nothing here parses markup.

const FIRST_ROWS = 12;
const [LEFT, TOP, FOOT, HEIGHT] = [72, 8, 20, 150];

function add(parent, tag, attributes = {}, words = "") {
  const drawn = tag === "svg" || parent instanceof SVGElement;
  const child = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  set(child, attributes).textContent = words;
  return parent.appendChild(child);
}

function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function addSortAndFilter(table) {
  const rows = [...table.tBodies];
  const headings = [...table.tHead.rows[0].cells];
  let [words, all, more] = [[], false, null];

  function show() {
    let count = 0;
    for (const row of rows) {
      const text = [...row.querySelectorAll("td")].map((cell) => `${cell.textContent} ${cell.title}`).join(" ").toLowerCase();
      row.hidden = !words.every((word) => text.includes(word)) || (++count > FIRST_ROWS && !all);
    }
    if (more) {
      more.hidden = count <= FIRST_ROWS;
      more.textContent = all ? "Show fewer" : `Show all ${count.toLocaleString("en")}`;
    }
  }

  headings.forEach((heading, column) => {
    heading.firstChild.onclick = () => {
      const numeric = heading.classList.contains("number");
      const before = heading.getAttribute("aria-sort");
      const sign = (before ? before === "ascending" : numeric) ? -1 : 1;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", sign < 0 ? "descending" : "ascending");
      const unknown = (cell) => cell.classList.contains("note");
      const order = (a, b) => (numeric ? a.dataset.value - b.dataset.value : a.textContent.localeCompare(b.textContent));
      const cellOf = (row) => row.rows[0].cells[column];
      rows.sort((a, b) => unknown(cellOf(a)) - unknown(cellOf(b)) || sign * order(cellOf(a), cellOf(b)) || 0);
      table.append(...rows);
      show();
    };
  });

  if (rows.length > FIRST_ROWS) {
    const header = table.closest("section").firstChild;
    add(header, "input", { type: "search", placeholder: "Filter", "aria-label": "Filter" }).oninput = (event) => {
      words = event.target.value.toLowerCase().split(/\s+/);
      show();
    };
    more = add(table.parentNode, "button", { class: "more" });
    more.onclick = () => {
      all = !all;
      show();
    };
    show();
  }
}

const figure3 = (value) => Number(value.toPrecision(3)).toLocaleString("en", { maximumFractionDigits: 3 });
const UNITS = {
  time: (share) => `${Math.round(share * 100)}%`,
  energy: (watts) => `${figure3(watts)} W`,
  memory(size) {
    const power = Math.max(0, Math.min(4, Math.floor(Math.log2(size) / 10)));
    return `${figure3(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
  },
};
const seconds = (time, step) => `${time.toFixed(Math.max(0, Math.min(9, -Math.floor(Math.log10(step)))))} s`;

// A curve's value in each of `columns` slices of the view: its mean or its highest, or null.
function reduced(times, curve, step, [start, end], columns) {
  const slices = Array.from({ length: columns }, () => []);
  const scale = columns / (end - start);
  times.forEach((time, index) => {
    if (curve.values[index] === null) return;
    const last = Math.min(columns, Math.ceil((time + step - start) * scale));
    for (let x = Math.max(0, Math.floor((time - start) * scale)); x < last; x++) slices[x].push(curve.values[index]);
  });
  const reduce = (values) => (curve.mean ? values.reduce((a, b) => a + b) / values.length : Math.max(...values));
  return slices.map((values) => (values.length ? reduce(values) : null));
}

// Draws one chart, and returns the function that moves its cursor and its selection.
function drawChart(parent, chart, step, view) {
  const unit = UNITS[chart.kind];
  const figure = add(parent, "figure", { class: chart.kind });
  const header = add(figure, "header");
  add(header, "b", {}, chart.title);
  const svg = add(figure, "svg", { role: "img", "aria-label": `${chart.title} over time` });
  const columns = Math.max(1, Math.floor(svg.clientWidth - LEFT));
  const highest = Math.max(...chart.curves.map((curve) => Math.max(...curve.values)));
  const top = chart.kind === "time" ? 1 : Math.max(highest, 1);
  const y = (value) => (HEIGHT - FOOT - ((HEIGHT - FOOT - TOP) * value) / top).toFixed(1);

  for (const value of [0, top / 2, top]) {
    add(svg, "line", { class: "grid", x1: LEFT, x2: LEFT + columns, y1: y(value), y2: y(value) });
    add(svg, "text", { x: LEFT - 8, y: y(value), dy: 4, "text-anchor": "end" }, unit(value));
  }
  const least = ((view[1] - view[0]) * 100) / columns;
  const tick = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(least))).find((size) => size >= least);
  for (let n = Math.ceil(view[0] / tick); n * tick < view[1] - least / 3; n++) {
    const x = LEFT + ((n * tick - view[0]) / (view[1] - view[0])) * columns;
    add(svg, "text", { x, y: HEIGHT - 4, "text-anchor": "middle" }, seconds(n * tick, tick));
  }

  const readouts = chart.curves.map((curve, layer) => {
    const values = reduced(chart.times, curve, step, view, columns);
    const outline = values.map((value, x) => `V${y(value ?? 0)}H${LEFT + x + 1}`).join("");
    add(svg, "path", { class: `layer${layer}`, d: `M${LEFT} ${y(0)}${outline}V${y(0)}Z` });
    const entry = add(header, "span");
    add(entry, "span", { class: `key layer${layer}` }, "■ ");
    add(entry, "span", { class: "note" }, `${curve.label} `);
    return [values, add(entry, "span")];
  });
  const brush = add(svg, "rect", { class: "brush", y: 0, height: y(0), width: 0 });
  const cursor = add(svg, "line", { class: "cursor", x1: -1, x2: -1, y1: 0, y2: y(0) });
  return (at, from) => {
    const x = Math.min(Math.floor(at * columns), columns - 1);
    set(cursor, { x1: LEFT + x + 0.5, x2: LEFT + x + 0.5 });
    set(brush, { x: LEFT + Math.min(at, from ?? at) * columns, width: Math.abs(at - (from ?? at)) * columns });
    for (const [values, readout] of readouts) readout.textContent = values[x] === null ? "-" : unit(values[x]);
  };
}

function showCharts(section, data) {
  const header = add(section, "header");
  add(header, "h2", {}, "Over time");
  const when = add(header, "span");
  add(header, "span", { class: "note" }, "Drag to zoom. Double-click to see it all.");
  const chooser = add(header, "select", { "aria-label": "GPU" });
  data.gpus.forEach((gpu) => add(chooser, "option", {}, gpu.name));
  chooser.hidden = data.gpus.length < 2;
  const charts = add(section, "div");
  add(section, "p", { class: "note" }, data.note);
  let [view, from, movers] = [data.span, null, []];

  function draw() {
    const shown = data.gpus[chooser.selectedIndex].charts;
    charts.replaceChildren();
    movers = shown.map((chart) => drawChart(charts, chart, data.step, view));
  }
  function share(event) {
    const box = charts.getBoundingClientRect();
    return Math.max(0, Math.min(1, (event.clientX - box.left - LEFT) / (box.width - LEFT)));
  }
  const time = (at) => view[0] + at * (view[1] - view[0]);

  charts.onpointerdown = (event) => {
    from = share(event);
    charts.setPointerCapture(event.pointerId);
  };
  charts.onpointermove = (event) => {
    when.textContent = seconds(time(share(event)), (view[1] - view[0]) / 500);
    movers.forEach((move) => move(share(event), from));
  };
  charts.onpointerup = (event) => {
    const ends = [from ?? share(event), share(event)].sort((a, b) => a - b);
    from = null;
    if (ends[1] - ends[0] > 0.005) {
      const [start, end] = ends.map(time);
      view = [start, Math.max(end, start + 10 * data.step)];
      draw();
    }
  };
  charts.onpointercancel = () => (from = null);
  charts.ondblclick = () => {
    view = data.span;
    draw();
  };
  chooser.onchange = window.onresize = draw;
  draw();
}

document.querySelectorAll("table").forEach(addSortAndFilter);
const data = JSON.parse(document.getElementById("data").textContent);
if (data.gpus.length) showCharts(document.getElementById("charts"), data);
