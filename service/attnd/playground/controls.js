// The controls are the state, and the address mirrors it. The key has no name, so it stays out of both.

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const controls = Object.fromEntries(all("form [name]").map((control) => [control.name, control]));
const defaults = Object.fromEntries(Object.values(controls).map(({ name, value }) => [name, value]));

// A slider with data-none means "absent" at its lowest.
const isNone = (slider) => "none" in slider.dataset && slider.value === slider.min;

export function readState() {
  const read = (control) => (control.type !== "range" ? control.value : isNone(control) ? null : control.valueAsNumber);
  return Object.fromEntries(Object.values(controls).map((control) => [control.name, read(control)]));
}

export function saveState() {
  const changed = Object.values(controls).filter(({ name, value }) => value !== defaults[name]);
  const query = new URLSearchParams(changed.map(({ name, value }) => [name, value])).toString();
  history.replaceState(null, "", query ? `?${query}` : location.pathname);
}

// Returns what the address asked for that no control can show.
export function loadState() {
  const unusable = [];
  const asked = [...new URLSearchParams(location.search)];
  for (const [name, value] of asked.sort(([a], [b]) => (a === "head") - (b === "head"))) {
    controls.head.max = controls.heads.valueAsNumber - 1;
    const control = Object.hasOwn(controls, name) ? controls[name] : null;
    if (control) control.value = value;
    if (control?.value === value || (control?.type === "range" && control.valueAsNumber === parseFloat(value))) continue;
    if (control && !(control.type === "range" && isFinite(parseFloat(value)))) control.value = defaults[name];
    unusable.push(control ? `${name} cannot be ${value.slice(0, 40)} here, so it is ${control.value}` : `${name.slice(0, 40)} is no setting`);
  }
  return unusable;
}

// A spec's text is the truth. Its sliders are set from the server's canonical form, and write new text.
const parts = { mask: null, bias: null };

function partsOf(canonical) {
  if (canonical.startsWith("{")) return JSON.parse(canonical);
  const [first, second, sinks = 0] = (canonical.match(/-?\d+/g) ?? []).map(BigInt);
  if (canonical.startsWith("g(")) return { y: first, x: second };
  if (!/^[tb]\(/.test(canonical)) return {};
  return { left: first, right: second, sinks, align: canonical[0] === "t" ? "top_left" : "bottom_right" };
}

function textOf(fields) {
  if ("type" in fields) return JSON.stringify(fields);
  if ("y" in fields) return `g:${fields.y},${fields.x}`;
  return `${fields.align[0]}:${fields.left},${fields.right}${fields.sinks ? `,${fields.sinks}` : ""}`;
}

export function showParts(spec, canonical) {
  parts[spec] = partsOf(canonical);
  for (const control of all(`#${spec}-parts [data-part]`)) {
    const value = parts[spec][control.dataset.part];
    control.parentElement.hidden = value === undefined;
    if (value === undefined) continue;
    // A slider spans only what can matter at this shape, or a pixel would be several keys.
    if ("reach" in control.dataset) control.max = Math.max(controls.sq.valueAsNumber, controls.sk.valueAsNumber);
    if (control.dataset.reach === "both") control.min = -control.max;
    control.value = String(value);
    if (control.type === "range") label(control, String(value)); // it may lie past the slider's end
  }
}

function label(slider, value = slider.value) {
  const text = isNone(slider) ? slider.dataset.none : value;
  slider.nextElementSibling.textContent = text;
  slider.setAttribute("aria-valuetext", text);
}

function tidy() {
  controls.head.max = controls.heads.valueAsNumber - 1;
  all("[name][type=range]").forEach((slider) => label(slider));
  for (const preset of all(".presets button")) {
    preset.setAttribute("aria-pressed", preset.value === controls[preset.parentElement.dataset.for].value.trim());
  }
}

export function watch(onChange) {
  const changed = () => {
    tidy();
    onChange();
  };
  for (const slider of all("[type=range]")) {
    slider.after(Object.assign(document.createElement("span"), { className: "value", ariaHidden: true }));
  }
  for (const spec of ["mask", "bias"]) {
    showParts(spec, "n");
    document.getElementById(`${spec}-parts`).addEventListener("input", ({ target }) => {
      parts[spec][target.dataset.part] = target.dataset.part === "align" ? target.value : JSON.parse(target.value);
      controls[spec].value = textOf(parts[spec]);
      if (target.type === "range") label(target);
    });
  }
  for (const preset of all(".presets button")) {
    preset.addEventListener("click", () => {
      controls[preset.parentElement.dataset.for].value = preset.value;
      changed();
    });
  }
  for (const form of all("form")) {
    form.addEventListener("input", changed);
    form.addEventListener("submit", (event) => event.preventDefault());
  }
  tidy();
}
