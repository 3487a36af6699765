// Asks the server about the controls' state, and shows its answers.

import { loadState, readState, saveState, specs, tidy, watch } from "./controls.js";
import { say, showError } from "./errors.js";
import { HeatMap } from "./heatmap.js";
import { pictures } from "./pictures.js";
import { asJson, attentionRequest, biasRequest, headRequest, MOST_COMPUTED } from "./request.js";
import { Refusal, Server } from "./server.js";
import { copy, languages } from "./snippets.js";

const GRACE_MS = 300; // that an update has to finish before a newer one drops it, so a drag shows frames
const LATE_MS = 400; // after which the old pictures fade
const PATIENCE_MS = 15_000; // for an update; it doubles each time that it runs out, so a slow link gets through
const RETRY_MS = 1000;
const PASSING = [0, 429, 502, 503, 504]; // statuses that may be gone on another try
const CELLS = 256; // a side of a picture that is scaled down

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
const server = new Server();
const maps = ["mask", "tiles", "bias", "probs"].map((name) => [name, new HeatMap(byId(`${name}-map`))]);

let running = null; // the one update that may draw
let timer = null; // of the next
let lateTimer = null;
let patience = PATIENCE_MS;
let shown = null; // the answers on the page
let language = "python";

function refresh() {
  main.ariaBusy = byId("copy").disabled = true;
  lateTimer ??= setTimeout(() => {
    lateTimer = null;
    main.classList.add("late");
    saveState(); // not at each change: Safari allows a page only 100 in 10 s
  }, LATE_MS);
  clearTimeout(timer);
  timer = null;
  if (running && performance.now() - running.began < GRACE_MS) timer = setTimeout(refresh, 15);
  else update();
}

async function update() {
  running?.abort();
  const mine = (running = Object.assign(new AbortController(), { began: performance.now() }));
  const deadline = setTimeout(() => {
    if (mine === running) patience *= 2;
    mine.abort();
  }, patience);
  const outcome = await ask(mine.signal).catch((error) => error);
  clearTimeout(deadline);
  if (mine !== running) return;
  running = null;
  clearTimeout(lateTimer);
  lateTimer = null;
  const failure = outcome instanceof Error ? outcome : null;
  main.classList.remove("late");
  main.classList.toggle("stale", Boolean(failure));
  showError(...explanationOf(failure));
  if (!failure) show(outcome);
  if (timer) return; // the controls have moved on
  if (PASSING.includes(failure?.status)) timer = setTimeout(refresh, RETRY_MS);
  main.ariaBusy = false;
  byId("copy").disabled = Boolean(failure);
  saveState();
}

async function ask(signal) {
  server.key = byId("key").value.trim();
  await Promise.all(Object.values(specs).map((spec) => spec.read((text, sk) => canonical(spec.name, text, sk, signal))));
  tidy();
  const state = readState();
  const { mask, bias: biasText, sq, sk } = state;
  const explained = await server.get("v1/explain", { mask, bias: biasText, sq, sk }, signal);
  const tiled = (name, [rows, keys], more) =>
    server.get("v1/tiles", { mask, sq, sk, tile_rows: rows, tile_keys: keys, ...more }, signal, name);
  const cell = [sq, sk].map((length) => (length <= MOST_COMPUTED ? 1 : Math.ceil(length / CELLS)));
  const isComputed = Math.max(sq, sk) <= MOST_COMPUTED;
  const attend = (name, request) => server.attend(asJson(request(state, explained)), signal, name);
  const [info, pairs, tiles, attention, bias] = await Promise.all([
    server.get("v1/info", {}, signal),
    tiled("pairs", cell),
    tiled("tiles", state.tile.split("x"), { picture_size: CELLS }),
    isComputed ? attend("attention", headRequest) : null,
    isComputed && explained.bias !== "n" ? attend("bias", biasRequest) : null,
  ]);
  const request = isComputed ? attentionRequest(state, explained) : null;
  return { state, request, explained, info, pairs, tiles, attention, bias, cells: CELLS, keyed: Boolean(server.key) };
}

async function canonical(name, text, sk, signal) {
  try {
    return (await server.get("v1/explain", { [name]: text, sq: 1, sk }, signal, `${name} alone`))[name];
  } catch (error) {
    if (error.status === 422) return null; // the whole state is asked about next, and that shows the error
    throw error;
  }
}

function show(answers) {
  shown = answers;
  patience = PATIENCE_MS;
  const { version, device, backend } = answers.info;
  byId("info").textContent = `${version} on ${device}${backend === device ? "" : `, ${backend}`}`;
  const drawn = pictures(answers);
  for (const [name, map] of maps) map.show(drawn[name]);
  showSnippet();
}

// The field that an error is about, if any, and its text.
function explanationOf(error) {
  if (!(error instanceof Refusal)) return [null, error?.message ?? ""];
  if (error.status === 422) return [error.message.match(/\b(mask|bias)/)?.[1] ?? null, error.message];
  if (error.status !== 401) return [null, error.message + (PASSING.includes(error.status) ? " (trying again)" : "")];
  if (byId("access").hidden) {
    byId("access").hidden = false;
    byId("key").focus();
  }
  return ["key", server.key ? "This is not the server's key." : "This server needs its API key."];
}

const snippet = () => languages[language](shown, new URL(".", location).href.slice(0, -1));

function showSnippet() {
  if (shown) byId("snippet").textContent = snippet().shown;
  say("copied", "");
}

const tabs = document.querySelectorAll("[data-language]");
for (const tab of tabs) {
  tab.addEventListener("click", () => {
    language = tab.dataset.language;
    for (const other of tabs) other.ariaPressed = other === tab;
    showSnippet();
  });
}

byId("copy").addEventListener("click", async () => {
  const { whole } = snippet();
  if (await copy(whole)) return say("copied", "Copied");
  byId("snippet").textContent = whole;
  getSelection().selectAllChildren(byId("snippet"));
  say("copied", "The browser would not copy: the text is selected for you");
});

// The key lasts as long as the tab. A browser may forbid storage, and then it lasts until a reload.
try {
  byId("key").value = sessionStorage.getItem("attnd-key") ?? "";
  byId("access").hidden = !byId("key").value;
  byId("key").addEventListener("input", () => sessionStorage.setItem("attnd-key", byId("key").value));
} catch {}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => shown && show(shown));
const unusable = loadState();
if (unusable.length) say("notice", `In the address, ${unusable.slice(0, 5).join("; ")}.`);
watch(() => {
  say("notice", "");
  refresh();
});
refresh();
