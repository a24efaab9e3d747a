// What the conversation's page and the operator's page share.

export const $ = (id) => document.getElementById(id);

const POLL_MS = 300;
const SETTLE_MS = 800;
const RIGHT_TO_LEFT_WORDS = /([\u0590-\u08ff]+(?: [\u0590-\u08ff]+)*)/;

// Whatever a user, model or tool wrote goes in as text, never as HTML.
export function add(parent, tag, text, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }, properties));
}

// Right-to-left words are set apart, or the values and brackets between them would change places.
export function addData(parent, text, className) {
  const paragraph = add(parent, "p", "", { className });
  for (const part of text.split(RIGHT_TO_LEFT_WORDS)) add(paragraph, "bdi", part);
  return paragraph;
}

export async function request(method, path, body) {
  const options = { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, { ...options, signal: AbortSignal.timeout(15_000) }).catch(() => {
    throw new Error("The service cannot be reached.");
  });
  if (response.ok) return response.status === 204 ? null : response.json();
  const { detail } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(detail ?? response.statusText), { status: response.status });
}

// Does what the user asked for, and shows why if that fails.
export async function attempt(action) {
  $("problem").textContent = "";
  try {
    await action();
  } catch (error) {
    $("problem").textContent = error.message;
  }
}

// The service has all the state, so a reload, a second tab and another worker all show the same.
export async function follow(path, show) {
  for (;;) {
    try {
      show(await request("GET", path));
      $("offline").textContent = "";
    } catch (error) {
      $("offline").textContent = error.status ? error.message : "Reconnecting…";
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

// Fills an element anew only when its data has changed, which keeps the focus and the selection.
const shown = new Map();
export function update(id, data, fill) {
  const json = JSON.stringify(data);
  if (shown.get(id) === json) return;
  shown.set(id, json);
  $(id).replaceChildren();
  fill($(id));
}

// When a card goes, the next moves up under the pointer. So after any answer or move, no button works for a moment.
let settling;
let cards = [];
function holdButtons() {
  $("questions").disabled = true;
  clearTimeout(settling);
  settling = setTimeout(() => ($("questions").disabled = false), SETTLE_MS);
}

export function showQuestions(items, sendAnswer, origin) {
  update("questions", items, (list) => {
    if (!cards.length || cards.some((id, place) => items[place]?.id !== id)) holdButtons();
    cards = items.map(({ id }) => id);
    for (const item of items) {
      const card = add(list, "div", "", { className: "question" });
      if (origin) addData(card, origin(item), "origin");
      addData(card, `${item.name} ${JSON.stringify(item.arguments)}\n${item.reason}`, "");
      for (const [label, answer] of [["Approve", "allowed-once"], ["Reject", "rejected"]]) {
        add(card, "button", label).onclick = (event) => {
          if (event.detail > 1) return;
          holdButtons();
          attempt(() => sendAnswer(encodeURIComponent(item.id), answer));
        };
      }
    }
  });
}
