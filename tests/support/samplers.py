"""llama.cpp's samplers, each applied to a whole row in the order of its server."""

import ctypes

import numpy as np

from localspec.backend.ffi.binding import llama_cpp

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def whole_row(row, allowed, options, tokenizer, prompt, reply):
    """The logit of each token that remains. XTC acts unless its probability is 0."""
    logits = np.where(allowed, row, -np.inf)
    for token, shift in (options["logit_bias"] or {}).items():
        logits[token] += shift
    if options["ignore_eos"]:
        logits[list(tokenizer.end_tokens)] = -np.inf
    candidates = np.zeros(len(row), _CANDIDATE)
    candidates["id"], candidates["logit"] = np.arange(len(row)), logits
    for sampler, tokens in _samplers(options, tokenizer, [*prompt, *reply], reply):
        for token in tokens:
            llama_cpp.llama_sampler_accept(sampler, token)
        # Left in, they would make the typical sampler's entropy NaN.
        candidates = candidates[candidates["logit"] > -np.inf]
        data = ctypes.cast(candidates.ctypes.data, llama_cpp.llama_token_data_p)
        array = llama_cpp.llama_token_data_array(data, len(candidates), -1, False)
        llama_cpp.llama_sampler_apply(sampler, ctypes.byref(array))
        llama_cpp.llama_sampler_free(sampler)
        moved = ctypes.addressof(array.data.contents) - candidates.ctypes.data
        candidates = candidates[moved // _CANDIDATE.itemsize :][: array.size]
    return dict(zip(candidates["id"].tolist(), candidates["logit"].tolist(), strict=True))


def _samplers(options, tokenizer, text, reply):
    def window(name):
        return len(text) if options[name] < 0 else options[name]

    size, penalties = tokenizer.size, llama_cpp.llama_sampler_init_penalties
    yield penalties(size, window("repeat_last_n"), options["repeat_penalty"], 0, 0), text
    counted = options["frequency_penalty"], options["presence_penalty"]
    yield penalties(size, len(reply), 1, *counted), reply
    breakers = [each.encode() for each in options["dry_sequence_breakers"]]
    dry = [options[f"dry_{name}"] for name in ("multiplier", "base", "allowed_length")]
    dry += [window("dry_penalty_last_n"), (ctypes.c_char_p * len(breakers))(*breakers)]
    yield llama_cpp.llama_sampler_init_dry(tokenizer.require_open(), *dry, len(breakers)), text
    yield llama_cpp.llama_sampler_init_top_n_sigma(options["top_n_sigma"]), ()
    yield llama_cpp.llama_sampler_init_top_k(options["top_k"]), ()
    if options["typical_p"] < 1:  # So would a probability that rounds to 0.
        yield llama_cpp.llama_sampler_init_min_p(1e-36, 0), ()
    yield llama_cpp.llama_sampler_init_typical(options["typical_p"], 0), ()
    yield llama_cpp.llama_sampler_init_top_p(options["top_p"], 0), ()
    yield llama_cpp.llama_sampler_init_min_p(options["min_p"], 0), ()
    xtc = options["xtc_probability"] > 0, options["xtc_threshold"]
    yield llama_cpp.llama_sampler_init_xtc(*xtc, 0, 0), ()
