// The charts. All show the same window of steps, for which the server sends finer points.
"use strict";

const CHART_HEIGHT = 200;
const CHARTS_ON_TOP = 3; // the loss and the first metrics; more would push the workers out of sight
const MIN_WINDOW = 4; // steps
const MIN_DRAG = 8; // pixels

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const charts = new Map();
const zoom = { window: null, lastStep: 0, onChange: () => {} };

// A window that reaches the newest step goes on following it, so its `last` is left out.
function setWindow(first, last) {
  const middle = (first + last) / 2;
  const half = Math.max(MIN_WINDOW, last - first) / 2;
  const wanted = { first: Math.max(0, Math.floor(middle - half)), last: Math.ceil(middle + half) };
  if (wanted.last >= zoom.lastStep) delete wanted.last;
  zoom.window = wanted.first === 0 && wanted.last === undefined ? null : wanted;
  zoom.onChange();
}

const shownSteps = () => [zoom.window?.first ?? 0, zoom.window?.last ?? Math.max(zoom.lastStep, (zoom.window?.first ?? 0) + 1)];

function zoomBy(factor) {
  const [first, last] = shownSteps();
  const width = (last - first) * factor;
  const centre = zoom.window?.last === undefined ? last - width / 2 : (first + last) / 2;
  setWindow(centre - width / 2, centre + width / 2);
}

// The point that covers `step`, or else the nearest. Without a step, the last one in view.
function pointAt(points, step) {
  if (step === null) return points.steps.findLastIndex((each) => each <= shownSteps()[1]);
  const distance = (index) => Math.max(0, points.first_steps[index] - step, step - points.steps[index]);
  return points.steps.reduce((best, _, index) => (best < 0 || distance(index) < distance(best) ? index : best), -1);
}

function origin(points, index, noun) {
  const [first, last, merged] = [points.first_steps[index], points.steps[index], points.counts[index]];
  const steps = first === last ? `at step ${count(last)}` : `in steps ${count(first)}–${count(last)}`;
  return merged > 1 ? `mean of ${plural(merged, noun)} ${steps}` : steps;
}

class Chart {
  // Each line has a label, a colour, and a noun for what its values come from.
  constructor(parent, id, title, format, lines, { scale = {}, tick = format } = {}) {
    Object.assign(this, { format, lines, curves: [], hovered: null, legend: element("ul", [], "legend") });
    const area = element("div", [], "chart");
    this.section = element("section", [element("h2", title), area, this.legend], id ? "" : "metric");
    if (id) this.section.id = id;
    byId(parent).append(this.section);
    const axis = { stroke: () => colour("faint"), grid: { stroke: () => colour("line"), width: 1 }, ticks: { show: false } };
    const decades = (plot, ticks) => ticks.map((at) => (Number.isInteger(Math.log10(at)) ? at : null));
    const grid = scale.distr ? { ...axis.grid, filter: decades } : axis.grid;
    const wholeSteps = Array.from({ length: 12 }, (_, power) => [1, 2, 5].map((each) => each * 10 ** power)).flat();
    const series = lines.map((line) => ({
      stroke: () => colour(line.colour),
      width: 2,
      spanGaps: true,
      points: line.noun === "validation" ? { show: true, size: 6 } : {},
    }));
    const options = {
      width: area.clientWidth,
      height: CHART_HEIGHT,
      legend: { show: false },
      cursor: { y: false, points: { show: false }, bind: { mousedown: () => null, dblclick: () => null } },
      scales: { x: { time: false, range: shownSteps }, y: scale },
      axes: [
        { ...axis, size: 30, incrs: wholeSteps, space: 60 },
        { ...axis, grid, size: 62, values: (plot, ticks) => ticks.map((at) => (at === null ? "" : tick(at))) },
      ],
      series: [{}, ...series],
    };
    this.plot = new uPlot(options, [[], ...lines.map(() => [])], area);
    new ResizeObserver(() => area.clientWidth && this.plot.setSize({ width: area.clientWidth, height: CHART_HEIGHT })).observe(area);
    this.followPointer();
  }

  show(...curves) {
    this.curves = curves;
    this.section.hidden = curves.every((points) => !points.steps.length);
    this.plot.setData(uPlot.join(curves.map((points) => [points.steps, points.values])));
    this.showLegend();
  }

