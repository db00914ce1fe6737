"""ggml's types of weights by name, including those that the gguf package does not know yet."""

from typing import cast

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from localspec_registry.metadata.header import BLOCKS
from tests.support.kernels.driver import multiplied_types, type_name

TYPES = {type_name(kind).lower(): cast(Type, kind) for kind in multiplied_types()}
GGML_QUANT_SIZES.update({kind: BLOCKS[kind] for kind in TYPES.values()})
