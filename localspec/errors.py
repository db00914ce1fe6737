"""The errors of the runtime. Those about model files and downloads are the registry's."""

from localspec_registry.errors import LocalspecError


class OptionError(LocalspecError, ValueError):
    """An option or a prompt is unknown, of the wrong type or out of range."""


class LoadError(LocalspecError):
    """A model does not fit or cannot be loaded."""


class WorkerError(LoadError):
    """A worker cannot be reached, or is lost with its part of a model."""


class ServerError(LocalspecError):
    """The user's server is not running, has stopped, or cannot give the model that is asked for."""


class ContextError(LocalspecError):
    """A prompt is larger than the context. `tokens` is its length, or a lower bound on that."""

    tokens = context = 0

    @classmethod
    def of(cls, tokens: int, context: int, advice: str, at_least: bool = False) -> "ContextError":
        """The error, starting with OpenAI's sentence, by which clients such as LiteLLM know it."""
        count = f"at least {tokens}" if at_least else tokens
        error = cls(
            f"This model's maximum context length is {context} tokens. However, your prompt has "
            f"{count} tokens, and the reply needs room too. {advice}"
        )
        error.tokens, error.context = tokens, context
        return error


class TemplateError(LocalspecError):
    """The model's chat template fails on these messages."""


class GrammarError(LocalspecError):
    """A JSON schema or a grammar is broken or cannot be enforced. `option` names what has it."""

    def __init__(self, message: str, option: str | None = "json_schema") -> None:
        super().__init__(message)
        self.option = option


class ParseError(LocalspecError, ValueError):
    """A reply cannot be made into its schema's object."""


class DecodeError(LocalspecError):
    """llama.cpp or a drafter failed during a reply."""


class DistillError(LocalspecError):
    """A head cannot be distilled, or the work on one has stopped."""


class ClosedError(LocalspecError):
    """The model was closed."""

    def __init__(self, message: str = "This model is closed. Load it again to use it.") -> None:
        super().__init__(message)
