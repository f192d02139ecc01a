// Keeps the page current by asking for it again, and filters as you type.

import { addTicks } from "./charts.js";
import { followLogs } from "./log.js";
import { morph } from "./morph.js";

const INTERVAL = 1500;
const PATIENCE = 5000; // a request may take longer, but the page then no longer claims to be live
const connection = document.getElementById("connection");
let tag = "";
let timer;
let latest = 0;
let heardAt = new Date();
let shownQuery = location.search;

async function refresh() {
  clearTimeout(timer);
  const mine = ++latest;
  if (document.hidden) return;
  const reportSilence = () => mine === latest && report("cut", `No answer since ${today.format(heardAt)}`);
  const late = setTimeout(reportSilence, PATIENCE);
  try {
    const headers = { Accept: "text/html", ...(tag && { "If-None-Match": tag }) };
    const response = await fetch(location.href, { headers, signal: AbortSignal.timeout(60_000) });
    const text = await response.text();
    if (mine !== latest) return;
    if (response.status === 401) return location.reload(); // which shows the form
    if (response.status !== 304) show(text);
    tag = response.headers.get("ETag") ?? "";
    heardAt = new Date();
    shownQuery = location.search;
    report("live", "Live");
  } catch {
    if (mine !== latest) return;
    reportSilence();
  } finally {
    clearTimeout(late);
  }
  timer = setTimeout(refresh, INTERVAL);
}

function show(text) {
  const fresh = new DOMParser().parseFromString(text, "text/html");
  if (!fresh.getElementById("main")) throw new Error("the answer is not one of our pages");
  complete(fresh);
  for (const id of ["main", "cluster"]) morph(document.getElementById(id), fresh.getElementById(id));
  document.title = fresh.title;
  followLogs();
}

function report(state, text) {
  connection.className = state;
  if (connection.textContent !== text) connection.textContent = text;
}

const today = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const earlier = new Intl.DateTimeFormat([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

function complete(root) {
  localise(root);
  addTicks(root);
  labelCells(root);
}

// On a phone such a table has no head, and each cell shows its column's name.
function labelCells(root) {
  for (const table of root.querySelectorAll("table.labelled")) {
    const names = [...table.tHead.rows[0].cells].map((each) => each.textContent.trim());
    for (const cell of table.querySelectorAll("td")) cell.dataset.label = names[cell.cellIndex];
  }
}

function localise(root) {
  for (const time of root.querySelectorAll("time")) {
    const at = new Date(time.dateTime);
    time.textContent = (at.toDateString() === new Date().toDateString() ? today : earlier).format(at);
    time.title = at.toString();
  }
}

function filter(form, delay) {
  const given = [...new FormData(form)].filter(([, value]) => value);
  clearTimeout(timer);
  latest++;
  timer = setTimeout(refresh, delay);
  history.replaceState(null, "", given.length ? `?${new URLSearchParams(given)}` : location.pathname);
}

document.addEventListener("input", ({ target }) => {
  if (target.form?.id === "filter") filter(target.form, target.type === "search" ? 200 : 0);
});
document.addEventListener("submit", (event) => {
  if (event.target.id !== "filter") return;
  event.preventDefault();
  filter(event.target, 0);
});
document.addEventListener("keydown", (event) => {
  const search = document.getElementById("search");
  if (event.key !== "/" || !search || event.target.matches("input, select")) return;
  event.preventDefault();
  search.focus();
});
document.addEventListener("visibilitychange", refresh);

// After Back or Forward, the address decides what the filter holds, whatever the browser remembers.
async function followAddress() {
  document.activeElement?.blur();
  tag = "";
  await refresh();
  if (!document.activeElement?.form) document.getElementById("filter")?.reset();
}

addEventListener("popstate", () => location.search !== shownQuery && followAddress());
addEventListener("pageshow", ({ persisted }) => {
  if (persisted || performance.getEntriesByType("navigation")[0]?.type === "back_forward") followAddress();
});

complete(document);
followLogs();
report("live", "Live");
timer = setTimeout(refresh, INTERVAL);
