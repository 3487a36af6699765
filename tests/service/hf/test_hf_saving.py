"""`ServerCache.save` and `load`, and the folder between them."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import attnd
from attnd.hf import ServerCache
from tests.service import transformers_kit
from tests.service.hf.test_hf_cache import all_are_freed  # noqa: F401
from tests.service.hf.test_hf_rollback import assert_goes_on, step
from tests.service.hf.test_hf_sources import filled_here
from tests.service.transformers_kit import batch, small, using

remote = transformers_kit.remote

KEPT = Path(__file__).parents[1] / "data" / "server-cache-v1"
MANIFEST = "attnd-cache.json"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_it_goes_on_on_another_server(remote, cramped, tmp_path):
    model, inputs = using(small("gemma2"), "attnd"), batch("left", (11, 3, 9))
    with ServerCache(model.config, ttl_seconds=70) as cache:
        step(model, cache, inputs, 0, 7)
        cache.save(tmp_path / "new" / "chat")
    with (
        attnd.Client(str(cramped.http.base_url)) as client,
        ServerCache.load(str(tmp_path / "new" / "chat"), model.config, client) as cache,
    ):
        assert {(each.replica, each.ttl_seconds) for each in cache.caches} == {("cramped", 70)}
        assert_goes_on(model, cache, inputs, 7)
        cache.crop(3)
        assert_goes_on(model, cache, inputs, 3)


def test_a_save_replaces_the_last_only_once_it_is_whole(remote, tmp_path):
    model, inputs = using(small("llama"), "attnd"), batch("left")
    (tmp_path / "attnd-mine.safetensors").write_text("mine")
    with ServerCache(model.config) as cache:
        for start, stop in (0, 0), (0, 6), (6, 8):
            if stop:
                step(model, cache, inputs, start, stop)
            cache.save(tmp_path)
            with ServerCache.load(tmp_path, model.config) as loaded:
                assert_goes_on(model, loaded, inputs, stop)
        assert len(contents(tmp_path)) == 6  # the manifest, the state, three exports, and the user's file
        step(model, cache, inputs, 8, 9)
        remote.cache(cache.caches[2].id).delete()
        with pytest.raises(attnd.CacheNotFound):
            cache.save(tmp_path)
    with ServerCache.load(tmp_path, model.config) as cache:
        assert_goes_on(model, cache, inputs, 8)


def test_dropped_tokens_stay_out_of_reach(remote, tmp_path):
    model = small("mistral")
    with ServerCache.from_dynamic(filled_here(model, batch("none"), 7), model.config) as cache:
        cache.save(tmp_path)
    with (
        ServerCache.load(tmp_path, model.config) as cache,
        pytest.raises(attnd.InvalidRequest, match="least 7"),
    ):
        cache.crop(-1)


def test_the_kept_folder_of_version_1_loads(remote):
    """Its keys are all 0 and its values count up, so that it depends on no model's random weights."""
    values = torch.arange(2 * 2 * 2 * 3 * 8.0).reshape(2, 2, 2, 3, 8)  # [layer, sequence, head, token, d]
    with ServerCache.load(KEPT, using(small("llama"), "attnd").config) as cache:
        assert cache.get_seq_length() == 3
        for index, layer in enumerate(cache.layers):
            assert layer.stored.tolist() == [[True, True, True], [False, True, True]]
            for row, each in enumerate(cache.caches):
                mean = each.attention(torch.ones(2, 1, 8), layer=index, layout="hsd")[:, 0]
                torch.testing.assert_close(mean, values[index, row, :, row:].mean(1))


@pytest.mark.parametrize("damage", ["removed", "cut", "flipped"])
def test_damage_to_any_file_is_refused(remote, tmp_path, damage):
    config, files = using(small("llama"), "attnd").config, contents(KEPT)
    assert len(files) == 4
    for name, data in files.items():
        shutil.copytree(KEPT, tmp_path, dirs_exist_ok=True)
        (tmp_path / name).unlink()
        if damage != "removed":
            flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
            (tmp_path / name).write_bytes(data[:-9] if damage == "cut" else flipped)
        with pytest.raises(attnd.InvalidRequest, match=r"is damaged|is no saved cache"):
            ServerCache.load(tmp_path, config)


def test_a_manifest_that_is_newer_or_wrong_is_refused(remote, tmp_path):
    config, manifest = using(small("llama"), "attnd").config, json.loads((KEPT / MANIFEST).read_text())
    checksums = {file.stem.removeprefix("attnd-") for file in KEPT.glob("*.safetensors")}
    shutil.copytree(KEPT, tmp_path, dirs_exist_ok=True)
    for change, words in [
        ({"format": "other"}, "the format in"),
        ({"version": "1"}, "must be a positive integer"),
        ({"state": "../elsewhere"}, "is not a checksum"),
        ({"state": min(checksums - {manifest["state"]})}, "is not a state file"),
        ({"version": 2, "state": None}, "has version 2.*upgrade attnd"),
    ]:
        (tmp_path / MANIFEST).write_text(json.dumps(manifest | change))
        with pytest.raises(attnd.InvalidRequest, match=words):
            ServerCache.load(tmp_path, config)
    before = contents(tmp_path)
    with pytest.raises(attnd.InvalidRequest, match="has version 2"):
        ServerCache(config).save(tmp_path)
    assert contents(tmp_path) == before
    with pytest.raises(attnd.InvalidRequest, match=r"saved from a 'llama' model.*'mistral'"):
        ServerCache.load(KEPT, using(small("mistral"), "attnd").config)
