"""The `deltamodels keys` command."""

import click

from deltamodels.cli.options import home_option
from deltamodels.storage.api_keys import KEYS_FILE, PERMISSIONS, Keyring, Permission, create_key, read_keys, revoke_key
from deltamodels.storage.filesystem import Home


@click.group()
def keys() -> None:
    """Create, list and revoke API keys. A running server applies a change from its next request."""


@keys.command("create")
@click.argument("name")
@click.option(
    "--right",
    "permissions",
    type=click.Choice(PERMISSIONS),
    multiple=True,
    default=["predict"],
    show_default=True,
    help="A permission of the key. No permission includes another. Repeatable.",
)
@home_option
def create_api_key(name: str, permissions: tuple[Permission, ...], home: Home) -> None:
    """Create a key and print it. Servers of this home then require a key."""
    click.echo(create_key(home, name, permissions))
    click.echo(
        f"This key has the permissions: {', '.join(dict.fromkeys(permissions))}. It is not shown again. "
        "Send it as `Authorization: Bearer KEY`.",
        err=True,
    )


@keys.command("list")
@home_option
def list_api_keys(home: Home) -> None:
    """Print each key's name, permissions and dates."""
    if not (api_keys := read_keys(home)):
        click.echo(f"There are no keys in {home.root}.", err=True)
    width = max((len(key.name) for key in api_keys), default=0)
    for key in api_keys:
        revoked = f"  revoked {key.revoked:%Y-%m-%d %H:%M}" if key.revoked else ""
        click.echo(f"{key.name:{width}}  {','.join(key.rights):19}  created {key.created:%Y-%m-%d %H:%M}{revoked}")


@keys.command("revoke")
@click.argument("name")
@home_option
def revoke_api_key(name: str, home: Home) -> None:
    """Revoke a key."""
    revoke_key(home, name)
    click.echo(f"Revoked {name}.", err=True)
    if not Keyring(home).get_active_keys():
        click.echo(
            f"No active key remains, but servers still require one. To serve on loopback without keys, delete "
            f"{home.root / KEYS_FILE} and restart.",
            err=True,
        )
