"""List what the installed etx promises, as facts that a later commit must keep or announce in the changelog.

This module runs on released versions too, so it uses only what every release has.
"""

import dataclasses
import dis
import enum
import importlib
import importlib.metadata
import inspect
import re
import sys

import click

import etx
import etx.cli

# Their keys are data, such as the names of a backend's steps, or of the passes that left something alone this time.
OPEN_OBJECTS = ("steps_ms", "pass_notes")


@dataclasses.dataclass
class Surface:
    """``required`` has, for each function and command, the arguments that a caller must give."""

    facts: set[str] = dataclasses.field(default_factory=set)
    required: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def breaks(self, released, announced=frozenset()):
        """Return what a program that was written against ``released`` would now miss, except what is ``announced``.

        An announced name excuses its arguments, members, flags and options only if it is gone itself.
        """
        gone = announced - set(map(name_of, self.facts))
        parts_of_gone = tuple(name + joint for name in gone for joint in ". ")
        lost = [
            f"gone or changed: {fact}"
            for fact in sorted(released.facts - self.facts)
            if name_of(fact) not in announced and not name_of(fact).startswith(parts_of_gone)
        ]
        return lost + [
            f"newly required: {name} of {owner}"
            for owner, names in released.required.items()
            for name in self.required.get(owner, ())
            if name not in names and name_of(_required_fact(owner, name)) not in announced
        ]


def _required_fact(owner, name):
    if owner.startswith("command "):
        return f"{owner} {name if name.startswith('-') else name.upper()}"
    return f"recipe {owner} -O {name}" if "/" in owner else f"{owner}({name})"


def name_of(fact):
    """Return the name that a fact is about, as the changelog must spell it to announce a change.

    Examples are ``PassSpec.alias_of``, ``xnnpack/gelu``, ``xnnpack/fp16 -O cpu`` and ``etx export --pass``.
    """
    kind, _, rest = fact.partition(" ")
    if kind == "command":
        return re.sub(r"( -\S+) .*", r"\1", rest)
    if kind == "recipe":
        return rest.partition("=")[0].rpartition(" as ")[2]
    return _dotted((rest if kind in ("pass", "hook", "scheme") else fact).partition(" ")[0])


def _dotted(name):
    """Spell ``etx.PassSpec(alias_of=None)`` as ``PassSpec.alias_of``."""
    return re.sub(r"\(([\w*]+).*", r".\1", name.removeprefix("etx."))


def announced_in(changelog):
    """Return the names in backticks of each entry that has an upgrade step. The step's own names do not count."""
    entries = (" ".join(entry.split()) for entry in re.findall(r"^- .*(?:\n +.*)*", changelog, re.MULTILINE))
    changes = (entry.partition("Upgrade:")[0] for entry in entries if "Upgrade:" in entry)
    return {_dotted(name) for change in changes for name in re.findall(r"`([^`]+)`", change)}


def of_installed(run):
    """``run(*arguments)`` gives the JSON that a command prints."""
    surface = Surface()
    for module in public_modules():
        for name in module.__all__:
            add_name(surface, f"{module.__name__}.{name}", getattr(module, name))
    add_hooks(surface)
    add_command(surface, "etx", etx.cli.etx)
    for recipe in run("recipes"):
        surface.facts |= {f"recipe {recipe['name']}", *(f"recipe {recipe['name']} as {a}" for a in recipe["aliases"])}
        surface.facts |= {f"recipe {recipe['name']} -O {o['name']}={o['default']}" for o in recipe["options"]}
        surface.required[recipe["name"]] = [option["name"] for option in recipe["options"] if option["required"]]
    surface.facts |= {f"pass {item['name']} at the stage {item['stage']}" for item in run("passes")}
    surface.facts |= {f"scheme {scheme}:" for plugin in run("plugins") for scheme in plugin["schemes"]}
    return surface


def public_modules():
    names = ["etx", "etx.testing", *(["etx.graph"] if importlib.util.find_spec("etx.graph") else [])]
    names += [entry.module for entry in importlib.metadata.entry_points(group="etx")]
    return [module for module in map(importlib.import_module, names) if hasattr(module, "__all__")]


def add_name(surface, name, value):
    surface.facts.add(name)
    if isinstance(value, enum.EnumType):
        surface.facts |= {f"{name}.{member.name} = {member.value!r}" for member in value}
    elif isinstance(value, type):
        add_class(surface, name, value)
    elif inspect.isfunction(value):
        add_parameters(surface, name, value)
    elif isinstance(value, int | str):
        surface.facts.add(f"{name} = {value!r}")


def add_class(surface, name, cls):
    surface.facts |= {f"{name} is a {base.__name__}" for base in cls.__mro__[1:-1] if base.__name__[0] != "_"}
    for owner in (base for base in cls.__mro__ if base.__module__.startswith("etx")):
        members = set(vars(owner)) | set(inspect.get_annotations(owner))
        if inspect.isfunction(vars(owner).get("__init__")):
            steps = dis.get_instructions(owner.__init__)
            members |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
        for member in members:
            if not member.startswith("_") or member == "__call__":
                add_name(surface, f"{name}.{member}", getattr(cls, member, None))
    if inspect.isfunction(cls.__init__):
        add_parameters(surface, name, cls.__init__)


def add_parameters(surface, name, function):
    surface.required[name] = []
    parameters = [item for item in inspect.signature(function).parameters.values() if item.name != "self"]
    for position, item in enumerate(parameters):
        if item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD):
            surface.facts.add(f"{name}({'*' if item.kind == item.VAR_POSITIONAL else '**'})")
        elif not item.name.startswith("_"):
            surface.facts |= {f"{name}({item.name}) at {position}"} if item.kind != item.KEYWORD_ONLY else set()
            surface.facts |= {f"{name}({item.name}=)"} if item.kind != item.POSITIONAL_ONLY else set()
            if item.default is item.empty:
                surface.required[name].append(item.name)
            elif isinstance(item.default, int | float | str | tuple | None):
                surface.facts.add(f"{name}({item.name}={item.default!r})")


def add_hooks(surface):
    for module in [module for name, module in sys.modules.items() if name.startswith("etx.")]:
        for name, value in vars(module).items():
            if inspect.isfunction(value) and hasattr(value, "etx_spec"):
                arguments = inspect.signature(value).parameters
                surface.facts |= {f"hook {name}", *(f"hook {name}({argument})" for argument in arguments)}


def add_command(surface, name, command):
    surface.facts.add(f"command {name}")
    surface.required[f"command {name}"] = [item.opts[0] for item in command.params if item.required]
    for item in command.params:
        if isinstance(item, click.Argument):
            surface.facts.add(f"command {name} {item.name.upper()}")
            continue
        for flag in item.opts:
            surface.facts.add(f"command {name} {flag}{'' if item.is_flag else ' VALUE'}")
            surface.facts |= {f"command {name} {flag} repeats"} if item.multiple else set()
            surface.facts |= {f"command {name} {flag} {choice}" for choice in getattr(item.type, "choices", ())}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            add_command(surface, f"{name} {child}", command.get_command(context, child))


def json_keys(value, path=""):
    """The path of each key in a JSON value, such as ``delegation.fallback[].op``."""
    if isinstance(value, list):
        return {key for item in value for key in json_keys(item, f"{path}[]")}
    if not isinstance(value, dict) or path.endswith(OPEN_OBJECTS):
        return set()
    children = {f"{path}.{key}".lstrip("."): item for key, item in value.items()}
    return {key for child, item in children.items() for key in (child, *json_keys(item, child))}
