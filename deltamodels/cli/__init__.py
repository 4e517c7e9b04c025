"""The `deltamodels` command."""

import sys
from typing import Any

import click

from deltamodels._runtime import import_and_freeze
from deltamodels.errors import DeltaModelsError

# The command NAME is the function NAME in the module deltamodels.cli.NAME.
COMMANDS = {
    "demo": "Train two example models and serve them.",
    "inspect": "Show the inferred kind and role of each column of a table.",
    "train": "Train a new version of a model on a table.",
    "predict": "Score the rows of a table with a stored model.",
    "cases": "Browse, retain, correct and forget a model's cases.",
    "models": "List, promote, roll back, export, import and delete models.",
    "serve": "Serve the stored models over HTTP.",
    "keys": "Create, list and revoke API keys.",
    "study": "Run studies, here or on a server.",
    "jobs": "Follow, cancel and delete queued jobs.",
}


class LazyCommandGroup(click.Group):
    """A group that imports only the command that is called."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return getattr(import_and_freeze(f"deltamodels.cli.{cmd_name}"), cmd_name) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command, and print a user's error as one line that ends with its code."""
        try:
            return super().invoke(ctx)
        except BrokenPipeError, click.exceptions.NoArgsIsHelpError:
            raise
        except click.UsageError as error:
            click.echo(f"Error: {error.format_message()} [invalid_usage]", err=True)
            sys.exit(error.exit_code)
        except DeltaModelsError as error:
            raise click.ClickException(f"{error} [{error.code}]") from None
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
            raise click.ClickException(f"{message} [os_error]") from None


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="deltamodels")
def main() -> None:
    """Predict a number from a table by adjusting similar known cases."""
