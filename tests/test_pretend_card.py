"""Every type and the main flows on the pretend card, against the same model on the plain CPU."""

import ast
import random
from collections import Counter
from copy import deepcopy
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch.utils._device import _device_constructors

import infllm_plus
from infllm_plus import Chat, Document, MemoryBudgetError, MemoryCache, load_model, patch_model, plan_memory
from infllm_plus.engine.patch import require_patch
from infllm_plus.index.heads import Head, Queries
from infllm_plus.index.pieces import IndexedLayer
from infllm_plus.models.attention_hook import CACHE_ARGUMENT
from infllm_plus.ops import fused, reference
from infllm_plus.ops.backends import REFERENCE
from infllm_plus.ops.partial import Band, Scoring
from infllm_plus.search.scoring import score_blocks
from tests.support.pretend_card import pretend_card
from tests.support.runs import assert_close, feed, in_calls
from tests.support.serving import served
from tests.support.tiny import TINY, TYPES, random_ids, save_tiny_checkpoint, tiny_model, tiny_tokenizer

# A prompt of this length evicts more blocks than it selects, and its decoded tokens renew the selection.
PROMPT = 84
SETTINGS = {**TINY, "n_local": 16, "topk": 2, "exc_block_size": 16, "renew_every": 3, "renew_queries": 2}
SETTINGS |= {"backend": "torch", "cuda_graphs": True}
IDS = random_ids(200, rows=2)
TOKENIZER = tiny_tokenizer()
TEXT = "".join(random.Random(0).choices(["whale ", "ship ", "sea. "], k=20))
TEXT_SETTINGS = {**SETTINGS, "n_init": 12, "n_local": 40, "exc_block_size": 32}


@cache
def stock_model(family, **shape):
    with torch.device("cpu"):
        return tiny_model(family, vocab_size=len(TOKENIZER), max_position_embeddings=512, **shape)


def model_on(device, family="llama", dtype=torch.float32, **settings):
    return patch_model(deepcopy(stock_model(family)).to(device, dtype), SETTINGS | settings)


def read_and_decode(device, folder=None, **settings):
    model = model_on(device, **settings)
    cache = MemoryCache(model)
    return in_calls(model, IDS[:1, : PROMPT + 4].to(device), [PROMPT, 1, 1, 1, 1], cache), cache.stats().misses


def generate(device, folder=None, rows=1, padding=0, kind="inf-llm-plus", **options):
    ids = IDS[:rows, :PROMPT].to(device, copy=True)
    ids[:, -3:] = ids[:, 10:13]  # So that prompt lookup finds a draft.
    mask = torch.ones_like(ids)
    mask[-1, :padding] = 0
    model = model_on(device, type=kind)
    torch.manual_seed(0)
    output = model.generate(
        ids, attention_mask=mask, max_new_tokens=4, output_logits=True, return_dict_in_generate=True, **options
    )
    return output.sequences, output.logits


def loss(device, folder):
    model, ids = model_on(device), IDS[:, :48].to(device)
    mask = torch.ones_like(ids)
    mask[1, :20] = 0
    labels = ids.masked_fill(mask == 0, -100)
    return (
        model(ids[:1], labels=ids[:1]).loss,
        model(ids[:1], labels=ids[:1], logits_to_keep=1).loss,
        model(ids, attention_mask=mask, labels=labels, logits_to_keep=1).loss,
    )


def score_from(device, folder):
    ids, positions = IDS[:1, : PROMPT + 5].to(device), torch.arange(PROMPT + 5, device=device)[None]
    with torch.inference_mode():
        return model_on(device)(ids, position_ids=positions, score_from=PROMPT).logits


