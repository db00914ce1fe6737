"""What a reranker's file says about its classifier, and about the pairs that it reads."""

from dataclasses import dataclass

from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.model.llama_model import LlamaModel
from localspec.errors import LoadError
from localspec_registry.metadata import modelfile

# For these llama.cpp ends in a softmax over the labels, of which the first is "yes".
_SOFTMAX = ("qwen3", "qwen3vl")


@dataclass(frozen=True)
class Classifier:
    """A reranker's last layers, which give a probability or else a logit.

    A causal model has a `template` with `{query}` and `{document}`. For an encoder the two are
    joined by its end token, which RoBERTa repeats.
    """

    gives_probability: bool
    template: str
    repeats_separator: bool

    @classmethod
    def of(cls, weights: LlamaModel) -> "Classifier":
        """Refuses the files from which llama.cpp would compute a number that is not a score."""
        names = {t.name for part in modelfile.headers_of(weights.path) for t in part.tensors}
        found = llama_cpp.llama_model_chat_template(weights.handle, b"rerank") or b""
        template, softmax = found.decode(errors="replace"), weights.architecture in _SOFTMAX
        labels = llama_cpp.llama_model_n_cls_out(weights.handle)
        fault, advice = "", "Choose another reranker"
        if not names & {"cls.weight", "cls.output.weight"}:
            fault = "it has no classifier"
        elif weights.architecture == "bert" and "cls.weight" not in names:
            fault = "it was converted without its pooler"
            advice = "Pull the maker's safetensors repo, which localspec converts whole"
        elif labels > 1 and not softmax:
            fault = f"it sorts texts into {labels} classes"
        elif (template or softmax) and not ("{query}" in template and "{document}" in template):
            fault = "it has no template for a query and a document"
        if fault:
            raise LoadError(f"{weights.path.name} cannot rank texts, because {fault}. {advice}.")
        kind = weights.metadata("tokenizer.ggml.model")
        # XLM-RoBERTa's files, whose tokenizer is T5's, did not always say so.
        adds = kind == "t5" or llama_cpp.llama_vocab_get_add_sep(weights.vocabulary)
        return cls(softmax, template, adds and kind != "bert")
