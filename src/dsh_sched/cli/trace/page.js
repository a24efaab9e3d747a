// Only the rows in view are in the document. A log's text is only ever appended as text nodes.

const byId = (id) => document.getElementById(id);
const { title, batches, calls } = JSON.parse(byId("data").textContent);
const [scroller, sheet, axis, details] = ["scroller", "sheet", "axis", "details"].map(byId);
const ROW = byId("ruler").offsetHeight;
const NARROWEST_MS = 0.01;
const PHASES = {
  queued: "Queued",
  policy: "Policy",
  approval: "In approval",
  running: "Running",
  commit: "Waiting to commit",
  unknown: "Outcome unknown",
};

let total = 0;
let headings = 0;
const ancestors = [];
calls.forEach((call, number) => {
  const batch = batches[call.batch];
  ancestors[call.depth] = call;
  Object.assign(call, { number, batch, parent: ancestors[call.depth - 1], blocker: calls[call.waitedFor] });
  [call.start, call.admitted] = call.phases[0].slice(1);
  call.end = call.phases.at(-1)[2];
  if (!call.parent) batch.number ??= ++headings;
  batch.start = Math.min(batch.start ?? Infinity, call.start);
  batch.end = Math.max(batch.end ?? 0, call.end);
  batch.size = (batch.size ?? 0) + 1;
  total = Math.max(total, call.end);
});

let lines = []; // The batch headings and calls that pass the filter. Each knows its place here as `line`.
let from = 0;
let span = 1;
let selected;
let frame;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

const count = (number, one, many) => `${number.toLocaleString("en")} ${number === 1 ? one : many}`;
const percent = (time) => Math.min(Math.max(((time - from) / span) * 100, -1), 101);

function duration(ms, digits = 3) {
  const [scale, unit] = ms >= 1000 ? [1000, "s"] : ms >= 1 || ms === 0 ? [1, "ms"] : [0.001, "µs"];
  return `${Number((ms / scale).toPrecision(digits))} ${unit}`;
}

function placed(node, start, end = start) {
  node.style.left = `${percent(start)}%`;
  if (end > start) node.style.width = `${percent(end) - percent(start)}%`;
  return node;
}

function applyFilter() {
  const query = byId("filter").value.trim().toLowerCase();
  const onlyFailures = byId("failures").checked;
  const kept = new Set();
  for (const call of calls) {
    call.line = call.batch.line = call.batch.firstLine = undefined;
    const texts = [call.name, call.id, call.status, call.batch.agent, call.arguments, call.text];
    if ((call.failed || !onlyFailures) && texts.some((text) => !query || text?.toLowerCase().includes(query))) {
      for (let next = call; next && !kept.has(next); next = next.parent) kept.add(next);
    }
  }
  lines = [];
  for (const call of calls.filter((call) => kept.has(call))) {
    if (!call.parent) call.batch.line ??= lines.push(call.batch) - 1;
    call.line = lines.push(call) - 1;
    call.batch.firstLine ??= call.line;
    for (let next = call; next; next = next.parent) next.batch.lastLine = call.line;
  }
  sheet.style.height = `${lines.length * ROW}px`;
  byId("empty").hidden = lines.length > 0;
}

function headingRow(batch) {
  const facts = [
    batch.agent && `agent ${batch.agent}`,
    count(batch.size, "call", "calls"),
    duration(batch.end - batch.start),
    batch.abort !== null && "aborted",
    new Date(batch.time * 1000).toLocaleString(),
  ];
  return element("div", "line heading", element("b", "", `Batch ${batch.number}`), facts.filter(Boolean).join(" · "));
}