def fork_crop_and_reset(device, folder):
    model, ids = model_on(device), IDS[:1].to(device)
    cache = MemoryCache(model)
    feed(model, cache, ids[:, :PROMPT], read_only=True)
    fork = cache.fork()
    fork.crop(-30)  # Blocks come back from the host.
    fork.batch_repeat_interleave(2)
    fork.batch_select_indices([1])
    results = [feed(model, fork, ids[:, :9], attention_mask=torch.ones_like(ids[:, : PROMPT - 21]))]
    results.append(feed(model, cache, ids[:, :9]))
    cache.reset()
    return *results, feed(model, cache, ids[:, :9])


def spill(device, folder):
    model = model_on(device, host_memory="16KiB", spill_dir=str(folder))
    cache = MemoryCache(model)
    logits = feed(model, cache, IDS[:1, :PROMPT].to(device))
    assert cache.stats().disk_bytes
    return logits


def mean_key(queries, keys, layer):
    return torch.cat([torch.einsum("hgqf,bhf->bhgq", queries, tile.mean(2)) for tile in keys]).softmax(0).sum((1, 2))


def answered(ask):
    """The logits behind an answer and where it looked, since a random model's text alone hides small differences."""
    seen = []
    answer = ask(2, logits_processor=[lambda ids, scores: seen.append(scores.clone()) or scores])
    return seen, [(passage.start, passage.end) for passage in answer.passages]


def document(device, folder):
    model = model_on(device, **TEXT_SETTINGS)
    read = Document.read(model, TOKENIZER, TEXT, progress=False)
    read.save(folder)
    return [answered(partial(each.ask, "Who?")) for each in (read, Document.load(folder, model, TOKENIZER))]


def extend_and_ask_many(device, folder):
    longer = Document.read(model_on(device, **TEXT_SETTINGS), TOKENIZER, TEXT, progress=False).extend("sea. " * 4)
    answers = longer.ask_many(["Who?", "Why so?"], 2)
    return [([*answer.text.encode()], [passage.start for passage in answer.passages]) for answer in answers]


def chat(device, folder):
    talk = Chat(model_on(device, **TEXT_SETTINGS), TOKENIZER, system=TEXT, progress=False)
    return [answered(partial(talk.send, message)) for message in ("Who?", "Why?")]


def serve(device, folder):
    options = {"max_tokens": 2, "n": 2, "presence_penalty": 1, "extra_body": {"repetition_penalty": 2, "passages": 1}}
    options |= {"logit_bias": {"5": 1}}  # Greedy, since torch.Generator needs a real card.
    with served(model_on(device, **TEXT_SETTINGS)) as server:
        return [(reply.logprobs, cached) for reply, cached in (server.reply(TEXT + end, **options) for end in "?!")]


def harness(device, folder):
    pytest.importorskip("lm_eval", reason="needs the lm-eval extra")
    from lm_eval.api.instance import Instance

    from infllm_plus.lm_eval import PatchedLM

    model = PatchedLM(model_on(device), TOKENIZER)
    return model.loglikelihood([Instance("loglikelihood", {}, (TEXT[:PROMPT], "ship"), 0)])


def load(device, folder, **settings):
    if not any(folder.iterdir()):
        save_tiny_checkpoint(folder)
    model, _ = load_model(SETTINGS, path=str(folder), dtype="float32", **settings)  # It takes a card if there is one.
    assert model.device.type == device
    plans = [plan_memory(source, SETTINGS, tokens=PROMPT) for source in (model, folder)]
    return model(IDS[:1, :32].to(device)).logits, [plan.fits for plan in plans]


def reread(device, folder, **settings):
    model = model_on(device, type="reread", **settings)
    feed(model, cache := MemoryCache(model), IDS[:1, :PROMPT].to(device), read_only=True, logits_to_keep=1)
    cache = MemoryCache.import_state(model, *cache.export_state())
    return feed(model, cache, IDS[:1, :40].to(device), score_from=6)


def unlisted(device, folder):
    return model_on(device, "starcoder2", allow_unlisted=True)(IDS[:1, :20].to(device)).logits


