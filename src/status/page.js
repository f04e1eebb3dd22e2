"use strict";
// Text from tasks only ever goes into text nodes and attributes.

/** The most alarming first. */
const CONDITIONS = ["failed", "silent", "absent", "running", "waiting", "gone"];
/** Each state of a host with its colour, the most alarming first. */
const HOST_TONES = {
  lost: "failed", unfit: "failed", set_aside: "silent", draining: "silent",
  waiting: "absent", spare: "waiting", active: "running", left: "gone",
};
/** The same as the text status's. */
const BRIEF_WAIT_SECONDS = 2;
const STALE_SECONDS = 4;
const SHOWN = { groups: 12, waits: 8, errors: 10, tasks: 40, stragglers: 6, bars: 30, events: 50, reasons: 3, hosts: 4, found: 20 };
/** Beyond this many tasks, a square stands for several. */
const SQUARES = matchMedia("(min-width: 60rem)").matches ? 1024 : 256;

/** The latest update, `{status, end}`, and when it came. */
let latest = null;
let heardAt = Date.now();
/** Why the latest request failed: null, "refused" or "silent". */
let trouble = null;
/** The tasks of each square, and the index of the square whose tasks are listed. */
let squares = [];
let chosen = null;
/** A task of that square. The choice follows it when the job changes its size. */
let chosenTask = null;

// Building and updating elements

const byId = id => document.getElementById(id);

function make(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter(child => child !== null));
  return element;
}

const heading = text => make("h2", {}, text);
const line = (...parts) => make("p", {}, ...parts);
const note = text => make("p", { class: "quiet" }, text);
const swatch = tone => make("i", { class: tone });
const row = (label, ...lines) => make("li", {}, make("div", {}, label), make("div", {}, ...lines));

/** A list of the first `limit` items, which counts the rest. */
function list(items, limit, toRow) {
  const rest = items.length - limit;
  return [make("ul", {}, items.slice(0, limit).map(toRow)), rest > 0 ? note(`and ${number(rest)} more`) : null];
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

/** Makes a node's children like another's, and touches only what differs, which keeps the focus. */
function patch(node, model) {
  const wanted = [...model.childNodes];
  while (node.childNodes.length > wanted.length) node.lastChild.remove();
  wanted.forEach((fresh, index) => {
    const old = node.childNodes[index];
    if (!old) {
      node.append(fresh);
    } else if (old.nodeName !== fresh.nodeName) {
      old.replaceWith(fresh);
    } else if (old.nodeType === Node.TEXT_NODE) {
      if (old.data !== fresh.data) old.data = fresh.data;
    } else if (!old.isEqualNode(fresh)) {
      for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of fresh.attributes) old.setAttribute(name, value);
      patch(old, fresh);
    }
  });
}

/** Updates a part of the page, unless someone is copying from it. */
function fill(id, ...children) {
  const part = byId(id);
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && part.hasChildNodes() && selection.containsNode(part, true);
  part.classList.toggle("paused", isSelected);
  if (!isSelected) patch(part, make("div", {}, ...children));
}

function say(id, text) {
  fill(id, text);
  byId(id).hidden = byId(id).textContent === "";
}

// Words

const number = count => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = share => `${Math.round(100 * share)}%`;
const printable = text =>
  text.replaceAll("\t", " ").replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, c => `\\u{${c.codePointAt(0).toString(16)}}`);
const errorText = error => printable(`${error.code}: ${error.message}`);

function duration(seconds) {
  const whole = Math.floor(seconds);
  if (seconds < 1) return `${Math.round(1000 * seconds)}ms`;
  if (seconds < 100) return `${Number(seconds.toFixed(1))}s`;
  if (seconds < 3600) return `${Math.floor(whole / 60)}m${whole % 60}s`;
  return `${Math.floor(whole / 3600)}h${Math.floor(whole / 60) % 60}m`;
}

