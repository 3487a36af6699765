// Asks the server about the controls' state, and shows its answers.

import { loadState, readState, saveState, showParts, watch } from "./controls.js";
import { HeatMap } from "./heatmap.js";
import { pictures } from "./pictures.js";
import { asJson, attentionRequest, biasRequest } from "./request.js";
import { Refusal, Server } from "./server.js";
import { copy, languages } from "./snippets.js";

const GRACE_MS = 300; // that an update has to finish before a newer one drops it, so a drag shows frames
const RETRY_MS = 1000;
const PASSING = [0, 429, 502, 503]; // statuses that may be gone on another try

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
const server = new Server();
const maps = ["mask", "tiles", "bias", "probs"].map((name) => [name, new HeatMap(byId(`${name}-map`))]);

let running = null; // the one update that may draw
let timer = null; // of the next
let shown = null; // the answers on the page
let language = "python";
let notice = ""; // about the address, until a control changes

function refresh() {
  main.ariaBusy = true;
  clearTimeout(timer);
  timer = null;
  if (running && performance.now() - running.began < GRACE_MS) timer = setTimeout(refresh, 15);
  else update();
}

async function update() {
  running?.abort();
  const mine = (running = Object.assign(new AbortController(), { began: performance.now() }));
  const outcome = await ask(readState(), mine.signal).catch((error) => error);
  if (mine !== running) return;
  running = null;
  const failure = outcome instanceof Error ? outcome : null;
  showError(failure);
  if (!failure) show(outcome);
  if (timer) return; // the controls have moved on
  if (!failure) for (const spec of ["mask", "bias"]) showParts(spec, outcome.explained[spec]);
  if (PASSING.includes(failure?.status)) timer = setTimeout(refresh, RETRY_MS);
  main.ariaBusy = false;
  saveState();
}

async function ask(state, signal) {
  const { mask, bias: biasText, sq, sk } = state;
  server.key = byId("key").value.trim();
  const explained = await server.get("v1/explain", { mask, bias: biasText, sq, sk }, signal);
  const request = attentionRequest(state, explained);
  const tiled = (name, rows, keys) => server.get("v1/tiles", { mask, sq, sk, tile_rows: rows, tile_keys: keys }, signal, name);
  const [info, pairs, tiles, attention, bias] = await Promise.all([
    server.get("v1/info", {}, signal),
    tiled("pairs", 1, 1),
    tiled("tiles", ...state.tile.split("x")),
    server.attend(asJson(request), signal, "attention"),
    explained.bias === "n" ? null : server.attend(asJson(biasRequest(state, explained)), signal, "bias"),
  ]);
  return { state, request, explained, info, pairs, tiles, attention, bias, keyed: Boolean(server.key) };
}

function show(answers) {
  shown = answers;
  const { version, device, backend } = answers.info;
  byId("info").textContent = `${version} on ${device}${backend === device ? "" : `, ${backend}`}`;
  const drawn = pictures(answers);
  for (const [name, map] of maps) map.show(drawn[name]);
  showSnippet();
}

// Beside the field that it is about, or else above the pictures.
function showError(error) {
  let message = error?.message ?? "";
  let field = error instanceof Refusal && error.status === 422 ? message.match(/\b(mask|bias)/)?.[1] : null;
  if (error?.status === 401) {
    [field, message] = ["key", server.key ? "This is not the server's key." : "This server needs its API key."];
    if (byId("access").hidden) {
      byId("access").hidden = false;
      byId("key").focus();
    }
  }
  if (PASSING.includes(error?.status)) message += " (trying again)";
  for (const name of ["key", "mask", "bias"]) {
    byId(name).ariaInvalid = name === field;
    say(`${name}-error`, name === field ? message : "");
  }
  say("error", (!field && message) || notice);
  main.classList.toggle("stale", Boolean(error));
  byId("copy").disabled = Boolean(error);
}

function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text; // or a screen reader says it again
}

const snippet = () => languages[language](shown.request, new URL(".", location).href.slice(0, -1), shown.keyed);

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
if (unusable.length) notice = `In the address, ${unusable.slice(0, 5).join("; ")}.`;
watch(() => {
  notice = "";
  refresh();
});
refresh();
