// Everything but the charts, and the requests for data.
"use strict";

const POLL_MS = 1000;
const STALE_MS = 5000; // without an answer
const STUCK_MS = 30000; // with answers, but the coordinator's clock in them standing still
const GIVE_UP_MS = 15000; // on one request
const RECENT_S = 600; // how long a lost worker has a notice
const OVER = ["finished", "stopped", "failed"];
const ENDING = { finished: "finishing", stopped: "stopping" };
const PAGE = Math.random().toString(36).slice(2);

let run = null; // the last answer
let answeredAt = Date.now();
let advancedAt = Date.now();
let request = null;

const isKilled = (status) => status.state === "failed" && status.failure === null;
const isHere = (worker) => worker.state !== "dead";
const command = (text) => element("code", text);
const notice = (kind, ...content) => element("li", content, kind);

// Since when the figures may be out of date, or null. Those of a run that is over stay true.
function staleSince() {
  if (run?.is_final) return null;
  if (Date.now() - answeredAt > STALE_MS) return answeredAt;
  return run?.status.seconds && Date.now() - advancedAt > STUCK_MS ? advancedAt : null;
}

function stateWord() {
  const { status } = run;
  if (isKilled(status)) return "killed";
  if (status.failure) return "failed";
  return OVER.includes(status.state) && !run.is_final ? ENDING[status.state] : status.state;
}

function endNotices() {
  const { status, commands, models } = run;
  const resume = commands.resume ? ["The run can resume with: ", command(commands.resume)] : ["The run can resume: start it again. "];
  const setbacks = status.warnings.map((text) => notice("warn", `${capitalized(text)}.`));
  if (isKilled(status)) return [notice("bad", "The coordinator was killed, or its machine went down. ", ...resume), ...setbacks];
  if (status.failure) return [notice("bad", element("p", `The run failed: ${status.failure}`), "Fix the cause first. ", ...resume), ...setbacks, ...departureNotices()];
  if (!run.is_final) return [notice("plain", "Saving the model and validating it.")];
  const places = [
    ...(models.final ? ["The model is in ", command(models.final)] : []),
    ...(models.best ? ["The weights that validated best are in ", command(models.best)] : []),
  ];
  if (status.state === "finished") return [notice("good", `Finished after ${duration(status.seconds)}. ${run.early_end ?? ""} `, ...places)];
  const wereKept = run.charts.events.findLast((event) => event.kind === "stop")?.text && status.workers.some((worker) => worker.departure === "away");
  const kept = wereKept ? "Workers that were kept will find a restart. " : "";
  return [notice("plain", `Stopped at step ${count(status.step)}. ${kept}`, ...resume, ...places)];
}

function liveNotices() {
  const { status, commands } = run;
  const found = status.warnings.map((text) => notice("warn", text));
  if (status.state === "waiting") {
    const ways = ["To add one on the coordinator's machine: ", command(commands.join), "To invite somebody: ", command(commands.invite)];
    found.unshift(notice("warn", element("p", `Waiting for ${status.waiting_for ?? "workers"}.`), ...ways));
  } else if (status.state === "paused") {
    found.unshift(notice("plain", "Paused. Workers stay connected until ", element("kbd", "swarm resume"), "."));
  } else if (status.waiting_for) {
    found.unshift(notice(status.waiting_for.includes("overdue") ? "warn" : "plain", `Waiting for ${status.waiting_for}`));
  }
  return [...found, ...departureNotices()];
}

function departureNotices() {
  const gone = new Set(run.status.workers.filter((worker) => ["lost", "failed"].includes(worker.departure)).map((worker) => worker.name));
  const recent = run.charts.events.filter((event) => event.kind === "leave" && gone.has(event.name) && run.time - event.time < RECENT_S);
  const lastOfEach = [...new Map(recent.map((event) => [event.name, event])).values()];
  return lastOfEach.slice(-3).map((event) => notice("warn", EVENTS.leave(event)));
}

