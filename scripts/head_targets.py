"""Reads from the pinned llama.cpp's source what each architecture's graphs give to a draft head.

llama.cpp has no function that says so, and aborts when a head asks for more. After the pin has
moved, `python -m scripts.head_targets` writes the registry's `graphs.py` anew.
"""

import re
from pathlib import Path

from scripts import llama, source

TABLE = source.ROOT / "model_registry/localspec_registry/metadata/graphs.py"

# Each set's name, and what its architectures have in common.
_SETS = {
    "LAYER_INPUTS": "The graph gives the input of each layer.",
    "LAST_OUTPUT": "It also gives the last layer's output, as the input of one more layer.",
    "FINAL_STATE": "The graph gives the final hidden state.",
    "WIDE_STATE": "That state is `hyper_connection.count` residual streams side by side.",
    "MTP": "There is a graph for an MTP layer.",
    "MTP_CHAINED": "There may be several MTP layers, one for each draft token.",
    "MTP_MASKED": "The MTP graph can leave out the states of tokens without logits, and some must.",
    "MTP_HYBRID": "The MTP context has a hybrid's memory, which splits a batch by sequences.",
    "SNAPSHOTS": "llama.cpp can undo a recurrent model's last tokens, from a state for each.",
}


class _Source:
    """The `src` folder of llama.cpp, without its comments."""

    def __init__(self, folder: Path) -> None:
        def read(path: Path) -> str:
            return re.sub(r"//.*", "", path.read_text("utf-8"))

        self._arch, self._model = read(folder / "llama-arch.cpp"), read(folder / "llama-model.cpp")
        declared = r"(?ms)^struct llama_model_(\w+) : public llama_model_(\w+) \{(.*?)^\};"
        found = re.findall(declared, read(folder / "models/models.h"))
        self._classes = {name: (parent, body) for name, parent, body in found}
        files = map(read, sorted(folder.glob("models/*.cpp")))
        defined = re.compile(r"(?ms)^(?=\w)[^\n]*llama_model_\w+::.*?^\}")
        self.definitions = [each for text in files for each in defined.findall(text)]

    def architectures(self) -> dict[str, tuple[str, str]]:
        """The constant and the class of each architecture, by its name in GGUF files."""
        names = dict(re.findall(r'\{ (LLM_ARCH_\w+), *"([^"]+)"', self._arch))
        cases = re.findall(r"case (LLM_ARCH_\w+):\s*return new llama_model_(\w+)\(", self._model)
        return {names[constant]: (constant, model) for constant, model in cases}

    def member(self, model: str, name: str) -> str:
        """The definition of a class's function, or those of all the functions of its graph."""
        if model not in self._classes:
            return ""
        parent, body = self._classes[model]
        if alias := re.search(rf"using {name} = llama_model_(\w+)::", body):
            return self.member(alias[1], name)
        start = re.compile(rf"[^\n]*llama_model_{model}::{name}(<\w+>)?(::\w+)?\(")
        return "".join(filter(start.match, self.definitions)) or self.member(parent, name)

    def has_snapshots(self, constant: str) -> bool:
        cases = re.findall(r"(?ms)^bool llm_arch_supports_rs_rollback.*?^\}", self._arch)[0]
        return f"case {constant}:" in cases

    def has_hybrid_mtp_memory(self, constant: str) -> bool:
        """Other hybrids are named as exceptions, or have a case that makes a plain KV cache."""
        hybrids = re.findall(r"(?ms)^bool llm_arch_is_hybrid.*?^\}", self._arch)[0]
        plain = re.findall(r"const bool mtp_on_hybrid_\w+ =[^;]+;", self._model)
        cases = re.findall(r"(?s)((?:case LLM_ARCH_\w+:\s*)+)\{(.*?)\} break;", self._model)
        plain += [labels for labels, body in cases if "filter_mtp" in body]
        named = re.compile(rf"\b{constant}\b").search
        return bool(named(hybrids)) and not any(map(named, plain))


def derive(folder: Path) -> dict[str, list[str]]:
    """The architectures of each set, from llama.cpp's `src` folder."""
    code, sets = _Source(folder), {name: list[str]() for name in _SETS}
    unexplained = {each for each in code.definitions if "t_layer_inp[il] =" in each}
    for architecture, (constant, model) in sorted(code.architectures().items()):
        if architecture in ("dflash", "eagle3", "gemma4-assistant"):
            continue
        graph, hparams = code.member(model, "graph"), code.member(model, "load_arch_hparams")
        has_mtp = "make_unique<graph_mtp" in code.member(model, "build_arch_graph")
        mtp = code.member(model, "graph_mtp") if has_mtp else ""
        unexplained = {each for each in unexplained if each not in graph}
        before_state = re.split(r"t_h_nextn *=", mtp)[0]
        facts = {
            "LAYER_INPUTS": "t_layer_inp[il] =" in graph,
            "LAST_OUTPUT": "t_layer_inp[n_layer] =" in graph,
            "FINAL_STATE": re.search(r"t_h_nextn *=", graph),
            "WIDE_STATE": re.search(r"n_embd_out_impl = [^;]*hc_mult", hparams),
            "MTP": has_mtp,
            "MTP_CHAINED": "nextn_layer_offset" in mtp and "n_layer_nextn == 1" not in mtp,
            "MTP_MASKED": re.search(r"ggml_get_rows\([^;]*inp_out_ids\)", before_state),
            "MTP_HYBRID": has_mtp and code.has_hybrid_mtp_memory(constant),
            "SNAPSHOTS": code.has_snapshots(constant),
        }
        for name in filter(facts.__getitem__, facts):
            sets[name].append(architecture)
    assert not unexplained, f"No architecture was found for: {min(unexplained):.100}"
    return sets


def table() -> str:
    """The text of `graphs.py`."""
    text = (
        '"""The architectures whose graphs in the pinned llama.cpp can serve a draft head.\n\n'
        "`python -m scripts.head_targets` writes this file from llama.cpp's source.\n"
        f'"""\n\nPIN = "{source.binding_version()}"\n'
    )
    for name, members in derive(llama.source() / "vendor/llama.cpp/src").items():
        lines = [""]
        for member in members:
            if len(lines[-1] + member) > 92:
                lines.append("")
            lines[-1] += f' "{member}",'
        listed = "".join(f"   {line}\n" for line in lines)
        text += f"\n# {_SETS[name]}\n{name} = (\n{listed})  # fmt: skip\n"
    return text


if __name__ == "__main__":
    TABLE.write_text(table(), "utf-8", newline="\n")
