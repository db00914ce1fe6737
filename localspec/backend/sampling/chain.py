"""llama.cpp's sampler chain, up to but not including the draw."""

import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from localspec.backend.ffi import native
from localspec.backend.ffi.binding import llama_cpp
from localspec.backend.interface import Ids, Logits
from localspec.backend.model.tokenizer import Tokenizer
from localspec.backend.step.functions import int32s
from localspec.options import RequestOptions

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
# A probability that rounds to 0 makes the typical sampler's entropy NaN, and its choice arbitrary.
_NEGLIGIBLE = 1e-30


class SamplingParams(ctypes.Structure):
    """What the native walk down a tree needs of a request, as in `csrc/step/logits.cpp`."""

    _fields_ = (
        ("chain", ctypes.c_void_p),
        ("apply_chain", ctypes.c_void_p),
        ("temperature", ctypes.c_double),
        ("top_k", ctypes.c_int32),
        ("n_banned", ctypes.c_int32),
        ("banned", ctypes.c_char_p),
    )


@dataclass(frozen=True)
class TokenHistory:
    """What the penalties need to know of a request.

    `limit` is the most tokens of prompt and reply together. It bounds every window, for which
    llama.cpp takes the memory at once. DRY finds its sequence breakers with `tokenizer`.
    """

    prompt: Sequence[int] = ()
    limit: int = 2**16
    tokenizer: Tokenizer | None = None


