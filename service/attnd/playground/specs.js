// A mask's or a bias's text, and the controls for its parts. The text is the truth. The server reads it, the
// parts show its canonical form, and a change to a part writes new text.

import { parseCount } from "./counts.js";

export class Spec {
  #fields = null; // the parts' values, or null if the text is no spec
  #readFrom = null; // the text that they stand for
  #edits = {}; // made to the parts before the server had read the text

  constructor(name) {
    this.name = name;
    this.input = document.getElementById(name);
    this.box = document.getElementById(`${name}-parts`);
    this.#show({});
    this.input.addEventListener("input", () => (this.#edits = {}));
    this.box.addEventListener("input", ({ target }) => {
      const value = target.tagName === "SELECT" ? target.value : parseCount(target.value);
      if (value === null) return;
      this.#edits[target.dataset.part] = { true: true, false: false }[value] ?? value;
      if (this.#readFrom === this.text) this.#write();
    });
  }

  // Errors quote a spec, as in "b", and a phone curls the quotes that are typed.
  get text() {
    const typed = this.input.value.replace(/[“”]/g, '"').replace(/[‘’]/g, "'").trim();
    return typed.replace(/^(["'])(.*)\1$/, "$2");
  }

  get fields() {
    return this.#readFrom === this.text ? this.#fields : null;
  }

  // `explain(text, sk)` gives the canonical form for one row, or null if the server refuses it.
  async read(explain) {
    const { text } = this;
    if (text === this.#readFrom) return;
    const aligned = await explain(text, 2); // a mask with no alignment is taken only for a square
    const canonical = aligned ?? (await explain(text, 1));
    if (text !== this.text) return;
    this.#readFrom = text;
    this.#fields = canonical && { ...fieldsOf(canonical), ...(aligned ? {} : { align: "" }) };
    this.#write();
    this.box.inert = !canonical;
    if (canonical) this.#show(this.#fields);
  }

  #write() {
    const edits = Object.entries(this.#edits).filter(([part]) => part in (this.#fields ?? {}));
    this.#edits = {};
    if (!edits.length) return;
    Object.assign(this.#fields, Object.fromEntries(edits));
    this.input.value = this.#readFrom = textOf(this.#fields);
  }

  #show(fields) {
    for (const control of this.box.querySelectorAll("[data-part]")) {
      const value = fields[control.dataset.part];
      control.parentElement.hidden = value === undefined;
      if (value !== undefined) control.value = String(value);
    }
  }
}

function fieldsOf(canonical) {
  if (canonical.startsWith("{")) return JSON.parse(canonical);
  const [first, second, sinks = 0] = (canonical.match(/-?\d+/g) ?? []).map(BigInt);
  if (canonical.startsWith("g(")) return { y: first, x: second };
  if (!/^[tb]\(/.test(canonical)) return {};
  return { left: first, right: second, sinks, align: canonical[0] === "t" ? "top_left" : "bottom_right" };
}

function textOf(fields) {
  const { left, right, sinks, align } = fields;
  if ("type" in fields) return JSON.stringify({ ...fields, align: align || undefined });
  if ("y" in fields) return `g:${fields.y},${fields.x}`;
  if (!align) return `{"type":"window","left":${left},"right":${right}${sinks ? `,"sink_tokens":${sinks}` : ""}}`;
  if (Number(left) === -1 && Number(right) === 0 && !sinks) return align[0];
  return `${align[0]}:${left},${right}${sinks ? `,${sinks}` : ""}`;
}
