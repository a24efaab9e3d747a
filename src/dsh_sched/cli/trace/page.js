// Only the rows in view are in the document. A log's text is only ever appended as text nodes.

const byId = (id) => document.getElementById(id);
const { title, batches, calls } = JSON.parse(byId("data").textContent);
const [scroller, sheet, axis, details] = ["scroller", "sheet", "axis", "details"].map(byId);
const NARROWEST_MS = 0.01;
const PHASES = {
  queued: "Queued",
  policy: "Policy",
  approval: "In approval",
  running: "Running",
  commit: "Waiting to commit",
  suspended: "Suspended",
  unknown: "Outcome unknown",
  interrupted: "Interrupted",
};
// For each state of a call that has no result: what its row says, and what its details say.
const OPEN_STATES = {
  "not started": ["not started", "The log ends before this call starts. It had no effect."],
  "in approval": ["in approval, not started", "The log ends while this call waits for approval. It had no effect."],
  refused: ["refused, not started", "This call was refused, and the log ends before its result. It had no effect."],
  started: ["started, outcome unknown", "The log ends after this call starts. It may have had effects."],
  continued: ["continued in the next file", "Its result is in a later file. Draw the newest one to see it whole."],
};
const SUSPENDED = "This call has not failed. Its run is suspended, and these logs do not have its resumption.";
const IN_DOUBT = "This call started, and its host stopped before it ended. It may have had effects.";
const RIGHT_TO_LEFT = /[\u0590-\u08ff\u200f\ufb1d-\ufdff\ufe70-\ufefc\u{10800}-\u{10fff}\u{1e800}-\u{1efff}]/u;
const RIGHT_TO_LEFT_WORDS = new RegExp(`(${RIGHT_TO_LEFT.source}+(?: ${RIGHT_TO_LEFT.source}+)*)`, "u");
const LITERAL_OR_COMMENT = /("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|(?<=# ).*)/;
const STRUCTURE = /[[\]{}()<>=|"\t]|[,;:]\S|\d[,;] \d/;

let total = 0;
let headings = 0;
const ancestors = [];
calls.forEach((call, number) => {
  const batch = batches[call.batch];
  ancestors[call.depth] = call;
  Object.assign(call, { number, batch, parent: ancestors[call.depth - 1], blocker: calls[call.waitedFor] });
  call.start = call.phases[0][1];
  call.end = call.phases.at(-1)[2];
  call.admitted = call.phases.find(([kind]) => !["queued", "suspended", "interrupted"].includes(kind))?.[1] ?? call.end;
  call.label = OPEN_STATES[call.state]?.[0] ?? call.status;
  if (call.inDoubt && call.status !== "TOOL_OUTCOME_UNKNOWN") call.label = OPEN_STATES.started[0];
  call.height = 1 + call.questions.length;
  batch.suspended ||= call.suspended;
  if (!call.parent) batch.number ??= ++headings;
  batch.start = Math.min(batch.start ?? Infinity, call.start);
  batch.end = Math.max(batch.end ?? 0, call.end);
  batch.lastTime = Math.max(batch.lastTime ?? 0, call.times[1]);
  batch.size = (batch.size ?? 0) + 1;
  total = Math.max(total, call.end);
});

// The batch headings and calls that pass the filter. A call is here once more for each of its questions, as its row
// has a line for each. Each knows its first place here as `line`.
let lines = [];
let rowHeight = byId("ruler").offsetHeight;
let from = 0;
let span = 1;
let selected;
let frame;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  if (children.some((child) => typeof child === "string" && RIGHT_TO_LEFT.test(child))) node.dir = "auto";
  return node;
}

// A browser lays out all that lies between two right-to-left words from the right, so values and brackets would
// change places. Only prose is left to it. In anything with structure, each such stretch of words is set apart.
const isolated = (text) => (RIGHT_TO_LEFT.test(text) ? element("bdi", "", text) : text);
const wordsIsolated = (text) => text.split(RIGHT_TO_LEFT_WORDS).map(isolated);
const isProse = (text) => !STRUCTURE.test(text);

function source(tag, className, text = "") {
  const parts = text.split(LITERAL_OR_COMMENT).flatMap((part, index) => {
    const isPhrase = index % 2 === 1 && isProse(part.replace(/^"|"$/g, ""));
    return isPhrase ? isolated(part) : wordsIsolated(part);
  });
  const node = element(tag, className, ...parts);
  node.dir = "ltr";
  return node;
}

const proseOrSource = (tag, text) => (isProse(text) ? element(tag, "", text) : source(tag, "", text));
const moment = (time) => time && new Date(time * 1000).toLocaleString();
const count = (number, one, many) => `${number.toLocaleString("en")} ${number === 1 ? one : many}`;
const percent = (time) => Math.min(Math.max(((time - from) / span) * 100, -1), 101);

function duration(ms, digits = 3) {
  const [scale, unit] = ms >= 1000 ? [1000, "s"] : ms >= 1 || ms === 0 ? [1, "ms"] : [0.001, "µs"];
  return `${Number((ms / scale).toPrecision(digits))} ${unit}`;
}

// A wait may be of days, while the axis keeps to seconds so that its ticks are round.
function elapsed(seconds) {
  const [scale, unit] = seconds >= 172_800 ? [86_400, "days"] : seconds >= 7_200 ? [3_600, "h"] : [60, "min"];
  return seconds < 600 ? duration(seconds * 1000) : `${(seconds / scale).toFixed(1)} ${unit}`;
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
    const texts = [call.name, call.id, call.label, call.batch.agent, call.batch.run];
    texts.push(call.arguments, call.code, call.text, ...call.questions.flatMap(({ story, by, id }) => [story, by, id]));
    const passes = call.failed || call.inDoubt || !onlyFailures;
    if (passes && texts.some((text) => !query || text?.toLowerCase().includes(query))) {
      for (let next = call; next && !kept.has(next); next = next.parent) kept.add(next);
    }
  }
  lines = [];
  for (const call of calls.filter((call) => kept.has(call))) {
    if (!call.parent) call.batch.line ??= lines.push(call.batch) - 1;
    call.line = lines.length;
    lines.push(...Array(call.height).fill(call));
    call.batch.firstLine ??= call.line;
    for (let next = call; next; next = next.parent) next.batch.lastLine = lines.length - 1;
  }
  byId("empty").hidden = lines.length > 0;
  layOut();
}

