"""Options that several commands share."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

import localspec
from localspec.options import LoadOptions, Option, RequestOptions, declared, load_options

LoadKeywords = dict[str, Any]
"""The keywords for `localspec.load` that the user gave."""


def _names(incomplete: str) -> list[str]:
    from localspec_registry import library
    from localspec_registry.library import catalog

    names = {entry.name for entry in catalog.entries()}
    with contextlib.suppress(localspec.LocalspecError):
        names |= {model.name for model in library.scan().models}
    return sorted(name for name in names if name.startswith(incomplete.lower()))


_MODEL = typer.Argument(help="A catalog name, OWNER/REPO[:TAG] or a path.", autocompletion=_names)
ModelArgument = Annotated[str, _MODEL]
OptionalModel = Annotated[str | None, _MODEL]
ModelFlag = Annotated[
    str | None,
    typer.Option(
        "--model", "-m", help="The model. All arguments are then the prompt.", autocompletion=_names
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU threads. [default: the cores]")]


_SECTIONS: dict[type, str] = {RequestOptions: "Request options", LoadOptions: "Load options"}
_Drafts = Annotated[
    list[str] | None,
    typer.Option(
        help="A draft model, a head, auto or none. Repeat to use several, largest first.",
        rich_help_panel=_SECTIONS[LoadOptions],
    ),
]
Command = Callable[..., None]


def with_flags(parameter: str, kind: type) -> Callable[[Command], Command]:
    """Shows a flag for each option of `kind` in place of the parameter, which gets those given."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            values = {name: _value(option, given.pop(name)) for name, option in options.items()}
            command(**given, **{parameter: {n: v for n, v in values.items() if v is not None}})

        flags = {name: _flag(option, _SECTIONS[kind]) for name, option in options.items()}
        return _with_parameters(wrapper, parameter, flags)

    options = {name: option for name, option in declared(kind).items() if option.values.flag}
    return decorate


def loads_a_model(command: Command) -> Command:
    """Shows `--draft` and the load options in place of the command's `loading` parameter."""

    @functools.wraps(command)
    def wrapper(loading: LoadKeywords, draft: list[str] | None, **given: Any) -> None:
        # An empty value takes back a list that the settings give.
        loading |= {name: None for name, value in loading.items() if value == [""]}
        with usage_errors():
            load_options(loading)
        if draft:
            loading["draft"] = None if draft == ["none"] else "auto" if draft == ["auto"] else draft
        command(loading=loading, **given)

    return with_flags("loading", LoadOptions)(_with_parameters(wrapper, "", {"draft": _Drafts}))


def _with_parameters(wrapper: Command, without: str, more: dict[str, Any]) -> Command:
    own = [p for p in inspect.signature(wrapper).parameters.values() if p.name != without]
    own += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in more.items()
    ]
    wrapper.__dict__["__signature__"] = inspect.Signature(own)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
    return wrapper


def _flag(option: Option, section: str) -> Any:
    value = option.default
    if isinstance(value, tuple):
        value = " ".join(map(repr, value))
    elif isinstance(value, bool):
        value = "on" if value else "off"
    default = "" if value is None else f" [default: {value}]"
    flag = typer.Option(help=option.help + default, rich_help_panel=section)
    return Annotated[option.values.flag | None, flag]


def _value(option: Option, typed: Any) -> Any:
    if option.values.mixes_numbers_and_words:
        with contextlib.suppress(TypeError, ValueError):
            return int(typed)
    return None if typed == [] else typed


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except localspec.OptionError as error:
        raise typer.BadParameter(str(error)) from error
