"""Shared command-line parameters, and flags generated from the pydantic models that declare options."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from deltamodels.errors import quote_value
from deltamodels.options import FLAG_NAMES
from deltamodels.storage.filesystem import HOME_VARIABLE, Home

TABLE_PATH = click.Path(exists=True, dir_okay=False, path_type=Path)


class OutputPath(click.Path):
    """The path of an output file, whose directory must exist."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not (directory := Path(value).parent).is_dir():
            self.fail(f"the directory {quote_value(directory)} does not exist.", param, ctx)
        return super().convert(value, param, ctx)


OUTPUT_PATH = OutputPath(dir_okay=False, path_type=Path)

home_option = click.option(
    "--home",
    metavar="DIR",
    callback=lambda context, parameter, value: Home.find(value),
    help=f"The directory of models, tables and jobs. Default: ${HOME_VARIABLE}, else ./deltamodels-data.",
)


def add_model_options[Command: Callable[..., Any]](
    model: type[BaseModel], exclude: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Add a flag per field of `model` not in `exclude`. The command passes their values to `parse_flag_values`."""

    def add_options(command: Command) -> Command:
        for name, field in reversed(model.model_fields.items()):
            if name not in exclude:
                flag = FLAG_NAMES.get(name, name).replace("_", "-")
                command = click.option(f"--{flag}", name, **_build_option_arguments(field))(command)
        return command

    return add_options


def _build_option_arguments(field: FieldInfo) -> dict[str, Any]:
    origin, type_arguments, description = get_origin(field.annotation), get_args(field.annotation), field.description
    arguments = {"required": field.is_required(), "help": description}
    if origin is dict:
        choices = _get_choices(type_arguments[1])
        choices_help = f" VALUE is one of [{'|'.join(choices)}]." if choices else ""
        return arguments | {
            "multiple": True,
            "metavar": "COLUMN=VALUE",
            "help": f"{description}{choices_help} Repeatable.",
        }
    if origin is tuple and type_arguments[0] is str:
        return arguments | {"multiple": True, "metavar": "NAME", "help": f"{description} Repeatable."}
    if field.annotation is bool:
        return arguments | {"is_flag": True, "default": None}
    if field.default is not None and not field.is_required():
        default = ",".join(map(str, field.default)) if origin is tuple else field.default
        arguments["help"] = f"{description} Default: {default}."
    choices = _get_choices(field.annotation)
    return arguments | {"metavar": f"[{'|'.join(choices)}]" if choices else "VALUE"}


def _get_choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in _get_choices(member)]
