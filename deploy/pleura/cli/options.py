"""What the commands share."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import typer
import typer.core

typer.core.HAS_RICH = False  # or even plain help imports Rich, slowly, and shows its escapes

Labelled = Annotated[
    Path, typer.Argument(metavar="LABELLED", help="A folder with images/ and a mask folder a structure.")
]
Films = Annotated[Path, typer.Argument(metavar="FOLDER", help="DICOM, PNG, JPEG or TIFF files, at any depth.")]
ModelIn = Annotated[Path | None, typer.Option("--model", metavar="FILE", help="Default: the bundled starting weights.")]
ModelOut = Annotated[Path, typer.Option("--out", metavar="FILE", help="The model file to write.")]
FolderOut = Annotated[Path, typer.Option("--out", metavar="OUT", help="The folder to write.")]
Home = Annotated[Path, typer.Option("--home", metavar="DIR", help="The folder that holds keys and state.")]
Structures = Annotated[
    str | None, typer.Option(metavar="all|A,B", help="What to draw. `inspect` lists a model's, and its default.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Epsilon = Annotated[float, typer.Option(help="The run's privacy cost to each patient, at δ = 1e-5.")]
Rounds = Annotated[int | None, typer.Option(help="Steps of DP-SGD at every site. Default: chosen from their sizes.")]
Translator = Annotated[bool, typer.Option(help="Train the translator too. Without it a run is quicker.")]
OneFilm = Annotated[
    bool, typer.Option("--one-film-per-patient", help="Declare that each film of an unknown patient is their only one.")
]
KeepNames = Annotated[
    bool, typer.Option("--keep-names", help="Train on a folder of masks even if they plainly are another structure's.")
]
Prompts = Annotated[
    list[str] | None, typer.Option("--prompt", metavar="STRUCTURE=TEXT", help="Words for CLIP. May be repeated.")
]
PresetName = Annotated[
    Literal["default", "paper"] | None, typer.Option("--preset", help="'paper' is TVGTANet alone, as published.")
]


def _read_networks_from(folder: Path | None) -> None:
    if folder:
        os.environ["PLEURA_NETWORKS"] = str(folder)


Networks = Annotated[
    Path | None,
    typer.Option("--networks", metavar="DIR", callback=_read_networks_from, help="The folder from `pleura download`."),
]


def examples(*commands: str) -> str:
    """The end of a command's help. The backspace tells Click to leave the lines as they are."""
    return "\n".join(["\b", f"Example{'s' * (len(commands) > 1)}:", *(f"  pleura {command}" for command in commands)])


def group(description: str, *commands: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        epilog=examples(*commands),
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )


def show(lines: Iterable[str]) -> None:
    for line in lines:
        typer.echo(line)


def show_json(figures: object) -> None:
    typer.echo(json.dumps(figures, indent=2, allow_nan=False))
