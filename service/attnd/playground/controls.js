// The controls are the state, and the address mirrors it. The key has no name, so it stays out of both.

import { Count, parseCount } from "./counts.js";
import { Spec } from "./specs.js";
import { maskInWords } from "./words.js";

const TRACKING = /^(utm_\w+|fbclid|gclid)$/; // what other sites add to a link

const all = (selector) => [...document.querySelectorAll(selector)];
const controls = Object.fromEntries(all("form [name]").map((control) => [control.name, control]));
const defaults = Object.fromEntries(Object.values(controls).map(({ name, value }) => [name, value]));
const sliders = all("[type=range]"); // but for those of the counts, which are made next
const counts = all("[data-count]").map((field) => new Count(field));
export const specs = { mask: new Spec("mask"), bias: new Spec("bias") };

// A slider with data-none means "absent" at its lowest.
const isNone = (slider) => "none" in slider.dataset && slider.value === slider.min;

// Null if the field holds no length that the page can draw.
function lengthOf({ value, dataset }) {
  const length = parseCount(value);
  return length >= 1 && length <= Number(dataset.most) ? length : null;
}

function valueOf(control) {
  if (control.name in specs) return specs[control.name].text;
  if (control.type === "range") return isNone(control) ? null : control.valueAsNumber;
  if (!("count" in control.dataset)) return control.value;
  const length = lengthOf(control);
  if (length) return length;
  const [name, most] = [control.parentElement.textContent.trim(), Number(control.dataset.most).toLocaleString("en")];
  throw new RangeError(`${name} is "${control.value.slice(0, 40)}", but must be a whole number from 1 to ${most}.`);
}

export const readState = () => Object.fromEntries(Object.values(controls).map((control) => [control.name, valueOf(control)]));

export function saveState() {
  const changed = Object.values(controls).filter(({ name, value }) => value !== defaults[name]);
  const query = new URLSearchParams(changed.map(({ name, value }) => [name, value])).toString();
  if (location.search.slice(1) !== query) history.replaceState(null, "", query ? `?${query}` : location.pathname);
}

// Returns what the address asked for that no control can show.
export function loadState() {
  const unusable = [];
  const asked = [...new URLSearchParams(location.search)].filter(([name]) => !TRACKING.test(name));
  for (const [name, value] of asked.sort(([a], [b]) => (a === "head") - (b === "head"))) {
    controls.head.max = controls.heads.valueAsNumber - 1;
    if (!Object.hasOwn(controls, name)) unusable.push(`${name.slice(0, 40)} is no setting`);
    else if (!set(controls[name], value)) {
      unusable.push(`${name} cannot be ${value.slice(0, 40) || "empty"} here, so it is ${controls[name].value}`);
    }
  }
  return unusable;
}

// Says whether the control took the value. A slider goes as near as it can, and any other back to its default.
function set(control, value) {
  control.value = value;
  if (control.type === "range" && isFinite(parseFloat(value))) return control.valueAsNumber === parseFloat(value);
  const isTaken = "count" in control.dataset ? lengthOf(control) : control.value === value && control.selectedIndex !== -1;
  if (!isTaken) control.value = defaults[control.name];
  return Boolean(isTaken);
}

// Brings the sliders, labels and presets in line with the state.
export function tidy() {
  controls.head.max = controls.heads.valueAsNumber - 1;
  for (const slider of sliders) {
    slider.ariaValueText = slider.nextElementSibling.textContent = isNone(slider) ? slider.dataset.none : slider.value;
  }
  const [sq, sk] = [controls.sq, controls.sk].map(lengthOf);
  for (const count of counts) count.show(Math.max(sq, sk, 128)); // no more than can matter at this shape
  for (const preset of all(".presets button")) {
    preset.ariaPressed = preset.value === specs[preset.parentElement.dataset.for].text;
  }
  document.getElementById("mask-words").textContent = sq && sk ? maskInWords(specs.mask.fields, sq, sk) : "";
}

export function watch(onChange) {
  for (const slider of sliders) {
    slider.after(Object.assign(document.createElement("span"), { className: "value", ariaHidden: true }));
  }
  for (const preset of all(".presets button")) {
    preset.addEventListener("click", () => {
      const { input } = specs[preset.parentElement.dataset.for];
      input.value = preset.value;
      input.dispatchEvent(new Event("input", { bubbles: true }));
    });
  }
  for (const form of all("form")) {
    form.addEventListener("input", () => {
      tidy();
      onChange();
    });
    form.addEventListener("submit", (event) => event.preventDefault());
  }
  tidy();
}
