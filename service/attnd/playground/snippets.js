// The request as text to run elsewhere. A key is read from the environment, and never written out.

import { asJson } from "./request.js";

const SHOWN = 110; // characters of a tensor

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// The body is a here-document, since one argument may not hold more than 128 KiB.
function curl(request, address, keyed) {
  const fields = Object.entries(asJson(request)).map(([name, value]) => `  "${name}": ${JSON.stringify(value)}`);
  const key = keyed ? ' -H "Authorization: Bearer $ATTND_API_KEY"' : "";
  const command = `curl --fail-with-body ${quoted(`${address}/v1/attention`)}${key} -o answer.json --data-binary @-`;
  const text = (lines) => `${command} <<'JSON'\n{\n${lines.join(",\n")}\n}\nJSON\n`;
  const cut = (line) => (line.includes(": [") && line.length > SHOWN ? `${line.slice(0, SHOWN)} … (whole in the copy)` : line);
  return { whole: text(fields), shown: text(fields.map(cut)) };
}

function python({ options, tensors }, address, keyed) {
  const isJsonText = (value) => /^\{[ -&(-[\]-~]*$/.test(value); // with no quote or backslash to escape
  const literal = (value) => (value === true ? "True" : isJsonText(value) ? `'${value}'` : JSON.stringify(value));
  const made = Object.entries(tensors).map(
    ([name, { shape, axes, python }]) => `${name} = tensor(lambda ${[...axes].join(", ")}: ${python}, ${shape.join(", ")})`,
  );
  const named = [
    ...Object.keys(tensors).slice(3).map((name) => `${name}=${name}`),
    ...Object.entries(options).map(([name, value]) => `${name}=${literal(value)}`),
  ];
  const call = ["q, k, v", ...named];
  const whole = `${keyed ? "import os\n" : ""}import numpy as np
from attnd import Client

def tensor(formula, *shape):
    return np.fromfunction(formula, shape).round(2).astype(np.float32)

${made.join("\n")}

client = Client(${literal(address)}${keyed ? ', api_key=os.environ["ATTND_API_KEY"]' : ""})
out, probs = client.attention(${call.join().length < 80 ? call.join(", ") : `\n    ${call.join(",\n    ")},\n`})
`;
  return { whole, shown: whole };
}

export const languages = { curl, python };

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