function showState() {
  const since = staleSince();
  const state = since === null ? run && stateWord() : "no contact";
  Object.assign(byId("state"), { textContent: state ?? "", className: `badge ${since === null ? state : "stale"}` });
  document.body.classList.toggle("is-stale", since !== null);
  if (run) document.title = `${run.name}: ${state}, step ${run.status.step}`;
  if (since !== null) {
    const ago = `${moment(since)}, ${duration(Math.round((Date.now() - since) / 1000)).replace(".0", "")} ago`;
    const cause = "The coordinator may be frozen, killed or out of reach. ";
    const contact = element("p", run ? `Last contact: ${ago}. The figures below are from then.` : "No answer from the coordinator.");
    const afterwards = run ? ["If it is gone, this shows how the run ended: ", command(run.commands.dashboard)] : [];
    fill(byId("notices"), [notice("bad", contact, cause, ...afterwards)]);
  } else if (run) {
    fill(byId("notices"), OVER.includes(run.status.state) ? endNotices() : liveNotices());
  }
}

function trendText(trend) {
  if (!trend) return "";
  if (!trend.is_clear) return `no clear change in the last ${plural(2 * trend.steps, "step")}`;
  return `${trend.change < 0 ? "↓ falling" : "↑ rising"} by ${Number(Math.abs(trend.change).toPrecision(2))} in ${plural(trend.steps, "step")}`;
}

function showFigures() {
  const { status } = run;
  const { trend, last_validations: validations } = run.charts;
  const [[step, validation] = [], earlier] = validations.toReversed();
  const here = status.workers.filter(isHere).length;
  const [, saved, than] = /^(\S+) (.*)/.exec(run.saving ?? "") ?? [];
  const isUntimed = status.state === "running" && !status.samples_per_s && !status.waiting_for;
  const speed = isUntimed ? "known after the first round" : `${rate(status.samples_per_s)} samples a second`;
  const pace = OVER.includes(status.state)
    ? [["Time taken", duration(status.seconds), plural(status.samples, "sample")], status.workers.length && ["Workers", count(status.workers.length), "took part"]]
    : [["Time left", duration(status.remaining_s), speed], ["Workers", count(here), "connected"]];
  const cards = [
    status.loss !== null && ["Training loss", loss(status.loss), trendText(trend)],
    validation !== undefined && ["Validation loss", loss(validation), `at step ${count(step)}${earlier ? `; was ${loss(earlier[1])}` : ""}`],
    ...pace,
    saved && ["Traffic", saved, `${than} at every step`],
    ...Object.entries(status.metrics).map(([name, value]) => [name, figure(value), "newest value"]),
  ];
  const card = ([label, value, remark]) => element("div", [element("dt", label), element("dd", value), element("dd", remark, "hint")]);
  fill(byId("metrics"), cards.filter(Boolean).map(card));
  byId("name").textContent = run.name;
  byId("step").textContent = `step ${count(status.step)} of ${count(status.steps)}`;
  Object.assign(byId("progress"), { max: status.steps, value: status.step, className: status.state });
  fill(byId("headline"), [element("span", `Model: ${run.about.Model}.`), element("span", ` Data: ${run.about.Data}.`)]);
  fill(byId("about"), Object.entries(run.about).flatMap(([label, text]) => [element("dt", label), element("dd", text)]));
}

function showTable(id, columns, rows) {
  const cell = (row, [label, text]) => {
    const made = element("td", text(row), label === "State" ? text(row).split(" ").at(-1) : "");
    made.dataset.label = label;
    return made;
  };
  fill(byId(id).tHead, [element("tr", Object.keys(columns).map((label) => element("th", label)))]);
  fill(byId(id).tBodies[0], rows.map((row) => element("tr", Object.entries(columns).map((column) => cell(row, column)))));
}

