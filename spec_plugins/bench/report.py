"""A benchmark's results as text."""

import textwrap

from spec_plugins.bench import tables
from spec_plugins.bench.results import Results


def render(results: Results) -> str:
    parts = [tables.heading(results)]
    for experiment in results.begun:
        parts.append(": ".join(filter(None, [experiment.name, tables.scope(experiment)])))
        for table in (tables.by_method(experiment, results.peak_bytes), tables.by_task(experiment)):
            if table:
                parts.append(_aligned(table))
    if paper := tables.beside_the_paper(results):
        parts += [_aligned(paper), textwrap.fill(tables.differences(results), 100)]
    return "\n\n".join([*parts, f"The fastest here:\n{tables.snippet(results)}"])


def _aligned(table: tables.Table) -> str:
    lines = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in lines)