FLOWS = {
    **{kind: partial(read_and_decode, type=kind) for kind in TYPES},
    "inf-llm, per head": partial(read_and_decode, type="inf-llm", perhead=True, cache_strategy="lru-s"),
    "reread, saved with its heads' keys": partial(reread, read_layers=2),
    "reread, greedy": partial(generate, kind="reread"),
    "reread, latent attention": partial(reread, family="glm4_moe_lite"),
    "greedy": generate,
    "sampling": partial(generate, do_sample=True, num_return_sequences=2),
    "beams": partial(generate, num_beams=2),
    "padded batch": partial(generate, rows=2, padding=60),
    "prompt lookup": partial(generate, prompt_lookup_num_tokens=3),
    "int8 store": partial(read_and_decode, kv_dtype="int8"),
    "index on the host": partial(read_and_decode, faiss=True),
    "staged copies": partial(read_and_decode, pin_memory=False),
    "plain copies": partial(read_and_decode, pin_memory=False, async_global_stream=False),
    "question_first": partial(read_and_decode, question_first=True),
    "best_last": partial(read_and_decode, best_last=True),
    "block_scorer": partial(read_and_decode, block_scorer=mean_key),
    "extend and ask_many": extend_and_ask_many,
    "serve": serve,
    "device_map auto": partial(load, device_map="auto"),
    "ALiBi": partial(read_and_decode, family="mpt"),
    "sliding window": partial(read_and_decode, family="gemma3_text"),
    "delta net, in a wrapper": partial(read_and_decode, family="qwen3_5"),
    "Mamba": partial(read_and_decode, family="nemotron_h"),
    "chunked attention": partial(read_and_decode, family="llama4_text"),
    "two sizes of head": partial(read_and_decode, family="gemma4_unified_text"),
    "experts": partial(read_and_decode, family="qwen3_moe"),
    **{
        flow.__name__: flow
        for flow in (loss, score_from, fork_crop_and_reset, spill, document, chat, harness, load, unlisted)
    },
}


@pytest.mark.filterwarnings("ignore:The tokenizer of", "ignore:spill_dir")
@pytest.mark.parametrize("name", FLOWS)
def test_a_flow_gives_what_it_gives_on_the_cpu(name, tmp_path, no_self_test):
    expected = FLOWS[name]("cpu", tmp_path)
    for default_device in (False, True):
        with pretend_card(default_device=default_device) as card:
            got = FLOWS[name]("cuda", tmp_path)
        assert card.peak_bytes
        assert_close(got, expected, 0.1 if name == "int8 store" else 1e-3)  # A last bit can move a whole code.


@pytest.mark.filterwarnings("error:The .* backend fails")
@pytest.mark.parametrize(
    ("description", "dtype", "backend", "tolerance"),
    [
        pytest.param({"capability": (7, 5)}, torch.float16, "auto", 0.05, id="T4"),
        pytest.param({"capability": (8, 0)}, torch.bfloat16, "torch", 0.4, id="A100"),
        pytest.param({"capability": (8, 9), "flash": False}, torch.float16, "auto", 0.05, id="RTX under Windows"),
    ],
)
def test_16_bit_models_run_on_the_cards_that_people_have(description, dtype, backend, tolerance):
    """Rounding could change a selection, so every block is selected."""
    expected = read_and_decode("cpu", topk=9)
    with pretend_card(default_device=True, **description):
        got = read_and_decode("cuda", topk=9, dtype=dtype, backend=backend)
    assert_close(got[0].float(), expected[0], tolerance)


