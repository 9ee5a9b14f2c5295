// Whatever comes from the database is put into the page as text nodes, never as markup.

/**
 * @typedef {{shard: number, leader: ?string, feed: ?string, backlog: number, oldest_seconds: number,
 *            held_channels: number, last_error: ?string}} Shard
 * @typedef {{name: string, paused: boolean, delivered: number, backlog: number, oldest_seconds: number,
 *            shards: Shard[]}} Sink
 * @typedef {{time: string, sinks: Sink[], problems: {problem: string, fix: string}[]}} Status
 * @typedef {{id: number, sink: string, channel: string, state: string, waiting: number, error: string}} Letter
 * @typedef {{time: number, delivered: number, rate: number, lag: number}} Sample
 */

const HUES = ["#2f7de1", "#e08a1e", "#9b5de5", "#12a594", "#e5484d", "#7d8590"];
const LONGEST_WINDOW = 15 * 60_000;
const MOST_EVENTS = 100;
const MOST_CHARACTERS = 2000;

/** @type {Map<string, Sample[]>} */
const samples = new Map();
/** @type {Map<string, string>} */
const shown = new Map();
let following = new AbortController();

/** @param {string} id @returns {HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @param {string} id @returns {string} */
const typed = (id) => /** @type {HTMLInputElement} */ (byId(id)).value;
/** @param {number} value @returns {string} */
const compact = (value) => value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });
/** @param {number} index @returns {string} */
const hue = (index) => HUES[index % HUES.length];
/** @param {unknown} error @returns {string} */
const reason = (error) => (error instanceof Error ? error.message : String(error));
/** @param {number} milliseconds @returns {Promise<void>} */
const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

/** @param {string} tag @param {string} className @param {(Node | string)[]} children @returns {HTMLElement} */
function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {string} text @returns {Element} */
function shape(tag, attributes, text = "") {
  const made = document.createElementNS(byId("lag").namespaceURI, tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, String(value)));
  made.textContent = text;
  return made;
}

/**
 * Redraws a list only when it has changed, so that a selection or a focus in it lasts.
 * @template T @param {string} id @param {T[]} items @param {(item: T, index: number) => Node} draw @param {string} none
 */
function fill(id, items, draw, none = "") {
  const content = JSON.stringify(items);
  if (shown.get(id) === content) return;
  shown.set(id, content);
  byId(id).replaceChildren(...(items.length || !none ? items.map(draw) : [element("small", "", none)]));
}

