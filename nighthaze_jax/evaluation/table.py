"""Formats the mean scores and the protocol as text."""

import rich.box
import rich.console
import rich.table

from nighthaze_jax.evaluation.scoring import Evaluation


def format_score(value: float | None) -> str:
    """Returns `value` with four decimals, or `-` if it is undefined."""
    return "-" if value is None else f"{value:.4f}"


def tabulate_means(evaluation: Evaluation) -> tuple[list[str], list[list[str]]]:
    """Returns the header and the rows of a table with a row per metric and a column per method."""
    inputs = evaluation.comparison_sets.get("inputs")
    image_sets = ({"(inputs)": inputs} if inputs else {}) | evaluation.methods
    columns = [evaluation.compute_means(image_set) for image_set in image_sets.values()]
    rows = [[name, *(format_score(column[name]) for column in columns)] for name in columns[0]]
    count_row = ["images", *(str(len(image_set.scores)) for image_set in image_sets.values())]
    return ["metric", *image_sets], [*rows, count_row]


def format_protocol(evaluation: Evaluation) -> list[str]:
    """Returns one line per entry of `evaluation.protocol`."""
    protocol = evaluation.protocol
    entries = {"size": protocol["size"], "color space": protocol["colour_space"]} | evaluation.notes
    return [f"{name}: {text}" for name, text in (entries | protocol["metrics"]).items()]


def print_table(evaluation: Evaluation) -> None:
    """Prints the table of means and the protocol to stdout."""
    header, rows = tabulate_means(evaluation)
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    rich.console.Console(markup=False, emoji=False, highlight=False).print(table)
    print("\n".join(format_protocol(evaluation)))