function callRow(call) {
  const track = element("div", "track");
  for (const [kind, start, end] of call.phases) {
    if (end > start || kind === "running" || kind === "unknown") {
      const bar = track.appendChild(placed(element("i", kind), start, end));
      bar.title = `${PHASES[kind]}: ${duration(end - start)}`;
    }
  }
  if (call.batch.abort !== null) track.append(placed(element("i", "abort"), call.batch.abort));
  if (call.blocker) {
    const note = track.appendChild(element("small", "", `waited for ${call.blocker.id}`));
    if (percent(call.end) < 80) note.style.left = `${percent(call.end)}%`;
    else note.style.cssText = `right: ${100 - percent(call.admitted)}%; top: -7px`;
  }
  const name = element("span", "name", element("b", "", call.name), element("small", "", call.id));
  name.append(element("small", "", call.arguments?.slice(0, 120)));
  name.style.setProperty("--depth", Math.min(call.depth, 8));
  const row = element("div", "line call", name, track, element("span", "status", call.status));
  row.classList.toggle("failed", call.failed);
  row.classList.toggle("selected", call === selected);
  return row;
}

function ticks() {
  const rough = (span * 90) / Math.max(axis.clientWidth, 90);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const times = [];
  for (let n = Math.max(Math.ceil(from / step), 0); n * step < from + span; n++) times.push(n * step);
  return times;
}

function draw() {
  frame = undefined;
  const first = Math.floor(scroller.scrollTop / ROW);
  const shown = lines.slice(first, first + Math.ceil(scroller.clientHeight / ROW));
  const shownCalls = shown.filter((line) => line.phases);
  if (byId("follow").checked && shownCalls.length) {
    // A long queue before these calls, or a long wait to commit after them, would squeeze them flat again.
    const settled = (call) => call.phases.find(([kind]) => kind === "commit")?.[1] ?? call.end;
    fit(Math.min(...shownCalls.map((call) => call.admitted)), Math.max(...shownCalls.map(settled)));
  }
  function mark(kind, start, end, top, bottom) {
    const node = placed(element("i", kind), start, end);
    node.style.top = `${Math.max(top, first) * ROW}px`;
    node.style.height = `${(Math.min(bottom, first + shown.length) - Math.max(top, first)) * ROW}px`;
    return node;
  }
  const times = ticks();
  const marks = times.map((time) => mark("tick", time, time, 0, lines.length));
  for (const { mode, batch, blocker, admitted, end, line } of shownCalls) {
    if (mode === "exclusive") marks.push(mark("barrier", admitted, end, batch.firstLine, batch.lastLine + 1));
    if (blocker?.line < line) marks.push(mark("wait", admitted, admitted, blocker.line + 0.5, line + 0.5));
  }
  const rows = shown.map((line) => {
    const row = line.phases ? callRow(line) : headingRow(line);
    row.style.top = `${line.line * ROW}px`;
    return row;
  });
  axis.replaceChildren(...times.map((time) => placed(element("span", "", duration(time, 12)), time)));
  byId("marks").replaceChildren(...marks);
  byId("rows").replaceChildren(...rows);
}

function redraw() {
  frame ??= requestAnimationFrame(draw);
}

function fit(start, end, margin = 0.02) {
  const width = Math.max(end - start, NARROWEST_MS);
  [from, span] = [start - width * margin, width * (1 + 2 * margin)];
}

function zoom(start, end, margin) {
  byId("follow").checked = false;
  fit(start, end, margin);
  redraw();
}

// A call's time in the queue is left out, unless that is all it has.
const zoomTo = (line) => zoom(line.admitted < line.end ? line.admitted : line.start, line.end, 0.1);

