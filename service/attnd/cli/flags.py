"""Each command's flags."""

from collections.abc import Callable
from typing import NamedTuple

from attnd.bench.options import OPEN_LOOP_CALLERS, PRESETS
from attnd.cli.values import (
    api_key,
    integer,
    key_from_file,
    matching,
    new_file,
    number,
    one_of,
    origins,
    server_url,
    tile,
)
from attnd.logs import LEVELS


class Flag(NamedTuple):
    convert: Callable[[str], object]
    help: str


_BYTES = integer(1, 1 << 40)
FLAGS = {
    "host": Flag(matching(r"\S+", "an address or a host name"), "address to listen on (127.0.0.1)"),
    "port": Flag(integer(0, 65535), "port to listen on; 0 picks a free one (8000)"),
    "device": Flag(
        matching(r"auto|cpu|cuda(:[0-9]{1,3})?", "auto, cpu, cuda or cuda:N"),
        "auto, cpu, cuda or cuda:N (auto)",
    ),
    "max_body_bytes": Flag(_BYTES, "largest request or response; JSON is at most 256 MiB (1 GiB)"),
    "max_flops": Flag(integer(1, 10**30), "most work in one request (2^50 on a GPU, 2^42 on a CPU)"),
    "max_queue_bytes": Flag(_BYTES, "most memory that admitted requests hold together (4 GiB)"),
    "max_queue_requests": Flag(integer(1, 1 << 24), "most requests admitted at once (4096)"),
    "cache_bytes": Flag(
        integer(0, 1 << 42),
        "memory for caches and resident tensors (half of what is free on a GPU, a quarter on a CPU)",
    ),
    "host_cache_bytes": Flag(integer(0, 1 << 42), "host memory that takes idle caches when that is full (0)"),
    "state_dir": Flag(
        matching(r".+", "a folder's path"),
        "a folder that takes them next, and keeps all across restarts (none)",
    ),
    "state_bytes": Flag(
        integer(1, 1 << 50), "most that all caches may hold together (80%% of that disk's room)"
    ),
    "sync_seconds": Flag(number(0.05, 86400), "a change reaches --state-dir within this long (5)"),
    "replica": Flag(
        matching(r"[A-Za-z0-9_-]{1,128}", "1 to 128 letters, digits, hyphens and underscores"),
        "this server's name in X-Attnd-Replica (that of --state-dir; else the host's name and the port)",
    ),
    "api_key": Flag(api_key, "require 'Authorization: Bearer API_KEY' (none)"),
    "api_key_file": Flag(key_from_file, "the same, with the key in this file"),
    "tenants": Flag(
        matching(r".+", "a file's path"), "a TOML file of each team's keys and quotas; SIGHUP reads it again"
    ),
    "admin_key": Flag(api_key, "a key that may list and delete any tenant's caches (none)"),
    "admin_key_file": Flag(key_from_file, "the same, with the key in this file"),
    "max_ttl_seconds": Flag(number(0.001, 1e12), "refuse a cache with a longer ttl_seconds (none)"),
    "workers": Flag(integer(1, 64), "HTTP processes (half of the cores, up to 8)"),
    "stall_seconds": Flag(number(0.5, 86400), "cut off a client that stalls in sending or reading (30)"),
    "hang_seconds": Flag(number(1, 86400), "restart an engine or a worker that makes no progress (20)"),
    "spin_seconds": Flag(number(0, 1), "stay awake after a request (0.002 with a GPU and 8 cores; else 0)"),
    "drain_notice_seconds": Flag(
        number(0, 86400), "after SIGTERM, fail readiness but take requests for this long (0)"
    ),
    "drain_cache_seconds": Flag(
        number(0, 86400), "after SIGTERM, take requests for up to this long while caches are left (0)"
    ),
    "drain_for": Flag(
        one_of("unsaved", "all"),
        "the caches that it waits for: those that no --state-dir keeps, or all (unsaved)",
    ),
    "shared_memory": Flag(
        one_of("off", "system", "cuda", "all"),
        "let /v2 clients register shared memory: off, system, cuda or all (off)",
    ),
    "cors_origins": Flag(origins, "let pages on these origins call it, with commas between; or * (none)"),
    "log_level": Flag(
        lambda text: one_of(*LEVELS)(text.lower()),
        "debug, which logs every request; info, warning or error (info)",
    ),
}
BENCH_FLAGS = {
    "workload": Flag(
        one_of(*PRESETS),
        "; ".join(f"{name}: {p.description.format(tokens=p.tokens)}" for name, p in PRESETS.items())
        + " (mixed)",
    ),
    "tokens": Flag(integer(1, 1 << 20), "another length for the workload"),
    "dtype": Flag(one_of("bfloat16", "float16", "float32"), "bfloat16, float16 or float32 (bfloat16)"),
    "callers": Flag(
        integer(1, 1 << 14),
        f"connections, each with one request at a time (1; {OPEN_LOOP_CALLERS} with --rate)",
    ),
    "rate": Flag(number(0.01, 1e6), "an open loop: requests a second, at random times (a closed loop)"),
    "seconds": Flag(number(0.1, 86400), "how long to measure (10)"),
    "warmup": Flag(number(0, 86400), "seconds of load before that (1)"),
    "timeout": Flag(number(0.1, 86400), "seconds to wait for a response before and after the load (60)"),
    "processes": Flag(integer(1, 256), "processes that share the callers (a quarter of the cores, up to 8)"),
    "api_key": FLAGS["api_key"]._replace(help="the server's key; also ATTND_API_KEY (none)"),
    "json": Flag(new_file(), "also save the figures in this file"),
    "plot": Flag(new_file(".png", ".svg", ".pdf"), "draw the latencies in this .png, .svg or .pdf file"),
}

