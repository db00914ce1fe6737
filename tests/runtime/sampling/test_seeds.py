"""A seed gives the same text in every version."""

import numpy as np
import pytest

from localspec.options import request_options
from localspec.sampling.sampler import Sampler
from tests.support.texts import finished

SIZE = 500
FROM_FIXED_LOGITS = [
    ({"seed": 1}, [229, 254, 467, 235, 435, 216, 159, 143]),
    ({"seed": 2**63 + 5, "temperature": 1.5, "top_k": 10}, [189, 389, 89, 208, 70, 297, 443, 332]),
    ({"seed": 3, "top_k": 0, "top_p": 1, "min_p": 0}, [148, 308, 481, 397, 70, 94, 226, 156]),
    (
        {"seed": 4, "repeat_penalty": 1.5, "xtc_probability": 0.5, "xtc_threshold": 0.02},
        [256, 240, 156, 18, 164, 418, 416, 237],
    ),
]
FROM_A_MODEL = [160, 243, 79, 71, 144, 200, 116, 38, 80, 173, 31, 120, 151, 174, 78, 197]


@pytest.mark.parametrize(("options", "expected"), FROM_FIXED_LOGITS)
def test_a_seed_draws_the_same_tokens_from_the_same_logits(options, expected):
    sampler, tokens = Sampler(request_options(options), SIZE), []
    for position in range(len(expected)):
        row = (np.arange(SIZE) * 37 + position * 101) % SIZE / 16
        tokens.append(sampler.draw(row.astype(np.float32)))
        sampler.accept(tokens[-1])
    assert tokens == expected


@pytest.mark.parametrize("speculation", ["off", "auto"])
def test_a_seed_gives_the_same_reply(load, files, speculation):
    model = load(files["target"], files["good"])
    reply = model.complete("Once upon a time", seed=7, max_tokens=16, speculation=speculation)
    assert finished(reply).tokens == FROM_A_MODEL
