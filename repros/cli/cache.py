"""`repros cache`."""

from __future__ import annotations

import time

import typer

app = typer.Typer(help="List or remove the cached environments.", no_args_is_help=True)


@app.command("list")
def list_environments() -> None:
    """List the cached environments, the next to be evicted first."""
    from rich.text import Text

    from repros.base.text import count
    from repros.cli.screen import out
    from repros.releases.environments.cache import GB, Cache, disk_usage
    from repros.suite.report.terminal import say, table

    cache = Cache()
    entries = cache.entries()
    listing = table("last used", "size", "on", "requirements")
    for entry in entries:
        notes = entry.notes or {"python": "", "requirements": ["(half-built)"]}
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)) if entry.last_used else ""
        listing.add_row(
            used, f"{disk_usage(entry.path) / GB:.1f} GB", notes["python"], Text(" ".join(notes["requirements"]))
        )
    if entries:
        out.print(listing)
    used = f"{disk_usage(cache.root) / GB:.1f} of {cache.budget / GB:g} GB"
    say(out, f"{count(len(entries), 'environment')} in {cache.root}: {used}, uv's cache included, shared files once")


@app.command()
def clean() -> None:
    """Remove the environments, their downloads and the logs. Environments in use stay."""
    from repros.base.text import count
    from repros.releases.environments.cache import GB, Cache, disk_usage

    cache = Cache()
    before = disk_usage(cache.root)
    busy = cache.clean()
    kept = f" Kept {count(len(busy), 'environment')} that another command is using." if busy else ""
    print(f"Freed {(before - disk_usage(cache.root)) / GB:.1f} GB in {cache.root}.{kept}")
