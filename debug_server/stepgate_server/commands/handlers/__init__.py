"""The commands themselves. Within a group, help lists them in the order of declaration."""

from stepgate_server.commands.handlers import (
    breaking,
    changing,
    console,
    explaining,
    graph,
    jobs,
    listing,
    moving,
    profiling,
    series,
    source,
    values,
)

__all__ = [
    "breaking",
    "changing",
    "console",
    "explaining",
    "graph",
    "jobs",
    "listing",
    "moving",
    "profiling",
    "series",
    "source",
    "values",
]
