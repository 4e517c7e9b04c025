"""Write docs/reference.md from the CLI's definitions and the codes in the source.

python -m scripts.generate_reference
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from inspect import cleandoc
from pathlib import Path
from textwrap import fill

import click

from deltamodels.cli import main as root_command

ROOT = Path(__file__).parents[1]
REFERENCE_PATH = ROOT / "docs" / "reference.md"
INTRODUCTION = """# Reference

`python -m scripts.generate_reference` generates this page.

## Commands

Every command takes `--help`. Options that several commands share:
"""
CODES_INTRODUCTION = """## Codes

Codes are stable, and message text is not. An error's code is the `code` of the problem details, of each entry of
`errors`, and of the Python exception. The CLI prints it in brackets after the message. `warning_codes`, `note_codes`
and `waiting_codes` list the codes of `warnings`, `notes` and `waiting` in order. `unclassified` marks a text that was
stored in format 1. Only the CLI has `invalid_usage` and `os_error`.
"""
MIN_COMMANDS_FOR_SHARED_OPTION = 3


def iter_commands(context: click.Context) -> Iterator[click.Context]:
    """Yield the context of every leaf command below `context`."""
    if not isinstance(group := context.command, click.Group):
        yield context
        return
    for name in group.list_commands(context):
        if command := group.get_command(context, name):
            yield from iter_commands(click.Context(command, context, name))


def format_option_rows(context: click.Context) -> list[str]:
    """Return one Markdown table row for each option of the command of `context`."""
    options = (parameter for parameter in context.command.params if isinstance(parameter, click.Option))
    records = (option.get_help_record(context) for option in options)
    cells = ([text.replace("|", "\\|") for text in record] for record in records if record)
    return [f"| `{flag}` | {description} |" for flag, description in cells]


def format_table(rows: list[str]) -> str:
    """Return `rows` below the header of an option table."""
    return "\n".join(["| option | meaning |", "|---|---|", *rows]) + "\n"


def format_commands() -> Iterator[str]:
    """Yield the Markdown blocks of the command reference."""
    contexts = list(iter_commands(click.Context(root_command, info_name="deltamodels")))
    all_rows = [row for context in contexts for row in format_option_rows(context)]
    shared_rows = [row for row in dict.fromkeys(all_rows) if all_rows.count(row) >= MIN_COMMANDS_FOR_SHARED_OPTION]
    yield format_table(shared_rows)
    for context in contexts:
        arguments = [piece for piece in context.command.collect_usage_pieces(context) if piece != "[OPTIONS]"]
        yield f"### {' '.join([context.command_path, *arguments])}\n"
        yield cleandoc(context.command.help or "") + "\n"
        rows = format_option_rows(context)
        if specific_rows := [row for row in rows if row not in shared_rows]:
            yield format_table(specific_rows)
        if shared_flags := [f"`{row.split('`')[1].split()[0]}`" for row in rows if row in shared_rows]:
            yield fill(f"Shared options: {', '.join(shared_flags)}.", 120, break_on_hyphens=False) + "\n"


def collect_codes() -> dict[str, set[str]]:
    """Return the string literals that the source passes as `code=`, by section title."""
    codes: dict[str, set[str]] = defaultdict(set)
    for path in (*ROOT.glob("deltamodels/**/*.py"), *ROOT.glob("api/**/*.py")):
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if not isinstance(call, ast.Call):
                continue
            title = "Warnings and notes" if ast.unparse(call.func) == "Diagnostic" else "Errors"
            for value in (keyword.value for keyword in call.keywords if keyword.arg in ("code", "error_code")):
                branches = (value.body, value.orelse) if isinstance(value, ast.IfExp) else (value,)
                codes[title] |= {str(branch.value) for branch in branches if isinstance(branch, ast.Constant)}
    return codes


def format_reference() -> str:
    """Return the content of docs/reference.md."""
    blocks = [INTRODUCTION, *format_commands(), CODES_INTRODUCTION]
    for title, codes in sorted(collect_codes().items()):
        blocks += [f"### {title}\n", fill(", ".join(f"`{code}`" for code in sorted(codes)), 120) + "\n"]
    return "\n".join(blocks)


if __name__ == "__main__":
    REFERENCE_PATH.write_text(format_reference(), encoding="utf-8")