function showHelpers() {
  const { status } = run;
  const isOver = OVER.includes(status.state);
  const share = (each) => percent(each.samples / (status.samples || 1));
  const workersOf = (invitation) => status.workers.filter((worker) => worker.invitation === invitation.name);
  const hasRecent = status.workers.some((worker) => worker.recent_share !== null);
  const recent = (workers) => percent(hasRecent ? workers.reduce((sum, worker) => sum + worker.recent_share, 0) : null);
  const hasInvited = status.invitations.some((each) => !["join.txt", "owner"].includes(each.name));
  const standing = (invitation) => {
    const here = workersOf(invitation).filter(isHere).length;
    if (invitation.revoked) return "revoked";
    if (here) return `${count(here)} here`;
    const departures = workersOf(invitation).map((worker) => worker.departure).filter((each) => each !== "removed");
    return departures.includes("done") ? "done" : (departures.at(-1) ?? (workersOf(invitation).length || invitation.samples ? "absent" : "unused"));
  };
  const bySamples = (a, b) => b.samples - a.samples;
  const invitationColumns = {
    Invitation: (each) => each.name,
    State: standing,
    Samples: (each) => count(each.samples),
    Share: share,
    "Recent share": (each) => recent(workersOf(each)),
  };
  const workerColumns = {
    Worker: (worker) => worker.name,
    State: (worker) => worker.departure ?? (worker.state === "dead" ? "gone" : worker.state),
    ...(hasInvited && { Invitation: (worker) => worker.invitation }),
    Samples: (worker) => count(worker.samples),
    Share: share,
    "Recent share": (worker) => recent([worker]),
    Loss: (worker) => loss(worker.loss),
    Agreement: (worker) => worker.agreement?.toFixed(2).replace("-0.00", "0.00") ?? NONE,
    ...(!isOver && {
      "Samples/s": (worker) => rate(worker.state === "active" && status.state === "running" ? worker.samples_per_s : null),
      "Round trip": (worker) => duration(isHere(worker) ? worker.round_trip_s : null),
      Exchange: (worker) => duration(isHere(worker) ? worker.exchange_s : null),
    }),
    "Up, down": (worker) => [worker.bytes_up, worker.bytes_down].map((each) => size(each).replace(" ", "\u00a0")).join(", "),
    Device: (worker) => worker.hardware.description,
  };
  byId("people").hidden = !hasInvited;
  byId("helpers").hidden = !status.workers.length;
  showTable("invitations", invitationColumns, status.invitations);
  showTable("workers", workerColumns, status.workers.toSorted((a, b) => isHere(b) - isHere(a) || (isHere(a) ? 0 : bySamples(a, b))));
}

const DEPARTURES = { lost: "was lost", failed: "failed", removed: "was removed" };
const EVENTS = {
  start: (event) => (event.version ? `The run resumed${event.text && `, with ${event.text}`}` : "The run started"),
  stop: (event) => `The run was stopped${event.text && `, with ${event.text}`}`,
  finish: () => "The run finished",
  fail: (event) => `The run failed: ${event.text}`,
  crash: () => "The coordinator was killed, or its machine went down, at this time or later",
  pause: () => "Paused",
  resume: () => "Resumed after the pause",
  join: (event) => `${event.name} joined: ${event.text}`,
  leave: (event) => `${event.name} ${DEPARTURES[event.departure] ?? "left"}: ${event.text.replace(/^it failed: /, "")}`,
  invite: (event) => `${event.name} was invited`,
  revoke: (event) => `The key of ${event.name} was revoked`,
  checkpoint: () => "Latest checkpoint",
};

function showEvents() {
  const item = (event) => [
    element("time", moment(1000 * event.time)),
    element("span", `step ${count(event.step)}`, "at"),
    element("span", EVENTS[event.kind](event), event.departure ?? event.kind),
  ];
  fill(byId("events"), run.charts.events.map((event) => element("li", item(event))).reverse());
}

function show() {
  showState();
  showFigures();
  showCharts(run.charts, run.status.step);
  showHelpers();
  showEvents();
}

// The server holds a request for about a second, so no timer is needed between two, unless it fails or is too busy.
async function poll(isHeld) {
  const own = (request = new AbortController());
  const [askedAt, giveUp] = [Date.now(), setTimeout(() => own.abort(), GIVE_UP_MS)];
  const query = new URLSearchParams({ page: PAGE, ...zoom.window, ...(isHeld && { hold: 1 }) });
  const answer = await fetch(`_run.json?${query}`, { signal: own.signal }).then((each) => each.json()).catch(() => null);
  clearTimeout(giveUp);
  if (request !== own) return;
  const isEnding = answer?.is_final && !run?.is_final; // the server waits for one more request, as a receipt
  const pause = answer && (isEnding || !isHeld) ? 0 : POLL_MS / 2 - (Date.now() - askedAt);
  if (pause > 0) setTimeout(() => request === own && poll(answer !== null), 2 * pause);
  else poll(true);
  if (answer === null) return;
  answeredAt = Date.now();
  if (answer.status.seconds !== run?.status.seconds) advancedAt = answeredAt;
  run = answer;
  show();
}

// A finished run's server may be gone, so the points at hand are shown first.
zoom.onChange = () => {
  request.abort();
  poll(false);
  if (run) showCharts(run.charts, run.status.step);
};
setInterval(showState, POLL_MS);
poll(false);