class SamplerChain:
    """The filters in llama.cpp's order: penalties, DRY, top-n-sigma, top-k, typical, top-p, min-p.

    Applying them changes nothing, so it can be done several times for one token. For that reason
    XTC comes last as a step of its own, which draws no random number.
    """

    def __init__(
        self, options: RequestOptions, vocabulary_size: int, history: TokenHistory
    ) -> None:
        self._apply = native.bind_holding_gil(
            "llama_sampler_apply", None, ctypes.c_void_p, llama_cpp.llama_token_data_array_p
        )
        self._accept = native.bind_holding_gil(
            "llama_sampler_accept", None, ctypes.c_void_p, ctypes.c_int32
        )
        self._reserve(0)
        excludes = options["xtc_probability"] > 0 and options["xtc_threshold"] <= 0.5
        self.typical = options["typical_p"] < 1
        # Only those two can drop the best token, and so matter to a greedy draw.
        greedy = not (options["temperature"] or excludes or self.typical)
        self.top_k = min(vocabulary_size, 1 if greedy else options["top_k"] or vocabulary_size)
        self.needs_whole_row = options["top_n_sigma"] > 0 and self.top_k > 1

        penalties = self._penalty_samplers(options, vocabulary_size, history)
        self.penalises = bool(penalties)
        samplers = [*penalties]
        if self.needs_whole_row:
            samplers.append(llama_cpp.llama_sampler_init_top_n_sigma(options["top_n_sigma"]))
        samplers.append(llama_cpp.llama_sampler_init_top_k(1 if greedy else options["top_k"]))
        if self.typical:
            samplers.append(llama_cpp.llama_sampler_init_min_p(_NEGLIGIBLE, 1))
            samplers.append(llama_cpp.llama_sampler_init_typical(options["typical_p"], 1))
        samplers.append(llama_cpp.llama_sampler_init_top_p(options["top_p"], 1))
        samplers.append(llama_cpp.llama_sampler_init_min_p(options["min_p"], 1))
        self._penalties, self._chain = penalties, self._owned_chain(samplers)
        self._xtc = None
        if excludes:
            always = llama_cpp.llama_sampler_init_xtc(1, options["xtc_threshold"], 1, 0)
            self._xtc = self._owned_chain([always])

    def native_params(self, temperature: float, banned: Sequence[int]) -> SamplingParams:
        """The result is valid for as long as this chain exists."""
        chain, apply = (ctypes.cast(each, ctypes.c_void_p) for each in (self._chain, self._apply))  # type: ignore[arg-type]
        return SamplingParams(chain, apply, temperature, self.top_k, len(banned), int32s(banned))

    def apply(self, ids: Ids, logits: Logits) -> tuple[Ids, Logits]:
        """The candidates that remain before XTC, with their penalised logits."""
        array = self._filled(ids, logits)
        self._apply(self._chain, array)
        kept = self._candidates[: array.size]
        if self.needs_whole_row:  # Top-n-sigma leaves in the array what it drops.
            usable = kept["logit"] > -np.inf
            kept = kept[usable] if usable.any() else kept
        return kept["id"].astype(np.int64), kept["logit"].copy()

    def penalised(self, ids: Ids, logits: Logits) -> Logits:
        """The logits after the penalties alone."""
        array = self._filled(ids, logits)
        for sampler in self._penalties:
            self._apply(sampler, array)
        return self._candidates["logit"][: len(ids)].copy()

    def exclude_top_choices(self, ids: Ids, logits: Logits) -> tuple[Ids, Logits]:
        """What XTC leaves of the candidates, at a token where it acts."""
        if self._xtc is None:
            return ids, logits
        array = self._filled(ids, logits)
        self._apply(self._xtc, array)
        # It drops the first few by moving the array's start.
        kept = self._candidates[len(ids) - array.size : len(ids)]
        self._point_at_candidates()
        return kept["id"].astype(np.int64), kept["logit"].copy()

    def accept(self, token: int) -> None:
        """Counts a token of the reply."""
        self._accept(self._chain, token)

    def _penalty_samplers(
        self, options: RequestOptions, size: int, history: TokenHistory
    ) -> list[Any]:
        """As in llama.cpp's server, windows reach into the prompt. OpenAI's penalties do not."""

        def window(tokens: int) -> int:
            return history.limit if tokens < 0 else min(tokens, history.limit)

        def with_prompt(sampler: Any, length: int) -> Any:
            # Negative ids stand for images.
            for token in [token for token in history.prompt if token >= 0][-length:]:
                self._accept(sampler, token)
            return sampler

        samplers, init_penalties = [], llama_cpp.llama_sampler_init_penalties
        if (length := window(options["repeat_last_n"])) and options["repeat_penalty"] != 1:
            repeat = init_penalties(size, length, options["repeat_penalty"], 0, 0)
            samplers.append(with_prompt(repeat, length))
        frequency, presence = options["frequency_penalty"], options["presence_penalty"]
        if frequency or presence:
            samplers.append(init_penalties(size, history.limit, 1, frequency, presence))
        if (length := window(options["dry_penalty_last_n"])) and options["dry_multiplier"]:
            samplers.append(with_prompt(_dry(options, length, history.tokenizer), length))
        return samplers

    def _owned_chain(self, samplers: Sequence[Any]) -> Any:
        chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        # At exit another thread may still be sampling, and the memory goes with the process.
        weakref.finalize(self, llama_cpp.llama_sampler_free, chain).atexit = False
        for sampler in samplers:
            llama_cpp.llama_sampler_chain_add(chain, sampler)
        return chain

    def _filled(self, ids: Ids, logits: Logits) -> Any:
        if len(ids) > len(self._candidates):
            self._reserve(len(ids))
        array, candidates = self._array, self._candidates[: len(ids)]
        candidates["id"], candidates["logit"] = ids, logits
        array.size, array.sorted = len(ids), False
        return array

    def _reserve(self, count: int) -> None:
        self._candidates = np.zeros(count, _CANDIDATE)
        self._point_at_candidates()

    def _point_at_candidates(self) -> None:
        data = ctypes.cast(self._candidates.ctypes.data, llama_cpp.llama_token_data_p)
        self._array = llama_cpp.llama_token_data_array(data, 0, -1, False)


def _dry(options: RequestOptions, window: int, tokenizer: Tokenizer | None) -> Any:
    assert tokenizer
    texts = [text.encode(errors="replace") for text in options["dry_sequence_breakers"]]
    with tokenizer.lock:
        return llama_cpp.llama_sampler_init_dry(
            tokenizer.require_open(),
            options["dry_multiplier"],
            options["dry_base"],
            options["dry_allowed_length"],
            window,
            (ctypes.c_char_p * len(texts))(*texts),
            len(texts),
        )
