import numpy as np
import pytest

import localspec
from localspec.api.model import engine_of
from localspec.options import request_options
from localspec.sampling.constraint import constraint_for
from localspec.text.output.encoded import EncodedPrompt
from tests.support.planning import EXACT


@pytest.fixture(scope="package")
def model(files, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCALSPEC_HOME", str(tmp_path_factory.mktemp("state")))
        with localspec.load(files["target"], None, **EXACT) as loaded:
            yield loaded


@pytest.fixture
def tokenizer(model):
    return engine_of(model).tokenizer


@pytest.fixture
def matches(tokenizer):
    """Whether the options let a model write this text, and end there."""

    def matches(text, **options):
        constraint = constraint_for(request_options(options), tokenizer, EncodedPrompt([]))
        for token in [*tokenizer.encode(text), tokenizer.eos]:
            if not constraint.allows(np.array([token]))[0]:
                return False
            constraint.accept(token)
        return True

    return matches
