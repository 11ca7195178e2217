"""Build a Typer command from a config class, and the config from the parsed options."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import typer
from pydantic import ValidationError
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from rsnas.cli.output import report, set_verbosity
from rsnas.config.base import Config, Flag, flag_name
from rsnas.errors import UsageError
from rsnas.records import Progress, Record

# Takes the positional arguments, the config and a progress callback.
CommandFunction = Callable[..., Iterable[Record]]

Verbose = Annotated[
    int,
    typer.Option(
        "-v",
        "--verbose",
        count=True,
        show_default=False,
        metavar="",
        help="Log each step to stderr. Give it twice for debugging detail.",
    ),
]
Quiet = Annotated[
    bool, typer.Option("-q", "--quiet", help="Print no progress or warnings to stderr.")
]


class Mode(NamedTuple):
    """A flag that switches a command to another config, as `--whole` does for `tile`."""

    name: str
    config: type[Config]
    help: str


class GroupedHelp(TyperCommand):
    """A command whose help lists its options under their headings."""

    def help_sections(self, ctx: Any) -> dict[str, list[tuple[str, str]]]:
        """Return the spelling and the help of each parameter, by heading."""
        sections: dict[str, Any] = defaultdict(list, {"Arguments": [], Config.HEADING: []})
        parameters: list[Any] = self.get_params(ctx)
        for parameter in parameters:
            if parameter.param_type_name == "argument":
                name = parameter.metavar or parameter.name.upper()
                sections["Arguments"].append((name, parameter.help))
            else:
                heading = getattr(parameter, "rich_help_panel", None) or Config.HEADING
                sections[heading].append(parameter.get_help_record(ctx))
        return sections

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write a section for each heading."""
        for heading, rows in self.help_sections(ctx).items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def add_command(
    app: typer.Typer, config: type[Config], mode: Mode | None = None, epilog: str | None = None
) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that adds a function to `app`, with a flag for each field of `config`.

    The function's parameters before the config and the progress are the command's positional
    arguments. The last may be left out if its type allows None. The docstring is the help.
    """

    def register(function: CommandFunction) -> CommandFunction:
        arguments = list(inspect.signature(function).parameters.values())[:-2]
        if NoneType in get_args(get_args(arguments[-1].annotation)[0]):
            arguments[-1] = arguments[-1].replace(default=None)

        def run(*, verbose: int, quiet: bool, **options: Any) -> None:
            set_verbosity(verbose, quiet=quiet)
            values = [options.pop(argument.name) for argument in arguments]

            def work(progress: Progress) -> Iterable[Record]:
                return function(*values, _make_config(config, mode, options), progress)

            subject = values[-1][0] if isinstance(values[-1], list) else values[-1]
            report(str(subject or "system"), work)

        parameters = [*arguments, *_option_parameters(config, mode)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(function.__name__, cls=GroupedHelp, help=function.__doc__, epilog=epilog)(run)
        return function

    return register


def option_help(field: FieldInfo) -> str:
    """Return a field's help, followed by its default and its range."""
    remarks = []
    if default := _flag_of(field).auto or _describe_default(field):
        remarks.append(f"default: {default}")
    if limits := _describe_range(field):
        remarks.append(limits)
    return f"{field.description}  [{'; '.join(remarks)}]" if remarks else str(field.description)


def _describe_default(field: FieldInfo) -> str:
    if field.is_required() or field.default in (None, ()) or field.default is False:
        return ""
    return "on" if field.default is True else str(field.default)


def _describe_range(field: FieldInfo) -> str:
    limits = {
        name: getattr(entry, name)
        for entry in field.metadata
        for name in ("ge", "le")
        if hasattr(entry, name)
    }
    return f"{limits['ge']} to {limits['le']}" if len(limits) == 2 else ""


def _option_parameters(config: type[Config], mode: Mode | None) -> Iterator[inspect.Parameter]:
    configs = [config, mode.config] if mode else [config]
    if mode:
        switch = typer.Option(flag_name(mode.name), help=mode.help)
        yield _keyword(mode.name, Annotated[bool, switch], default=False)
    seen = set()
    for owner in (owner for each in configs for owner in each.__mro__):
        if not issubclass(owner, Config):
            continue
        for name in inspect.get_annotations(owner):
            if name in owner.model_fields and name not in seen:
                seen.add(name)
                field = owner.model_fields[name]
                yield _parameter(name, field, owner.HEADING)
    yield _keyword("verbose", Verbose, default=0)
    yield _keyword("quiet", Quiet, default=False)


def _parameter(name: str, field: FieldInfo, heading: str) -> inspect.Parameter:
    """Describe a field to Typer. An option that is left out is None, and the config fills it."""
    flag = _flag_of(field)
    value_type = _typer_type(field.annotation)
    spelling = flag_name(name)
    if value_type is bool and field.default is not False:
        spelling += "/" + flag_name(f"no_{name}")
    option = typer.Option(
        spelling,
        *flag.aliases,
        metavar=flag.metavar,
        help=option_help(field),
        show_default=False,
        rich_help_panel=heading,
    )
    if field.is_required():
        return _keyword(name, Annotated[value_type, option])
    return _keyword(name, Annotated[value_type | None, option], default=None)


def _keyword(
    name: str, annotation: Any, default: Any = inspect.Parameter.empty
) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, annotation=annotation, default=default)


def _flag_of(field: FieldInfo) -> Flag:
    return next(entry for entry in field.metadata if isinstance(entry, Flag))


def _typer_type(annotation: Any) -> Any:
    """Typer handles switches, choices, paths, and flags that repeat. The rest arrives as text."""
    if annotation == tuple[Path, ...]:
        return list[Path]
    if get_origin(annotation) in (Union, UnionType):
        members = [member for member in get_args(annotation) if member is not NoneType]
        annotation = members[0] if len(members) == 1 else str
    if annotation in (bool, Path) or get_origin(annotation) is Literal:
        return annotation
    return str


def _make_config(config: type[Config], mode: Mode | None, options: dict[str, Any]) -> Config:
    """Validate the options. A mistake becomes a `UsageError` that names its flag."""
    given = {name: value for name, value in options.items() if value is not None}
    context = ""
    if mode and given.pop(mode.name):
        config = mode.config
        context = f"with {flag_name(mode.name)}"
    elif mode:
        context = f"without {flag_name(mode.name)}"
    try:
        return config(**given)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        if fault["type"] == "extra_forbidden":
            message = f"{flag_name(name)} does not apply {context}; drop it"
        elif fault["type"] == "missing":
            message = f"{flag_name(name)} is required {context}"
        else:
            cause = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
            message = f"{flag_name(name)} {given[name]}: {cause}"
        raise UsageError(message) from error
