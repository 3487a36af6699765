"""The tenants file as people write it."""

import pytest

from attnd.errors import StartupError
from attnd.parsing.tenants_file import load_tenants
from attnd.settings import Settings
from attnd.tenants import Tenant

FILE = """# Équipes
[search]
keys = ["new-secret", "old-secret"]
cache_bytes = 20e9
max_caches = 10000
queue_share = 0.5
shared_memory = true

[chat]
keys = ["chat-secret"]
"""


@pytest.fixture
def load(tmp_path):
    def load(content, known=(), **flags):
        path = tmp_path / "tenants.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_tenants(Settings(tenants=str(path), **flags), known)

    return load


@pytest.mark.parametrize("saved", [FILE, FILE.replace("\n", "\r\n").encode("utf-8-sig"), FILE.rstrip()])
def test_a_file_as_editors_save_it(load, saved):
    tenants = load(saved, api_key="flag-secret")
    search = Tenant("search", 2, 20_000_000_000, 10000, 0.5, True)
    assert tenants.find(b"new-secret") == tenants.find(b"old-secret") == search
    assert tenants.find(b"chat-secret") == Tenant("chat", 3)
    assert tenants.find(b"flag-secret") == Tenant("default", 0, shared_memory=True)
    assert tenants.find(b"secret") is None and "secret" not in repr(tenants)


def test_the_default_tenant_may_have_quotas(load):
    tenants = load("[default]\nmax_caches = 3\n", api_key="flag-secret")
    assert tenants.find(b"flag-secret") == Tenant("default", 0, max_caches=3, shared_memory=True)


def test_a_tenant_keeps_its_id_through_reloads(load):
    without = load('[new]\nkeys = ["a"]\n[chat]\nkeys = ["b"]', load(FILE).names)
    assert [without.find(key).id for key in (b"a", b"b")] == [4, 3]
    assert load(FILE, without.names).find(b"new-secret").id == 2


@pytest.mark.parametrize(
    ("old", "new", "said", "line"),
    [
        ("20e9", "20 GB", "not valid TOML", 4),
        ("20e9", '"20 GB"', "search.cache_bytes must be a number", 4),
        ("10000", '"10000"', "search.max_caches must be an integer from 0 up, with no quotes", 5),
        ("# Équipes", "```toml", "a Markdown code fence", 1),
        ('["chat-secret"]\n', '["chat-secret"]\n```\n', "a Markdown code fence", 11),
        ("= 20e9", "=\xa020e9", "holds U+00A0 NO-BREAK SPACE", 4),
        ("[chat]", "\ufeff[chat]", "holds U+FEFF", 9),  # two files, joined
        ('"chat-secret"', "\u201cchat-secret\u201d", "holds U+201C LEFT DOUBLE QUOTATION MARK", 10),
        ('"chat-secret"', '"chat-secret\u201d', "holds U+201D", 10),
        ("20e9", "inf", "search.cache_bytes must be", 4),
        ("10000", "-1", "search.max_caches must be", 5),
        ("0.5", "50", "search.queue_share must be a number above 0 and at most 1", 6),
        ("true", '"yes"', "search.shared_memory must be true or false", 7),
        ("max_caches", "max_cache", 'search has "max_cache", but may have', 5),
        ('["chat-secret"]', '"chat-secret"', "chat.keys must be a list", 10),
        ('["chat-secret"]', '["chat secret"]', "chat.keys must be a list", 10),
        ('["chat-secret"]', '["chat-secret\\n"]', "chat.keys must be a list", 10),
        ('["chat-secret"]', "[]", "chat.keys is missing or empty", 10),
        ('keys = ["chat-secret"]', "", "chat.keys is missing or empty", 9),
        ("chat-secret", "old-secret", "chat.keys holds a key that search has too", 10),
        ("chat-secret", "root-secret", "chat.keys holds a key that admin has too", 10),
        ("[chat]", "[search]", "not valid TOML", 9),
        ("[chat]", "[admin]", "not admin", 9),
        ("[chat]", '["chat bot"]', 'named "chat bot"', 9),
        ("[search]\n", "", "keys is not a table", 2),
    ],
)
def test_a_mistake_is_named_with_its_line_and_no_key(load, old, new, said, line):
    with pytest.raises(StartupError, match=rf"--tenants .*tenants.toml: .*\(at line {line}\b") as raised:
        load(FILE.replace(old, new), admin_key="root-secret")
    assert said in str(raised.value) and "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (FILE.encode("utf-16"), "not UTF-8"),
        (FILE.encode("cp1252"), "not UTF-8"),
        ("", "lists no tenant"),
        ("[search]\nkeys = [ # é", r"\(at end of document\)$"),
        ("".join(f'[t{n}]\nkeys = ["k{n}"]\n' for n in range(255)), "254 tenants"),
    ],
    ids=["utf-16", "cp1252", "empty", "cut short", "too many"],
)
def test_a_file_that_cannot_serve(load, content, said):
    with pytest.raises(StartupError, match=said):
        load(content)


def test_a_missing_file():
    with pytest.raises(StartupError, match="No such file"):
        load_tenants(Settings(tenants="/no/such/tenants.toml"))
