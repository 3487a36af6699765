// Calls to the server that served the page. Addresses are relative, so a proxy may add a prefix.

const SAFETENSORS = "application/x-safetensors";

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status; // 0 if no whole answer came
  }
}

export class Server {
  key = "";
  #last = new Map(); // each picture's last request and its answer: most controls change only one picture

  get(path, query, signal, picture = path) {
    return this.#call(picture, `${path}?${new URLSearchParams(query)}`, { signal }, (answer) => answer.json());
  }

  attend(request, signal, picture) {
    const options = { method: "POST", body: JSON.stringify(request), headers: { accept: SAFETENSORS }, signal };
    return this.#call(picture, "v1/attention", options, async (answer) => tensorsOf(await answer.arrayBuffer()));
  }

  async #call(picture, address, options, read) {
    if (/[^!-~]/.test(this.key)) throw new Refusal("a key is printable ASCII with no spaces", 401);
    const asked = [this.key, address, options.body].join("\n");
    if (this.#last.get(picture)?.asked === asked) return this.#last.get(picture).result;
    const headers = { ...options.headers, ...(this.key && { authorization: `Bearer ${this.key}` }) };
    const answer = await fetch(address, { ...options, headers }).catch(() => {
      throw new Refusal("the server does not answer", 0);
    });
    if (!answer.ok) {
      const refusal = await answer.json().catch(() => null); // a proxy's is not JSON
      throw new Refusal(refusal?.error ?? `the server answered ${answer.status}`, answer.status);
    }
    const result = await read(answer).catch(() => {
      throw new Refusal("the server's answer broke off", 0);
    });
    this.#last.set(picture, { asked, result });
    return result;
  }
}

function tensorsOf(file) {
  const offset = 8 + new DataView(file).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(new Uint8Array(file, 8, offset - 8)));
  const tensors = {};
  for (const [name, { dtype, data_offsets: bytes }] of Object.entries(header)) {
    const Numbers = { F32: Float32Array, F64: Float64Array }[dtype];
    if (Numbers) tensors[name] = new Numbers(file.slice(offset + bytes[0], offset + bytes[1]));
  }
  return tensors;
}