/** With the day and the viewer's time zone, since the history's own times are UTC. */
function clock(time) {
  const day = { month: "short", day: "numeric" };
  const hour = { hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" };
  return new Date(time).toLocaleString([], { ...day, ...hour, timeZoneName: "short" });
}

function place(task) {
  if (task.started_pid) return `pid ${task.started_pid}`;
  return task.host === null ? "" : `host ${printable(task.host)}, pid ${task.pid}`;
}

const doing = task => printable(task.activity) + (task.seconds === null ? "" : ` for ${duration(task.seconds)}`);

// Tasks

const isBrief = (status, seconds) => status.steady && seconds < BRIEF_WAIT_SECONDS;

/** A steady job's brief waits are part of its work, and would only make the grid flicker. */
function toneOf(status, task) {
  return task.condition === "waiting" && isBrief(status, task.seconds) ? "running" : task.condition;
}

function showGrid(status) {
  const awaited = new Set(status.steady ? [] : status.waits[0]?.missing);
  const size = Math.ceil(status.tasks.length / SQUARES);
  const jobs = groupBy(status.tasks, task => task.task.slice(0, task.task.lastIndexOf(":")));
  squares = [];
  chosen = null;
  const parts = [];
  for (const [job, tasks] of jobs) {
    const cells = make("div", { class: status.tasks.length <= 64 ? "cells few" : "cells", role: "group", "aria-label": job });
    for (let start = 0; start < tasks.length; start += size) {
      const members = tasks.slice(start, start + size);
      if (members.some(task => task.task === chosenTask)) chosen = squares.length;
      cells.append(square(status, members, awaited, squares.length));
      squares.push(members);
    }
    const scale = size > 1 ? `, ${size} to a square` : "";
    parts.push(make("h3", {}, printable(job), make("span", { class: "quiet" }, ` ${counted(tasks.length, "task")}${scale}`)), cells);
  }
  const grid = make("div", {}, parts);
  // The grid is one stop for the tab key.
  grid.querySelectorAll("button")[chosen ?? 0]?.setAttribute("tabindex", 0);
  patch(byId("grid"), grid);
  byId("map").hidden = status.tasks.length === 0;
}

/** It has the colour of its most alarming task. */
function square(status, members, awaited, index) {
  const tone = CONDITIONS.find(tone => members.some(task => toneOf(status, task) === tone));
  const isAwaited = members.some(task => awaited.has(task.task));
  const name = members.length === 1 ? members[0].task : `${members[0].task} to ${members.at(-1).task}`;
  const where = members.length === 1 && place(members[0]) ? ` (${place(members[0])})` : "";
  const label = `${name}${where}: ${tone}${isAwaited ? ", missing from the oldest wait" : ""}`;
  return make("button", {
    class: isAwaited ? `${tone} awaited` : tone,
    title: label,
    "aria-label": label,
    "aria-current": index === chosen,
    "data-index": index,
    tabindex: -1,
  });
}

/** A task's whole name finds only that task. */
function findTasks({ tasks }, sought) {
  const named = tasks.filter(task => task.task.toLowerCase() === sought);
  const matches = task => `${task.task} ${place(task)} ${task.condition} ${task.activity}`.toLowerCase().includes(sought);
  return named.length > 0 ? named : tasks.filter(matches);
}

/** Whoever asks for something else has finished copying. */
function release(id) {
  if (getSelection().containsNode(byId(id), true)) getSelection().removeAllRanges();
}

function showDetails(status) {
  const sought = byId("find").value.trim().toLowerCase();
  if (!sought && !squares[chosen]) return fill("details", note("Or choose a square, with the pointer or the arrow keys."));
  const tasks = sought ? findTasks(status, sought) : squares[chosen];
  if (tasks.length === 0) return fill("details", note("No task matches."));
  fill("details", list(tasks, SHOWN.tasks, task => row(
    [swatch(toneOf(status, task)), task.task],
    line(doing(task)),
    note(place(task)),
    task.error && make("p", { class: "cause" }, errorText(task.error)),
  )));
}

function choose(button) {
  if (!button?.dataset.index) return;
  chosenTask = squares[button.dataset.index][0].task;
  byId("find").value = "";
  release("details");
  showGrid(latest.status);
  showDetails(latest.status);
}

/** The square in the next row up or down, of whichever job, that is nearest to the chosen one's column. */
function inNextRow(buttons, direction) {
  const { top, left } = buttons[chosen].getBoundingClientRect();
  const distances = buttons.map((button, index) => {
    const box = button.getBoundingClientRect();
    return { index, down: direction * (box.top - top), across: Math.abs(box.left - left) };
  });
  const beyond = distances.filter(({ down }) => down > 1);
  return beyond.sort((one, other) => one.down - other.down || one.across - other.across)[0]?.index ?? chosen;
}

function moveInGrid(event) {
  const buttons = [...byId("grid").querySelectorAll("button")];
  const moves = {
    ArrowLeft: () => chosen - 1, ArrowRight: () => chosen + 1, Home: () => 0, End: () => buttons.length - 1,
    ArrowUp: () => inNextRow(buttons, -1), ArrowDown: () => inNextRow(buttons, 1),
  };
  if (!(event.key in moves)) return;
  event.preventDefault();
  buttons[moves[event.key]()]?.focus();
}

function showGroups({ groups, steady, stragglers, straggling_hosts: hosts }) {
  if (groups.length === 0) return fill("groups");
  const isEven = steady && groups.length === 1;
  const evenTitle = stragglers.length + hosts.length === 0 ? "Tasks, of which none stands out" : "Tasks";
  // The last is what most tasks are doing, so it stays in view.
  const hidden = groups.slice(SHOWN.groups - 1, -1);
  const shown = groups.filter((_, index) => index < SHOWN.groups - 1 || index === groups.length - 1);
  const hiddenTasks = hidden.reduce((sum, group) => sum + group.count, 0);
  fill("groups",
    heading(isEven ? evenTitle : "Tasks, the odd ones out first"),
    list(shown, SHOWN.groups, group => row([swatch(group.condition), number(group.count)], line(group.activity), note(group.who))),
    hidden.length > 0 ? note(`and ${counted(hiddenTasks, "task")} doing ${counted(hidden.length, "other thing")}`) : null);
}

function showErrors({ tasks, failure }) {
  const lost = tasks.filter(task => task.error && task.error.message !== failure?.message);
  if (lost.length === 0) return fill("errors");
  fill("errors", heading("Tasks that have failed"),
    list(lost, SHOWN.errors, task => row(task.task, line(errorText(task.error)), note(place(task)))));
}

function showWaits(status) {
  const all = [...status.waits, ...status.store_waits].sort((one, other) => other.seconds - one.seconds);
  const waits = all.filter(wait => !isBrief(status, wait.seconds));
  if (waits.length === 0) {
    return fill("waits", heading("Open waits"), note(status.steady ? `None is as old as ${BRIEF_WAIT_SECONDS}s.` : "None."));
  }
  fill("waits", heading("Open waits, the oldest first"),
    list(waits, SHOWN.waits, wait => row(duration(wait.seconds), line(printable(wait.summary)))));
}

function showStacks({ stacks }) {
  if (!stacks) return fill("stacks");
  const toRow = ({ tasks, doing, stack }) => row(number(tasks.length),
    line(printable(`${tasks.slice(0, 4).join(", ")}${tasks.length > 4 ? " and more" : ""}: ${doing}`)),
    ...stack.split("\n").map(frame => note(printable(frame))));
  fill("stacks", heading(`Stacks of ${duration(stacks.seconds)} ago, the odd ones first`), list(stacks.groups, SHOWN.waits, toRow));
}

// Hosts

const stateName = state => state.replace("_", " ");

/** Such as `n02 (ranks 8-15; the cause of 1 restart)`. */
function hostLabel({ host, ranks: { start, end }, failures }) {
  const details = [];
  if (end > start) details.push(end - start === 1 ? `rank ${start}` : `ranks ${start}-${end - 1}`);
  if (failures > 0) details.push(`the cause of ${counted(failures, "restart")}`);
  return printable(host) + (details.length > 0 ? ` (${details.join("; ")})` : "");
}

/** Names a few hosts that have one summary, and first those that have caused restarts. */
function hostLines([summary, hosts]) {
  const named = [...hosts].sort((one, other) => other.failures - one.failures).slice(0, SHOWN.hosts);
  const rest = hosts.length > named.length ? ` and ${number(hosts.length - named.length)} more` : "";
  return [line(named.map(hostLabel).join(", ") + rest), note(`${hosts.length > 1 ? "each " : ""}${printable(summary)}${since(hosts)}`)];
}

function since(hosts) {
  const time = hosts.map(host => host.since).filter(Boolean).sort().at(-1);
  return time ? `, ${hosts.length > 1 ? "the latest " : ""}since ${clock(time)}` : "";
}

function showPlaces({ coordinator: holder, warm_hosts: warm }) {
  const rest = warm.length > SHOWN.found ? ` and ${number(warm.length - SHOWN.found)} more` : "";
  say("warm", warm.length > 0 ? `Warm: ${printable(warm.slice(0, SHOWN.found).join(", "))}${rest}` : "");
  if (!holder) return say("holder", "");
  const how = holder.predecessor === holder.host ? "started again" : `took over from host ${holder.predecessor}`;
  const arrival = holder.predecessor === null ? "" : `, when it ${how} after ${duration(holder.away_seconds)}`;
  const standby = holder.has_standby ? "A standby waits." : "No standby waits.";
  say("holder", printable(`The coordinator has been on host ${holder.host} since ${clock(holder.since)}${arrival}. ${standby}`));
}

/** One row for a state, so that a hundred different faults push no other state out of view. */
function stateRow(state, hosts) {
  const reasons = [...groupBy(hosts, host => host.summary)];
  const hidden = reasons.slice(SHOWN.reasons).flatMap(([, hosts]) => hosts);
  return row(
    [swatch(HOST_TONES[state]), number(hosts.length)],
    line(make("b", {}, stateName(state))),
    ...reasons.slice(0, SHOWN.reasons).flatMap(hostLines),
    hidden.length > 0 ? line(`and ${number(hidden.length)} more; search for "${stateName(state)}"`) : null);
}

function showFoundHosts(hosts, sought) {
  const hasRank = ({ ranks }) => /^\d+$/.test(sought) && ranks.start <= Number(sought) && Number(sought) < ranks.end;
  const hasWords = host => `${host.host} ${stateName(host.state)} ${host.summary}`.toLowerCase().includes(sought);
  const found = [...new Set([...hosts.filter(hasRank), ...hosts.filter(hasWords)])];
  if (found.length === 0) return fill("host-list", note("No host matches."));
  fill("host-list", list(found, SHOWN.found, host =>
    row([swatch(HOST_TONES[host.state])], line(hostLabel(host)), note(printable(host.summary) + since([host])))));
}

function showHosts({ hosts, hosts_summary: summary }) {
  byId("hosts").hidden = !summary;
  if (!summary) return;
  say("policy", summary);
  const sought = byId("find-host").value.trim().toLowerCase();
  byId("find-host").hidden = hosts.length <= SHOWN.reasons && !sought;
  if (sought) return showFoundHosts(hosts, sought);
  if (hosts.length === 0) return fill("host-list", note("None has come."));
  const byState = groupBy(hosts, host => host.state);
  const states = Object.keys(HOST_TONES).filter(state => byState.has(state));
  fill("host-list", make("ul", {}, states.map(state => stateRow(state, byState.get(state)))));
}

/** The phase may still be that of the last generation. A round named "hosts" has had an arrival. */
function isWaitingForHosts({ hosts, hosts_summary: summary, tasks, waits }) {
  if (!summary || hosts.some(host => host.ranks.end > host.ranks.start)) return false;
  return tasks.length === 0 || waits.some(wait => wait.name === "hosts" && wait.arrived === 0);
}

// The past

function showStragglers({ generation, stragglers, straggling_hosts: hosts }) {
  if (generation === 0) return fill("stragglers");
  const title = heading("Who kept the others waiting");
  if (stragglers.length + hosts.length === 0) {
    return fill("stragglers", title, note("No barrier, collective or section shows anyone to be regularly late."));
  }
  const toRow = ({ task, host, section, lately, in_all: inAll }) => {
    const where = task !== null && host ? ` on host ${printable(host)}` : "";
    const within = section === null ? "" : ` in the section "${printable(section)}"`;
    return row(
      make("b", {}, percent(lately.share)),
      line(task ?? printable(host), make("span", { class: "quiet" }, where + within)),
      make("div", { class: "bar" }, make("span", { class: "silent", style: `width: ${100 * lately.share}%` })),
      note(`lately ${duration(lately.seconds)} in ${counted(lately.times, "wait")}; ` +
        `in all ${duration(inAll.seconds)} in ${counted(inAll.times, "wait")}, or ${percent(inAll.share)} of the time`));
  };
  fill("stragglers", title,
    note("The bars show the share of the last minute or two that the others spent waiting."),
    list(stragglers, SHOWN.stragglers, toRow),
    hosts.length > 0 ? [make("h3", {}, "Hosts"), ...list(hosts, SHOWN.stragglers, toRow)] : null);
}

/** Oldest first. `start` is null if the attempt never formed, or if the history has dropped that. */
function generationsOf(history) {
  const generations = [];
  for (const entry of history) {
    const open = generations.at(-1)?.end === null ? generations.at(-1) : null;
    const time = Date.parse(entry.time);
    if (entry.kind === "formed") {
      if (open) Object.assign(open, { end: time, tone: "unknown" });
      generations.push({ number: entry.generation, start: time, end: null, tone: "running", losses: [] });
    } else if (entry.kind === "failed" || entry.kind === "finished") {
      const ending = { end: time, tone: entry.kind, cause: entry.kind === "failed" ? entry.message : null };
      if (open) Object.assign(open, ending);
      else generations.push({ number: entry.generation, start: null, losses: [], ...ending });
    } else if (entry.kind === "stopped" && open) {
      Object.assign(open, { end: time, tone: "stopped", reason: entry.message });
    } else if (entry.kind === "lost") {
      open?.losses.push(entry);
    }
  }
  return generations;
}

function generationRow({ number, start, end, tone, cause, reason, losses }, now) {
  const verb = { running: "has run for", failed: "failed after", finished: "finished after" }[tone] ?? "ended after";
  const story = start === null ? `An attempt ${tone}` : `Generation ${number} ${verb} ${duration(((end ?? now) - start) / 1000)}`;
  const times = [start, end].filter(time => time !== null).map(clock).join(" to ");
  const lost = losses.reduce((sum, entry) => sum + entry.count, 0);
  return row(
    [swatch(tone), start === null ? "" : `${number}`],
    line(story, make("span", { class: "quiet" }, ` ${end === null ? "since " : ""}${times}`)),
    cause ? make("p", { class: "cause" }, printable(cause)) : null,
    reason ? note(printable(reason)) : null,
    lost > 0 ? note(`It lost ${counted(lost, "task")}:`) : null,
    ...losses.toReversed().map(loss => note(`${clock(loss.time)}: ${printable(loss.message)}`)));
}

function showTimeline({ history, time }, hasEnded) {
  const now = Date.parse(time);
  const generations = generationsOf(history);
  if (generations.length === 0) return fill("timeline");
  if (hasEnded && generations.at(-1).end === null) Object.assign(generations.at(-1), { end: now, tone: "stopped" });
  const bar = make("div", { class: "bar generations", "aria-hidden": true });
  let reached = null;
  for (const { number, start, end, tone } of generations.slice(-SHOWN.bars)) {
    const [from, to] = [start ?? end, end ?? now];
    if (reached !== null) bar.append(make("span", { style: `flex: ${Math.max(0, from - reached)} 1 0; min-width: 0` }));
    const label = make("b", {}, start === null ? "" : `${number}`);
    bar.append(make("span", { class: tone, style: `flex: ${Math.max(1, to - from)} 1 0` }, label));
    reached = to;
  }
  const rows = generations.reverse().map(generation => generationRow(generation, now));
  fill("timeline", heading("Generations"), bar,
    rows.length > SHOWN.bars ? note(`The bar shows the latest ${SHOWN.bars} of these ${number(rows.length)}.`) : null,
    make("ul", { tabindex: 0, "aria-label": "Generations, the latest first" }, rows));
}

const PARTS = {
  noticing: "to notice", stopping: "to stop", waiting_for_hosts: "for hosts", starting: "to start",
  first_collective: "to the first collective", outage: "with no coordinator",
};
const INTERRUPTION_TONES = { failure: "failed", hang: "failed", outage: "absent" };
const totalOf = lost => Object.values(lost).reduce((sum, part) => sum + part, 0);
const partsOf = lost =>
  Object.keys(PARTS).filter(part => lost[part] > 0).map(part => `${duration(lost[part])} ${PARTS[part]}`).join(", ");

/** The bar spans the run, or once the account has dropped some interruptions, the time since its earliest. */
function accountBar({ account, time }) {
  const bar = make("div", { class: "bar", "aria-hidden": true });
  const add = (tone, seconds) => seconds > 0 && bar.append(make("span", { class: tone, style: `flex: ${1000 * seconds} 1 0` }));
  const isWhole = account.count <= account.interruptions.length;
  const end = Date.parse(time) / 1000;
  let reached = isWhole ? end - account.elapsed_seconds + account.startup_seconds : Infinity;
  if (isWhole) add("gone", account.startup_seconds);
  for (const { kind, time, lost } of account.interruptions) {
    add("running", Date.parse(time) / 1000 - reached);
    add(INTERRUPTION_TONES[kind] ?? "silent", totalOf(lost));
    reached = Date.parse(time) / 1000 + totalOf(lost);
  }
  if (!account.interruptions.at(-1).is_last) add("running", end - reached);
  return bar;
}

function showAccount(status) {
  const { account, lost_seconds: lost, training_share: share } = status;
  if (account.interruptions.length === 0) return fill("account");
  const toRow = ({ kind, time, cause, host, lost }) => row(
    [swatch(INTERRUPTION_TONES[kind] ?? "silent"), duration(totalOf(lost))],
    line(make("b", {}, kind), make("span", { class: "quiet" }, ` from ${clock(time)}${host ? `, host ${printable(host)}` : ""}`)),
    line(printable(cause)), note(partsOf(lost)));
  fill("account", heading("Lost time"),
    line(`${duration(lost)} lost. The job has trained for ${Math.floor(100 * share)}% of ${duration(account.elapsed_seconds)}.`),
    accountBar(status),
    note(`${partsOf(account.lost)}. Work since each checkpoint is not counted.`),
    make("ul", { tabindex: 0, "aria-label": "Interruptions, the latest first" }, account.interruptions.toReversed().map(toRow)));
}

function showEvents({ history }) {
  byId("log").hidden = history.length === 0;
  fill("events", list([...history].reverse(), SHOWN.events, entry =>
    row(entry.kind, line(printable(entry.message)), note(`${clock(entry.time)}, generation ${entry.generation}`))));
}

// The state of the whole

/** A word or two for the badge and the tab, and their colour. */
function verdict(isStale) {
  if (latest?.end) return [latest.end.how, latest.end.how];
  if (trouble === "refused") return ["password refused", "unknown"];
  if (isStale) return ["no answer", "unknown"];
  if (!latest) return ["loading", "unknown"];
  const { phase, preempted, preemption, tasks, waits } = latest.status;
  if (preempted) return ["preempted", "preempted"];
  if (isWaitingForHosts(latest.status)) return ["waiting for hosts", "forming"];
  if (tasks.length === 0) return ["serving", "running"];
  if (phase !== "running") return [phase, phase];
  if (tasks.some(task => ["failed", "silent"].includes(task.condition))) return ["tasks in trouble", "silent"];
  const isHeldUp = task => task.condition === "waiting" && task.seconds >= BRIEF_WAIT_SECONDS;
  if (waits[0]?.seconds >= BRIEF_WAIT_SECONDS || tasks.every(isHeldUp)) return ["waiting", "silent"];
  if (preemption) return ["preemption notice", "silent"];
  return ["running", "running"];
}

function showState() {
  const end = latest?.end;
  const age = (Date.now() - heardAt) / 1000;
  const isStale = !end && (trouble !== null || age > STALE_SECONDS);
  const [word, tone] = verdict(isStale);
  say("badge", word);
  byId("badge").className = tone;
  document.body.classList.toggle("stale", isStale);
  const generation = latest?.status.generation ? ` · generation ${latest.status.generation}` : "";
  document.title = `${word}${generation} · coordinator`;

  const isRefused = trouble === "refused";
  byId("contact").hidden = !isStale && !isRefused;
  if (isRefused) say("trouble", "The coordinator refuses this password. Reload the page to give another.");
  else say("trouble", isStale ? "The coordinator does not answer." : "");
  say("age", latest ? `This status is from ${clock(heardAt)}, and is ${duration(Math.max(1, Math.floor(age)))} old.` : "");
}

function show() {
  showState();
  if (!latest) return;
  const { status, end } = latest;
  const endings = {
    finished: "The job has finished", failed: "The job has failed", preempted: "The job was preempted, and is unfinished",
    stopped: "The coordinator was stopped", suspended: "The coordinator was stopped, and the job waits for the next",
  };
  const cause = end?.cause ?? (status.failure && `${status.failure.code}: ${status.failure.message}`);
  say("summary", end ? endings[end.how] : status.summary);
  say("end", end ? `The coordinator ended at ${clock(status.time ?? heardAt)}. This is its last status.` : "");
  if (end) byId("end").className = `notice ${end.how}`;
  say("failure", cause ? `Root cause: ${printable(cause)}` : "");
  const hasNotice = status.preemption && !isWaitingForHosts(status);
  say("preemption", hasNotice ? `Preemption: ${printable(status.preemption)}.` : "");
  showGrid(status);
  showDetails(status);
  showHosts(status);
  showGroups(status);
  showErrors(status);
  showWaits(status);
  showStacks(status);
  showStragglers(status);
  showPlaces(status);
  showAccount(status);
  showTimeline(status, end !== null && end.how !== "suspended");
  showEvents(status);
  say("store", `Store: ${status.store.summary}`);
}

// Asking the coordinator

async function ask(path) {
  try {
    // Not a bare relative URL, which fetch refuses when the page's own holds a password.
    const reply = await fetch(location.origin + location.pathname + path, { signal: AbortSignal.timeout(15000) });
    if (reply.ok) return { update: await reply.json(), trouble: null };
    return { trouble: [401, 403].includes(reply.status) ? "refused" : "silent" };
  } catch {
    return { trouble: "silent" };
  }
}

/** The coordinator holds each request for a second, or until it ends. So one is always open, to hear that. */
async function follow() {
  let request = ask("page/first");
  let askedAt = -Infinity;
  for (;;) {
    const answer = await request;
    const wasHeld = answer.update && performance.now() - askedAt > 500;
    const pause = wasHeld ? Promise.resolve() : new Promise(resolve => setTimeout(resolve, 1000));
    request = pause.then(() => {
      askedAt = performance.now();
      return ask("page/next");
    });
    trouble = answer.trouble;
    if (answer.update) {
      latest = answer.update;
      heardAt = Date.now();
    }
    // Drawing waits its turn, so that it neither delays the request nor can end this loop.
    setTimeout(show);
  }
}

byId("legend").append(
  ...CONDITIONS.map(name => make("span", {}, swatch(name), name)),
  make("span", {}, swatch("awaited"), "missing from the oldest wait"));
byId("grid").addEventListener("focusin", event => choose(event.target));
byId("grid").addEventListener("click", event => choose(event.target));
byId("grid").addEventListener("keydown", moveInGrid);
byId("find").addEventListener("input", () => latest && showDetails(latest.status));
byId("find-host").addEventListener("input", () => showHosts(latest.status));
setInterval(showState, 1000);
follow();
