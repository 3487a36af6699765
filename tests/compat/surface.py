"""Describes what attnd offers, as tables from a subject to a list of facts about it.

The tests describe this tree with these functions. As a script, it writes snapshot/ from a release:

    git worktree add ../released COMMIT
    .venv/bin/python tests/compat/surface.py ../released

attnd is imported only inside functions, so that the script can first put that checkout on the path.
"""

import argparse
import ast
import contextlib
import dataclasses
import inspect
import io
import json
import os
import subprocess
import sys
import time
import typing
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import FunctionType
from unittest import mock

SNAPSHOT = Path(__file__).with_name("snapshot")
PACKAGES = "kernels/attnd_kernels", "service/attnd"

# With every `__all__`, these cover each name that the docs use.
PUBLIC_MODULES = "attnd_kernels.reference", "attnd_kernels.spec"
EMBEDDING_PARTS = [
    "attnd.api.app:create_app",
    "attnd.api.codec_pool:CodecPool",
    "attnd.api.service:Service",
    "attnd.engine.arena:Arena",
    "attnd.engine.queue:Queue",
    "attnd.engine.supervisor:Engine",
    "attnd.metrics:Metrics",
    "attnd.settings:Settings",
]
PROTOCOL_METHODS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__call__", "__len__", "__iter__"}
PAGES = "/", "/docs", "/openapi.json"  # routes that the OpenAPI document leaves out
SHORTEST_COMMANDS = {
    "serve": [],
    "bench": ["localhost"],
    "explain": ["b"],
    "run": ["in", "--output", "out", "--url", "localhost"],
    "check": ["in"],
}


def load(table):
    return json.loads((SNAPSHOT / f"{table}.json").read_text())


# Python


def read_sources(checkout):
    """Each module's classes and functions, and every public name as `module:name`."""
    modules, public = {}, list(EMBEDDING_PARTS)
    for package in map(checkout.joinpath, PACKAGES):
        for file in sorted(package.rglob("*.py")):
            module = ".".join(file.relative_to(package.parent).with_suffix("").parts)
            module = module.removesuffix(".__init__")
            defined, assigned = [], []
            for node in ast.parse(file.read_text()).body:
                match node:
                    case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                        defined.append(name)
                    case ast.Assign([ast.Name("__all__")], names):
                        public += [f"{module}:{name}" for name in ast.literal_eval(names)]
                    case ast.Assign(value=ast.Call(ast.Name("TypeVar"))):
                        pass
                    case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                        assigned.append(name)
            modules[module] = without_private(defined)
            if module.startswith(PUBLIC_MODULES):
                public += [f"{module}:{name}" for name in without_private(defined + assigned)]
    return modules, sorted(set(public))


def without_private(names):
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def is_ours(value):
    return getattr(value, "__module__", "").partition(".")[0] in ("attnd", "attnd_kernels")


def describe_name(name):
    """A subject that ends in `()` holds a signature."""
    value = resolve_name(name)
    module, _, short_name = name.partition(":")
    facts = ["in __all__"] if short_name in getattr(import_module(module), "__all__", ()) else []
    if not inspect.isclass(value):
        return {name: facts} | (describe_function(name, value) if inspect.isfunction(value) else {})

    table = {name: facts}
    errors = {getattr(import_module("attnd"), n): n for n in import_module("attnd").__all__}
    for base in value.__mro__[1:-1]:
        if base.__module__ == "builtins" or base in errors:
            facts.append(f"is a {errors.get(base, base.__name__)}")
    with contextlib.suppress(ValueError):  # an exception may have only the built-in constructor
        table[f"{name}()"] = parameters(inspect.signature(value).parameters.values())
    for member in members(value):
        found = inspect.getattr_static(value, member, None)
        if member in PROTOCOL_METHODS or not isinstance(found, (classmethod, staticmethod, FunctionType)):
            facts.append(f"has {member}")
        else:
            unbound = inspect.isfunction(found)
            table |= describe_function(f"{name}.{member}", getattr(value, member), skip=int(unbound))
    return table


def members(cls):
    """What our classes define, and for the client's classes also the attributes that they set."""
    names = []
    for base in filter(is_ours, cls.__mro__):
        names += [*vars(base), *inspect.get_annotations(base)]
        if base.__module__.startswith("attnd.client"):
            for node in ast.walk(ast.parse(inspect.getsource(base))):
                match node:
                    case ast.Attribute(ast.Name("self"), attribute, ast.Store()):
                        names.append(attribute)
    return sorted({*without_private(names), *PROTOCOL_METHODS.intersection(names)})


