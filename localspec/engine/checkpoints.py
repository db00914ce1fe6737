"""Decides where a prompt gets checkpoints, in a model that cannot remove tokens at will."""

from localspec.backend.image_chunks import next_boundary
from localspec.engine.request import Request

_SPACING = 512
# A prompt may come again with its last few tokens rewritten, or with another question after a text.
_END_MARGIN, _QUESTION_MARGIN = 12, 96
# A checkpoint ends a pass. Prefilling so many tokens again costs less than another pass does.
_LEEWAY = 8


def next_checkpoint(request: Request) -> tuple[bool, int]:
    """Whether a checkpoint is due now, and the length up to which no other is."""
    start, lengths = request.num_computed_tokens, _lengths(request)
    is_due = any(start <= length <= start + _LEEWAY for length in lengths)
    later = (length for length in lengths if length > start + _LEEWAY)
    return is_due, min(later, default=len(request.token_ids))


def _lengths(request: Request) -> set[int]:
    tokens, points = request.token_ids, request.resume_points
    lengths = {*range(0, len(tokens), _SPACING), *points, request.num_prompt_tokens - _END_MARGIN}
    question = request.num_prompt_tokens - _QUESTION_MARGIN
    # In a chat, only the last user's message can hold the question.
    if not points or points[1] < question < points[0]:
        lengths.add(question)
    return {next_boundary(tokens, max(0, length)) for length in lengths}
