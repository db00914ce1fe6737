"""The engine of a loaded embedding model or reranker."""

import contextlib

from localspec.backend import kernels
from localspec.backend.context.embedding import enclosing_tokens
from localspec.backend.ffi.layout import ALL_LAYERS, Offload
from localspec.backend.model.classifier import Classifier
from localspec.backend.model.llama_model import LlamaModel
from localspec.backend.model.tokenizer import Tokenizer
from localspec.engine.pooling_runner import PoolingRunner
from localspec.engine.thread import EngineThread
from localspec.errors import OptionError
from localspec.interrupt import Interrupt
from localspec.loading import hardware, integrated, metal
from localspec.loading.extra_files import ExtraFiles
from localspec.options import LoadOptions
from localspec.text.input.pairs import PairEncoder
from localspec.text.input.processor import InputProcessor
from localspec_registry.library import LocalModel

# Unless more is asked for: attention over a whole text at once takes memory by its square.
_LONGEST = 8192


def memory_for(model: LocalModel) -> int:
    """An embedding model keeps no KV cache, so this estimate covers its weights and buffers."""
    return 2 * model.info.size


def longest_text(model: LocalModel, context: object) -> int:
    """Beyond its training a BERT has no positions, and llama.cpp aborts."""
    trained = model.info.trained_context or _LONGEST
    return min(trained, context if isinstance(context, int) else _LONGEST)


class PoolingEngine:
    """An embedding model and its thread. It is small, so it goes to one GPU whole or to none.

    A reranker also has a `classifier`, and `pairs` to encode what that reads.
    """

    def __init__(self, model: LocalModel, options: LoadOptions, interrupt: Interrupt) -> None:
        if options["rpc"] or options["projector"]:
            raise OptionError(f"{model.name} is an embedding model. Leave out rpc and projector.")
        additions = ExtraFiles.of(model, options)
        needed = memory_for(model) + (options["gpu_reserve"] << 20)
        gpus = integrated.usable_gpus(options)[0] if options["gpu_layers"] != 0 else []
        gpu = max(
            metal.with_real_free_memory(gpus, model.path), key=lambda each: each.free, default=None
        )
        if gpu and gpu.free < needed and options["gpu_layers"] == "auto":
            gpu = None
        self.model, self.device = model, gpu.name if gpu else "CPU"
        ours = kernels.start() if options["kernels"] == "auto" and not gpu else None
        threads = options["threads"] or hardware.default_threads()
        limit = longest_text(model, options["context"])
        offload = Offload(((gpu, ALL_LAYERS),) if gpu else ())
        with contextlib.ExitStack() as resources:
            weights = LlamaModel(model.path, offload, ours, threads, interrupt)
            resources.callback(weights.close)
            additions.adapt(weights, model.name, threads, interrupt)
            self.tokenizer = Tokenizer(weights.vocabulary, model.path)
            resources.callback(self.tokenizer.close)
            self.prompts = InputProcessor(self.tokenizer, None, limit)
            if model.info.ranks:
                self.classifier, enclosing = Classifier.of(weights), enclosing_tokens(weights)
                self.pairs = PairEncoder(self.tokenizer, self.classifier, enclosing, limit)
            lasting = contextlib.ExitStack()
            self.thread = EngineThread(lambda: False, lasting.close)
            self.pooling_runner = PoolingRunner(
                lambda: weights, self.tokenizer, self.thread, threads, limit, False
            )
            resources.callback(self.pooling_runner.close)
            self.pooling_runner.prepare()
            lasting.push(resources.pop_all())

    def close(self) -> None:
        self.thread.close(lambda: None)
