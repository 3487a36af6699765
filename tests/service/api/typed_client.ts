// test_typescript.py checks this program beside attnd.ts, which it generates from /openapi.json.
// tsc fails where a line that is marked as an error has none.
import type { components, paths } from "./attnd";

type Schemas = components["schemas"];
type Json<T> = T extends { content: { "application/json": infer Body } } ? Body : never;
type Body<Path extends keyof paths> = paths[Path]["post"] extends { requestBody: infer T } ? Json<T> : never;

declare function post<Path extends keyof paths>(path: Path, body: Body<Path>): void;

const rows = [[1, 0], [0, 1]];
const qkv = { q: rows, k: rows, v: rows };
const flat: Schemas["FloatTensor"] = { dtype: "float32", shape: [1, 2], data: [1, "-Infinity"] };
const base64: Schemas["FloatTensor"] = { dtype: "float16", shape: [1, 1], data: "ADw=" };

// Optional fields may be left out, at every level.
post("/v1/attention", qkv);
post("/v1/attention", { ...qkv, mask: "causal", scale: 0.5, return_lse: true, bias: null });
post("/v1/attention", { ...qkv, mask: { type: "causal" }, bias: { type: "relative" } });
post("/v1/attention", { ...qkv, mask: { type: "window", left: 1, right: null } });
post("/v1/attention", { q: rows, caches: ["replica.secret"] });
post("/v1/caches", { kv_heads: 8, head_dim: 128, dtype: "bfloat16" });
post("/v1/caches/{id}/truncate", { length: 0 });
post("/v2/systemsharedmemory/region/{id}/register", { key: "/tensors", byte_size: 64 });
post("/v2/models/attention/infer", { inputs: [{ name: "q", datatype: "FP32", shape: [2, 2], data: rows }] });

// Tensors in each form.
post("/v1/attention", { q: [[rows]], k: [[rows]], v: [[rows]], bias_values: [[0, "-Infinity"]] });
post("/v1/attention", { q: flat, k: flat, v: base64, mask_values: [[true, false]] });
post("/v1/attention", { ...qkv, mask_values: { dtype: "bool", shape: [2], data: [1, 0] } });
post("/v1/merge", { out: [[[rows]]], lse: [[rows]] });

post("/v1/tensors", { bias_values: rows });
post("/v1/tensors", { bias_values: rows, dtype: "float16" });
post("/v1/tensors", { table: base64, visible: [true, false], deep: [[[[[[rows]]]]]] });

// A response has its required fields, and may lack the others.
type Response = Json<paths["/v1/attention"]["post"]["responses"][200]>;
export const response: Response = { out: rows };
export const failure: Schemas["ErrorAnswer"] = { error: "no", code: "overloaded" };

// @ts-expect-error: a response has `out`
export const empty: Response = { lse: [0] };
// @ts-expect-error: there is no such option
post("/v1/attention", { ...qkv, is_causal: true });
// @ts-expect-error: a scale is a number
post("/v1/attention", { ...qkv, scale: "1" });
// @ts-expect-error: a window has two sides
post("/v1/attention", { ...qkv, mask: { type: "window", left: 1 } });
// @ts-expect-error: a tensor holds no null
post("/v1/attention", { ...qkv, v: [[[[1, null]]]] });
// @ts-expect-error: q holds no booleans
post("/v1/attention", { ...qkv, q: [[true]] });
// @ts-expect-error: a mask holds no fractions
post("/v1/attention", { ...qkv, mask_values: [[0.5]] });
// @ts-expect-error: a flat tensor has a shape
post("/v1/attention", { ...qkv, q: { dtype: "float32", data: [1] } });
// @ts-expect-error: q is not of integers
post("/v1/attention", { ...qkv, q: { dtype: "int8", shape: [1], data: [1] } });
// @ts-expect-error: there is no such dtype
post("/v1/tensors", { bias_values: rows, dtype: "float8" });
// @ts-expect-error: this is no tensor
post("/v1/tensors", { bias_values: { rows } });
// @ts-expect-error: a cache has a head size
post("/v1/caches", { kv_heads: 8, dtype: "bfloat16" });