@pytest.mark.parametrize(("kind", "read_layers"), [*((kind, None) for kind in TYPES), ("reread", 2)])
def test_a_deeper_model_renews_batches_saves_and_serves_as_on_the_cpu(kind, read_layers, tmp_path, no_self_test):
    """It has a layer that no search runs, so its passes differ in depth."""

    def run(device):
        model = deepcopy(stock_model("llama", num_hidden_layers=3)).to(device)
        patch_model(model, TEXT_SETTINGS, type=kind, read_layers=read_layers, renew_every=6, renew_early=False)
        scored = feed(model, None, IDS[:, :118].to(device), score_from=110)  # A renewal inside one call.
        Document.read(model, TOKENIZER, TEXT, progress=False).save(tmp_path)
        answers = Document.load(tmp_path, model, TOKENIZER).ask_many(["Whale?", "Why ship?"], 8)
        with served(model) as server:
            reply, _ = server.reply(TEXT + "?", max_tokens=2)
        return scored, reply.logprobs, [[passage.start for passage in answer.passages] for answer in answers]

    expected = run("cpu")
    with pretend_card(default_device=True):
        got = run("cuda")
    assert_close(got, expected, 1e-3)


def test_reread_indexes_many_pieces_in_a_pass_and_its_waits_do_not_grow_with_the_text(no_self_test):
    def read(words):
        card.waits.clear()
        widths.clear()
        Document.read(model, TOKENIZER, "sea " * words, progress=False)
        return len(card.waits)

    with pretend_card() as card:
        model, widths = model_on("cuda", **TEXT_SETTINGS, type="reread", read_layers=2), []
        model.model.layers[0].register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
        read(100)  # It calibrates.
        assert read(200) == read(3000)
        assert max(widths) > 8000 and len(widths) <= 4


def test_the_launches_of_a_whole_search_do_not_grow_with_the_text(no_self_test):
    """The words are searched on the host, so the card only reads the shortlist."""

    def launches(sentences):
        document = Document.read(model, TOKENIZER, "A whale met a ship. " * sentences, progress=False)
        card.launches = 0
        assert document.search("Whale?")
        return card.launches

    with pretend_card() as card:
        model = model_on("cuda", **TEXT_SETTINGS, type="reread")
        launches(30)  # The first search also makes tables that it keeps.
        assert 20 < launches(30) == launches(3000) < 500


def test_scoring_ten_million_tokens_takes_under_500_launches():
    """Triton scans a slab in one launch. Its interpreter would take hours, so `scan` stands in for it."""
    heads, blocks = [Head(0, 0), Head(1, 1), *(Head(1, n, torch.zeros(64, 16)) for n in (0, 2, 3))], 10**7 // 32

    def scan(queries, codes, ranges):
        return ranges.new_zeros(len(codes), 1, queries.shape[1])

    with pretend_card() as card:
        model = model_on("cuda", block_size=32, n_local=64)
        setup, backend, layers = require_patch(model).setup, REFERENCE._replace(scan=scan), {}
        setup.retriever.heads = tuple(heads)
        setup.allocator.limit_index(model.device, 1 << 30)
        for layer in (0, 1):
            index = setup.retriever.new_index(layer, setup.allocator)
            for part, width in zip(index._parts, [(2, 32, 1), (2, 32, 1), (4,)], strict=True):
                part.extend(torch.zeros(1, *width, dtype=torch.uint8, device="cuda").expand(blocks, *width))
            layers[layer] = IndexedLayer(index, backend, torch.zeros(2, 0, 16, device="cuda"))
        queries = dict.fromkeys(layers, Queries(torch.ones(4, 24, 16, device="cuda"), 1.0))
        card.launches = 0
        assert len(score_blocks(setup.retriever, queries, layers, setup.sizes.block_start(blocks)).blocks) == blocks
        assert 5 < card.launches < 500


def test_heads_of_512_avoid_the_flash_kernel():
    states = torch.randn(2, 5, 512, generator=torch.Generator().manual_seed(0)).half()
    expected = reference.attend(states, states, states, Band(0), Scoring(0.01)).output
    with pretend_card():
        states = states.cuda()
        got = fused.attend(states, states, states, Band(0), Scoring(0.01)).output
    assert_close(got.float(), expected, 1e-2)