  // Each line names the steps of its own point, since a validation may be far from the pointer.
  showLegend() {
    const entries = this.curves.flatMap((points, number) => {
      const [line, index] = [this.lines[number], pointAt(points, this.hovered)];
      if (index < 0) return [];
      const value = element("strong", this.format(points.values[index]));
      return [element("li", [`${line.label} `, value, " ", element("span", origin(points, index, line.noun))], line.colour)];
    });
    fill(this.legend, entries);
  }

  // Pointer events, which uPlot does not use, serve a mouse and a finger alike.
  followPointer() {
    const { plot } = this;
    const place = (event) => Math.min(plot.over.clientWidth, Math.max(0, event.clientX - plot.over.getBoundingClientRect().left));
    let start = null;
    const select = (left, width) => plot.setSelect({ left, width, top: 0, height: plot.over.clientHeight }, false);
    const hover = (left) => {
      this.hovered = left === null ? null : Math.round(plot.posToVal(left, "x"));
      this.showLegend();
    };
    const endDrag = () => {
      start = null;
      select(0, 0);
    };
    const handlers = {
      pointerdown: (event) => {
        plot.over.setPointerCapture(event.pointerId);
        hover((start = place(event)));
      },
      pointermove: (event) => {
        hover(place(event));
        if (start !== null) select(Math.min(start, place(event)), Math.abs(place(event) - start));
      },
      pointerup: (event) => {
        const ends = [start ?? place(event), place(event)].sort((a, b) => a - b);
        endDrag();
        if (ends[1] - ends[0] < MIN_DRAG) return;
        hover(null);
        setWindow(...ends.map((left) => plot.posToVal(left, "x")));
      },
      pointercancel: () => {
        endDrag();
        hover(null);
      },
      pointerleave: (event) => event.pointerType === "mouse" && hover(null),
      dblclick: () => setWindow(0, zoom.lastStep),
    };
    for (const [name, handler] of Object.entries(handlers)) plot.over.addEventListener(name, handler);
  }
}

const TRAINING = { label: "training", colour: "main", noun: "round" };
const VALIDATION = { label: "validation", colour: "second", noun: "validation" };
const fromZero = { range: (plot, least, most) => [0, 1.1 * most || 1] };
const trafficLines = [{ label: "swarm", colour: "main" }, { label: "dense fp32", colour: "second" }];
charts.set("loss", new Chart("charts", "loss", "Loss", loss, [TRAINING, VALIDATION], { tick: tickLabel }));
charts.set("speed", new Chart("more-charts", "speed", "Samples a second", rate, [{ ...TRAINING, label: "all workers" }], { scale: fromZero }));
charts.set("traffic", new Chart("more-charts", "traffic", "Bytes exchanged so far", size, trafficLines, { scale: { distr: 3 } }));
for (const chart of charts.values()) chart.section.hidden = true;

function showCharts(data, lastStep) {
  zoom.lastStep = lastStep;
  if (zoom.window && zoom.window.first >= lastStep) setWindow(0, lastStep); // a restart has gone back
  const aboveZero = (points) => ({ ...points, values: points.values.map((value) => (value > 0 ? value : null)) });
  charts.get("loss").show(data.loss, data.validation);
  charts.get("speed").show(data.samples_per_s);
  charts.get("traffic").show(aboveZero(data.bytes), aboveZero(data.dense_bytes));
  const unused = new Set([...charts.keys()].filter((key) => key.includes("/")));
  for (const [name, source, points] of data.metrics) {
    const key = `${source}/${name}`;
    const place = byId("charts").children.length < CHARTS_ON_TOP ? "charts" : "more-charts";
    if (!charts.has(key)) charts.set(key, new Chart(place, null, name, figure, [source === "training" ? TRAINING : VALIDATION], { tick: tickLabel }));
    charts.get(key).show(points);
    unused.delete(key);
  }
  for (const key of unused) charts.get(key).section.hidden = true;
  byId("zoom").hidden = !data.bytes.steps.length;
  byId("window").textContent = zoom.window ? `Steps ${shownSteps().map(count).join("–")}` : "Drag across a chart to zoom";
  byId("zoom-out").disabled = byId("zoom-all").disabled = !zoom.window;
}

byId("zoom-in").onclick = () => zoomBy(0.5);
byId("zoom-out").onclick = () => zoomBy(2);
byId("zoom-all").onclick = () => setWindow(0, zoom.lastStep);