_LENGTH = integer(0, (1 << 30) - 1)
# A request's options stay text here, and are later parsed like the server's query string.
_OPTION_FLAGS = {
    "mask": Flag(str, "such as b, t:127,0 or an object's JSON text (none)"),
    "bias": Flag(str, "such as alibi or e:1 (as the tensors imply)"),
    "layout": Flag(str, "an order of sd, hsd, bsd or bhsd; or thd (sd for 2 axes, bhsd for 4)"),
    "v_layout": Flag(str, "another order of those letters, for v alone"),
    "q_lens": Flag(str, "each sequence's rows, such as 3,5"),
    "kv_lens": Flag(str, "each sequence's keys"),
    "scale": Flag(str, "of the scores (1/sqrt(head size))"),
    "softcap": Flag(str, "of the scores (none)"),
    "block_size": Flag(str, "of block_mask's blocks: 64, or 128,64 for rows and keys"),
    "v_from_k": Flag(str, "in place of v: it is this many first values of each key"),
    "dtype": Flag(str, "of q, k and v where they are JSON's nested lists (float32)"),
}
_SERVER_OPTION_FLAGS = {
    "timeout_ms": Flag(str, "with --url: give up after this long"),
    "refs": Flag(str, "with --url: resident tensors' ids by name, as JSON text"),
    "caches": Flag(str, "with --url: a cache's id for each sequence, with commas between"),
    "layer": Flag(str, "with --caches: the layer (0)"),
    "positions": Flag(str, "with --caches: each one's length before this request"),
    "mask_span": Flag(str, "with --caches: new, if mask_values covers only the appended keys"),
}
EXPLAIN_FLAGS = {
    "sq": Flag(_LENGTH, "rows (as --sk; 16 with neither)"),
    "sk": Flag(_LENGTH, "keys (as --sq)"),
    "bias": Flag(str, "also check this bias, and show its canonical form"),
    "tile": Flag(tile, "draw the tiles that the kernels skip, of this size: 64, or 64x32 for rows x keys"),
    "format": Flag(one_of("text", "json", "svg"), "text, json or svg (by the name of --output; else text)"),
}
RUN_FLAGS = {
    **_OPTION_FLAGS,
    "device": FLAGS["device"],
    "backend": Flag(
        one_of("hopper", "portable", "decode", "wide", "cpu"),
        "insist on hopper, portable, decode, wide or cpu (the fastest)",
    ),
    "url": Flag(server_url, "compute on this server, and not in this process"),
    "api_key": BENCH_FLAGS["api_key"],
    **_SERVER_OPTION_FLAGS,
}
CACHES_FLAGS = {
    "admin_key": FLAGS["admin_key"]._replace(help="the server's, to see all caches; also ATTND_ADMIN_KEY"),
    "admin_key_file": FLAGS["admin_key_file"],
    "api_key": FLAGS["api_key"]._replace(help="a tenant's, to see its named caches; also ATTND_API_KEY"),
    "api_key_file": FLAGS["api_key_file"],
    "replica": FLAGS["replica"]._replace(help="ask only this replica (all behind the proxy)"),
    "tenant": Flag(FLAGS["replica"].convert, "only this tenant's caches"),
    "name": Flag(matching(r"(?s)[^\ud800-\udfff]{1,256}", "1 to 256 characters"), "only those of this name"),
    "id": Flag(
        matching(r"[A-Za-z0-9_-]+\.[!-~]+", "a replica's name, a dot and a secret"), "only this cache"
    ),
    "min_idle_seconds": Flag(number(0.001, 1e12), "only those that have been idle for this long"),
    "top": Flag(integer(1, 1 << 40), "only the largest so many; the sums still count the rest"),
    "timeout": Flag(number(0.1, 86400), "seconds that a replica may be silent (30)"),
    "format": Flag(one_of("text", "json"), "text or json (text)"),
}
CHECK_FLAGS = {
    **_OPTION_FLAGS,
    "lse_layout": Flag(str, "the order of lse's axes, such as bhs (q's layout without d)"),
    "tile": Flag(tile, "your kernel's tile, to report by: 64, or 128x64 for rows x keys (64)"),
    "device": FLAGS["device"]._replace(help="for the reference: auto, cpu, cuda or cuda:N (auto)"),
    "format": Flag(one_of("text", "json"), "text or json (text)"),
}
