"""The five attention types for one row, written straight from their definitions: slow, and with no memory tiers.

It shares nothing with the package but the reading of settings, so that it can judge the package. It is given the
retrieval heads that calibration finds, which tests/index/test_heads.py judges on its own.
"""

import sys
import warnings
from copy import deepcopy

import numpy as np
import torch

from infllm_plus import patch_model
from infllm_plus.config import derive_sizes, load_config
from infllm_plus.engine.patch import require_patch
from tests.support.naive_host import HostModel
from tests.support.naive_words import middles, word_scores
from tests.support.runs import calibrated


def steps_cut_from_the_end(ids, size):
    return [step.flip(1) for step in reversed(ids.flip(1).split(size, dim=1)) if step.numel()]


def calibrated_heads(model, config):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "These settings span")
        return require_patch(calibrated(patch_model(deepcopy(model), config))).setup.retriever.heads


class NaiveModel:
    """Keeps every query, key and value of every call.

    `selections` holds `(position, blocks)` for each one: the first token that sees the blocks, and their numbers in
    ascending order. `scores` holds every evicted block's score at each. With `alibi_slopes`, one for each
    query head, nothing is rotated.
    """

    def __init__(self, model, alibi_slopes=None, heads=None, **settings):
        self.model, self.heads = model, heads
        self.config = load_config(**settings)
        trained = model.config.get_text_config().max_position_embeddings
        self.sizes = derive_sizes(self.config, trained)
        last_position = sys.maxsize if self.config.type == "origin" else self.sizes.span - 1
        self.host = HostModel(model, self.config.base, self.config.distance_scale, alibi_slopes, last_position)
        layers = self.host.attending
        self.global_layers = [layer for layer in layers if layer.window is None] or layers
        self.trained_window = min(trained, self.global_layers[0].window or torch.inf)

        self.seen, self.ids = 0, []
        self.selections, self.scores = [], []
        self.held = None  # None: slide over the most recently evicted blocks.
        self.clock_start = self.answer_start = None  # None: no renewal is due.
        self.prompt_scores = self.centres = None
        self.top_block = self.question_start = self.reaches_window = None
        self.read_initial = []  # Those initial tokens that were not decoded.
        self.repositions = alibi_slopes is None
        self.near_scores = {layer: [] for layer in layers}  # For each token, a sum for each query head.

    @torch.no_grad()
    def call(self, ids, read_only=False, score_from=None, question_tokens=None):
        """Return the logits, [1, T, vocabulary], of the next `ids`, [1, T]."""
        self.ids[self.seen :] = ids[0].tolist()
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
        self.held = self.clock_start = self.top_block = None
        return self._step(ids)

    def _ask(self, steps, fading):
        self.prompt_scores, self.centres, logits = None, None, []
        while steps and not self._must_choose():
            logits.append(self._step(steps.pop(0)))
        if steps:
            start = self.seen
            for step in steps:
                self._step(step)
            end, self.seen = self.seen, start  # The second pass overwrites what the first stored.
            self.prompt_scores = self._question_scores(start, end, fading)
            self._select(self.prompt_scores[: len(self._evicted())])
            self.top_block, self.question_start = self._top_block(fading), start
            self.reaches_window = all(b in self.held for b in range(self.top_block or 0, len(self._evicted())))
        logits += [self._step(step) for step in steps]
        self.clock_start = self.answer_start = self.seen
        return logits

    def _decode(self, token):
        interval = self.config.renew_every
        if interval and self.clock_start is not None and self._is_renewal_due(interval):
            first_asking, self.clock_start = max(self.clock_start, self.seen - self.config.renew_queries), self.seen
            if self._must_choose():
                self._select(self._renewed_scores(first_asking))
        return self._step(token)

    def _is_renewal_due(self, interval):
        answered, at_last_selection = self.seen - self.answer_start, self.clock_start - self.answer_start
        has_doubled = answered >= 2 * at_last_selection and answered - at_last_selection >= 2
        return answered - at_last_selection == interval or (self.config.renew_early and has_doubled)

    def _evicted(self):
        """The tokens of each block that ends at or before `seen - n_local`."""
        size = self.sizes.block_size
        blocks = [list(range(start, start + size)) for start in range(self.sizes.n_init, self.seen, size)]
        return [block for block in blocks if block[-1] + 1 <= self.seen - self.sizes.n_local]

    def _must_choose(self):
        return len(self._evicted()) > self.sizes.topk > 0

    def _question_scores(self, start, end, fading):
        """A score for each evicted block, and then for each of the window before `start`."""
        asking, self.heads = list(range(start, end)), self.heads or calibrated_heads(self.model, self.config)
        weights = self._chances_of_asking(asking) if fading else torch.ones(len(asking))
        self.centres = self._centres(asking, weights)
        scores = [self._score(start, asking, weights, self.centres)]
        if fading and self.config.question_first:
            even = torch.ones(len(self.read_initial))
            scores.append(self._score(start, self.read_initial, even, self._centres(self.read_initial, even)))
        asked = self.ids[end - max(1, int((weights > 0.5).sum())) : end]
        opening = self.ids[: self.sizes.n_init] if fading and self.config.question_first else []
        size, heads = self.sizes.block_size, torch.stack(scores).amax(0)
        places = [self.sizes.n_init + block * size + size / 2 for block in range(len(heads))]
        words = np.interp(places, middles(start), word_scores(self.ids[:start], [opening, asked]))
        return heads + torch.tensor((words - words.mean()) / max(words.std(), 1e-6), dtype=heads.dtype)

    def _chances_of_asking(self, tokens):
        places, levels = torch.arange(len(tokens)), []
        for layer in (self.host.layers[number] for number in {head.layer for head in self.heads}):
            queries, keys = (layer.rotate(states[:, tokens], places) for states in (layer.queries, layer.keys))
            attention = (queries @ keys.mT * layer.scaling).where(places <= places[:, None], -torch.inf).softmax(2)
            levels.append(attention[:, -8:].sum((0, 1)).log())
        level = sum(levels) / len(levels)
        signs_of_text = (level[-16:].median() - 2 - level).clamp(-1, 1)
        starts = torch.stack([signs_of_text[:start].sum() for start in places]).softmax(0)
        return torch.stack([starts[: place + 1].sum() for place in places]) / (1 + (places.flip(0) / 64) ** 8)

    def _renewed_scores(self, first_asking):
        asking, evicted = list(range(first_asking, self.seen)), self._evicted()
        even, before = torch.ones(len(asking)), max(first_asking, evicted[-1][-1] + 1)
        scores = self._score(before, asking, even, self.centres or self._centres(asking, even))[: len(evicted)]
        if self.prompt_scores is not None:
            asked = self.prompt_scores[: len(scores)]
            scores = 0.3 * scores + torch.cat([asked, torch.zeros(len(scores) - len(asked))])
        return scores

    def _centres(self, asking, weights):
        self.heads = self.heads or calibrated_heads(self.model, self.config)
        return {h: weights @ self.host.layers[h.layer].queries[h.number, asking] / weights.sum() for h in self.heads}

    def _score(self, before, asking, weights, centres):
        """The formula of docs/method.md."""
        total, blocks = 0, torch.arange(before - self.sizes.n_init) // self.sizes.block_size  # Of each token.
        count = int(blocks[-1]) + 1
        ahead = torch.arange(count) - torch.arange(count)[:, None]
        for is_word_head, share in ((True, 1.0), (False, 0.5)):
            own = [head for head in self.heads if head.is_word_head == is_word_head]
            if not own:
                continue
            logits = sum(self._block_logits(head, asking, centres[head], blocks) for head in own) / len(own)
            found = (1 + logits.softmax(1) * count / 20).log()
            evidence = weights @ sum((found[:, None] * (ahead.abs() <= reach)).amax(2) for reach in (0, 1, 3))
            spread = ((ahead == 0) + (ahead == -1) / 2 + (ahead == 1) / 4) @ evidence
            total = total + share * (spread - spread.mean()) / spread.std(correction=0).clamp(min=1e-6)
        return total

    def _block_logits(self, head, asking, centre, blocks):
        """[asking tokens, blocks]"""
        layer = self.host.layers[head.layer]
        queries, keys = layer.queries[head.number, asking], four_bit_copy(layer.keys[head.number, self.sizes.n_init :])

        def best_in_each_block(rotated):
            logits = (rotated @ keys[: len(blocks)].T)[:, None]
            return logits.where(blocks == blocks.unique()[:, None], -torch.inf).amax(2)

        def averaged(states, distances):
            """Against keys that are not rotated. Rotating to 0 stands in for the scale that theirs would have had."""
            copies = states[:, None].repeat(1, distances, 1)
            return layer.rotate(layer.rotate(copies, torch.arange(distances)), 0).mean(1) * layer.scaling

        if head.is_word_head:
            return best_in_each_block(averaged(queries - centre, 1))
        far = averaged(queries, min(4096, self.trained_window // 2))
        return best_in_each_block(far) - best_in_each_block(head.null_queries).mean(0)

    def _top_block(self, fading):
        if fading and self.config.question_first:
            return None
        first_rival = len(range(0, self.sizes.n_init, self.sizes.block_size)) if fading else 0
        rivals = [block for block in self.held if block >= first_rival]
        window = list(range(len(self._evicted()), len(self.prompt_scores)))
        best = max(rivals + window, key=lambda block: self.prompt_scores[block], default=None)
        return best if best in rivals else None

    def _best_blocks(self, scores):
        return sorted(range(len(scores)), key=lambda block: (-scores[block].item(), block))

    def _select(self, scores):
        self.held = sorted(self._best_blocks(scores)[: self.sizes.topk])
        self.selections.append((self.seen, self.held))
        self.scores.append(scores)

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
        scores, evicted = self.scores[-1].tolist(), self._evicted()

        def run_of(block):
            return [b for b in self.held if set(range(min(b, block), max(b, block))) <= set(self.held)]

        blocks = sorted(self.held, key=lambda b: (self.top_block in run_of(b), max(scores[c] for c in run_of(b))))
        moved = run_of(blocks[-1])
        if not self.repositions or self.top_block not in moved or self.reaches_window:
            moved = []
        initial, window = tokens[: self.sizes.n_init].tolist(), tokens[tokens > evicted[-1][-1]].tolist()
        earlier = [token for token in window if moved and token < self.question_start]
        return torch.tensor(
            initial
            + [token for block in blocks if block not in moved for token in evicted[block]]
            + earlier
            + [token for block in moved for token in evicted[block]]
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


def four_bit_copy(keys):
    lowest = keys.amin(-1, keepdim=True)
    scale = (keys.amax(-1, keepdim=True) - lowest) / 15
    codes = torch.where(scale > 0, (keys - lowest) / scale, 0).round()
    return lowest + codes * scale
