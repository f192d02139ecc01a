// Gives each time chart dated ticks, and shows its values under the pointer.

const MINUTE = 60_000;
const DAY = 1440 * MINUTE;
const STEPS = [1 / 30, 1 / 6, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720].map((each) => each * MINUTE);
const MOST_TICKS = 6;
const clock = new Intl.DateTimeFormat([], { hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
const exactClock = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const day = new Intl.DateTimeFormat([], { month: "short", day: "numeric" });

const periodOf = (plot) => [plot.dataset.since * 1000, plot.dataset.until * 1000];

export function addTicks(root) {
  for (const plot of root.querySelectorAll(".plot")) {
    const [since, until] = periodOf(plot);
    const most = (step) => (step < MINUTE ? MOST_TICKS / 2 : MOST_TICKS); // labels with seconds are wider
    const step = STEPS.find((each) => each * most(each) > until - since) ?? Math.ceil((until - since + 1) / MOST_TICKS / DAY) * DAY;
    const ticks = plot.querySelector(".ticks");
    ticks.replaceChildren();
    let lastDay;
    for (const at of roundTimes(since, until, step)) {
      const x = `${((100 * (at - since)) / (until - since)).toFixed(1)}%`;
      const labels = step < DAY ? [(step < MINUTE ? exactClock : clock).format(at)] : [];
      if (day.format(at) !== lastDay) labels.push((lastDay = day.format(at)));
      ticks.append(shape("line", { x1: x, x2: x, y1: 0, y2: "100%" }));
      labels.forEach((text, row) => ticks.append(shape("text", { x, y: "100%", dy: 16 + 14 * row }, text)));
    }
  }
}

// By the local clock, so that they stay round when it changes for the summer.
function* roundTimes(since, until, step) {
  const start = new Date(since);
  const fromMidnight = step < DAY ? ((start.getHours() * 60 + start.getMinutes()) * 60 + start.getSeconds()) * 1000 : 0;
  for (let count = Math.floor(fromMidnight / step); ; count++) {
    const at = new Date(start.getFullYear(), start.getMonth(), start.getDate(), 0, 0, (count * step) / 1000);
    if (!(at <= until)) return;
    if (at >= since) yield at;
  }
}

function shape(name, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.textContent = text;
  return made;
}

function valueAt(path, index) {
  let x, y;
  for (const [, command, first, second] of path.getAttribute("d").matchAll(/([MVH])([^ MVH]+) ?([^MVH]*)/g)) {
    if (command === "M") [x, y] = [+first, +second];
    else if (command === "V") y = +first;
    else if (x <= index && index < (x = +first)) return y;
  }
  return null;
}

const [cursor, readout] = ["cursor", "readout"].map((id) =>
  document.body.appendChild(Object.assign(document.createElement("div"), { id, hidden: true })),
);

function point({ target, clientX }) {
  const plot = target.closest?.(".plot");
  cursor.hidden = readout.hidden = !plot;
  if (!plot) return;
  const box = plot.querySelector("svg").getBoundingClientRect();
  const [since, until] = periodOf(plot);
  const { count, unit } = plot.dataset;
  const index = Math.min(Math.max(Math.floor(((clientX - box.left) / box.width) * count), 0), count - 1);
  const part = (index + 0.5) / count;
  const at = since + part * (until - since);
  const lines = [...plot.querySelectorAll("path[data-name]")].map((path) => {
    const value = valueAt(path, index);
    return `${path.dataset.name}: ${value === null ? "unknown" : value.toLocaleString() + unit}`;
  });
  readout.textContent = [`${day.format(at)}, ${(until - since < DAY ? exactClock : clock).format(at)}`, ...lines].join("\n");
  const [left, top] = [scrollX + box.left + part * box.width, scrollY + box.top];
  Object.assign(cursor.style, { left: `${left}px`, top: `${top}px`, height: `${box.height}px` });
  Object.assign(readout.style, { left: `${part < 0.5 ? left + 10 : left - 10 - readout.offsetWidth}px`, top: `${top}px` });
}

document.addEventListener("pointermove", point);
document.addEventListener("pointerdown", point);
