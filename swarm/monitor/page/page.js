// Names and reasons come from other people's machines, so they reach the page only as text nodes.
"use strict";

const POLL_MS = 1000;
const CHART_HEIGHT = 220;
const NONE = "–";

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

function element(tag, content, className = "") {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...[content].flat());
  return made;
}

// Only when something changed, so that selected text stays selected.
function fill(parent, children) {
  const key = children.map((child) => child.textContent).join("\n");
  if (parent.shown !== key) parent.replaceChildren(...children);
  parent.shown = key;
}

const orNone = (format) => (value) => (value === null || value === undefined ? NONE : format(value));
const count = orNone((value) => value.toLocaleString("en", { maximumSignificantDigits: value < 100 ? 3 : 21, maximumFractionDigits: 0 }));
const rate = orNone((value) => count(value < 100 ? value : Math.round(value)));
const loss = orNone((value) => value.toFixed(4));
const figure = orNone((value) => String(Number(value.toPrecision(5))));
const size = orNone((value) => {
  const power = Math.min(4, Math.max(0, Math.floor(Math.log10(value) / 3)));
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
});
const duration = orNone((seconds) => {
  if (seconds < 1) return `${rate(Number((1000 * seconds).toPrecision(2)))} ms`;
  if (seconds < 120) return `${Number(seconds.toPrecision(seconds < 10 ? 2 : 3)).toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 120 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
});
const saving = orNone((times) => (times >= 2 ? `${rate(Math.round(times))}× fewer` : `${(1 / times).toFixed(2)} of dense`));

function chart(parent, format, lines, scale = {}, tick = format) {
  const axis = { stroke: () => colour("faint"), grid: { stroke: () => colour("line"), width: 1 }, ticks: { show: false } };
  const series = lines.map(([label, name, more]) => ({
    label,
    stroke: () => colour(name),
    width: 2,
    spanGaps: true,
    value: (plot, value, line, hovered) => format(hovered === null ? plot.data[line].findLast((each) => each != null) : value),
    ...more,
  }));
  const decades = (plot, ticks) => ticks.map((at) => (Number.isInteger(Math.log10(at)) ? at : null));
  const grid = scale.distr ? { ...axis.grid, filter: decades } : axis.grid;
  const options = {
    width: parent.clientWidth,
    height: CHART_HEIGHT,
    cursor: { drag: { x: false } },
    scales: { x: { time: false }, y: scale },
    axes: [{ ...axis, size: 30 }, { ...axis, grid, size: 62, values: (plot, ticks) => ticks.map((at) => (at === null ? "" : tick(at))) }],
    series: [{ label: "step", value: (plot, value) => count(value ?? plot.data[0].at(-1)) }, ...series],
  };
  const plot = new uPlot(options, [[], ...lines.map(() => [])], parent);
  new ResizeObserver(() => plot.setSize({ width: parent.clientWidth, height: CHART_HEIGHT })).observe(parent);
  return plot;
}

const charts = {
  loss: chart(byId("loss"), loss, [["training", "main"], ["validation", "second", { points: { show: true, size: 6 } }]], {}, String),
  speed: chart(byId("speed"), rate, [["samples/s", "main"]], { range: (plot, least, most) => [0, 1.1 * most || 1] }),
  traffic: chart(byId("traffic"), size, [["swarm", "main"], ["dense", "second"]], { distr: 3 }),
};

// Small rounds can end within one step, and a chart takes each step once.
function columns(steps, ...series) {
  const kept = steps.flatMap((step, index) => (step < (steps[index + 1] ?? Infinity) ? [index] : []));
  return [steps, ...series].map((column) => kept.map((index) => column[index]));
}

const curve = (points) => columns(points.map(([step]) => step), points.map(([, value]) => value));
const metricCharts = new Map();

function showMetricCharts(metrics) {
  const curves = new Map(metrics);
  for (const name of curves.keys()) {
    if (metricCharts.has(name)) continue;
    const parent = element("div", [], "chart");
    byId("charts").append(element("section", [element("h2", name), parent], "metric"));
    metricCharts.set(name, chart(parent, figure, [["value", "second"]]));
  }
  for (const [name, plot] of metricCharts) plot.setData(curve(curves.get(name) ?? []));
}

function showCharts(run) {
  const validation = curve(run.validation);
  const hasLoss = [...run.loss, ...validation[1]].some((value) => value !== null);
  byId("loss").parentElement.hidden = run.steps.length > 0 && !hasLoss;
  showMetricCharts(run.metrics);
  const positive = (values) => values.map((value) => value || null);
  charts.loss.setData(uPlot.join([columns(run.steps, run.loss), validation]));
  charts.speed.setData(columns(run.steps, run.samples_per_s));
  charts.traffic.setData(columns(run.steps, positive(run.bytes), positive(run.dense_bytes)));
}

function showMetrics(run) {
  const { status } = run;
  const isOver = ["finished", "stopped", "failed"].includes(status.state);
  const figures = {
    [`Step, of ${count(status.steps)}`]: count(status.step),
    "Training loss": loss(status.loss),
    "Validation loss": loss(status.validation_loss ?? run.validation.at(-1)?.[1]),
    ...(isOver
      ? { Samples: count(status.samples), "Time taken": duration(status.seconds) }
      : { "Samples a second": rate(status.samples_per_s), "Time left": duration(status.remaining_s) }),
    Bytes: saving(status.bytes_saved_ratio),
  };
  const known = Object.entries(figures).filter(([label, value]) => value !== NONE || !label.endsWith("loss"));
  const metrics = Object.entries(status.metrics).map(([name, value]) => [name, figure(value)]);
  fill(byId("metrics"), [...known, ...metrics].map(([label, value]) => element("div", [element("dt", label), element("dd", value)])));
  document.title = `${run.name}: step ${status.step}`;
  byId("name").textContent = run.name;
  Object.assign(byId("progress"), { max: status.steps, value: status.step });
  byId("waiting").textContent = status.waiting_for ? `Waiting for ${status.waiting_for}` : "";
}

const COLUMNS = {
  Worker: (worker) => worker.name,
  State: (worker) => worker.state,
  Device: (worker) => worker.hardware.description,
  Share: (worker, total) => `${Math.round((100 * worker.samples) / (total || 1))}%`,
  "Samples/s": (worker) => rate(worker.samples_per_s),
  Loss: (worker) => worker.loss?.toFixed(4) ?? NONE,
  Agreement: (worker) => worker.agreement?.toFixed(2) ?? NONE,
  "Round trip": (worker) => duration(worker.round_trip_s),
  Exchange: (worker) => duration(worker.exchange_s),
  Up: (worker) => size(worker.bytes_up),
  Down: (worker) => size(worker.bytes_down),
};

function showWorkers(workers) {
  const total = workers.reduce((sum, worker) => sum + worker.samples, 0);
  const row = (worker) =>
    Object.entries(COLUMNS).map(([label, text]) => {
      const cell = element("td", text(worker, total), label === "State" ? worker.state : "");
      cell.dataset.label = label;
      return cell;
    });
  const livingFirst = [...workers].sort((a, b) => (a.state === "dead") - (b.state === "dead"));
  fill(byId("workers").tHead, [element("tr", Object.keys(COLUMNS).map((label) => element("th", label)))]);
  fill(byId("workers").tBodies[0], livingFirst.map((worker) => element("tr", row(worker))));
}

const EVENTS = {
  start: (event) => (event.version ? "The run resumed" : "The run started"),
  join: (event) => `${event.name} joined: ${event.text}`,
  leave: (event) => `${event.name} left: ${event.text}`,
  checkpoint: () => "Checkpoint saved",
};

function showEvents(events) {
  const style = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
  const item = (event) => [
    element("time", new Date(1000 * event.time).toLocaleString("en", style)),
    element("span", `step ${count(event.step)}`, "at"),
    element("span", EVENTS[event.kind](event), event.kind),
  ];
  fill(byId("events"), events.map((event) => element("li", item(event))).reverse());
}

function showState(state, warnings) {
  Object.assign(byId("state"), { textContent: state, className: `badge ${state}` });
  fill(byId("warnings"), warnings.map((text) => element("li", text)));
}

async function poll() {
  const run = await fetch("_run.json").then((answer) => answer.json()).catch(() => null);
  setTimeout(poll, POLL_MS);
  if (run === null) {
    showState("unreachable", ["The coordinator does not answer. If the run is over, “swarm dashboard RUN” shows it."]);
    return;
  }
  showState(run.status.state, run.status.warnings);
  showMetrics(run);
  showCharts(run);
  showWorkers(run.status.workers);
  showEvents(run.events);
}

poll();
