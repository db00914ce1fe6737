"""Options that several commands share."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

import localspec
from localspec.options import LoadOptions

Loading = dict[str, Any]
"""The keywords for `localspec.load` that the user gave."""


def _names(incomplete: str) -> list[str]:
    from localspec_registry import catalog, library

    names = {entry.name for entry in catalog.entries()}
    with contextlib.suppress(localspec.LocalspecError):
        names |= {model.name for model in library.scan().models}
    return sorted(name for name in names if name.startswith(incomplete.lower()))


_MODEL = typer.Argument(help="A catalog name, OWNER/REPO[:QUANT] or a path.", autocompletion=_names)
ModelArgument = Annotated[str, _MODEL]
OptionalModel = Annotated[str | None, _MODEL]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU threads. [default: the cores]")]


def _load_options(
    draft: Annotated[
        list[str] | None,
        typer.Option(help="A draft model, auto or none. Repeat for a cascade, largest first."),
    ] = None,
    context: Annotated[int | None, typer.Option(help="Tokens of context. [default: 4096]")] = None,
    gpu_layers: Annotated[str | None, typer.Option(help="A number, all or auto.")] = None,
    draft_gpu_layers: Annotated[str | None, typer.Option(help="The same for drafts.")] = None,
    threads: Threads = None,
    kv_type: Annotated[str | None, typer.Option(help="f16, f32, bf16, q8_0 or q4_0.")] = None,
    flash_attention: Annotated[bool | None, typer.Option(help="Force it on or off.")] = None,
    rpc: Annotated[list[str] | None, typer.Option(help="A worker's HOST:PORT.")] = None,
    kernels: Annotated[str | None, typer.Option(help="auto, or off for llama.cpp's own.")] = None,
) -> Loading:
    given = {
        "context": context,
        "gpu_layers": number_or_word(gpu_layers),
        "draft_gpu_layers": number_or_word(draft_gpu_layers),
        "threads": threads,
        "kv_type": kv_type,
        "flash_attention": flash_attention,
        "rpc": rpc or None,
        "kernels": kernels,
    }
    loading: Loading = {name: value for name, value in given.items() if value is not None}
    with usage_errors():
        LoadOptions(**loading)
    if draft:
        loading["draft"] = None if draft == ["none"] else "auto" if draft == ["auto"] else draft
    return loading


def loads_a_model(command: Callable[..., None]) -> Callable[..., None]:
    """Shows the load options in place of the command's `loading` parameter."""
    shared = inspect.signature(_load_options).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "loading"]

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        loading = _load_options(**{name: given.pop(name) for name in shared})
        command(loading=loading, **given)

    parameters = [*own, *shared.values()]
    wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def number_or_word(text: str | None) -> int | str | None:
    try:
        return int(text or "")
    except ValueError:
        return text


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except localspec.OptionError as error:
        raise typer.BadParameter(str(error)) from error