function select(call) {
  selected = call;
  details.hidden = !call;
  redraw();
  if (!call) return;
  const close = element("button", "", "Close");
  close.onclick = () => select();
  let link;
  if (call.blocker) {
    link = element("a", "", `${call.blocker.name} ${call.blocker.id}`);
    link.href = `#${call.blocker.number + 1}`;
    link.onclick = () => select(call.blocker);
  }
  const spent = {};
  for (const [kind, start, end] of call.phases) spent[kind] = (spent[kind] ?? 0) + end - start;
  const facts = [
    ["Id", call.id],
    ["Result", call.status],
    ["Reason", call.reason],
    ["Agent", call.batch.agent],
    ["Mode", call.mode],
    ["Waited for", link],
    ["Approval", call.approval],
    ...Object.entries(spent).map(([kind, ms]) => [PHASES[kind], ms > 0 && duration(ms)]),
  ];
  const pairs = (list, termTag, valueTag) =>
    list.flatMap(([term, value]) => (value ? [element(termTag, "", term), element(valueTag, "", value)] : []));
  details.replaceChildren(
    close,
    element("h2", "", call.name),
    element("dl", "", ...pairs(facts, "dt", "dd")),
    ...pairs(Object.entries({ Arguments: call.arguments, Content: call.text }), "h3", "pre"),
  );
  if (call.line !== undefined) {
    const top = call.line * ROW;
    scroller.scrollTop = Math.min(Math.max(scroller.scrollTop, top + 2 * ROW - scroller.clientHeight), top);
  }
}

const selectFromAddress = () => select(calls[location.hash.slice(1) - 1]);
const lineAt = (event) => lines[Math.floor((event.clientY - sheet.getBoundingClientRect().top) / ROW)];
const timeAt = (x) => from + ((x - axis.getBoundingClientRect().left) / axis.clientWidth) * span;

// Rows are replaced at every draw, so clicks are told from drags here, and not by the rows.
let pressed;
const isDrag = (event) => Math.abs(event.clientX - pressed.clientX) > 4;
sheet.onpointerdown = (event) => {
  if (event.button !== 0) return;
  pressed = event;
  sheet.setPointerCapture(event.pointerId);
};
sheet.onpointermove = (event) => {
  if (!pressed) return;
  const box = byId("selection");
  box.hidden = !isDrag(event);
  box.style.left = `${Math.min(pressed.clientX, event.clientX)}px`;
  box.style.width = `${Math.abs(event.clientX - pressed.clientX)}px`;
};
sheet.onpointerup = (event) => {
  if (!pressed) return;
  const times = [timeAt(pressed.clientX), timeAt(event.clientX)];
  if (isDrag(event)) zoom(Math.min(...times), Math.max(...times), 0);
  else if (lineAt(event)?.phases) select(lineAt(event));
};
sheet.onlostpointercapture = () => {
  pressed = undefined;
  byId("selection").hidden = true;
};
sheet.ondblclick = (event) => {
  const line = lineAt(event);
  if (line) zoomTo(line);
};
scroller.addEventListener(
  "wheel",
  (event) => {
    if (event.ctrlKey || event.metaKey) {
      const pivot = timeAt(event.clientX);
      const scale = Math.min(Math.exp(event.deltaY / 300), (2 * Math.max(total, NARROWEST_MS)) / span);
      zoom(pivot - (pivot - from) * scale, pivot + (from + span - pivot) * scale, 0);
    } else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      const start = from + ((event.deltaX || event.deltaY) / axis.clientWidth) * span;
      zoom(start, start + span, 0);
    } else return;
    event.preventDefault();
  },
  { passive: false },
);
scroller.onkeydown = (event) => {
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (event.key === "Escape") select();
  if (event.key === "Enter" && selected) zoomTo(selected);
  if (!step) return;
  event.preventDefault();
  let line = (selected?.line ?? Math.floor(scroller.scrollTop / ROW)) + step;
  if (lines[line] && !lines[line].phases) line += step;
  if (lines[line]) select(lines[line]);
};
scroller.onscroll = byId("follow").onchange = redraw;
byId("filter").oninput = byId("failures").onchange = () => {
  applyFilter();
  redraw();
};
byId("reset").onclick = () => zoom(0, total);
window.onhashchange = selectFromAddress;
new ResizeObserver(redraw).observe(scroller);

document.title = byId("title").textContent = title;
byId("summary").textContent = [
  `${count(calls.length, "call", "calls")} in ${count(headings, "batch", "batches")}`,
  `${calls.filter((call) => call.failed).length.toLocaleString("en")} failed`,
  duration(total),
].join(" · ");
byId("follow").checked = calls.length > 200;
fit(0, total);
applyFilter();
selectFromAddress();
draw();
