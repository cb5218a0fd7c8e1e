"""Describes the public interface and the saved formats as lines of text, one fact to a line.

The lines name no internal class, so renaming a class changes none of them. Renaming a saved field, or changing its
type or default, does.
"""

import dataclasses
import inspect
import json

import typer
from pydantic import BaseModel, TypeAdapter

import harness
from harness.base.errors import ExitStatus
from harness.cli.main import app
from harness.records.events import EVENT

# A `Result` carries these for its renderers. They are in no file and no doc, so only their names are held.
UNSAVED = {"cases", "probe_log", "boot_log", "result"}


def describe():
    """Return the lines of each snapshot, by its file's name."""
    return {"formats.txt": sorted(set(formats())), "api.txt": sorted(api()), "commands.txt": sorted(commands())}


def formats():
    schema = EVENT.json_schema()
    for name, reference in schema["discriminator"]["mapping"].items():
        yield from fields(f"event:{name}", {"$ref": reference}, schema["$defs"])
    for name in ("Result", "Verification", "Suite", "Scenario", "Check", "Cause"):
        schema = TypeAdapter(getattr(harness, name)).json_schema()
        yield from fields(name, schema, schema["$defs"])


def fields(path, schema, definitions):
    """Yield a line for each type, enum value, default and required field at and under `path`."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        # Where a type holds itself, as a launch does, its fields have been listed already.
        schema, definitions = definitions[name], definitions | {name: {}}
    for value in schema.get("enum", ()):
        yield f"{path} may be {json.dumps(value)}"
    if "type" in schema:
        yield f"{path} is {schema['type']}"
    for alternative in schema.get("anyOf", ()):
        yield from fields(path, alternative, definitions)
    for inner in (schema.get("items"), schema.get("additionalProperties"), *schema.get("prefixItems", ())):
        if isinstance(inner, dict):
            yield from fields(f"{path}[]", inner, definitions)
    for name, inner in schema.get("properties", {}).items():
        if name in schema.get("required", ()):
            yield f"{path}.{name} is required"
        elif "default" in inner and not (isinstance(inner["default"], dict) and "$ref" in inner):
            yield f"{path}.{name} defaults to {json.dumps(inner['default'])}"
        if name not in UNSAVED:
            yield from fields(f"{path}.{name}", inner, definitions)


def api():
    for name in harness.__all__:
        exported = getattr(harness, name)
        yield f"{name} is exported"
        if inspect.isfunction(exported) or dataclasses.is_dataclass(exported):
            yield from parameters(name, exported)
        elif issubclass(exported, BaseModel):
            yield from (f"{name}.{field} is a field" for field in exported.model_fields)
            properties = inspect.getmembers(exported, lambda member: isinstance(member, property))
            yield from (f"{name}.{field} is a field" for field, _ in properties if not hasattr(BaseModel, field))
        else:
            yield f"{name} extends {exported.__base__.__name__}"


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        path = f"{name}.{parameter.name}"
        by_place = parameter.kind == parameter.POSITIONAL_OR_KEYWORD
        yield f"{path} is argument {place}" if by_place else f"{path} is {parameter.kind.description}"
        if parameter.default is not parameter.empty:
            yield f"{path} defaults to {parameter.default!r}"
        elif not parameter.kind.name.startswith("VAR_"):
            yield f"{path} is required"


def commands():
    yield from (f"status {status.value} means {status.name}" for status in ExitStatus)
    program = typer.main.get_command(app)
    for name, command in {"crashladder": program, **program.commands}.items():
        yield f"{name} is a command"
        for place, parameter in enumerate(command.params):
            for flag in parameter.opts:
                path = f"{name}.{flag if flag.startswith('-') else place}"
                many = parameter.multiple or parameter.nargs == -1
                takes = "nothing" if getattr(parameter, "is_flag", False) else "values" if many else "a value"
                yield f"{path} takes {takes}"
                if many and not flag.startswith("-"):  # an argument that takes several still takes one
                    yield f"{path} takes a value"
                yield f"{path} is required" if parameter.required else f"{path} defaults to {parameter.default!r}"