function headingRow(batch) {
  const facts = [
    batch.agent && ["agent ", isolated(batch.agent)],
    batch.run && ["run ", isolated(batch.run)],
    batch.resumptions && (batch.resumptions === 1 ? "resumed" : `resumed ${batch.resumptions} times`),
    batch.suspended && "suspended",
    count(batch.size, "call", "calls"),
    elapsed(batch.lastTime - batch.time),
    batch.abort !== null && "aborted",
    moment(batch.time),
  ];
  const parts = facts.filter(Boolean).flatMap((fact) => [" · ", fact].flat());
  return element("div", "line heading", element("b", "", `Batch ${batch.number}`), ...parts.slice(1));
}

const told = ({ story, by }) => (by ? [`${story} by `, isolated(by)] : [story]);

function callRow(call) {
  const track = element("div", "track");
  for (const [kind, start, end] of call.phases) {
    if (end > start || ["running", "suspended", "unknown", "interrupted"].includes(kind)) {
      const bar = track.appendChild(placed(element("i", kind), start, end));
      bar.title = `${PHASES[kind]}: ${elapsed(call.seconds[kind])}`;
    }
  }
  if (call.batch.abort !== null) track.append(placed(element("i", "abort"), call.batch.abort));
  if (call.blocker) {
    const note = track.appendChild(element("small", "", "waited for ", isolated(call.blocker.id)));
    if (percent(call.end) < 80) note.style.left = `${percent(call.end)}%`;
    else note.style.cssText = `right: ${100 - percent(call.admitted)}%; top: -7px`;
  }
  const name = element("span", "name", element("b", "", call.name));
  if (call.parent && call.batch.agent !== call.parent.batch.agent) {
    const above = call.batch.agent?.startsWith(`${call.parent.batch.agent}/`) ? `${call.parent.batch.agent}/` : "";
    name.append(element("small", "agent", call.batch.agent?.replace(above, "") ?? "root scope"));
  }
  name.append(element("small", "", call.id), source("small", "", call.arguments?.slice(0, 120)));
  const questions = call.questions.map((question) => element("p", "question", element("span", "", ...told(question))));
  const row = element("div", "line call", name, track, element("span", "status", call.label), ...questions);
  row.style.setProperty("--depth", Math.min(call.depth, 8));
  row.style.setProperty("--lines", call.height);
  row.id = `call-${call.number + 1}`;
  row.role = "option";
  row.ariaSelected = call === selected;
  row.classList.toggle("pending", Boolean(call.state || call.suspended));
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
  const first = Math.floor(scroller.scrollTop / rowHeight);
  const last = Math.min(first + Math.ceil(scroller.clientHeight / rowHeight), lines.length);
  const shown = [...new Set(lines.slice(first, last))];
  const shownCalls = shown.filter((line) => line.phases);
  if (byId("follow").checked && shownCalls.length) {
    // A long queue before these calls, or a long wait to commit after them, would squeeze them flat again.
    const settled = (call) => call.phases.find(([kind]) => kind === "commit")?.[1] ?? call.end;
    fit(Math.min(...shownCalls.map((call) => call.admitted)), Math.max(...shownCalls.map(settled)));
  }
  function mark(kind, start, end, top, bottom) {
    const node = placed(element("i", kind), start, end);
    node.style.top = `${Math.max(top, first) * rowHeight}px`;
    node.style.height = `${(Math.min(bottom, last) - Math.max(top, first)) * rowHeight}px`;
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
    row.style.top = `${line.line * rowHeight}px`;
    return row;
  });
  axis.replaceChildren(...times.map((time) => placed(element("span", "", duration(time, 12)), time)));
  const lastLabel = axis.lastChild;
  if (lastLabel && lastLabel.offsetLeft + lastLabel.offsetWidth > axis.clientWidth) lastLabel.remove();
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

