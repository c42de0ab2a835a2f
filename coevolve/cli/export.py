"""Writing runs as training data, or whole."""

import argparse
import itertools
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import msgspec

from coevolve.cli.base import Arguments, Commands, add_command, open_home, show
from coevolve.rewards.options import DESCRIPTIONS, METHODS, Method, Options, read_options
from coevolve.schema.errors import Invalid
lazy from coevolve.formats.run_files import as_lines, as_zip, atif_files
lazy from coevolve.server.queries.dataset_summary import in_words
lazy from coevolve.server.queries.datasets import Dataset
lazy from coevolve.server.queries.run_records import run_records

WHOLE_FORMATS = ("jsonl", "atif")


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "export", export, json=True)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument(
        "--format",
        choices=[*METHODS, *WHOLE_FORMATS],
        help="by default the method's, or advantages. jsonl and atif are whole runs",
    )
    listed = "; ".join(f"{name}: {', '.join(methods)}" for name, methods in METHODS.items())
    parser.add_argument("--method", choices=get_args(Method), metavar="METHOD", help=f"{listed}. By default the first")
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="JSONL, unless it ends in .parquet. For atif: a new folder, a .zip or a .jsonl",
    )
    parameters = parser.add_argument_group("parameters of the methods", argument_default=argparse.SUPPRESS)
    for name, text in DESCRIPTIONS.items():
        flag, default = f"--{name.replace('_', '-')}", getattr(Options(), name)
        if default is False:
            parameters.add_argument(flag, action="store_true", help=text)
        else:
            parameters.add_argument(flag, type=type(default), metavar="N", help=f"{text} (default {default:g})")


def export(arguments: Arguments) -> None:
    """Write runs as training data (rows with advantages, chats to imitate, preference pairs), or whole."""
    given = {name: value for name, value in vars(arguments).items() if name in Options.__struct_fields__}
    output = arguments.output
    as_folder = arguments.format == "atif" and output.suffix.lower() not in (".zip", ".jsonl")
    if as_folder and output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise Invalid(f"ATIF is a file for each trajectory. {output} must be a new folder, a .zip or a .jsonl.")
    if not as_folder and output.exists() and not output.is_file():
        raise Invalid(f"--output must be a regular file, and {output} is not.")
    if not output.parent.is_dir():
        raise Invalid(f"There is no folder {output.parent}.")
    if arguments.format not in WHOLE_FORMATS:
        _export_training_data(arguments, read_options(given))
    elif unused := [name for name, value in given.items() if name != "format" and value is not None]:
        raise Invalid(f"--{unused[0].replace('_', '-')} is for training data, and not for --format {arguments.format}.")
    elif output.suffix.lower() == ".parquet":
        raise Invalid("Only training data can be written as Parquet.")
    else:
        _export_whole(arguments, as_folder)


def _export_whole(arguments: Arguments, as_folder: bool) -> None:
    open_home()
    output, counter = arguments.output, itertools.count()
    records = (record for record, _ in zip(run_records(arguments.runs), counter, strict=False))
    if as_folder:
        _write_folder(output.resolve(), atif_files(records))
    elif arguments.format == "atif" and output.suffix.lower() == ".zip":
        _write_whole(output.resolve(), as_zip(atif_files(records)))
    else:
        _write_whole(output.resolve(), as_lines(records, arguments.format))
    written = {"output": str(output), "format": arguments.format, "trajectories": next(counter)}
    show(arguments, written, f"Wrote {output}. Trajectories: {written['trajectories']:,}.")


def _export_training_data(arguments: Arguments, options: Options) -> None:
    output = arguments.output
    open_home()
    dataset = Dataset(arguments.runs, options)
    _write_whole(output.resolve(), dataset.file("parquet" if output.suffix.lower() == ".parquet" else "jsonl"))
    summary = dataset.summary
    lines = [
        f"Wrote {output}: {summary.format} by {summary.method}.",
        f"Rows: {summary.rows:,}, from {summary.exported:,} of {summary.trajectories:,} trajectories.",
        f"Usable groups: {summary.usable_groups:,} of {summary.groups:,}.",
    ]
    if summary.unusable_groups:
        lines.append(f"Groups that teach nothing: {in_words(summary.unusable_groups)}.")
    if summary.excluded:
        lines.append(f"Trajectories left out: {in_words(summary.excluded)}.")
    if summary.regimes:
        lines.append(f"Regimes: {', '.join(f'{name} ({count:,})' for name, count in summary.regimes.items())}.")
    if summary.replayed_rows:
        lines.append(f"Rows that replay an earlier success: {summary.replayed_rows:,}.")
    if summary.model_labelled_rows:
        lines.append(f"Rows with a model-labelled reward: {summary.model_labelled_rows:,}.")
    if summary.text_only_rows:
        lines.append(f"Text-only rows, which a trainer will tokenise again: {summary.text_only_rows:,}.")
    if not summary.usable_groups:
        lines.append("Warning: every advantage is 0, so this file teaches nothing.")
    show(arguments, {"output": str(output), **msgspec.structs.asdict(summary)}, "\n".join(lines))


def _write_whole(path: Path, chunks: Iterator[bytes]) -> None:
    """A failed export leaves no file, and keeps the one that was there."""
    partial = path.with_name(f".{os.getpid()}.coevolve-export")
    try:
        with partial.open("wb") as file:
            file.writelines(chunks)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _write_folder(path: Path, files: Iterator[tuple[str, bytes]]) -> None:
    partial = path.with_name(f".{os.getpid()}.coevolve-export")
    try:
        for name, content in files:
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes(content)
        partial.replace(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