def describe_function(name, function, skip=0):
    """`skip` leaves out `self`."""
    kind = "coroutine function" if inspect.iscoroutinefunction(function) else "function"
    declared = list(inspect.signature(function).parameters.values())[skip:]
    return {name: [kind], f"{name}()": parameters(declared)}


def parameters(declared):
    """As Python writes a signature, with the keys of a `**options: Unpack[...]` as keywords."""
    plain = []
    for parameter in declared:
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            (keywords,) = typing.get_args(parameter.annotation)
            for key in keywords.__annotations__:
                default = parameter.empty if key in keywords.__required_keys__ else ...
                plain.append(inspect.Parameter(key, parameter.KEYWORD_ONLY, default=default))
        plain.append(parameter)

    written = []
    for parameter in plain:
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text[0] == "*" for text in written):
            written.append("*")
        written.append(str(parameter.replace(annotation=parameter.empty)).replace("=Ellipsis", "=..."))
    if positional_only := sum(parameter.kind is parameter.POSITIONAL_ONLY for parameter in plain):
        written.insert(positional_only, "/")
    return written


# Commands


def describe_commands():
    from attnd.cli import parse_settings

    parse = argparse.ArgumentParser.parse_args
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=parse) as spy:
        parse_settings(["serve"], {})
    parser = spy.call_args.args[0]
    (commands,) = (action.choices for action in parser._actions if action.choices)

    table = {"attnd flags": [flag for action in parser._actions for flag in action.option_strings]}
    variables = [f"ATTND_{action.dest.upper()}" for action in commands["serve"]._actions]
    for command, arguments in SHORTEST_COMMANDS.items():
        actions, line = commands[command]._actions, [command, *arguments]
        table[f"attnd {command} flags"] = [flag for action in actions for flag in action.option_strings]
        table[f"attnd {command} requires"] = [
            action.metavar or action.option_strings[-1] for action in actions if action.required
        ]
        table[f"attnd {command} variables"] = [name for name in variables if reads_variable(line, name)]
        if dataclasses.is_dataclass(settings := parse_settings(line, {})):
            defaults = dataclasses.asdict(settings)
        else:  # a flag that is not given is left to the command's function
            declared = inspect.signature(resolve_name(f"attnd.commands.{command}:main")).parameters
            defaults = {name: p.default for name, p in declared.items() if p.default is not p.empty}
        table[f"attnd {command} defaults"] = [
            f"{name}={value!r}" for name, value in defaults.items() if (command, name) != ("bench", "url")
        ]
    return table


def reads_variable(line, name):
    """No variable takes a value with a space in it, so a command that reads it names it in an error."""
    from attnd.cli import parse_settings

    with contextlib.redirect_stderr(io.StringIO()) as message, contextlib.suppress(SystemExit):
        parse_settings(line, {name: "no such value"})
    return f"{name}:" in message.getvalue()


# The running server


def describe_server():
    """The tables `http`, `metrics`, `logs` and `stored`."""
    from attnd.errors import STATUS
    from tests.service.harness import EXAMPLE, Server

    with Server("--device", "cpu", "--workers", "1") as server:
        answer = server.post(EXAMPLE).raise_for_status()
        http = describe_openapi(server.http.get("/openapi.json").json())
        http |= {f"GET {page} statuses": [str(server.http.get(page).status_code)] for page in PAGES}
        http["POST /v1/attention sends headers"] = sorted(set(answer.headers) - {"date", "server"})
        http |= {f"error {code}": [str(status)] for code, status in STATUS.items()}
        return {
            "http": http,
            "metrics": describe_metrics(server),
            "stored": describe_stored(server),
            "logs": describe_logs(server),
        }


