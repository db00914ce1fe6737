"""Builds GGUF files from safetensors, for the Llama architecture with a BPE tokenizer."""

from pathlib import Path

from localspec_registry.convert.llama import require_llama, write_f16
from localspec_registry.convert.quantise import quantise, require_quant
from localspec_registry.progress import Report

__all__ = ["build", "require_llama", "require_quant"]


def build(source: Path, path: Path, quant: str, title: str, report: Report) -> None:
    """Writes `path` whole or not at all, from a safetensors folder or an F16 GGUF file."""
    unquantised, quantised = path.with_suffix(".f16.part"), path.with_suffix(".part")
    try:
        if source.is_dir():
            write_f16(source, unquantised, title, report)
            source = unquantised
        if quant == "f16":
            unquantised.replace(path)
        else:
            quantise(source, quantised, quant, title, report)
            quantised.replace(path)
    finally:
        unquantised.unlink(missing_ok=True)
        quantised.unlink(missing_ok=True)
