"""The look that the tables of `check`, `bench` and `tune` share."""

from rich.table import Table
from rich.text import Text

from primdispatch.cli.problems import Case


def title(case: Case, chosen: str) -> Text:
    name = f"{case.name}: " if case.name else ""
    return Text.assemble((f"{name}{case.desc}", "bold"), (" -> ", "dim"), (chosen, "bold green"))


def new(first: str, *figures: str) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    table.add_column(f"  {first}", overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def add(table: Table, chosen: bool, impl: str, *figures: str | Text) -> None:
    """A star marks the dispatcher's choice."""
    table.add_row(f"{'*' if chosen else ' '} {impl}", *figures, style="bold" if chosen else "")
