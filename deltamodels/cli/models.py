"""The `deltamodels models` command."""

from pathlib import Path

import click

from deltamodels.cli.options import OUTPUT_PATH, home_option
from deltamodels.errors import CorruptDataError, NotFoundError, UnavailableError, quote_value
from deltamodels.model import load_model
from deltamodels.registry import archive, promotion
from deltamodels.registry.descriptions import VersionSummary, describe_model, describe_versions, read_log
from deltamodels.storage.filesystem import Home, derive_model_name
from deltamodels.storage.manifest import VersionInfo
from deltamodels.storage.repository import ModelDirectory, list_model_names

confirm_option = click.option("--confirm", is_flag=True, help="Accept a version that shows a now hidden column.")


@click.group()
def models() -> None:
    """List, promote, roll back, export, import and delete models and their versions."""


@models.command("list")
@home_option
def list_models(home: Home) -> None:
    """Print every model with its versions."""
    for name in list_model_names(home):
        try:
            directory = ModelDirectory.open_existing(home, name)
            click.echo(f"{name}, revision {directory.read_state().revision}")
            for summary in describe_versions(directory):
                click.echo(_format_version(summary))
        except (CorruptDataError, UnavailableError, NotFoundError) as error:
            click.echo(f"{error} [{error.code}]")


@models.command("show")
@click.argument("name")
@home_option
def show_model(name: str, home: Home) -> None:
    """Print a model's description as JSON: versions, methods, columns, scores and edits."""
    click.echo(describe_model(load_model(name, home.root).snapshot).model_dump_json(indent=2))


@models.command("log")
@click.argument("name")
@click.option("--limit", type=click.IntRange(1, 2**53), default=100, show_default=True, help="Maximum line count.")
@home_option
def print_log(name: str, limit: int, home: Home) -> None:
    """Print edits and changes of version, newest first, as a line of JSON each."""
    for entry in read_log(ModelDirectory.open_existing(home, name), None, limit).entries:
        click.echo(entry.model_dump_json())


@models.command("promote")
@click.argument("name")
@click.argument("version", type=int)
@confirm_option
@home_option
def promote_version(name: str, version: int, confirm: bool, home: Home) -> None:
    """Make a version live."""
    _print_live_version(promotion.promote_version(ModelDirectory.open_existing(home, name), version, confirm=confirm))


@models.command("rollback")
@click.argument("name")
@confirm_option
@home_option
def roll_back_version(name: str, confirm: bool, home: Home) -> None:
    """Make the previous live version live again. Case edits are preserved."""
    _print_live_version(promotion.roll_back(ModelDirectory.open_existing(home, name), confirm=confirm))


@models.command("delete")
@click.argument("name")
@click.option("--version", type=int, help="Delete this version, which must not be live.")
@click.option("--all", "delete_all", is_flag=True, help="Delete the model with all its versions, edits and log.")
@home_option
def delete_model_or_version(name: str, version: int | None, delete_all: bool, home: Home) -> None:
    """Delete a version or a whole model. This cannot be undone."""
    if delete_all == (version is not None):
        raise click.UsageError("Give either --version N or --all.")
    directory = ModelDirectory.open_existing(home, name)
    if version is None:
        promotion.delete_model(directory)
    else:
        promotion.delete_version(directory, version)
    click.echo(f"Deleted {'' if delete_all else f'version {version} of '}{quote_value(name)}.", err=True)


@models.command("export")
@click.argument("name")
@click.argument("file", type=OUTPUT_PATH)
@home_option
def export_model(name: str, file: Path, home: Home) -> None:
    """Write a model with its versions, edits and log to one zip FILE."""
    load_model(name, home.root).export(file)
    click.echo(f"Exported {quote_value(name)} to {file}.", err=True)


@models.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--name", help="The model's name, which must be unused. Default: the file's.")
@home_option
def import_model(file: Path, name: str | None, home: Home) -> None:
    """Store an exported model."""
    name = name or derive_model_name(file)
    archive.import_model(home, name, file)
    _print_live_version(VersionInfo(**load_model(name, home.root).snapshot.reply_header))


def _print_live_version(info: VersionInfo) -> None:
    click.echo(f"Version {info.version} of {quote_value(info.model)} is live, at revision {info.revision}.", err=True)


def _format_version(summary: VersionSummary) -> str:
    line = f"  {summary.version:>3}  {summary.created:%Y-%m-%d %H:%M}  {','.join(summary.methods)}"
    if summary.live:
        return f"{line}  live"
    return f"{line}  waiting: {'; '.join(summary.waiting)}" if summary.waiting else line