@pytest.mark.parametrize("kind", ["inf-llm-plus", "reread"])
def test_triton_s_kernels_get_only_tensors_on_the_card(kind, no_self_test):
    def run(device, backend):
        model = model_on(device, type=kind, backend=backend, n_local=8, topk=1, exc_block_size=8)
        return in_calls(model, IDS[:1, :38].to(device), [37, 1])

    expected = run("cpu", "reference")
    with pretend_card(triton=True, processors=4):
        got = run("cuda", "triton")
    assert_close(got, expected, 1e-3)


def test_the_plan_counts_the_card_s_memory():
    with pretend_card(memory=1 << 30):
        model = model_on("cuda", type="origin")
        assert plan_memory(model, tokens=1000).fits
        assert not plan_memory(model, tokens="4M").fits
        with pytest.raises(MemoryBudgetError, match="not read"):
            model(torch.ones(1, 1, dtype=torch.long, device="cuda").expand(1, 4 << 20), logits_to_keep=1)


def test_blocks_are_stored_in_pinned_memory_and_the_index_on_the_card():
    with pretend_card() as card:
        model = model_on("cuda")
        cache = MemoryCache(model)
        before = card.allocated_bytes
        feed(model, cache, IDS[:1, :PROMPT].cuda(), read_only=True)
        stats = cache.stats()
        assert card.pinned.bytes >= stats.host_bytes > 0
        assert card.allocated_bytes - before >= stats.device_bytes > stats.index_bytes > 0


@pytest.mark.parametrize(
    "settings",
    [{}, {"kv_dtype": "int8"}, {"best_last": False}, *({"type": kind} for kind in TYPES if "inf-llm" not in kind)],
    ids=str,
)
def test_decoding_waits_only_to_select(settings, no_self_test):
    """More than a block is decoded, so there is an eviction. inf-llm is absent, since it selects at every token."""
    with pretend_card() as card:
        model, ids = model_on("cuda", renew_every=10, renew_early=False, **settings), IDS[:1].cuda()
        cache = MemoryCache(model)
        feed(model, cache, ids[:, :PROMPT])
        feed(model, cache, ids[:, :1])
        card.waits.clear()
        in_calls(model, ids[:, :9], 1, cache)
        assert card.waits == []
        with cache.trace() as selections:
            feed(model, cache, ids[:, :1])
        assert bool(selections) == ("type" not in settings)  # Here reread searches too, and keeps its view.
        assert bool(card.waits) == (settings.get("type", "reread") == "reread")


def test_generate_adds_no_wait_to_those_of_transformers():
    def our_waits(tokens):
        cache = MemoryCache(model)  # Kept, since giving its pinned memory back waits too.
        card.waits.clear()
        model.generate(ids, max_new_tokens=tokens, **{CACHE_ARGUMENT: cache})
        return Counter(wait for wait in card.waits if wait.module.startswith("infllm_plus."))

    with pretend_card() as card:
        model, ids = model_on("cuda", renew_every=100, renew_early=False), IDS[:1, :PROMPT].cuda()
        our_waits(1)  # The first call tries the backend.
        assert our_waits(11) == our_waits(2) != Counter()


def test_every_new_tensor_names_its_device():
    """The flows cannot reach every line, and `torch.set_default_device` would move a tensor that names none."""
    factories = {f"torch.{factory.__name__}" for factory in _device_constructors()}
    package, nameless = Path(infllm_plus.__file__).parent, []
    for path in package.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        blocks = [node for node in nodes if isinstance(node, ast.With) and "torch.device(" in ast.unparse(node.items)]
        placed = {inner for block in blocks for inner in ast.walk(block)}
        nameless += [
            f"{path.relative_to(package)}:{node.lineno}"
            for node in nodes
            if isinstance(node, ast.Call) and ast.unparse(node.func) in factories and node not in placed
            if not any(keyword.arg == "device" for keyword in node.keywords)
        ]
    assert nameless == []