// Selecting scrolls no further than it must. The ruler covers the first row.
function revealSelected() {
  if (selected?.line === undefined) return;
  const top = selected.line * rowHeight;
  const withHeading = lines[selected.line - 1].phases ? top : top - rowHeight;
  const bottom = top + (selected.height + 1) * rowHeight;
  scroller.scrollTop = Math.min(Math.max(scroller.scrollTop, bottom - scroller.clientHeight), withHeading);
}

function linkTo(call, ...words) {
  const link = element("a", "", ...words);
  link.href = `#${call.number + 1}`;
  link.onclick = () => select(call);
  return link;
}

function definitions(facts) {
  const known = facts.filter(([, value]) => value);
  return element("dl", "", ...known.flatMap(([term, value]) => [element("dt", "", term), element("dd", "", value)]));
}

function factsOf(call) {
  const { blocker } = call;
  return definitions([
    ["Id", call.id],
    ["Result", call.state ? `${call.status}: ${call.label}` : call.status],
    ["Reason", call.reason],
    ["Agent", call.batch.agent],
    ["Run", call.batch.run],
    ["Logs", call.files],
    ["Mode", call.mode],
    ["Waited for", blocker && linkTo(blocker, isolated(blocker.name), " ", isolated(blocker.id))],
    ["Approval", call.approval],
    ...Object.entries(call.seconds).map(([kind, seconds]) => [PHASES[kind], seconds > 0 && elapsed(seconds)]),
  ]);
}

function questionSection(question) {
  const facts = definitions([
    ["Item", question.id],
    ["Reason", question.reason && proseOrSource("span", question.reason)],
    ["Asked", moment(question.askedAt)],
    ["Expires", moment(question.expiresAt)],
    ["Answered", moment(question.answeredAt)],
    ["By", question.by],
  ]);
  return [question.story, facts];
}

function showDetails(call) {
  const close = element("button", "", "Close");
  close.onclick = () => select();
  let note = call.suspended ? SUSPENDED : OPEN_STATES[call.state]?.[1];
  if (call.inDoubt && call.state !== "started") note = IN_DOUBT;
  const codeLines = call.code?.replace(/\n$/, "").split("\n");
  const sections = [
    ...call.questions.map(questionSection),
    ["Arguments", call.arguments && source("pre", "", call.arguments)],
    ["Code", codeLines && element("pre", "code", ...codeLines.map((line) => source("span", "", `${line}\n`)))],
    ["Content", call.text && proseOrSource("pre", call.text)],
  ];
  details.replaceChildren(
    close,
    element("h2", "", call.name),
    note ? element("p", "", note) : "",
    factsOf(call),
    ...sections.flatMap(([heading, body]) => (body ? [element("h3", "", heading), body] : [])),
  );
  details.scrollTop = 0;
}

