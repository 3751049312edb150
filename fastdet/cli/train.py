"""`fastdet train`, whose options are made from the fields of `Settings`, so that the two cannot drift apart."""

import os
from collections import defaultdict
from dataclasses import Field, fields
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fastdet import training
from fastdet.cli.options import Data
from fastdet.training.history import epoch_name
from fastdet.wording import counted


class GroupedHelp(TyperCommand):
    """Lists the many options under their groups' headings."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups = defaultdict(list)
        for parameter in self.get_params(ctx):
            groups[getattr(parameter, "rich_help_panel", None) or "Basics"].append(parameter.get_help_record(ctx))
        for heading, rows in groups.items():
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=24)


def train(
    context: typer.Context,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder for this run.")],
    **settings: Any,
) -> None:
    """Train a detector on a data set. Ctrl-C is safe: --resume goes on from there.

    \b
    Example: fastdet train my_data --out runs/first --minutes 10
    """
    # A resumed run must tell `--seed 0` from no seed.
    given = {
        name: own
        for name, own in settings.items()
        if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"
    }
    result = training.train(data, out, **given)
    if os.environ.get("RANK", "0") != "0":
        return  # Under torchrun, the first process speaks for all.
    print(f"Saved the model of epoch {epoch_name(result.best_epoch, result.best_epoch_share)} as {result.model_path}")
    if result.left_out:
        print(f"Left out {counted(len(result.left_out), 'unreadable image')}, named above")
    print(f"On the validation images, COCO protocol: AP {result.ap:.3f}, AP50 {result.ap50:.3f}")
    if result.f1 is not None:
        print(f"Prediction will use --min-score {result.min_score:.3g}, which gave them the best F1: {result.f1:.3f}")


def _option(setting: Field[Any]) -> Parameter:
    flag = "--" + setting.name.replace("_", "-")
    # A switch that is off by default needs no --no- twin.
    names = [flag] if setting.default is False else []
    facts = setting.metadata
    option = typer.Option(*names, help=facts["help"], metavar=facts.get("metavar"), rich_help_panel=facts["group"])
    kind = str | None if "tidy" in facts else setting.type
    annotation = Annotated[kind, option]  # type: ignore[valid-type]
    return Parameter(setting.name, Parameter.KEYWORD_ONLY, default=setting.default, annotation=annotation)


*_named, _ = signature(train).parameters.values()
_parameters = [*_named, *map(_option, fields(training.Settings))]
train.__signature__ = signature(train).replace(parameters=_parameters)  # type: ignore[attr-defined]
train.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}
