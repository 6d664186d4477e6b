// Text from a trace reaches the page only as text nodes: nothing here parses markup.

const FIRST_ROWS = 12;

function add(parent, tag, attributes = {}, words = "") {
  const child = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = words;
  return parent.appendChild(child);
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
const scaled = (base, units) => (value) => {
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log(value) / Math.log(base) + 1e-9)));
  return `${figure3(value / base ** power)} ${units[power]}`;
};
const duration = (time) => scaled(1000, ["ns", "µs", "ms", "s"])(time * 1e9);
const UNITS = {
  time: (share) => `${Math.round(share * 100)}%`,
  energy: (watts) => `${figure3(watts)} W`,
  memory: scaled(1024, ["B", "KiB", "MiB", "GiB", "TiB"]),
};
const seconds = (time) => `${Number(time.toFixed(9))} s`;
const rounded = (time, step) => seconds(Number(time.toFixed(Math.max(0, Math.min(9, -Math.floor(Math.log10(step)))))));
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

function addHeader(section, title) {
  const header = add(section, "header");
  add(header, "h2", {}, title);
  const when = add(header, "span");
  add(header, "span", { class: "note" }, "Drag to zoom. Double-click to see it all.");
  return [header, when];
}

function addKey(parent, hue, label) {
  const entry = add(parent, "span");
  add(entry, "span", { class: "key" }, "■ ").style.color = hue;
  add(entry, "span", { class: "note" }, `${label} `);
  return add(entry, "span", { class: "readout" });
}

// dygraphs writes its labels as markup. So it gets numbers alone, and the legends are ours.
Dygraph.PLUGINS = [Dygraph.Plugins.Axes, Dygraph.Plugins.Grid];

function plot(figure, height, rows, options, x = {}, y = {}) {
  const area = add(figure, "div", { class: "plot", role: "img" });
  area.style.height = `${height}px`;
  return new Dygraph(area, rows, {
    labels: rows[0].map((_, column) => String(column)),
    gridLineColor: colour("rule"),
    axisLineColor: colour("rule"),
    axisLabelFontSize: 11,
    xRangePad: 4,
    highlightCircleSize: 2,
    // A drag up or down would zoom the values, which no one means.
    zoomCallback() {
      if (this.isZoomed("y") && !y.valueRange) this.updateOptions({ valueRange: null });
    },
    axes: { x: { axisLabelFormatter: seconds, pixelsPerLabel: 90, drawGrid: false, ...x }, y: { axisLabelWidth: 62, ...y } },
    ...options,
  });
}

// Draws curves over time. `onPoint` gets the time under the pointer, and `point` shows the values at one.
function drawCurves(parent, chart, step, hues, height, options, onPoint) {
  const unit = UNITS[chart.kind];
  const figure = add(parent, "figure", { class: chart.kind });
  const header = add(figure, "header");
  if (chart.title) add(header, "b", {}, chart.title);
  const readouts = chart.curves.map((curve, n) => addKey(header, hues[n], curve.label));
  const rows = chart.times.flatMap((time, n) => {
    const row = [time, ...chart.curves.map((curve) => curve.values[n])];
    const gap = !(chart.times[n + 1] < time + 1.5 * step);
    return gap ? [row, [time + step, ...chart.curves.map(() => null)]] : [row];
  });
  const graph = plot(
    figure,
    height,
    rows,
    { colors: hues, stepPlot: true, fillGraph: true, includeZero: true, highlightCallback: (_, time) => onPoint(time), ...options },
    {},
    { axisLabelFormatter: unit, labelsKMG2: chart.kind === "memory", ...(chart.kind === "time" && { valueRange: [0, 1.05] }) },
  );
  function point(time) {
    const n = rows.findLastIndex((row) => row[0] <= time + step / 100);
    readouts.forEach((readout, column) => {
      const value = rows[n]?.[column + 1] ?? null;
      readout.textContent = value === null ? "-" : unit(value);
    });
    graph.setSelection(n < 0 ? false : n);
  }
  return { graph, point };
}

