"""Lists the public surface, a fact to a line. Run it to add what is new to public_surface.txt."""

import ast
import dataclasses
import inspect
import types
from pathlib import Path

import typer
from pydantic import BaseModel

import forerun
from forerun.core.api import hooks
from forerun.core.config.settings import Settings
from forerun.core.registry.registry import Registry
from forerun.frontends import cli
from forerun.frontends.server import bodies
from forerun.frontends.server.app import make_app
from forerun.frontends.server.options import ServerOptions
from forerun.training.options import CollectOptions, TrainOptions

RECORD = Path(__file__).with_name("public_surface.txt")
# Only forerun makes these, so their fields may grow in any order.
MADE_BY_USERS = {"Attempt", "Draft", "KVShape", "Needs", "Verdict"}
MADE_BY_US = {"DecoderLoader", "HeadLoader", "TrainableLayer"}

# These attributes are there only to name a checkpoint's tensors.
TENSOR_NAMES = {f"TrainableHead.{name}" for name in ("d2t", "t2d", "lm_head")}
TENSOR_NAMES |= {f"TrainableLayer.{name}" for name in ("self_attn", "mlp", "post_attention_layernorm")}


def parameters(name, function):
    """One line each, so that a later optional argument only adds a line."""
    listed = [one for one in inspect.signature(function).parameters.values() if one.name not in ("self", "cls")]
    yield f"{name}()" + " async" * (inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function))
    named = [one for one in listed if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    yield f"{name}() requires {[one.name for one in named if one.default is one.empty]}"
    for place, one in enumerate(listed):
        where = f"#{place}" if one.kind <= one.POSITIONAL_OR_KEYWORD else one.kind.description
        yield f"{name}() {where} {one.name}" + ("" if one.default is one.empty else f"={one.default!r}")


def fields(name, model):
    for key, field in model.model_fields.items():
        default = "required" if field.is_required() else repr(field.get_default(call_default_factory=True))
        yield f"{name} {key}: {default}" + (f", given as {field.alias}" if field.alias else "")


def attributes(cls):
    """Those that its methods set."""
    for node in ast.walk(ast.parse(inspect.getsource(cls))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield from [node.attr] * (node.attr[0] != "_")


def members(name, cls):
    if issubclass(cls, BaseModel):
        yield from fields(name, cls)
    elif name in MADE_BY_USERS:
        yield from parameters(name, cls)
    for base in (base for base in cls.__mro__ if base.__module__.startswith("forerun")):
        yield from [f"{name} is a {base.__name__}"] * (base is not cls and base.__name__ in forerun.__all__)
        yield from (f"{name}.{key}" for key in attributes(base))
        declared = {} if issubclass(cls, BaseModel) else vars(base).get("__annotations__", {})
        for key, value in (declared | vars(base)).items():
            made = key == "__init__" and not (
                dataclasses.is_dataclass(cls) or name in MADE_BY_US or vars(base).get("_is_protocol")
            )
            if key.startswith(("_", "model_config", "model_post")) and not (made or key == "__call__"):
                continue
            if isinstance(value, types.FunctionType | classmethod):
                yield from parameters(f"{name}.{key}", getattr(cls, key))
            else:
                yield f"{name}.{key}"


def python_api():
    for name in forerun.__all__:
        yield name
        if inspect.isclass(value := getattr(forerun, name)) and not isinstance(value, types.GenericAlias):
            yield from members(name, value)
        elif inspect.isfunction(value):
            yield from parameters(name, value)
    for name in (name for name in vars(hooks) if name.startswith("register_")):
        yield from parameters(f"hook {name}", getattr(hooks, name))


def configuration():
    for name, model in {
        "setting": Settings,
        "serve": ServerOptions,
        "collect": CollectOptions,
        "train": TrainOptions,
    }.items():
        yield from fields(name, model)
    for kind, registered in Registry().registered.items():
        for one in (one for one in registered.values() if one.package == "forerun"):
            yield f"{kind} {one.name}"
            yield from fields(f"{kind} {one.name}", one.plugin.Options)
            yield from (f"{kind} {one.name} is chosen by {key}={value}" for key, value in one.spellings)


def command_line():
    for name, command in typer.main.get_command(cli.make_app(cli.COMMANDS)).commands.items():
        yield f"forerun {name}"
        yield from (f"forerun {name} {flag}" for one in command.params for flag in (*one.opts, *one.secondary_opts))


def routes():
    app = make_app(types.SimpleNamespace(options=ServerOptions()))
    yield from (f"{method} {route.path}" for route in app.routes for method in route.methods)
    for body in (bodies.ChatBody, bodies.CompletionBody, bodies.HeadBody):
        yield from fields(body.__name__, body)


def surface():
    return {*python_api(), *configuration(), *command_line(), *routes()} - TENSOR_NAMES


def recorded():
    return set(RECORD.read_text().splitlines())


if __name__ == "__main__":
    RECORD.write_text("".join(f"{line}\n" for line in sorted(recorded() | surface())))
