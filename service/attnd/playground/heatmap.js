// A figure that draws one picture. All the figures share a cursor, which the pointer or the arrows move.

const maps = [];
let cursor = null; // [row, key]

const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
const element = (tag, fields) => Object.assign(document.createElement(tag), fields);
const css = (colour) => `rgb(${colour.map(Math.round).join(" ")})`;

function point(place) {
  cursor = place;
  maps.forEach((map) => map.showCursor());
}

export class HeatMap {
  #picture = null;

  constructor(figure) {
    figure.append(document.getElementById("map").content.cloneNode(true));
    this.figure = figure;
    this.find = (selector) => figure.querySelector(selector);
    this.find("h2").textContent = figure.dataset.title;
    const plot = this.find(".plot");
    plot.ariaLabel = `${figure.dataset.title}: the arrow keys read a pair, by 16 with Shift`;
    for (const type of ["pointermove", "pointerdown"]) plot.addEventListener(type, (event) => this.#onPointer(event));
    plot.addEventListener("keydown", (event) => this.#onKey(event));
    // Only the figure in focus speaks.
    plot.addEventListener("focus", () => (this.find(".readout").ariaLive = "polite"));
    plot.addEventListener("blur", () => (this.find(".readout").ariaLive = "off"));
    new ResizeObserver(() => this.#paint()).observe(plot);
    maps.push(this);
  }

  // A picture has `sq`, `sk`, a `summary`, a `legend`, perhaps a `grid`, and `colour` and `describe` for a pair.
  // One dot is painted for each `cell` of pairs. A picture with only a summary is not drawn.
  show(picture) {
    this.#picture = picture.colour ? picture : null;
    this.find(".summary").textContent = picture.summary;
    this.figure.classList.toggle("undrawn", !this.#picture);
    if (!this.#picture) return;
    this.find(".keys > :last-child").textContent = (picture.sk - 1).toLocaleString("en");
    this.find(".rows > :last-child").textContent = (picture.sq - 1).toLocaleString("en");
    this.find(".plot").style.aspectRatio = clamp(picture.sk / picture.sq, 1, 4);
    this.find(".legend").replaceChildren(...picture.legend.map(legendEntry));
    this.#paint();
    this.showCursor();
  }

  showCursor() {
    if (!this.#picture) return;
    const { sq, sk, describe } = this.#picture;
    this.find(".cursor").hidden = !cursor;
    if (!cursor) return;
    const [row, key] = this.#inside(cursor);
    const share = (n, of) => `${(100 * n) / of}%`;
    const box = { top: share(row, sq), left: share(key, sk), height: share(1, sq), width: share(1, sk) };
    Object.assign(this.find(".cursor").style, box);
    this.find(".readout").textContent = `row ${row}, key ${key}: ${describe(row, key)}`;
  }

  #inside([row, key]) {
    return [clamp(row, 0, this.#picture.sq - 1), clamp(key, 0, this.#picture.sk - 1)];
  }

  #onPointer({ clientX, clientY }) {
    if (!this.#picture) return;
    const { top, left, height, width } = this.find(".plot").getBoundingClientRect();
    const { sq, sk } = this.#picture;
    point([Math.floor(((clientY - top) / height) * sq), Math.floor(((clientX - left) / width) * sk)]);
  }

  #onKey(event) {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!step || !this.#picture || event.altKey || event.metaKey) return;
    event.preventDefault();
    const stride = [this.#picture.cell.rows, this.#picture.cell.keys].map((pairs) => pairs * (event.shiftKey ? 16 : 1));
    point(cursor ? this.#inside(cursor).map((at, axis) => at + step[axis] * stride[axis]) : [0, 0]);
  }

  #paint() {
    if (!this.#picture) return;
    const { sq, sk, cell, colour, grid } = this.#picture;
    const pixels = new ImageData(Math.ceil(sk / cell.keys), Math.ceil(sq / cell.rows));
    pixels.data.fill(255);
    for (let y = 0; y < pixels.height; y++) {
      for (let x = 0; x < pixels.width; x++) pixels.data.set(colour(y * cell.rows, x * cell.keys), 4 * (y * pixels.width + x));
    }
    const small = element("canvas", { width: pixels.width, height: pixels.height });
    small.getContext("2d").putImageData(pixels, 0, 0);

    const canvas = this.find("canvas");
    const width = (canvas.width = Math.round(canvas.clientWidth * devicePixelRatio));
    const height = (canvas.height = Math.round(canvas.clientHeight * devicePixelRatio));
    const context = canvas.getContext("2d");
    context.imageSmoothingEnabled = small.width > width || small.height > height; // or a lone column could fall between pixels
    context.drawImage(small, 0, 0, sk / cell.keys, sq / cell.rows, 0, 0, width, height);
    if (!grid || Math.min((grid.keys * width) / sk, (grid.rows * height) / sq) < 4) return;
    context.fillStyle = css(grid.colour);
    for (let row = grid.rows; row < sq; row += grid.rows) context.fillRect(0, Math.round((row * height) / sq), width, 1);
    for (let key = grid.keys; key < sk; key += grid.keys) context.fillRect(Math.round((key * width) / sk), 0, 1, height);
  }
}

// One colour and its name, or a ramp of colours between two names.
function legendEntry({ colour, name, ramp, low, high }) {
  const swatch = element("i", { className: ramp ? "ramp" : "" });
  swatch.style.background = ramp ? `linear-gradient(to right, ${ramp.map(css).join(", ")})` : css(colour);
  const entry = element("span");
  entry.append(...(ramp ? [low, swatch, high] : [swatch, name]));
  return entry;
}
