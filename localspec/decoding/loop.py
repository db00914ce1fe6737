"""The one decode loop. Plain decoding is the case of an empty draft."""

from collections.abc import Collection, Iterator, Sequence

from localspec.decoding.context import Context, Logits, shared_length
from localspec.decoding.request import Request, Verified
from localspec.decoding.speculator import Speculator
from localspec.decoding.tree import Node
from localspec.decoding.verification import RULES
from localspec.events import Prefill

# Templates rewrite the last few tokens of a prompt once its reply has become history.
_CHECKPOINT_MARGIN = 12


class Decoder:
    def __init__(
        self, target: Context, speculator: Speculator, end_tokens: Collection[int]
    ) -> None:
        self.target = target
        self.speculator = speculator
        self._end_tokens = end_tokens

    def steps(self, request: Request) -> Iterator[Prefill | Verified]:
        """Continues `request.text`. Once another request has run, call this anew to go on."""
        target, speculator, text = self.target, self.speculator, request.text
        speculator.begin(request)
        yield from self.read(request)
        # The rest of the prompt yields the first token, with no drafter in its way.
        rows = [Node(text[-1])]
        logits = target.feed(text[len(target.tokens) :])
        tokens, path = self._verify(request, rows, logits)
        speculator.learn(rows, logits, tokens)
        text += tokens
        yield Verified(tokens, ["target"], 0, [], None, 0.0, 0.0)

        # At the top of each step the target holds all of `text` but its last token, the root.
        while request.remaining and text[-1] not in self._end_tokens:
            began = target.seconds, speculator.draft_seconds, speculator.draft_prompt_seconds
            root = Node(text[-1])
            rows = [root, *speculator.draft(root)]
            row_of: dict[Node | None, int] = {None: -1} | {node: r for r, node in enumerate(rows)}
            logits = target.feed_tree([n.token for n in rows], [row_of[n.parent] for n in rows])
            tokens, path = self._verify(request, rows, logits)
            speculator.learn(rows, logits, tokens)
            target.keep([row_of[node] for node in path[: len(tokens)]])

            reading = speculator.draft_prompt_seconds - began[2]
            drafting = speculator.draft_seconds - began[1] - reading
            plain_seconds = speculator.record(rows, target.seconds - began[0], drafting)
            text += tokens
            sources = [*(node.source for node in path[1:]), "target"][: len(tokens)]
            rejected = [node.token for node in rows if node.parent is path[-1]]
            yield Verified(
                tokens, sources, len(rows) - 1, rejected, speculator.asleep, plain_seconds, reading
            )

    def read(self, request: Request) -> Iterator[Prefill]:
        """Keeps what the target shares with the text, and reads on until one chunk is left."""
        target, text = self.target, request.text
        target.watch(request.interrupt)
        target.recover()
        target.truncate(min(shared_length(target.tokens, text), len(text) - 1))
        yield Prefill(len(target.tokens), len(text))
        tail = _CHECKPOINT_MARGIN if target.recurrent else target.chunk
        while (held := len(target.tokens)) < len(text) - tail:
            end = len(text) - tail if target.recurrent else len(text)
            target.feed(text[held : min(held + target.chunk, end)], 0)
            yield Prefill(len(target.tokens), len(text))
        target.checkpoint(lasting=True)

    def _verify(
        self, request: Request, rows: Sequence[Node], logits: Logits
    ) -> tuple[list[int], list[Node]]:
        """Follows the target's own tokens down the tree for as long as a row has guessed them."""
        rule = RULES[request.options.verify]
        tokens, path = list[int](), [rows[0]]
        while True:
            node = path[-1]
            token = rule(node, logits[rows.index(node)], request.sampler)
            request.sampler.accept(token)
            tokens.append(token)
            child = node.children.get(token)
            if child is None or child not in rows:
                return tokens, path
            path.append(child)
            if token in self._end_tokens:
                return tokens, path
