// The request as text to run elsewhere. A key is read from the environment, and never written out.

import { asJson } from "./request.js";

const SHOWN = 110; // characters of a tensor

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

const curlKey = (keyed) => (keyed ? ' -H "Authorization: Bearer $ATTND_API_KEY"' : "");
const isJsonText = (value) => /^\{[ -&(-[\]-~]*$/.test(value); // with no quote or backslash to escape
const literal = (value) => (value === true ? "True" : isJsonText(value) ? `'${value}'` : JSON.stringify(value));
const client = (address, keyed) => `client = Client(${literal(address)}${keyed ? ', api_key=os.environ["ATTND_API_KEY"]' : ""})`;
const asShown = (whole) => ({ whole, shown: whole });

// The body is a here-document, since one argument may not hold more than 128 KiB.
function curl({ request, keyed }, address) {
  const fields = Object.entries(asJson(request)).map(([name, value]) => `  "${name}": ${JSON.stringify(value)}`);
  const command = `curl --fail-with-body ${quoted(`${address}/v1/attention`)}${curlKey(keyed)} -o answer.json --data-binary @-`;
  const print = 'head -c 300 answer.json; echo " ... (whole in answer.json)"';
  const text = (lines) => `${command} <<'JSON'\n{\n${lines.join(",\n")}\n}\nJSON\n${print}\n`;
  const cut = (line) => (line.includes(": [") && line.length > SHOWN ? `${line.slice(0, SHOWN)} … (whole in the copy)` : line);
  return { whole: text(fields), shown: text(fields.map(cut)) };
}

function python({ request: { options, tensors }, state, keyed }, address) {
  const made = Object.entries(tensors).map(
    ([name, { shape, axes, python }]) => `${name} = tensor(lambda ${[...axes].join(", ")}: ${python}, ${shape.join(", ")})`,
  );
  const named = [
    ...Object.keys(tensors).slice(3).map((name) => `${name}=${name}`),
    ...Object.entries(options).map(([name, value]) => `${name}=${literal(value)}`),
  ];
  const call = ["q, k, v", ...named];
  return asShown(`${keyed ? "import os\n" : ""}import numpy as np
from attnd import Client

def tensor(formula, *shape):
    return np.fromfunction(formula, shape).round(2).astype(np.float32)

${made.join("\n")}

${client(address, keyed)}
out, probs = client.attention(${call.join().length < 80 ? call.join(", ") : `\n    ${call.join(",\n    ")},\n`})
print("out", out.shape, "and probs", probs.shape)
print("the last row of head ${state.head}:", probs[${state.head}, -1].round(4))
`);
}

// At lengths for which the page computes no attention, its request is for the mask's meaning.
function curlToExplain({ state, keyed }, address) {
  const fields = ["mask", "bias", "sq", "sk"].map((name) => `--data-urlencode ${quoted(`${name}=${state[name]}`)}`);
  return asShown(`curl --fail-with-body --get ${quoted(`${address}/v1/explain`)}${curlKey(keyed)} \\\n  ${fields.join(" ")}\n`);
}

function pythonToExplain({ state: { mask, bias, sq, sk }, keyed }, address) {
  return asShown(`${keyed ? "import os\n" : ""}from attnd import Client

${client(address, keyed)}
explained = client.explain(${literal(mask || "n")}, ${literal(bias || "n")}, sq=${sq}, sk=${sk})
print(explained["area"], "visible pairs")
print(*explained["picture"], sep="\\n")
`);
}

export const languages = {
  curl: (answers, address) => (answers.request ? curl : curlToExplain)(answers, address),
  python: (answers, address) => (answers.request ? python : pythonToExplain)(answers, address),
};

// Says whether it worked. On plain http there is no navigator.clipboard, but the older command still works.
export async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return copied;
  }
}
