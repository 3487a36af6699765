"""Old import paths of the Python client, the Transformers integration and the commands."""

from attnd_kernels.import_aliases import Moved

_COMMANDS = ["", ".check", ".explain", ".run", ".saving", ".checking"]
_COMMANDS += [
    f".checking.{n}" for n in ("blocks", "case", "comparison", "diagnosis", "findings", "hints", "report")
]

MOVED: dict[str, Moved] = {
    **{f"attnd.commands{name}": Moved(f"attnd.cli.commands{name}") for name in _COMMANDS},
    "attnd.commands.checking.slips": Moved(
        "attnd.cli.commands.checking.common_bugs", Slip="Bug", slips="common_bugs"
    ),
    "attnd.client.tensors": Moved("attnd_kernels.spec.sdpa"),
    "attnd.commands.arrays": Moved("attnd.client.tensors"),
    "attnd.commands.files": Moved("attnd.cli.commands.files", Request="FileRequest"),
    "attnd.commands.invocation": Moved("attnd.cli.invocation"),
    "attnd.client.answer": Moved("attnd.client.response", Answer="HttpResponse"),
    "attnd.client.caches": Moved(CacheCore="BaseCache", _whole="_lock_all_layers", _fits="_was_valid"),
    "attnd.client.computing": Moved(_refuse_slips="_refuse_common_mistakes"),
    "attnd.client.core": Moved(Core="BaseClient", _explaining="_explain_path"),
    "attnd.client.options": Moved("attnd.client.positions"),
    "attnd.client.positions": Moved(Tracked="TrackedCache", Claim="LayerLock", Appending="AppendLock"),
    "attnd.client.streams": Moved(_End="_Stream"),
    "attnd.client.transport": Moved(
        Request="HttpRequest", _may_pass="_is_retryable", _leave_to_parent="_close_after_fork"
    ),
    "attnd.client.twins": Moved("attnd.client.clients"),
    "attnd.client.waits": Moved("attnd.client.io_drivers", Steps="IoCall"),
    "attnd.hf.cache": Moved(_Freed="_Closing"),
    "attnd.hf.fitting": Moved(Fit="FittedMask"),
    "attnd.hf.masks": Moved(Pattern="MaskPattern"),
    "attnd.hf.rules": Moved(Rule="MaskRule"),
    "attnd.hf.sequences": Moved(Sequences="SequenceCaches", Shape="KVShape"),
    "attnd.hf.stored": Moved("attnd.hf.cache_layer", Stored="RemoteTensor", Layer="CacheLayer"),
    "attnd.bench.caches": Moved(Cache="FilledCache", _call_patiently="_call_with_retries"),
    "attnd.bench.caller": Moved("attnd.bench.client", Caller="LoadClient"),
    "attnd.bench.connection": Moved("attnd.bench.client"),
    "attnd.bench.options": Moved(Options="BenchOptions"),
    "attnd.bench.recorder": Moved("attnd.bench.result", NO_ANSWER="NO_RESPONSE"),
    "attnd.bench.target": Moved(Request="BenchRequest"),
}