function select(call) {
  if (details.contains(document.activeElement)) scroller.focus();
  selected = call;
  details.hidden = !call;
  if (call) showDetails(call);
  scroller.setAttribute("aria-activedescendant", call ? `call-${call.number + 1}` : "");
  layOut();
}

// The height of a row depends on the room for it, which the details take from.
function layOut() {
  const topLine = scroller.scrollTop / rowHeight;
  rowHeight = byId("ruler").offsetHeight;
  sheet.style.height = `${lines.length * rowHeight}px`;
  scroller.scrollTop = topLine * rowHeight;
  revealSelected();
  redraw();
}

const selectFromAddress = () => select(calls[location.hash.slice(1) - 1]);
const lineAt = (event) => lines[Math.floor((event.clientY - sheet.getBoundingClientRect().top) / rowHeight)];
const timeAt = (x) => from + ((x - axis.getBoundingClientRect().left) / axis.clientWidth) * span;

// Rows are replaced at every draw, so clicks are told from drags here, and not by the rows.
let pressed;
let pressedLine;
const isDrag = (event) => Math.abs(event.clientX - pressed.clientX) > 4;
sheet.onpointerdown = (event) => {
  if (event.button !== 0) return;
  pressed = event;
  pressedLine = lineAt(event);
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
  else if (pressedLine?.phases && !isSecondClick) select(pressedLine);
};
sheet.onlostpointercapture = () => {
  pressed = undefined;
  byId("selection").hidden = true;
};

// The first click of a double-click opens the details, so the second may land on them, or on a row that has moved.
let firstClicked;
let isSecondClick = false;
document.addEventListener("pointerdown", () => (isSecondClick = false), true);
document.addEventListener("mousedown", (event) => {
  if (event.detail === 1) firstClicked = isOnSheet(event) ? pressedLine : undefined;
  isSecondClick = event.detail > 1 && firstClicked !== undefined;
  if (isSecondClick) event.preventDefault();
  // Not on "dblclick", which never comes if a draw replaces the pressed row before the button is released.
  const line = event.detail === 2 && event.button === 0 && (firstClicked ?? (isOnSheet(event) && lineAt(event)));
  if (line) zoomTo(line);
});
const isOnSheet = (event) => event.composedPath().includes(sheet);
function ignoreSecondClick(event) {
  if (event.detail < 2 || !isSecondClick) return;
  event.preventDefault();
  event.stopPropagation();
}
document.addEventListener("click", ignoreSecondClick, true);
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
  if (event.key === "Enter" && selected) zoomTo(selected);
  const page = Math.max(Math.floor(scroller.clientHeight / rowHeight) - 2, 1);
  const steps = { ArrowUp: -1, ArrowDown: 1, PageUp: -page, PageDown: page, Home: -Infinity, End: Infinity };
  const step = steps[event.key];
  if (!step || lines.length === 0) return;
  event.preventDefault();
  const edge = selected?.line === undefined ? undefined : selected.line + (step > 0 ? selected.height - 1 : 0);
  const start = edge ?? Math.ceil(scroller.scrollTop / rowHeight) - Math.sign(step);
  // The first line is a heading, and no heading is last or next to another.
  const line = Math.min(Math.max(start + step, 1), lines.length - 1);
  select(lines[line].phases ? lines[line] : lines[line + Math.sign(step)]);
};
scroller.parentNode.onkeydown = (event) => {
  if (event.key === "Escape") select();
};
scroller.onscroll = byId("follow").onchange = redraw;
byId("filter").oninput = byId("failures").onchange = applyFilter;
byId("reset").onclick = () => zoom(0, total);
window.onhashchange = selectFromAddress;
new ResizeObserver(layOut).observe(scroller);

document.title = byId("title").textContent = title;
const tally = (field) => calls.filter((call) => call[field]).length.toLocaleString("en");
byId("summary").textContent = [
  `${count(calls.length, "call", "calls")} in ${count(headings, "batch", "batches")}`,
  `${tally("failed")} failed`,
  ...(calls.some((call) => call.suspended) ? [`${tally("suspended")} suspended`] : []),
  ...(calls.some((call) => call.state) ? [`${tally("state")} open`] : []),
  `${duration(total)} busy`,
].join(" · ");
byId("follow").checked = calls.length > 200;
fit(0, total);
applyFilter();
selectFromAddress();
draw();
