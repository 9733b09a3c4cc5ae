// Numbers as text, and text as elements. Names and reasons come from other people's machines, so they reach the page
// only as text nodes.
"use strict";

const NONE = "–";

const byId = (id) => document.getElementById(id);

function element(tag, content, className = "") {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...[content].flat());
  return made;
}

// Only the children that have changed, so that selected text stays selected.
function fill(parent, children) {
  const old = [...parent.children];
  children.forEach((child, index) => {
    if (!old[index]) parent.append(child);
    else if (!child.isEqualNode(old[index])) old[index].replaceWith(child);
  });
  for (const surplus of old.slice(children.length)) surplus.remove();
}

const orNone = (format) => (value) => (value === null || value === undefined ? NONE : format(value));
const count = orNone((value) => Math.round(value).toLocaleString("en"));
const rate = orNone((value) => (value < 100 ? String(Number(value.toPrecision(3))) : count(value)));
const loss = orNone((value) => (value && Math.abs(value) < 1e-3 ? value.toExponential(2) : value.toFixed(4)));
const figure = orNone((value) => String(Number(value.toPrecision(5))));
const tickLabel = (value) => (value && (Math.abs(value) >= 1e6 || Math.abs(value) < 1e-4) ? Number(value.toPrecision(4)).toExponential() : figure(value));
const percent = orNone((share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`));
const size = orNone((value) => {
  const power = Math.min(4, Math.max(0, Math.floor(Math.log10(value) / 3)));
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
});
const duration = orNone((seconds) => {
  if (seconds < 1) return `${Number((1000 * seconds).toPrecision(2))} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 120 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
});
const moment = (milliseconds) =>
  new Date(milliseconds).toLocaleString("en", { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const capitalized = (text) => text[0].toUpperCase() + text.slice(1);
