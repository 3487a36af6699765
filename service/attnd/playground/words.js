// What a mask means, in words, from the fields that `Spec` has read.

const count = (n) => n.toLocaleString("en");
const keys = (n) => `${count(n)} ${Number(n) === 1 ? "key" : "keys"}`;
const offset = (n) => (n ? `i ${n < 0 ? "−" : "+"} ${count(n < 0 ? -n : n)}` : "i");

export function maskInWords(fields, sq, sk) {
  if (!fields) return "";
  const sees = seen(fields);
  if (sq === sk || !fields.align) return sees;
  const [row, key] = fields.align === "top_left" ? [0, 0] : [sq - 1, sk - 1];
  return `${sees} Row ${count(row)} stands at key ${count(key)}.`;
}

function seen(fields) {
  if (fields.type === "chunked") return `A row sees up to its own key, within its chunk of ${keys(fields.size)}.`;
  if (fields.type === "prefix") return `A row sees the first ${keys(fields.length)}, and all up to its own.`;
  if ("y" in fields) {
    const [y, x] = [fields.y, fields.x].map(BigInt);
    if (x + y <= 1n) return "No row sees a key.";
    return `Row i sees up to ${keys(x + y - 1n)}: from ${offset(1n - y)} to ${offset(x - 1n)}.`;
  }
  if (!("left" in fields)) return "Every row sees every key.";
  const [left, right, sinks] = [fields.left, fields.right, fields.sinks].map(BigInt);
  const side = (n, where) => (n ? [`${n < 0 ? "all" : `the ${count(n)}`} ${where} it`] : []);
  const list = new Intl.ListFormat("en-GB").format(["its own key", ...side(left, "before"), ...side(right, "after")]);
  const window = left < 0 || right < 0 ? `A row sees ${list}.` : `A row sees up to ${keys(left + right + 1n)}: ${list}.`;
  return sinks > 0 && left >= 0 ? `${window} The first ${keys(sinks)} never ${sinks > 1 ? "leave" : "leaves"} its view.` : window;
}
