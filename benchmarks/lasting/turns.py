"""Conversations that fill the pool four times over take turns, beside a bystander that decodes."""

import multiprocessing
import time

import numpy as np

import attnd
from attnd.bench import caches
from attnd.bench.target import BenchError
from attnd.bench.workloads import normal
from attnd.wire.tensors import Array
from benchmarks.lasting.rig import TOKEN_BYTES, Filler, Rig, require_same, speed, wait_saved
from benchmarks.neighbours.hostile import HEADS, TOKENS, Bystander
from benchmarks.serving.rig import LLAMA, mb, ms
from benchmarks.serving.servers import Server, metrics

CONVERSATIONS, CLIENTS = 32, 4
STEPS = 16  # in a turn
SECONDS = 6
MOST_RISE_SECONDS = 0.005


def measure(rig: Rig, server: Server, tiers: str) -> None:
    filler, pool = Filler(rig, server), metrics(server.target)["attnd_cache_capacity_bytes"]
    tokens, conversations = 4 * pool // CONVERSATIONS // TOKEN_BYTES, []
    for _ in range(CONVERSATIONS):
        cache = filler.filled(tokens, layers=1)
        conversations.append((cache.id, _turn(cache)))  # before it has ever left the device
    wait_saved(server)

    with caches.filled(server.target, HEADS, TOKENS, 1) as filled, multiprocessing.Pool(CLIENTS) as clients:
        bystander = Bystander(server.target, *caches.steps(HEADS, filled))
        bystander.decode(0.5)
        alone, before = bystander.decode(SECONDS / 2), metrics(server.target)
        shares = [(server.target.url, conversations[n::CLIENTS], SECONDS) for n in range(CLIENTS)]
        began, running = time.monotonic(), clients.starmap_async(_take_turns, shares)
        beside = bystander.decode(SECONDS)
        count, seconds = sum(running.get(120)), time.monotonic() - began
    if bystander.faults:
        raise BenchError(bystander.faults[0])
    copied = (metrics(server.target) - before)["attnd_tier_copied_bytes_total"]
    for cache_id, _ in conversations:
        filler.client.cache(cache_id).delete()

    rise = np.percentile(beside, 99) - np.percentile(alone, 99)
    print(
        f"{CONVERSATIONS} conversations of {mb(tokens * TOKEN_BYTES)} on a pool of {mb(pool)}, with {tiers}:"
    )
    print(f"  {count} turns, no 507 and no wrong bit; copies between tiers at {speed(copied, seconds)}")
    for name, latencies in ("alone", alone), ("beside them", beside):
        figures = ", ".join(f"p{p} {ms(np.percentile(latencies, p))}" for p in (50, 99, 100))
        print(f"  the bystander {name}: {len(latencies):,} steps; {figures}")
    is_met = "met" if rise <= MOST_RISE_SECONDS else "MISSED"
    print(f"  its p99 rose by {ms(rise)}; at most {ms(MOST_RISE_SECONDS)}: {is_met}", flush=True)


def _turn(cache: attnd.Cache) -> Array:
    """Some steps, which are then taken back, so that every turn must give the same bits."""
    rng, (length,) = np.random.default_rng(0), cache.lengths
    q = normal(rng, (STEPS, 1, LLAMA.query, LLAMA.size), LLAMA.dtype)
    k = normal(rng, (STEPS, 1, LLAMA.key, LLAMA.size), LLAMA.dtype)
    outputs = [cache.attention(q[n], k[n], k[n], layout="shd") for n in range(STEPS)]
    cache.truncate(length)
    return np.stack(outputs)


def _take_turns(url: str, conversations: list[tuple[str, Array]], seconds: float) -> int:
    """Each conversation has at least one, however long that takes."""
    client, count, until = attnd.Client(url, retries=0), 0, time.monotonic() + seconds
    while count < len(conversations) or time.monotonic() < until:
        cache_id, wanted = conversations[count % len(conversations)]
        require_same(_turn(client.cache(cache_id)), wanted)
        count += 1
    return count
