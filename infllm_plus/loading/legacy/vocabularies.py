"""Read the two kinds of `tokenizer.model` into the tokenizers library, which also gives character offsets."""

import base64
import re
from collections.abc import Mapping

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers.convert_slow_tokenizer import bytes_to_unicode

from infllm_plus.errors import MissingDependencyError

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# How GLM-4 cuts text before merging: the pattern of tiktoken's cl100k_base.
GLM4_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def from_tiktoken_ranks(data: bytes) -> Tokenizer:
    """Each line holds a token's bytes in base64, then its rank. Raises ValueError on anything else."""
    letters = bytes_to_unicode()
    ranks = {}
    for line in filter(str.strip, data.decode("utf-8-sig").splitlines()):
        token, rank = line.split()
        ranks["".join(letters[byte] for byte in base64.b64decode(token, validate=True))] = int(rank)
    if not ranks.keys() >= set(letters.values()):
        raise ValueError("it lacks some of the 256 single bytes")
    tokenizer = Tokenizer(BPE(ranks, _merges(ranks), ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(GLM4_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def from_sentencepiece(data: bytes, renamed: Mapping[int, str]) -> Tokenizer:
    """`renamed` gives spare pieces new text, as InternLM2 does for its chat markers. Raises ValueError on bad data.

    The file is parsed directly, since the sentencepiece library rejects InternLM2's NUL piece.
    """
    try:
        from google.protobuf.message import DecodeError
        from transformers.utils.sentencepiece_model_pb2_new import ModelProto
    except ImportError as error:
        raise MissingDependencyError("This tokenizer's vocabulary needs protobuf: pip install protobuf") from error
    try:
        proto = ModelProto.FromString(data)
    except DecodeError as error:
        raise ValueError("it is not a sentencepiece model") from error
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        raise ValueError("it is not a sentencepiece model of the BPE type")

    pieces = {renamed.get(index, piece.piece): (index, piece) for index, piece in enumerate(proto.pieces)}
    ranks = {text: -piece.score for text, (_, piece) in pieces.items() if piece.type == piece.NORMAL}
    unsplittable = [text for text, (_, piece) in pieces.items() if piece.type == piece.USER_DEFINED]
    model = BPE(
        {text: index for text, (index, _) in pieces.items()},
        _merges(ranks),
        unk_token=proto.trainer_spec.unk_piece,
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
        ignore_merges=bool(unsplittable),
    )
    tokenizer = Tokenizer(model)
    if unsplittable:
        longest_first = "|".join(map(re.escape, sorted(unsplittable, key=len, reverse=True)))
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(longest_first), "isolated")

    spec = proto.normalizer_spec
    cleaning: list[normalizers.Normalizer] = []
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if spec.precompiled_charsmap:
        cleaning.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        cleaning.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        cleaning.append(normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence([*cleaning, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _merges(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """Both formats join whichever neighbours make the best-ranked token, so every split of a token is a merge."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ranks and token[cut:] in ranks
    ]
