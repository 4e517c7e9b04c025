"""Entry point of `scripts/benchmark`: runs the module that the first argument names, or else the feature benchmark."""

import ast
import sys
from importlib import import_module
from pathlib import Path


def _read_summaries() -> dict[str, str]:
    """Return the summary line of each module that defines `main`. Importing them would need optional libraries."""
    summaries = {}
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py")):
        module = ast.parse(path.read_text(encoding="utf-8"))
        if any(isinstance(node, ast.FunctionDef) and node.name == "main" for node in module.body):
            summaries[path.stem] = (ast.get_docstring(module) or "").partition("\n")[0]
    return summaries


def main(arguments: list[str]) -> None:
    summaries = _read_summaries()
    if arguments and arguments[0] in summaries:
        name, *options = arguments
        import_module(f"scripts.benchmarks.{name}").main(options, f"scripts/benchmark {name}", max_content_width=120)
        return
    listing = "Other benchmarks:\n" + "\n".join(f"{name:<20}{summary}" for name, summary in summaries.items())
    try:
        from scripts.benchmarks.features.command import main as command
    except ModuleNotFoundError as error:
        sys.exit(f"The feature benchmark requires {error.name}. See docs/benchmarks.md.\n\n{listing}")
    command.epilog = f"\b\n{listing}"  # \b stops click from rewrapping the paragraph.
    command(arguments, "scripts/benchmark", max_content_width=120)


if __name__ == "__main__":
    main(sys.argv[1:])
