// The server's answers as four pictures for `HeatMap`.

const rgb = (hex) => hex.trim().match(/\w\w/g).map((pair) => parseInt(pair, 16));
const themed = (name) => rgb(getComputedStyle(document.documentElement).getPropertyValue(`--${name}`));
const mix = (a, b, share) => a.map((value, channel) => value + (b[channel] - value) * share);
const count = (n) => n.toLocaleString("en");
const percent = (part, whole) => `${Number(((100 * part) / whole).toFixed(1))}%`;
const short = (x, digits = 4) => (x && Math.abs(x) < 1e-3 ? x.toExponential(digits - 1) : String(Number(x.toPrecision(digits))));

// Both rise steadily in lightness, so they read without colour vision too.
const BIAS_RAMP = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"].map(rgb);
const PROBS_RAMP = ["#140b35", "#57106e", "#bc3754", "#f98e09", "#fcffa4"].map(rgb);
const DECADES = 4; // below the largest probability, on the logarithmic scale

function along(ramp, share) {
  const place = Math.max(0, Math.min(share || 0, 1)) * (ramp.length - 1);
  const stop = Math.min(Math.floor(place), ramp.length - 2);
  return mix(ramp[stop], ramp[stop + 1], place - stop);
}

export function pictures({ state, explained, pairs, tiles, bias, attention }) {
  const { sq, sk } = state;
  const sees = (row, key) => pairs.picture[row][key] !== ".";
  const view = { ...state, sees, hidden: { colour: themed("hidden"), name: "hidden" } };
  return {
    mask: { sq, sk, ...maskPicture(view, explained) },
    tiles: { sq, sk, ...tilesPicture(view, tiles) },
    bias: { sq, sk, ...biasPicture(view, explained, bias) },
    probs: { sq, sk, ...probsPicture(view, attention) },
  };
}

function maskPicture({ sq, sk, sees, hidden }, { mask, area }) {
  const visible = { colour: themed("visible"), name: "visible" };
  const kind = (row, key) => (sees(row, key) ? visible : hidden);
  const name = mask.startsWith("{") ? JSON.parse(mask).type : mask;
  return {
    summary: `${name} shows ${count(area)} of ${count(sq * sk)} pairs (${percent(area, sq * sk)})`,
    legend: [visible, hidden],
    colour: (row, key) => kind(row, key).colour,
    describe: (row, key) => kind(row, key).name,
  };
}

function tilesPicture({ sees, hidden }, { tile_rows: rows, tile_keys: keys, picture, skipped, edge, interior }) {
  const kinds = {
    "#": { colour: themed("interior"), name: `${count(interior)} interior (whole)`, does: "interior" },
    "+": { colour: themed("edge"), name: `${count(edge)} edge (masked)`, does: "edge" },
    ".": { colour: hidden.colour, name: `${count(skipped)} skipped`, does: "skipped" },
  };
  const kind = (row, key) => kinds[picture[Math.floor(row / rows)][Math.floor(key / keys)]];
  const wasted = mix(kinds["+"].colour, hidden.colour, 0.55); // an edge's pairs that are computed, then hidden
  return {
    summary: `${percent(skipped, skipped + edge + interior)} of the ${rows} × ${keys} tiles are skipped`,
    legend: Object.values(kinds),
    grid: { rows, keys, colour: themed("card") },
    colour: (row, key) => (kind(row, key) === kinds["+"] && !sees(row, key) ? wasted : kind(row, key).colour),
    describe: (row, key) => `tile (${Math.floor(row / rows)}, ${Math.floor(key / keys)}), ${kind(row, key).does}`,
  };
}

function biasPicture(view, explained, answer) {
  const { sq, sk, head } = view;
  const exact = (row, key) => Math.log(answer.probs[(head * sq + row) * sk + key]) + answer.lse[head * sq + row];
  const value = answer ? (row, key) => Math.round(exact(row, key) * 1e9) / 1e9 : () => 0; // less the logarithm's rounding
  const [low, high] = extent(view, value);
  const name = { "{": "T5", a: "ALiBi", e: "elementwise" }[explained.bias[0]];
  return {
    summary: answer ? `${name}, in head ${head}` : "none: nothing is added",
    ...heat(view, value, BIAS_RAMP, (x) => (high > low ? (x - low) / (high - low) : 0.5), short(low, 3), short(high, 3)),
  };
}

function probsPicture(view, { probs }) {
  const { sq, sk, head, sink, colours } = view;
  const value = (row, key) => probs[(head * sq + row) * sk + key];
  const [, high] = extent(view, value);
  const logarithmic = colours === "log";
  const share = logarithmic ? (p) => 1 + Math.log10(p / high) / DECADES : (p) => p / high;
  return {
    summary: `in head ${head}; ${sink === null ? "a row that sees a key sums to 1" : "the sink takes the rest of each row"}`,
    ...heat(view, value, PROBS_RAMP, share, logarithmic ? `≤ ${short(high / 10 ** DECADES, 2)}` : "0", short(high, 2)),
  };
}

function heat({ sees, hidden }, value, ramp, share, low, high) {
  return {
    legend: [{ ramp, low, high }, hidden],
    colour: (row, key) => (sees(row, key) ? along(ramp, share(value(row, key))) : hidden.colour),
    describe: (row, key) => (sees(row, key) ? short(value(row, key)) : hidden.name),
  };
}

// The least and the most among the visible pairs.
function extent({ sq, sk, sees }, value) {
  let [low, high] = [Infinity, -Infinity];
  for (let row = 0; row < sq; row++) {
    for (let key = 0; key < sk; key++) {
      if (!sees(row, key)) continue;
      low = Math.min(low, value(row, key));
      high = Math.max(high, value(row, key));
    }
  }
  return low <= high ? [low, high] : [0, 0];
}
