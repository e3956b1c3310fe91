"""The five attention types for one row, written straight from their definitions: slow, and with no memory tiers.

It shares nothing with the package but the reading of settings, so that it can judge the package.
"""

import torch

from infllm_plus.config import derive_sizes, load_config
from tests.support.naive_host import HostModel


def steps_cut_from_the_end(ids, size):
    return [step.flip(1) for step in reversed(ids.flip(1).split(size, dim=1)) if step.numel()]


class NaiveModel:
    """Keeps every query, key and value of every call.

    `selections` holds `(position, blocks)` for each vote: the first token that sees the blocks, and their numbers in
    ascending order. `votes` holds, for the same votes, every evicted block's vote. With `alibi_slopes`, one for each
    query head, nothing is rotated.
    """

    def __init__(self, model, alibi_slopes=None, **settings):
        self.config = load_config(**settings)
        self.sizes = derive_sizes(self.config, model.config.max_position_embeddings)
        self.host = HostModel(model, self.config.base, self.config.distance_scale, alibi_slopes)
        layers = self.host.layers
        self.global_layers = [layer for layer in layers if layer.window is None] or layers
        if self.config.retrieval_layers is None:
            self.voting_layers = self.global_layers[len(self.global_layers) // 2 :]
        else:
            self.voting_layers = list(dict.fromkeys(layers[index] for index in self.config.retrieval_layers))

        self.seen = 0
        self.selections, self.votes = [], []
        self.held = None  # None: slide over the most recently evicted blocks.
        self.clock_start = self.answer_start = None  # None: no renewal is due.
        self.prompt_votes = torch.zeros(0)
        self.favourite = self.question_start = self.reaches_window = None
        self.read_initial = []  # Those initial tokens that were not decoded.
        self.lifts = alibi_slopes is None
        self.near_scores = {layer: [] for layer in layers}  # For each token, a sum for each query head.

    @torch.no_grad()
    def call(self, ids, read_only=False, score_from=None, question_tokens=None):
        """Return the logits, [1, T, vocabulary], of the next `ids`, [1, T]."""
        split = ids.shape[1] if score_from is None else score_from
        logits = self._prompt(ids[:, :split], read_only, question_tokens) if split else []
        logits += [self._decode(ids[:, column : column + 1]) for column in range(split, ids.shape[1])]
        return torch.cat(logits, dim=1)

    def _prompt(self, ids, read_only, question_tokens):
        size, length = self.sizes.exc_block_size, ids.shape[1]
        if self.config.type != "inf-llm-plus":
            return [self._step(step) for step in ids.split(size, dim=1)]
        if length == 1 and not read_only:
            return [self._decode(ids)]
        self.read_initial += range(self.seen, min(self.seen + length, self.sizes.n_init))
        question = length if read_only else max(0, length - (question_tokens or size))
        logits = [self._read(step) for step in steps_cut_from_the_end(ids[:, :question], size)]
        if not read_only:
            logits += self._ask(steps_cut_from_the_end(ids[:, question:], size), fading=question_tokens is None)
        return logits

    def _step(self, ids):
        logits = self.host.run(ids, self.seen, self._attend)
        self.seen += ids.shape[1]
        return logits

    def _read(self, ids):
        self.held = self.clock_start = self.favourite = None
        return self._step(ids)

    def _ask(self, steps, fading):
        self.prompt_votes, logits = torch.zeros(0), []
        while steps and not self._must_choose():
            logits.append(self._step(steps.pop(0)))
        if steps:
            start = self.seen
            for step in steps:
                self._step(step)
            end, self.seen = self.seen, start  # The second pass overwrites what the first stored.
            self.prompt_votes = self._vote(start, end, fading)
            if opening_votes := fading and self.config.question_first:
                first = self._support(start, self.read_initial, among_initial=False).amax(0)
                self.prompt_votes = torch.maximum(self.prompt_votes, first[: len(self.prompt_votes)])
            self._select(self.prompt_votes)
            self.favourite, self.question_start = self._favourite(start, end, fading), start
            if opening_votes:
                self.favourite = None
            self.reaches_window = all(b in self.held for b in range(self.favourite or 0, len(self._evicted())))
        logits += [self._step(step) for step in steps]
        self.clock_start = self.answer_start = self.seen
        return logits

    def _decode(self, token):
        interval = self.config.renew_every
        if interval and self.clock_start is not None and self._is_renewal_due(interval):
            first_voter, self.clock_start = max(self.clock_start, self.seen - self.config.renew_queries), self.seen
            if self._must_choose():
                votes = self._vote(first_voter, self.seen)
                for block, prompt_vote in enumerate(self.prompt_votes):
                    votes[block] = max(votes[block], prompt_vote)
                self._select(votes)
        return self._step(token)

    def _is_renewal_due(self, interval):
        answered, at_last_vote = self.seen - self.answer_start, self.clock_start - self.answer_start
        has_doubled = answered >= 2 * at_last_vote and answered - at_last_vote >= 2
        return answered - at_last_vote == interval or (self.config.renew_early and has_doubled)

    def _evicted(self):
        """The tokens of each block that ends at or before `seen - n_local`."""
        size = self.sizes.block_size
        blocks = [list(range(start, start + size)) for start in range(self.sizes.n_init, self.seen, size)]
        return [block for block in blocks if block[-1] + 1 <= self.seen - self.sizes.n_local]

    def _must_choose(self):
        return len(self._evicted()) > self.sizes.topk > 0

    def _support(self, start, voters, among_initial=True):
        """[voters, blocks]: what each gives to each evicted block, then to each of the window before `start`."""
        n_init, size, evicted = self.sizes.n_init, self.sizes.block_size, self._evicted()
        window = [list(range(at, min(at + size, start))) for at in range(evicted[-1][-1] + 1, start, size)]
        initial = [list(range(at, min(at + size, n_init))) for at in range(0, n_init, size) if among_initial]
        total = 0
        for layer in self.voting_layers:
            queries = layer.rotate(layer.queries[:, voters], self.sizes.n_local - 1)
            logits = queries @ four_bit_copy(layer.rotate(layer.keys, 0)).mT * layer.scaling
            block_logits = torch.stack([logits[..., block].amax(-1) for block in initial + evicted + window], dim=-1)
            total = total + block_logits.softmax(-1).square().sum(0)
        return total[:, len(initial) :]

    def _vote(self, start, end, fading=False):
        """Each evicted block's vote, from the queries of tokens `start` to `end`."""
        support = self._support(start, slice(start, end)) * query_weights(end - start, fading)
        return support.amax(0)[: len(self._evicted())]

    def _favourite(self, start, end, fading):
        support = self._support(start, slice(start, end)) * query_weights(end - start, fading) ** 2
        if fading:
            support[:, : len(range(0, self.sizes.n_init, self.sizes.block_size))] = 0
        rivals = self.held + list(range(len(self._evicted()), support.shape[1]))
        best = max(rivals, key=lambda block: support[:, max(0, block - 1) : block + 2].amax(1).sum())
        return best if best in self.held else None

    def _select(self, votes):
        taken = []
        for best in sorted(range(len(votes)), key=lambda block: (-votes[block].item(), block)):
            for block in (best, best - 1, best + 1):
                if 0 <= block < len(votes) and block not in taken and len(taken) < self.sizes.topk:
                    taken.append(block)
        self.held = sorted(taken)
        self.selections.append((self.seen, self.held))
        self.votes.append(votes)

    def _attend(self, layer):
        keys = torch.arange(layer.keys.shape[1])
        if self.config.type == "origin" or layer not in self.global_layers:
            return self._attend_consecutively(layer, keys)
        if self.config.type == "inf-llm-plus":
            return self._attend_consecutively(layer, self._in_order(keys[~self._left_out(len(keys))]))
        return self._attend_near_and_far(layer, keys)

    def _in_order(self, tokens):
        if self.held is None or not self.config.best_last:
            return tokens
        votes, evicted = self.votes[-1].tolist(), self._evicted()

        def run_of(block):
            return [b for b in self.held if set(range(min(b, block), max(b, block))) <= set(self.held)]

        blocks = sorted(self.held, key=lambda b: (self.favourite in run_of(b), max(votes[c] for c in run_of(b))))
        lifted = run_of(blocks[-1])
        if not self.lifts or self.favourite not in lifted or self.reaches_window:
            lifted = []
        initial, window = tokens[: self.sizes.n_init].tolist(), tokens[tokens > evicted[-1][-1]].tolist()
        earlier = [token for token in window if lifted and token < self.question_start]
        return torch.tensor(
            initial
            + [token for block in blocks if block not in lifted for token in evicted[block]]
            + earlier
            + [token for block in lifted for token in evicted[block]]
            + window[len(earlier) :]
        )

    def _left_out(self, length):
        evicted = self._evicted()
        recent = range(max(0, len(evicted) - self.sizes.topk), len(evicted))
        left_out = torch.zeros(length, dtype=torch.bool)
        for number, block in enumerate(evicted):
            left_out[block] = number not in (recent if self.held is None else self.held)
        return left_out

    def _attend_consecutively(self, layer, tokens):
        places = torch.arange(len(tokens))
        query_places = places[tokens >= self.seen]
        logits = layer.logits(self.seen, query_places, tokens, places)
        logits = logits.masked_fill(places > query_places[:, None], -torch.inf)
        return layer.probabilities(logits) @ layer.values[:, tokens]

    def _attend_near_and_far(self, layer, keys):
        n_init, n_local = self.sizes.n_init, self.sizes.n_local
        queries = keys[self.seen :]
        distance = queries[:, None] - keys
        is_near = (distance >= 0) & (distance < n_local)
        # Only differences matter; small positions keep length-dependent RoPE tables from switching.
        origin = max(0, self.seen - n_local)
        near = layer.logits(self.seen, queries - origin, keys, (keys - origin).clamp(min=0))
        if self.config.type == "stream-llm":
            far = layer.logits(self.seen, n_local + n_init - 1, keys, keys.clamp(max=n_init))
        else:
            far = layer.logits(self.seen, n_local - 1, keys, 0)
        kept = self._kept_by_inf_llm(layer) if self.config.type == "inf-llm" else keys < n_init
        is_far = (distance >= n_local) & kept

        probabilities = layer.probabilities(torch.where(is_near, near, torch.where(is_far, far, -torch.inf)))
        scores = self.near_scores[layer] + [0] * len(queries)
        received = (probabilities * is_near).sum(1).T
        self.near_scores[layer] = [old + new for old, new in zip(scores, received, strict=True)]
        return probabilities @ layer.values

    def _kept_by_inf_llm(self, layer):
        """[heads, 1, keys]: false for the tokens of evicted blocks that this step does not select."""
        heads, length, _ = layer.keys.shape
        kept = torch.ones(heads, 1, length, dtype=torch.bool)
        evicted = self._evicted()
        if len(evicted) <= self.sizes.topk:
            return kept
        keys, scores = layer.rotate(layer.keys, 0), torch.stack(self.near_scores[layer], dim=1)
        query = layer.rotate(layer.queries[:, self.seen :], self.sizes.n_local - 1).mean(1)
        match = torch.zeros(heads, len(evicted))
        for head in range(heads):
            for number, block in enumerate(evicted):
                best = scores[head, block].topk(self.sizes.repr_topk).indices
                match[head, number] = keys[head, block][best].mean(0) @ query[head]
        for head in range(heads):
            ranking = (match[head] if self.config.perhead else match.sum(0)).argsort(descending=True, stable=True)
            for number in ranking[self.sizes.topk :]:
                kept[head, 0, evicted[number]] = False
        return kept


def query_weights(count, fading):
    return torch.tensor([[16 / (16 + later) if fading else 1] for later in reversed(range(count))])


def four_bit_copy(keys):
    lowest = keys.amin(-1, keepdim=True)
    scale = (keys.amax(-1, keepdim=True) - lowest) / 15
    codes = torch.where(scale > 0, (keys - lowest) / scale, 0).round()
    return lowest + codes * scale