class Refused extends Error {
  /** @param {number} status @param {string} message */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** @param {string} path @param {RequestInit} options @returns {Promise<Response>} */
async function request(path, options = {}) {
  const headers = new Headers(options.headers);
  const token = sessionStorage.getItem("token");
  if (token) headers.set("authorization", `Bearer ${token}`);
  const response = await fetch(`v1/${path}`, { signal: AbortSignal.timeout(10_000), ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({ error: response.statusText }));
  throw new Refused(response.status, body.error);
}

/** @param {string} id @param {"rate" | "lag"} measure @param {Sink[]} sinks @param {number} now */
function chart(id, measure, sinks, now) {
  const series = sinks.map((sink) => samples.get(sink.name) ?? []);
  const span = Math.max(30_000, ...series.map((points) => now - points[0].time));
  const peak = Math.max(1, ...series.map((points) => Math.max(...points.map((point) => point[measure]))));
  const unit = 10 ** Math.floor(Math.log10(peak));
  const top = Math.ceil(peak / unit) * unit;
  const y = (/** @type {number} */ value) => 145 - (135 * value) / top;
  const x = (/** @type {number} */ time) => 595 - (555 * (now - time)) / span;
  const ago = span < 120_000 ? `${Math.round(span / 1000)} s` : `${Math.round(span / 60_000)} min`;
  byId(id).replaceChildren(
    ...[0, top / 2, top].flatMap((value) => [
      shape("line", { x1: 40, x2: 595, y1: y(value), y2: y(value) }),
      shape("text", { x: 34, y: y(value) + 4, "text-anchor": "end" }, compact(value)),
    ]),
    shape("text", { x: 40, y: 164 }, `${ago} ago`),
    shape("text", { x: 595, y: 164, "text-anchor": "end" }, "now"),
    ...series.map((points, index) => {
      const line = points.slice(1).map((point) => `${x(point.time)},${y(point[measure])}`);
      return shape("polyline", { stroke: hue(index), points: line.join(" ") });
    }),
  );
}

/** @param {Sink} sink @param {number} time */
function sample({ name, delivered, oldest_seconds: lag }, time) {
  const points = (samples.get(name) ?? []).filter((point) => point.time > time - LONGEST_WINDOW && point.time < time);
  const last = points.at(-1);
  const rate = last ? Math.max(0, (1000 * (delivered - last.delivered)) / (time - last.time)) : 0;
  samples.set(name, [...points, { time, delivered, rate, lag }]);
}

/** @param {Shard} shard @param {boolean} paused @returns {HTMLElement} */
function drawShard(shard, paused) {
  const failing = shard.last_error || (!shard.leader && !paused);
  const late = paused || shard.held_channels > 0 || shard.oldest_seconds > 5;
  const state = shard.held_channels ? `${shard.held_channels} held` : shard.backlog ? `${compact(shard.backlog)} pending` : "";
  const cell = element(
    "div",
    `shard ${failing ? "bad" : late ? "late" : "good"}`,
    element("b", "", `#${shard.shard}`),
    shard.last_error ? "failing" : state || (shard.feed ?? ""),
    element("small", "", shard.leader ?? (paused ? "paused" : "no leader")),
  );
  cell.title = [shard.leader, shard.feed, shard.last_error].filter(Boolean).join("\n");
  return cell;
}

/** @param {Sink} sink @param {number} index @returns {HTMLElement} */
function drawSink(sink, index) {
  const totals = element("small", "", `${compact(sink.delivered)} delivered, ${compact(sink.backlog)} pending`);
  const shards = element("div", "shards", ...sink.shards.map((shard) => drawShard(shard, sink.paused)));
  const row = element("div", "sink", element("div", "", element("h3", "", sink.name), totals), shards);
  row.style.setProperty("--hue", hue(index));
  return row;
}

/** @param {Letter} letter @returns {HTMLElement} */
function drawLetter(letter) {
  const buttons = ["Retry", "Discard"].map((label) => {
    const action = label.toLowerCase();
    const button = element("button", action, label);
    button.onclick = async () => {
      if (action === "discard" && !confirm(`Permanently delete dead letter ${letter.id}? Its message will not be delivered.`)) return;
      const marked = request(`dead-letters/${letter.id}/${action}`, { method: "POST" });
      byId("outcome").textContent = await marked.then(() => `${action} requested for dead letter ${letter.id}`, reason);
    };
    return button;
  });
  const facts = element("small", "", ` sink ${letter.sink}, ${letter.state}, ${letter.waiting} waiting behind it`);
  const text = element("div", "", element("b", "", letter.channel), facts, element("p", "bad", letter.error));
  return element("li", "", text, ...buttons);
}

async function refresh() {
  /** @type {Status} */
  const { time, sinks, problems } = await (await request("status")).json();
  /** @type {{letters: Letter[], more: boolean}} */
  const { letters, more } = await (await request("dead-letters")).json();
  const now = Date.parse(time);
  sinks.forEach((sink) => sample(sink, now));
  chart("throughput", "rate", sinks, now);
  chart("lag", "lag", sinks, now);
  fill("problems", problems, ({ problem, fix }) => element("li", "", problem, element("code", "", fix)));
  fill("sinks", sinks, drawSink, "No sink has run yet.");
  fill("letters", letters, drawLetter, "None.");
  if (more) byId("outcome").textContent = `showing the first ${letters.length}`;
  const found = problems.length === 1 ? "1 problem needs attention" : `${problems.length} problems need attention`;
  report(problems.length ? "late" : "good", problems.length ? found : "nothing needs attention");
  [byId("main").hidden, byId("login").hidden] = [false, true];
}

/** @param {string} className @param {string} textContent */
function report(className, textContent) {
  Object.assign(byId("health"), { className, textContent });
}

/** The payload is cut from the envelope's text, since parsing would round its numbers. @param {string} envelope */
function showEvent(envelope) {
  /** @type {{offset: number, time: string, key?: string, type?: string, removed?: boolean}} */
  const { offset, time, key, type, removed } = JSON.parse(envelope);
  const start = /,"data(?:_base64)?":(?=.)/g;
  const isOuter = (/** @type {RegExpExecArray} */ found) => isJson(`${envelope.slice(0, found.index)}}`);
  const found = envelope.matchAll(start).find(isOuter);
  const payload = found ? envelope.slice(found.index + found[0].length, -1) : "";
  const facts = [`#${offset}`, new Date(time).toLocaleTimeString(), type, key, removed && "removed"].filter(Boolean);
  const cut = payload.length > MOST_CHARACTERS ? `${payload.slice(0, MOST_CHARACTERS)}…` : payload;
  byId("events").prepend(element("li", "", element("small", "", facts.join(" · ")), element("code", "", cut)));
  byId("events").children[MOST_EVENTS]?.remove();
}

/** @param {string} text @returns {boolean} */
function isJson(text) {
  try {
    return Boolean(JSON.parse(text));
  } catch {
    return false;
  }
}

/**
 * EventSource cannot send the token, so the stream is read by hand.
 * @param {Response} response @returns {AsyncGenerator<Record<string, string | undefined>>}
 */
async function* eventsOf(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", chunk = await reader?.read(); chunk?.value; chunk = await reader?.read()) {
    const blocks = (rest + chunk.value).split("\n\n");
    rest = blocks.pop() ?? "";
    yield* blocks.map((block) => Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s))));
  }
}

/** @param {string} channel @param {AbortSignal} signal */
async function follow(channel, signal) {
  const path = `channels/${encodeURIComponent(channel)}`;
  let last = "";
  while (!signal.aborted) {
    try {
      if (!last) {
        const { publications } = await (await request(`${path}/history?newest_first=true&max_rows=10`, { signal })).json();
        last = `:${(publications.at(-1)?.offset ?? 1) - 1}`;
        if (!publications.length) last = "";
        byId("events").replaceChildren();
      }
      const response = await request(`${path}/events`, { signal, headers: { "last-event-id": last } });
      byId("following").textContent = `following ${channel}`;
      for await (const { event, id, data } of eventsOf(response)) {
        last = event === "lost" ? "" : (id ?? last);
        if (data && !event) showEvent(data);
      }
    } catch (error) {
      if (error instanceof Refused && error.status === 410) last = "";
      if (!signal.aborted) byId("following").textContent = reason(error);
    }
    await sleep(1000);
  }
}

byId("follow").onsubmit = (event) => {
  event.preventDefault();
  following.abort();
  following = new AbortController();
  follow(typed("channel"), following.signal);
};

byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", typed("token").replace(/[^!-~]/g, ""));
};

for (;;) {
  await refresh().catch((error) => {
    const locked = error instanceof Refused && error.status === 401;
    if (locked) [byId("main").hidden, byId("login").hidden] = [true, false];
    report("bad", locked ? (sessionStorage.getItem("token") ? "wrong token" : "token required") : reason(error));
  });
  await sleep(1000);
}
