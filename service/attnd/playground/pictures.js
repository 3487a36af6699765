// The server's answers as four pictures for `HeatMap`.

import { biasBounds, MOST_COMPUTED, slope } from "./request.js";

const rgb = (hex) => hex.trim().match(/\w\w/g).map((pair) => parseInt(pair, 16));
const themed = (name) => rgb(getComputedStyle(document.documentElement).getPropertyValue(`--${name}`));
const mix = (a, b, share) => a.map((value, channel) => value + (b[channel] - value) * share);
const count = (n) => n.toLocaleString("en");
// With more decimals near either end, where one would round to nothing or to all.
function percent(part, whole) {
  const margin = (100 * Math.min(part, whole - part)) / whole;
  return `${Number(((100 * part) / whole).toFixed(margin > 0 && margin < 1 ? 1 - Math.floor(Math.log10(margin)) : 1))}%`;
}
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

export function pictures({ state, explained, pairs, tiles, bias, attention, cells }) {
  const { sq, sk } = state;
  const cell = { rows: pairs.tile_rows, keys: pairs.tile_keys };
  const letter = (row, key) => pairs.picture[Math.floor(row / cell.rows)][Math.floor(key / cell.keys)];
  const sees = (row, key) => letter(row, key) !== ".";
  const view = { ...state, cell, letter, sees, hidden: { colour: themed("hidden"), name: "hidden" } };
  const tooLong = { summary: `drawn for up to ${MOST_COMPUTED} rows and keys` };
  return {
    mask: { sq, sk, cell, ...maskPicture(view, explained) },
    tiles: { sq, sk, cell, ...tilesPicture(view, tiles, cells) },
    bias: attention ? { sq, sk, cell, ...biasPicture(view, explained, bias) } : tooLong,
    probs: attention ? { sq, sk, cell, ...probsPicture(view, attention) } : tooLong,
  };
}

function maskPicture({ sq, sk, cell, letter, sees, hidden }, { mask, area }) {
  const block = cell.rows * cell.keys > 1 && `${count(cell.rows)} × ${count(cell.keys)}`;
  const visible = { colour: themed("visible"), name: block ? `any of ${block} pairs visible` : "visible" };
  const kind = (row, key) => (area && sees(row, key) ? visible : hidden);
  const name = mask.startsWith("{") ? JSON.parse(mask).type : mask;
  const isUnsure = (row, key) => block && area && letter(row, key) === "+";
  return {
    summary: `${name} shows ${count(area)} of ${count(sq * sk)} pairs (${percent(area, sq * sk)})`,
    legend: [visible, hidden],
    colour: (row, key) => kind(row, key).colour,
    describe: (row, key) => (isUnsure(row, key) ? "near visible pairs" : kind(row, key) === hidden ? "hidden" : "visible"),
  };
}

// A side with more than `cells` tiles has a letter for each block of them.
function tilesPicture({ sq, sk, sees, hidden }, { tile_rows: rows, tile_keys: keys, picture, skipped, edge, interior }, cells) {
  const kinds = {
    "#": { colour: themed("interior"), name: `${count(interior)} interior (whole)`, does: "interior" },
    "+": { colour: themed("edge"), name: `${count(edge)} edge (masked)`, does: "edge" },
    ".": { colour: hidden.colour, name: `${count(skipped)} skipped`, does: "skipped" },
  };
  const [down, across] = [sq / rows, sk / keys].map((tiles) => Math.ceil(Math.ceil(tiles) / cells));
  const isScaled = down * across > 1;
  const kind = (row, key) => kinds[picture[Math.floor(row / rows / down)][Math.floor(key / keys / across)]];
  const isEdge = (row, key) => kind(row, key) === kinds["+"];
  const wasted = mix(kinds["+"].colour, hidden.colour, 0.55); // an edge's pairs that are computed, then hidden
  const scaled = isScaled ? `; drawn ${down} × ${across} to a dot, as an edge if they differ` : "";
  return {
    summary: `${percent(skipped, skipped + edge + interior)} of the ${rows} × ${keys} tiles are skipped${scaled}`,
    legend: Object.values(kinds),
    grid: { rows, keys, colour: themed("card") },
    colour: (row, key) => (!isScaled && isEdge(row, key) && !sees(row, key) ? wasted : kind(row, key).colour),
    describe: (row, key) =>
      `tile (${Math.floor(row / rows)}, ${Math.floor(key / keys)}), ${isScaled && isEdge(row, key) ? "near an edge" : kind(row, key).does}`,
  };
}

// All heads share one scale of colours, so that they can be compared.
function biasPicture(view, explained, answer) {
  const { sk, head, heads, colours } = view;
  const exact = (row, key) => Math.log(answer.probs[row * sk + key]) + answer.lse[row];
  const value = answer ? (row, key) => Math.round(exact(row, key) * 1e9) / 1e9 : () => 0; // less the logarithm's rounding
  const isAlibi = explained.bias.startsWith("a");
  const steepest = Math.max(...Array.from({ length: heads }, (_, other) => slope(other, heads)));
  const [low, high] = !answer ? [0, 0] : isAlibi ? [(extent(view, value)[0] * steepest) / slope(head, heads), 0] : biasBounds(explained.bias);
  const bend = colours === "log" && isAlibi ? (x) => -Math.log1p(-x) : (x) => x; // or the gentle slopes would look flat
  const share = (x) => (high > low ? (bend(x) - bend(low)) / (bend(high) - bend(low)) : 0.5);
  const name = isAlibi ? `ALiBi with slope ${short(slope(head, heads), 3)}` : explained.bias.startsWith("{") ? "T5" : "elementwise";
  return {
    summary: answer ? `${name}, in head ${head}` : "none: nothing is added",
    ...heat(view, value, BIAS_RAMP, share, short(low, 3), short(high, 3)),
  };
}

function probsPicture(view, { probs }) {
  const { sk, head, sink, colours } = view;
  const value = (row, key) => probs[row * sk + key];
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