def describe_openapi(document):
    table = defaultdict(list)

    def add_types(subject, schema):
        for choice in schema.get("anyOf", []) + schema.get("oneOf", []):
            add_types(subject, choice)
        if "$ref" in schema:
            table[subject].append(schema["$ref"].rpartition("/")[2])
        elif "enum" in schema or "const" in schema:
            table[subject] += [f"={value}" for value in schema.get("enum", [schema.get("const")])]
        elif "type" in schema:
            table[subject].append(schema["type"])
        if "items" in schema and subject not in ("schema Numbers", "schema Flags"):  # these nest
            add_types(f"{subject}[]", schema["items"])

    def add_content(subject, body):
        for media_type, content in body.get("content", {}).items():
            add_types(f"{subject} {media_type}", content["schema"])
            table.setdefault(f"{subject} {media_type}", [])

    bodies = []
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            route, body = f"{method.upper()} {path}", operation.get("requestBody", {})
            table[f"{route} operationId"] = [operation["operationId"]]
            table[f"{route} statuses"] = sorted(operation["responses"])
            table[f"{route} requires"] = ["a body"] if body.get("required") else []
            for parameter in operation.get("parameters", []):
                add_types(f"{route} {parameter['in']} {parameter['name']}", parameter["schema"])
                table[f"{route} requires"] += [parameter["name"]] if parameter.get("required") else []
            add_content(f"{route} takes", body)
            bodies.append(body)
            for status, response in operation["responses"].items():
                add_content(f"{route} {'returns' if status < '400' else 'fails with'}", response)

    schemas = document["components"]["schemas"]
    in_requests = set()
    for body in bodies:  # it grows by the schemas that its members refer to
        found = {name for name in schemas if f'/{name}"' in json.dumps(body)} - in_requests
        in_requests |= found
        bodies += map(schemas.get, found)
    for name, schema in sorted(schemas.items()):
        add_types(f"schema {name}", schema)
        if "properties" in schema:
            table[f"schema {name} {'requires' if name in in_requests else 'always has'}"] = schema.get(
                "required", []
            )
        for field, its_schema in schema.get("properties", {}).items():
            add_types(f"schema {name}.{field}", its_schema)
    return {subject: list(dict.fromkeys(facts)) for subject, facts in table.items()}


def describe_metrics(server):
    from prometheus_client.parser import text_string_to_metric_families

    table = {}
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        table[f"{family.name} type"] = [family.type]
        for sample in family.samples:
            table[f"{sample.name} labels"] = sorted(sample.labels)
    stages = server.samples("attnd_stage_duration_seconds_count")
    return table | {"stages": [sample.labels["stage"] for sample in stages]}


def describe_stored(server):
    tensors = {"float32": [[1.5, -2]], "bool": [True, False]}
    ids = server.http.post("/v1/tensors", json=tensors).raise_for_status().json()["refs"]
    table = {f"id of the {dtype} tensor {values}": [ids[dtype]] for dtype, values in tensors.items()}

    cache = server.http.post("/v1/caches", json={"kv_heads": 1, "head_dim": 8, "dtype": "float32"}).json()
    file = server.http.get(f"/v1/caches/{cache['id']}/export").raise_for_status().content
    header = json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])
    table["cache file metadata"] = [f"{name}={text}" for name, text in header.pop("__metadata__").items()]
    table["cache file tensors"] = [f"{name} {t['dtype']} {t['shape']}" for name, t in header.items()]
    return table


def describe_logs(server):
    for _ in range(20):  # more refusals in a second than are logged, until a later line counts the rest
        if '"skipped"' in server.log():
            break
        for _ in range(50):
            server.http.get("/nowhere")
        time.sleep(0.2)
    lines = [json.loads(line) for line in server.log().split("\n")[:-1]]
    requests = [line for line in lines if line["logger"] == "attnd.requests"]

    program = "import attnd.logs; attnd.logs.configure_logging(); 1 / 0"
    failure = subprocess.run([sys.executable, "-c", program], capture_output=True).stderr
    return {
        "every line": sorted(set.intersection(*map(set, lines))),
        "a line of attnd.requests": sorted({field for line in requests for field in line}),
        "a line with a traceback": sorted(json.loads(failure)),
        "root loggers": sorted({line["logger"].partition(".")[0] for line in lines}),
    }


def main():
    checkout = Path(sys.argv[1]).resolve()
    folders = [str(checkout), *(str((checkout / package).parent) for package in PACKAGES)]
    sys.path[:0], sys.dont_write_bytecode = folders, True
    os.environ.update(PYTHONPATH=os.pathsep.join(folders), PYTHONDONTWRITEBYTECODE="1")

    modules, public = read_sources(checkout)
    python = {subject: facts for name in public for subject, facts in describe_name(name).items()}
    homes = {
        name: [home]
        for name, value in zip(public, map(resolve_name, public), strict=True)
        if is_ours(value) and hasattr(value, "__name__")
        if (home := f"{value.__module__}:{value.__name__}") != name
    }
    tables = {"modules": modules, "python": python, "homes": homes, "commands": describe_commands()}
    tables |= describe_server()
    for name, table in tables.items():
        lines = ",\n".join(f"{json.dumps(subject)}: {json.dumps(facts)}" for subject, facts in table.items())
        (SNAPSHOT / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
