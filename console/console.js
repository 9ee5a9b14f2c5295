// The relay's web console. It polls the HTTP API once a second, and can follow one channel's messages.
//
// Everything that comes from the database goes into the page as text nodes, never as markup.

/**
 * @typedef {{shard: number, leader: ?string, feed: ?string, backlog: number, oldest_seconds: number,
 *            held_channels: number, last_error: ?string}} Shard
 * @typedef {{name: string, paused: boolean, delivered: number, backlog: number, oldest_seconds: number,
 *            shards: Shard[]}} Sink
 * @typedef {{time: string, sinks: Sink[], problems: {problem: string, fix: string}[]}} Status
 * @typedef {{id: number, sink: string, channel: string, state: string, waiting: number, error: string}} DeadLetter
 * @typedef {{time: number, delivered: number, rate: number, lag: number}} Sample
 */

const HUES = ["#2f7de1", "#e08a1e", "#9b5de5", "#12a594", "#e5484d", "#7d8590"];
const MAX_CHART_MILLISECONDS = 15 * 60_000;
const MAX_EVENTS = 100;
const MAX_PAYLOAD_CHARACTERS = 2000;

/** Each sink's points on the charts. @type {Map<string, Sample[]>} */
const samples = new Map();
/** What each list shows now, as JSON, by element id. @type {Map<string, string>} */
const shown = new Map();
let following = new AbortController();

/** @param {string} id @returns {HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
/** @param {string} id @returns {string} */
const inputValue = (id) => /** @type {HTMLInputElement} */ (byId(id)).value;
/** @param {number} value @returns {string} */
const compact = (value) => value.toLocaleString("en", { notation: "compact", maximumFractionDigits: 1 });
/** @param {number} index @returns {string} */
const hue = (index) => HUES[index % HUES.length];
/** @param {unknown} error @returns {string} */
const errorText = (error) => (error instanceof Error ? error.message : String(error));
/** @param {number} milliseconds @returns {Promise<void>} */
const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

/** @param {string} tag @param {string} className @param {(Node | string)[]} children @returns {HTMLElement} */
function element(tag, className, ...children) {
  const created = Object.assign(document.createElement(tag), { className });
  created.append(...children);
  return created;
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {string} text @returns {Element} */
function svgElement(tag, attributes, text = "") {
  const created = document.createElementNS(byId("lag").namespaceURI, tag);
  Object.entries(attributes).forEach(([name, value]) => created.setAttribute(name, String(value)));
  created.textContent = text;
  return created;
}

/**
 * Redraws a list only when its items have changed, because redrawing loses the user's text selection and focus.
 * @template T @param {string} id @param {T[]} items @param {(item: T, index: number) => Node} draw @param {string} none
 */
function drawList(id, items, draw, none = "") {
  const content = JSON.stringify(items);
  if (shown.get(id) === content) return;
  shown.set(id, content);
  byId(id).replaceChildren(...(items.length || !none ? items.map(draw) : [element("small", "", none)]));
}

class HttpError extends Error {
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
  throw new HttpError(response.status, body.error);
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
      svgElement("line", { x1: 40, x2: 595, y1: y(value), y2: y(value) }),
      svgElement("text", { x: 34, y: y(value) + 4, "text-anchor": "end" }, compact(value)),
    ]),
    svgElement("text", { x: 40, y: 164 }, `${ago} ago`),
    svgElement("text", { x: 595, y: 164, "text-anchor": "end" }, "now"),
    ...series.map((points, index) => {
      const line = points.slice(1).map((point) => `${x(point.time)},${y(point[measure])}`);
      return svgElement("polyline", { stroke: hue(index), points: line.join(" ") });
    }),
  );
}

/** @param {Sink} sink @param {number} time */
function sample({ name, delivered, oldest_seconds: lag }, time) {
  const start = time - MAX_CHART_MILLISECONDS;
  const points = (samples.get(name) ?? []).filter((point) => point.time > start && point.time < time);
  const last = points.at(-1);
  const rate = last ? Math.max(0, (1000 * (delivered - last.delivered)) / (time - last.time)) : 0;
  samples.set(name, [...points, { time, delivered, rate, lag }]);
}

