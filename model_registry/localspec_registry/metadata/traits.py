"""Reads from a header what a model was trained to do, and how much of it a token reads."""

import re
from dataclasses import dataclass

from localspec_registry.metadata import modelfile
from localspec_registry.metadata.header import Header

_TEMPLATE_SIGNS = {
    "tools": re.compile(r"\btools\b"),
    # As a plain word, "reasoning" is also in the instructions of models that do not think.
    "thinking": re.compile(r"think>|\[THINK\]|thinking|reasoning_|[.'\"]reasoning"),
}


def template_capabilities(template: str) -> list[str]:
    """Which of `tools` and `thinking` a chat template mentions."""
    return [name for name, sign in _TEMPLATE_SIGNS.items() if sign.search(template)]


@dataclass(frozen=True)
class ModelTraits:
    """A model's `template_capabilities`, and the share of its weights that one token reads."""

    capabilities: list[str]
    active_share: float

    @classmethod
    def of(cls, headers: list[Header]) -> "ModelTraits":
        first = headers[0]
        prefix = f"{first.text('general.architecture')}.expert"
        used, count = first.number(f"{prefix}_used_count"), first.number(f"{prefix}_count")
        tensors = [tensor for part in headers for tensor in part.tensors]
        experts = sum(tensor.size for tensor in tensors if "exps." in tensor.name)
        unused = experts * (1 - used / count) if 0 < used < count else 0
        return cls(
            template_capabilities(first.text("tokenizer.chat_template")),
            1 - unused / max(1, sum(tensor.size for tensor in tensors)),
        )


describe = modelfile.HeaderCache(
    "traits", ModelTraits, lambda path: ModelTraits.of(modelfile.headers_of(path))
).get
