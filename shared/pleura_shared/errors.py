"""The one kind of error that users are meant to read."""

from pydantic import ValidationError


class PleuraError(Exception):
    """Says what failed, why, and what to do. The command prints it without a traceback."""


def explain(error: ValidationError) -> str:
    """Every broken rule on one line, without the values that broke them."""
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")]))
        for problem in error.errors()
    )


def listing(heading: str, items: list[str], most: int = 50) -> list[str]:
    """One paragraph that names the items, or none if there are no items."""
    more = [f"and {len(items) - most} more"] if len(items) > most else []
    return ["\n  ".join([f"{heading}:", *items[:most], *more])] if items else []