/** @param {Shard} shard @param {boolean} paused @returns {HTMLElement} */
function drawShard(shard, paused) {
  const failing = shard.last_error || (!shard.leader && !paused);
  const late = paused || shard.held_channels > 0 || shard.oldest_seconds > 5;
  const backlog = shard.backlog ? `${compact(shard.backlog)} pending` : "";
  const state = shard.held_channels ? `${shard.held_channels} held` : backlog;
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

/** @param {DeadLetter} letter @returns {HTMLElement} */
function drawDeadLetter(letter) {
  const buttons = ["Retry", "Discard"].map((label) => {
    const action = label.toLowerCase();
    const button = element("button", action, label);
    button.onclick = async () => {
      const question = `Permanently delete dead letter ${letter.id}? Its message will not be delivered.`;
      if (action === "discard" && !confirm(question)) return;
      const marked = request(`dead-letters/${letter.id}/${action}`, { method: "POST" });
      byId("outcome").textContent = await marked.then(() => `${action} requested for dead letter ${letter.id}`, errorText);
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
  /** @type {{letters: DeadLetter[], more: boolean}} */
  const { letters, more } = await (await request("dead-letters")).json();
  const now = Date.parse(time);
  sinks.forEach((sink) => sample(sink, now));
  chart("throughput", "rate", sinks, now);
  chart("lag", "lag", sinks, now);
  drawList("problems", problems, ({ problem, fix }) => element("li", "", problem, element("code", "", fix)));
  drawList("sinks", sinks, drawSink, "No sink has run yet.");
  drawList("letters", letters, drawDeadLetter, "None.");
  if (more) byId("outcome").textContent = `showing the first ${letters.length}`;
  const found = problems.length === 1 ? "1 problem needs attention" : `${problems.length} problems need attention`;
  showHealth(problems.length ? "late" : "good", problems.length ? found : "nothing needs attention");
  [byId("main").hidden, byId("login").hidden] = [false, true];
}

/** @param {string} className @param {string} textContent */
function showHealth(className, textContent) {
  Object.assign(byId("health"), { className, textContent });
}

/**
 * Shows one message. Its payload is cut out of the envelope's text, because JSON.parse would round large numbers.
 * A header can be named "data" too, so the payload is the first such field that is at the envelope's top level.
 * @param {string} envelope
 */
function showEvent(envelope) {
  /** @type {{offset: number, time: string, key?: string, type?: string, removed?: boolean}} */
  const { offset, time, key, type, removed } = JSON.parse(envelope);
  const start = /,"data(?:_base64)?":(?=.)/g;
  const isTopLevel = (/** @type {RegExpExecArray} */ found) => isJson(`${envelope.slice(0, found.index)}}`);
  const found = envelope.matchAll(start).find(isTopLevel);
  const payload = found ? envelope.slice(found.index + found[0].length, -1) : "";
  const facts = [`#${offset}`, new Date(time).toLocaleTimeString(), type, key, removed && "removed"].filter(Boolean);
  const cut = payload.length > MAX_PAYLOAD_CHARACTERS ? `${payload.slice(0, MAX_PAYLOAD_CHARACTERS)}…` : payload;
  byId("events").prepend(element("li", "", element("small", "", facts.join(" · ")), element("code", "", cut)));
  byId("events").children[MAX_EVENTS]?.remove();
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
 * Parses server-sent events. The built-in EventSource cannot be used, because it cannot send an Authorization header.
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

/**
 * Shows a channel's last ten messages and then each new one. After a disconnect it resumes from the last event's id,
 * and if the relay can no longer resume from there, it starts again with the last ten.
 * @param {string} channel @param {AbortSignal} signal
 */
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
      if (error instanceof HttpError && error.status === 410) last = "";
      if (!signal.aborted) byId("following").textContent = errorText(error);
    }
    await sleep(1000);
  }
}

byId("follow").onsubmit = (event) => {
  event.preventDefault();
  following.abort();
  following = new AbortController();
  follow(inputValue("channel"), following.signal);
};

byId("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", inputValue("token").replace(/[^!-~]/g, ""));
};

for (;;) {
  await refresh().catch((error) => {
    const unauthorized = error instanceof HttpError && error.status === 401;
    if (unauthorized) [byId("main").hidden, byId("login").hidden] = [true, false];
    const tokenProblem = sessionStorage.getItem("token") ? "wrong token" : "token required";
    showHealth("bad", unauthorized ? tokenProblem : errorText(error));
  });
  await sleep(1000);
}
