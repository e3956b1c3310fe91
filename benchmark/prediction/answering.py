"""Put one row to the model."""

from functools import partial
from typing import Any

import torch

from benchmark.provenance import describe_heads
from benchmark.replies import generate_replies, is_cut_in_reasoning
from benchmark.suites.examples import Example
from benchmark.suites.recipes import Recipe
from benchmark.suites.tasks import Task
from infllm_plus.engine.patch import require_patch
from infllm_plus.errors import InputError
from infllm_plus.files.json_files import Row, digest
from infllm_plus.hf.cache import MemoryCache
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.text.reply import DEFAULT_REASONING_TOKENS, ReplyParser
from infllm_plus.text.reply_formats import answer_opening
from infllm_plus.text.templates import ChatTemplate, stop_ids
from infllm_plus.text.tokens import Piece, encode, encode_text, leading_ids

SUFFIX_MODE_HEAD = 128


class Answerer:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        seed: int,
        score_gold: bool,
        bm25: bool = False,
        reasoning_tokens: int | None = None,
    ) -> None:
        patch = require_patch(model)
        self.model, self.tokenizer, self.seed, self.score_gold = model, tokenizer, seed, score_gold
        self.config, self.sizes = patch.config, patch.sizes
        self.max_len = length_limit(self.config.max_len, self.config.type, patch.trained_window)
        self.stop_ids = stop_ids(model, tokenizer, self.config.conv_type)
        self.bm25 = bm25
        self.template = ChatTemplate(tokenizer, self.config.conv_type, self.config.chat_template_kwargs)
        self.template.warn_of_unused_options()
        # The budget is taken from the prompt's room, and by default must leave most of that.
        share = max(1, self.max_len // 4) if self.max_len else DEFAULT_REASONING_TOKENS
        self.reasoning_tokens = reasoning_tokens or min(DEFAULT_REASONING_TOKENS, share)

    def encode(self, recipe: Recipe, example: Example) -> list[int]:
        return self._encode(recipe, example.fields)

    def _encode(self, recipe: Recipe, fields: dict[str, str]) -> list[int]:
        prompt = recipe.fill(fields)
        if recipe.chat:
            return self.template.encode_message(prompt)
        return leading_ids(self.tokenizer) + encode_text(self.tokenizer, prompt)

    @torch.no_grad()
    def answer(self, task: Task, recipe: Recipe, example: Example) -> Row:
        whole = self.encode(recipe, example)
        cue = self.template.frame[1] if recipe.chat else ""
        reply = ReplyParser(
            self.tokenizer,
            cue,
            end_ids=self.stop_ids,
            max_new_tokens=recipe.max_new_tokens,
            max_reasoning_tokens=None if recipe.stop_at_newline else self.reasoning_tokens,
        )
        ids = self._cut(recipe, example, whole, reply.most_tokens)
        row: Row = {"prompt_tokens": len(ids), "truncated_tokens": len(whole) - len(ids)}
        cache = MemoryCache(self.model)
        if self.score_gold:
            if shared := ids[: self._fork_point(len(ids))]:
                self.model(self._tensor(shared), read_only=True, logits_to_keep=1, **{CACHE_ARGUMENT: cache})
            opening = encode(self.tokenizer, [Piece(answer_opening(self.tokenizer, cue))]) if recipe.chat else []
            gold = self._gold_ids(task, example, ids[-4:] + opening)[: recipe.max_new_tokens]
            if gold:
                row["gold_logprob"] = self._mean_logprob(cache.fork(), ids[len(shared) :] + opening, gold)
        torch.manual_seed(int(digest([self.seed, task.name, example.index])[:15], 16))
        self._generate(recipe, ids, cache, reply)
        if reply.reasoning:
            row |= {"reasoning": reply.reasoning, "reasoning_cut": is_cut_in_reasoning(reply)}
        if len(ids) > self.sizes.span:
            row |= describe_heads(self.model)
        return {"pred": reply.text, **row}

    def _cut(self, recipe: Recipe, example: Example, whole: list[int], reply_tokens: int) -> list[int]:
        if not (self.bm25 and self.max_len):
            return truncate(whole, self.max_len, reply_tokens, self.config.truncation)
        from benchmark.prediction.retrieval import cut_by_bm25

        room = self.max_len - reply_tokens
        return cut_by_bm25(self.tokenizer, partial(self._encode, recipe), example.fields, room)

    def _generate(self, recipe: Recipe, ids: list[int], cache: MemoryCache, reply: ReplyParser) -> None:
        stops = self.stop_ids + (encode_text(self.tokenizer, "\n")[-1:] if recipe.stop_at_newline else [])
        sampling = {"temperature": recipe.temperature, "top_k": 0, "top_p": 1.0} if recipe.temperature else {}
        prompt = self._tensor(ids)
        generate_replies(
            self.model,
            prompt,
            [reply],
            recipe.max_new_tokens,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=recipe.min_new_tokens or None,
            do_sample=bool(sampling),
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
            **sampling,
            **{CACHE_ARGUMENT: cache},
        )

    def _fork_point(self, length: int) -> int:
        """A step's edge near the prompt's end, so that reading in two calls gives what one call would."""
        step = self.sizes.exc_block_size
        steps_end_at = length if self.config.type == "inf-llm-plus" else length - length % step
        return max(0, steps_end_at - 2 * step)

    def _gold_ids(self, task: Task, example: Example, prompt: list[int]) -> list[int]:
        answers = example.label["answers"]
        if task.metric == "stated_letter":
            gold = f"The correct answer is ({answers[0]})"
        elif task.metric == "number_prefix":
            gold = str(answers)
        else:
            gold = str(answers[1 if task.metric.endswith("_choice") else 0])
        follows_space = self.tokenizer.decode(prompt[-4:])[-1:].isspace()
        return encode_text(self.tokenizer, gold if follows_space else f" {gold}")

    def _mean_logprob(self, cache: MemoryCache, prompt_end: list[int], gold: list[int]) -> float:
        output = self.model(
            self._tensor(prompt_end + gold),
            score_from=len(prompt_end),
            logits_to_keep=len(gold) + 1,
            **{CACHE_ARGUMENT: cache},
        )
        logits = output.logits[0, :-1].float()
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(gold, device=logits.device))
        if not loss.isfinite():
            raise FloatingPointError("The gold answer's log-probability is not finite. Try dtype=bfloat16 or float32.")
        return -loss.item()

    def _tensor(self, ids: list[int]) -> torch.Tensor:
        return torch.tensor([ids], device=self.model.device)


def length_limit(max_len: int | None, method: str, trained_window: int) -> int | None:
    """Dense attention fails past the trained window, so that is its limit unless another is set."""
    return max_len or (trained_window if method == "origin" else None)


def truncate(ids: list[int], max_len: int | None, max_new_tokens: int, mode: str | None) -> list[int]:
    """Cut the prompt so that it and the longest answer fit `max_len`."""
    if max_len is None or len(ids) + max_new_tokens <= max_len:
        return ids
    room = max_len - max_new_tokens
    head = SUFFIX_MODE_HEAD if mode == "suffix" else room // 2
    if room <= max(head, 1):
        raise InputError(
            f"A length of {max_len} tokens leaves no room for the prompt beside an answer of {max_new_tokens}. "
            "Raise max_len, or lower --max_new_tokens or --max_reasoning_tokens."
        )
    return ids[:head] + ids[head - room :]
