"""Runs one step: draft, one forward pass of the target, verify, accept.

This is the only decode loop. Plain decoding is the case of an empty draft, a chain is a tree
without branches, and a single reply is a batch of one.
"""

import contextlib
from collections.abc import Callable, Sequence

from localspec.backend.interface import ModelContext, Outputs, SeqBatch
from localspec.engine.outputs import StepOutput
from localspec.engine.request import Request
from localspec.engine.scheduler import PrefillChunk, ScheduledBatch
from localspec.errors import DecodeError
from localspec.spec.controller import SpecController
from localspec.spec.draft_tree import DraftTree
from localspec.spec.proposers.base import ProposerInput, VerifyResult
from localspec.spec.verify import sample, verify


class ModelRunner:
    def __init__(
        self, target: ModelContext, spec: SpecController, clock: Callable[[], float]
    ) -> None:
        self._target, self._spec, self._clock = target, spec, clock

    def execute(self, batch: ScheduledBatch) -> list[StepOutput]:
        """Gives an output for each of the batch's requests. One request's failure is its own."""
        began = self._clock()
        # Draft: each decoding request gets a tree below its last token.
        trees = [request.spec or self._begin_speculation(request) for request in batch.decodes]
        chunks = [_prefill_batch(chunk) for chunk in batch.prefills]
        self._spec.propose(trees, sum(map(len, chunks)), batch.max_draft_tokens)

        # One forward pass gives logits for every node of every tree, and prefills the chunks.
        parts = {tree: tree.batch() for tree in trees if not tree.error}
        logits = iter(self._target.run([*parts.values(), *chunks]))

        # Verify: sample the target's tokens down each tree, for as long as they were drafted.
        results = {tree: self._verify(tree, part, next(logits)) for tree, part in parts.items()}
        outputs = [_decode_output(tree, results.get(tree)) for tree in trees]
        outputs += [_prefill_output(chunk, next(logits)) for chunk in batch.prefills]

        # Accept: keep each accepted path in the KV cache, and drop the rest of its tree. That may
        # take a pass, which overwrites the logits, so it comes last.
        for tree, result in results.items():
            if result:
                tree.kv.keep(result.path)
            else:
                tree.kv.truncate(0)

        for chunk in batch.prefills:
            if not chunk.request.num_uncomputed_tokens and not chunk.request.num_remaining:
                self._prefill_proposers(chunk.request)
        self._record_times(batch, outputs, self._clock() - began)
        return outputs

    def _begin_speculation(self, request: Request) -> DraftTree:
        assert request.kv
        # The cells of images have negative ids.
        tokens = [token for token in request.token_ids if token >= 0]
        given = ProposerInput(
            token_ids=tokens,
            num_prompt_tokens=request.num_prompt_tokens - len(request.token_ids) + len(tokens),
            num_remaining=request.num_remaining,
            options=request.options,
            sampler=request.sampler,
            prediction=request.prediction,
            label=request.label,
            resume_points=[
                sum(token >= 0 for token in request.token_ids[:point])
                for point in request.resume_points
            ],
        )
        request.spec = self._spec.begin(given, request.kv)
        return request.spec

    def _verify(self, tree: DraftTree, batch: SeqBatch, logits: Outputs) -> VerifyResult | None:
        """Gives None if the request has failed, with the cause in `tree.error`."""
        try:
            self._spec.accept(tree, result := verify(tree, batch, logits))
        except Exception as error:
            tree.error = error
            return None
        return result

    def _prefill_proposers(self, request: Request) -> None:
        """A prompt that is only prefilled for a later request is prefilled by the drafts too."""
        with contextlib.suppress(DecodeError):  # The request that needs them will meet the error.
            self._spec.prefill(self._begin_speculation(request))

    def _record_times(
        self, batch: ScheduledBatch, outputs: Sequence[StepOutput], seconds: float
    ) -> None:
        """A request's time leaves out what its own draft models have spent on its prompt."""
        trees = [request.spec for request in batch.requests]
        own = [tree.prefill_seconds if tree else 0.0 for tree in trees]
        plain_seconds = seconds - sum(own)
        if not (batch.prefills or any(output.error for output in outputs)):
            plain_seconds = self._spec.record_step([tree for tree in trees if tree], plain_seconds)
        for output, draft_prompt_seconds in zip(outputs, own, strict=True):
            output.seconds, output.plain_seconds = seconds - draft_prompt_seconds, plain_seconds
            output.draft_prompt_seconds = draft_prompt_seconds


def _prefill_batch(chunk: PrefillChunk) -> SeqBatch:
    request, start = chunk.request, chunk.request.num_computed_tokens
    assert request.kv
    if chunk.checkpoint:
        request.kv.checkpoint(lasting=True, resume_points=request.resume_points)
    samples = chunk.num_tokens == request.num_uncomputed_tokens and request.num_remaining > 0
    return SeqBatch(request.kv, request.token_ids[start : start + chunk.num_tokens], int(samples))


def _decode_output(tree: DraftTree, result: VerifyResult | None) -> StepOutput:
    if not result:
        return StepOutput(error=tree.error)
    nodes, last = result.nodes, result.nodes[result.path[-1]]
    drafts = [node for node in nodes if node.path]
    # The last token was drafted only if it is an end token, as the walk stops at those.
    final = last.children.get(result.tokens[-1])
    sources = [nodes[index].source for index in result.path[1:]]
    sources.append(final.source if final and final in drafts else "target")
    return StepOutput(
        token_ids=result.tokens,
        sources=sources,
        num_drafted=len(drafts),
        rejected=[node.token for node in drafts if node.parent is last and node is not final],
        disabled_reason=tree.disabled_reason,
    )


def _prefill_output(chunk: PrefillChunk, logits: Outputs) -> StepOutput:
    """Only the chunk that completes a prefill has logits."""
    if not len(logits):
        return StepOutput()
    try:
        token = sample(chunk.request.sampler, chunk.request.options["verify"], logits[0])
    except Exception as error:
        return StepOutput(error=error)
    return StepOutput(token_ids=[token], sources=["target"])
