// The request that the controls stand for. Each tensor is a formula, given here in JavaScript and in NumPy,
// so that the Python copy is short and still sends the same numbers.

export const MOST_COMPUTED = 512; // rows or keys, past which the page asks for no probabilities
const DIM = 8;
const BUCKETS = 32;

// `axes` names the indices that `python` uses. Both languages round to two decimals.
const formula = (shape, axes, python, exact) => ({ shape, axes, python, value: (...index) => Math.round(exact(...index) * 100) / 100 });

function noise(seed, heads, length) {
  const python = `np.sin((${seed} + (h * ${length} + s) * ${DIM} + d) ** 2.0)`;
  return formula([heads, length, DIM], "hsd", python, (h, s, d) => Math.sin((seed + (h * length + s) * DIM + d) ** 2));
}

// As in the first Transformer: the product of two depends on their distance alone.
function positions(heads, length, first) {
  const python = `2 * np.sin((s ${first < 0 ? "-" : "+"} ${Math.abs(first)}) / 3 ** (1 + d // 2) + d % 2 * np.pi / 2)`;
  const value = (h, s, d) => 2 * Math.sin((s + first) / 3 ** (1 + (d >> 1)) + ((d % 2) * Math.PI) / 2);
  return formula([heads, length, DIM], "hsd", python, value);
}

const zeros = (heads, length, dim = DIM) => formula([heads, length, dim], "hsd", "0.0 * s", () => 0);

// The ALiBi paper's, which the server uses unless it is given others.
export function slope(head, heads) {
  const whole = 2 ** Math.floor(Math.log2(heads));
  return 2 ** ((-8 * (head < whole ? head + 1 : head - whole + 0.5)) / whole);
}

// Bounds on the values of `biasValues`, in every head.
export const biasBounds = (bias) => (bias.startsWith("{") ? [-3.5, 0.5] : [-2, 2]);

// `bias` is the server's canonical form.
function biasValues({ heads, sq, sk }, bias) {
  if (bias.startsWith("{")) {
    return formula([BUCKETS, heads], "bh", "np.cos(b + h) / 2 - b % 16 / 5", (b, h) => Math.cos(b + h) / 2 - (b % 16) / 5);
  }
  const waves = (h, i, j) => 2 * Math.sin(i / 9 + h) * Math.cos(j / 13);
  const python = "2 * np.sin(i / 9 + h) * np.cos(j / 13)";
  return bias.startsWith("e") ? formula([bias === "e" ? 1 : heads, sq, sk], "hij", python, waves) : null;
}

const present = (fields) => Object.fromEntries(Object.entries(fields).filter(([, value]) => value !== null));

// A request has `options`, and `tensors` as formulas. k and v have one head, which all of q's share.
export function attentionRequest(state, explained) {
  const { heads, sq, sk, sink } = state;
  const [q, k] = {
    noise: [noise(1, heads, sq), noise(50000, 1, sk)],
    positions: [positions(heads, sq, sk - sq), positions(1, sk, 0)],
    zeros: [zeros(heads, sq), zeros(1, sk)],
  }[state.data];
  const sinks = sink === null ? null : formula([heads], "h", `${sink} + 0.0 * h`, () => sink);
  return {
    options: present({ ...specs(state), scale: state.scale, softcap: state.softcap, return_probs: true }),
    tensors: present({ q, k, v: noise(60000, 1, sk), bias_values: biasValues(state, explained.bias), sink_logits: sinks }),
  };
}

// The same request for the shown head alone, since all heads' probabilities could take 12 MB.
export const headRequest = (state, explained) => oneHead(attentionRequest(state, explained), state, explained);

// With q at 0 the scores are the bias, so the bias is ln(probs) + lse. In float64 no probability underflows.
// Of the mask only the alignment matters, so that a change to the rest need not fetch the bias again.
export function biasRequest(state, explained) {
  const [q, k] = [zeros(state.heads, state.sq, 1), zeros(1, state.sk, 1)];
  const mask = /^t|top_left/.test(explained.mask) ? "t:-1,-1" : "b:-1,-1";
  const options = { ...specs(state), mask, dtype: "float64", return_lse: true, return_probs: true };
  const tensors = present({ q, k, v: k, bias_values: biasValues(state, explained.bias) });
  return oneHead({ options, tensors }, state, explained);
}

function oneHead({ options, tensors }, { head, heads }, { bias }) {
  const slice = (tensor) => {
    const axis = tensor.axes.indexOf("h");
    if (tensor.shape[axis] === 1) return tensor;
    return { shape: tensor.shape.with(axis, 1), value: (...index) => tensor.value(...index.with(axis, head)) };
  };
  const sliced = Object.fromEntries(Object.entries(tensors).map(([name, tensor]) => [name, slice(tensor)]));
  if (bias.startsWith("a")) sliced.alibi_slopes = { shape: [1, 1], value: () => slope(head, heads) };
  return { options, tensors: sliced };
}

const specs = ({ mask, bias }) => ({ layout: "hsd", mask: mask || null, bias: bias || null });

export function asJson({ options, tensors }) {
  const nested = ({ shape, value }, ...index) =>
    index.length === shape.length
      ? value(...index)
      : Array.from({ length: shape[index.length] }, (_, n) => nested({ shape, value }, ...index, n));
  return { ...options, ...Object.fromEntries(Object.entries(tensors).map(([name, tensor]) => [name, nested(tensor)])) };
}
