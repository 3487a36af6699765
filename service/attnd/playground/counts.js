// A count is a whole number to type, with a slider before it. The slider's stops are every number up to 16, then
// four for each doubling, so it reaches 128 and 131,072 exactly. The text is the truth, and may lie between stops.

function stopsUpTo(most) {
  const stops = [];
  for (let n = 1; n < most; n += n < 16 ? 1 : 2 ** (Math.floor(Math.log2(n)) - 2)) stops.push(n);
  return [...stops, most];
}

// As people write it, such as 131,072. Null if it is no whole number.
export function parseCount(text) {
  const plain = text.trim().replace(/^(-?\d{1,3})((?:[,_ ]\d{3})+)$/, (_, first, rest) => first + rest.replace(/\D/g, ""));
  return /^-?\d{1,15}$/.test(plain) ? Number(plain) : null;
}

// data-count says which stops a field has, given those from 1 up.
const STOPS = {
  "from-1": (stops) => stops,
  "from-0": (stops) => [0, ...stops],
  "from-17": (stops) => stops.filter((n) => n >= 17),
  signed: (stops) => [...stops.map((n) => -n).reverse(), 0, ...stops],
  left: (stops) => [-1, ...stops.map((n) => n - 1)], // a window of 128 keys has 127 on the left
  right: (stops) => [-1, 0, ...stops],
};

export class Count {
  #stops = [];

  constructor(field) {
    this.field = field;
    const name = field.parentElement.textContent.trim();
    this.slider = Object.assign(document.createElement("input"), { type: "range", min: 0, ariaLabel: name });
    field.ariaLabel = `${name}, as a number`;
    field.before(this.slider);
    this.slider.addEventListener("input", (event) => {
      event.stopPropagation();
      field.value = this.#stops[this.slider.valueAsNumber];
      field.dispatchEvent(new Event("input", { bubbles: true }));
    });
  }

  // Puts the slider at the stop nearest to the text. `reach` is its far end, unless the field has its own.
  show(reach) {
    const { count, most } = this.field.dataset;
    this.#stops = STOPS[count](stopsUpTo(Number(most ?? reach)));
    this.slider.max = this.#stops.length - 1;
    const value = parseCount(this.field.value);
    this.field.ariaInvalid = value === null;
    if (value === null) return;
    const distances = this.#stops.map((stop) => Math.abs(stop - value));
    this.slider.value = distances.indexOf(Math.min(...distances));
    this.slider.ariaValueText = value;
  }
}