function showCharts(section, data) {
  const [header, when] = addHeader(section, data.title);
  const chooser = add(header, "select", { "aria-label": "GPU" });
  data.gpus.forEach((gpu) => add(chooser, "option", {}, gpu.name));
  chooser.hidden = data.gpus.length < 2;
  const parent = add(section, "div");
  add(section, "p", { class: "note" }, data.note);
  let [view, charts] = [data.span, []];

  // Where many buckets share a pixel, activity is their mean. Memory and power keep their peaks.
  const fitted = (kind) => ({
    dateWindow: view,
    rollPeriod: kind === "time" ? Math.ceil((view[1] - view[0]) / data.step / parent.clientWidth) : 1,
  });
  function zoomCallback(start, end) {
    view = this.isZoomed("x") ? [start, end] : data.span;
    for (const { graph, kind } of charts) graph.updateOptions({ ...fitted(kind), valueRange: null });
  }
  function onPoint(time) {
    when.textContent = rounded(time, data.step);
    for (const chart of charts) chart.point(time);
  }
  chooser.onchange = () => {
    for (const { graph } of charts) graph.destroy();
    parent.replaceChildren();
    charts = data.gpus[chooser.selectedIndex].charts.map((chart) => {
      const hues = [chart.kind, "quiet", "hue7"].map(colour);
      const faint = { fillGraph: false, strokeWidth: 0.6 };
      const options = { ...fitted(chart.kind), zoomCallback, series: { 2: faint, 3: faint } };
      return { kind: chart.kind, ...drawCurves(parent, chart, data.step, hues, 150, options, onPoint) };
    });
  };
  chooser.onchange();
}

function showSites(section, data) {
  const [, when] = addHeader(section, data.title);
  // dygraphs puts the first curve on top.
  const curves = data.curves.toReversed();
  const hues = curves.map((_, n) => colour(`hue${curves.length - 1 - n}`) || colour("quiet"));
  function underlayCallback(canvas, area, graph) {
    canvas.fillStyle = colour("alarm");
    canvas.fillRect(graph.toDomXCoord(data.at) - 0.5, area.y, 1, area.h);
  }
  const options = { stackedGraph: true, stackedGraphNaNFill: "none", fillAlpha: 0.75, strokeWidth: 0, underlayCallback };
  const chart = drawCurves(section, { kind: "memory", times: data.times, curves }, data.step, hues, 280, options, onPoint);
  add(section, "p", { class: "note" }, data.note);
  function onPoint(time) {
    when.textContent = rounded(time, data.step);
    chart.point(time);
  }
  onPoint(data.at);
}

function showStep(section, data) {
  const ROW = 22;
  addHeader(section, data.title);
  const figure = add(section, "figure", { class: "lanes" });
  const header = add(figure, "header");
  for (const [hue, label] of data.keys) addKey(header, colour(hue), label);
  const labels = add(figure, "div", { class: "labels note" });
  for (const lane of data.lanes) add(labels, "div", { title: lane.label }, lane.label);

  function underlayCallback(canvas, area, graph) {
    const hues = data.keys.map(([hue]) => colour(hue));
    const [host, text, quiet] = ["rule", "text", "quiet"].map(colour);
    canvas.font = "11px system-ui, sans-serif";
    data.lanes.forEach((lane, row) => {
      const y = area.y + row * ROW;
      for (const [start, length, name, hue] of lane.events) {
        const left = Math.max(area.x, graph.toDomXCoord(start));
        const width = Math.min(area.x + area.w, graph.toDomXCoord(start + length)) - left;
        if (width < 0) continue;
        canvas.fillStyle = hues[hue] ?? (width > 3 ? host : quiet);
        canvas.fillRect(left, y + 1, width > 3 ? width - 1 : Math.max(width, 0.3), ROW - 3);
        if (width < 30) continue;
        canvas.fillStyle = hue < 0 ? text : "#fff";
        canvas.fillText(data.names[name].slice(0, (width - 8) / 6.5), left + 3, y + 14, width - 6);
      }
    });
  }
  const rows = data.span.map((time) => [time, null]);
  const x = { axisLabelFormatter: (time) => `${Number((time * 1000).toFixed(6))} ms` };
  const y = { axisLabelWidth: labels.clientWidth, axisLabelFormatter: () => "", drawGrid: false, valueRange: [0, 1] };
  const graph = plot(figure, data.lanes.length * ROW + 20, rows, { underlayCallback }, x, y);
  const about = add(section, "p", { class: "about" }, "Point at an event to see its name and length.");
  add(section, "p", { class: "note" }, data.note);
  figure.lastChild.onpointermove = figure.lastChild.onclick = (event) => {
    const [left, top] = graph.eventToDomCoords(event);
    const [from, to] = [left - 1, left + 1].map((at) => graph.toDataXCoord(at));
    const near = data.lanes[Math.floor(top / ROW)]?.events.filter(([start, length]) => start <= to && start + length >= from);
    if (!near?.length || left < graph.getArea().x) return;
    const [, length, name] = near.reduce((a, b) => (b[1] > a[1] ? b : a));
    about.textContent = `${duration(length)}  ${data.names[name]}`;
  };
}

document.querySelectorAll("table").forEach(addSortAndFilter);
const data = JSON.parse(document.getElementById("data").textContent);
for (const [id, show] of Object.entries({ step: showStep, charts: showCharts, sites: showSites })) {
  if (data[id]) show(document.getElementById(id), data[id]);
}
