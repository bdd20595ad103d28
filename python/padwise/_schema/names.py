"""The column names that have a meaning to padwise. No other module spells any of them."""

import re
from collections.abc import Sequence

import pyarrow as pa

from padwise._errors import DataError
from padwise._schema.types import Leaf
from padwise._util.messages import option

IGNORED_LABEL = -100
#: Special tokens and padding belong to no word, so they have this value in `word_ids`.
NO_WORD = -1

TEXT = "text"
MESSAGES = "messages"
CONVERSATIONS = "conversations"
TOOLS = "tools"
CHAT_TEMPLATE_KWARGS = "chat_template_kwargs"
INPUT_IDS = "input_ids"
ATTENTION_MASK = "attention_mask"
TOKEN_TYPE_IDS = "token_type_ids"
POSITION_IDS = "position_ids"
SPECIAL_TOKENS_MASK = "special_tokens_mask"
OFFSET_MAPPING = "offset_mapping"
LABELS = "labels"
LABEL_ALIASES = ("label", "label_ids")
SEQ_LENGTHS = "seq_lengths"
COMPLETION_MASK = "completion_mask"
ASSISTANT_MASKS = "assistant_masks"
LOSS_MASK = "loss_mask"
#: Under a causal objective, a token is a target only where these columns are not 0.
TARGET_MASKS = (COMPLETION_MASK, ASSISTANT_MASKS, LOSS_MASK)
#: Models use these columns as indices, so whole-number floats in them are taken as integers.
INDEX_COMPANIONS = (TOKEN_TYPE_IDS, POSITION_IDS)
BBOX = "bbox"
SEGMENT_IDS = "segment_ids"
WORD_IDS = "word_ids"
#: These columns usually have a value for each token. Unlike `COMPANIONS`, their names are also used
#: for other things, so a name counts only where the column's type and lengths fit the ids.
PER_TOKEN = (BBOX, SEGMENT_IDS, WORD_IDS)
INPUT_VALUES = "input_values"

# A packed batch has these additional keys.
CU_SEQ_LENS = ("cu_seq_lens_q", "cu_seq_lens_k")
MAX_LENGTHS = ("max_length_q", "max_length_k")
SEQ_IDX = "seq_idx"
USE_CACHE = "use_cache"

# Only the stock collators of transformers and TRL use these names.
DECODER_INPUT_IDS = "decoder_input_ids"
PROMPT_IDS = "prompt_ids"
COMPLETION_IDS = ("chosen_ids", "rejected_ids")
REFERENCE_LOGPS = ("ref_chosen_logps", "ref_rejected_logps")

#: A companion has a value for each token of the ids column whose prefix or suffix it shares.
#: For example, `query_attention_mask` is a companion of `query_input_ids`.
COMPANIONS = (
    ATTENTION_MASK,
    TOKEN_TYPE_IDS,
    POSITION_IDS,
    SPECIAL_TOKENS_MASK,
    OFFSET_MAPPING,
    *TARGET_MASKS,
)
_USUAL_TEXT = re.compile(r"text|content|sentence\d?|document|prompt|question|messages")
_IMAGES_AND_AUDIO = re.compile(r"pixel_values.*|pixel_(attention_)?mask|input_features")
_IMAGE_SHAPES = re.compile(r".*_grid_thw|image_sizes")
_OTHER_MEDIA = re.compile(r"input_values|(image|audio|video)s?")
#: Other trainers give these names to what `TARGET_MASKS` and `SEQ_LENGTHS` hold, or to the like.
_OTHER_TARGET_MASKS = re.compile(
    r"(action|answer|assistant|completion|label|loss|output|prompt|response|target|train)s?_masks?"
)
_OTHER_BOUNDARIES = re.compile(
    r"cu_seq_?lens(_[qk])?|seq_?lens|seq_idx|seq_start_id|doc(ument)?_(lens|lengths)"
)
#: These names mean the same in any letter case, as in a spreadsheet's header `Text,Label`.
IN_ANY_CASE = (INPUT_IDS, LABELS, *LABEL_ALIASES, *COMPANIONS)
_OR_INSPECT = ". To see only the lengths, give padwise inspect a --tokenizer"


def is_named_as_media(name: str) -> bool:
    patterns = (_IMAGES_AND_AUDIO, _IMAGE_SHAPES, _OTHER_MEDIA)
    return any(pattern.fullmatch(name) for pattern in patterns)


def may_mark_targets(name: str) -> bool:
    return name not in TARGET_MASKS and _OTHER_TARGET_MASKS.fullmatch(name) is not None


def may_mark_documents(name: str) -> bool:
    return _OTHER_BOUNDARIES.fullmatch(name) is not None


def is_named_as_labels(name: str) -> bool:
    return name == LABELS or name.endswith("_" + LABELS)


def suffix_of(name: str, known: str) -> str:
    """Returns what follows `known` in `name`, or "" unless `name` starts with `known` and "_".

    For the name `input_ids_chosen` and the known name `input_ids`, that is `_chosen`.
    """
    return name.removeprefix(known) if name.startswith(known + "_") else ""


def shares_affix(name: str, ids: str) -> bool:
    """Returns whether `name` has the prefix and suffix that the name `ids` has around `input_ids`.

    For example, `query_labels` matches `query_input_ids`. If `ids` does not contain `input_ids`,
    all of it is the prefix: `tokens_weights` matches `tokens`.
    """
    prefix, found, suffix = ids.partition(INPUT_IDS)
    return (
        name.startswith(prefix) and name.endswith(suffix) if found else name.startswith(ids + "_")
    )


def fewest_feature_axes(name: str) -> int | None:
    """Returns how many axes a row needs for a column of this name to count as features.

    The result is None unless the name is a usual one for images, audio or the shapes of images.
    """
    if _IMAGES_AND_AUDIO.fullmatch(name):
        return 2
    return 1 if _IMAGE_SHAPES.fullmatch(name) else None


def is_named_as_text(name: str) -> bool:
    return _USUAL_TEXT.fullmatch(name.lower()) is not None


def is_named_as_tokens(name: str) -> bool:
    name = name.lower()
    return name.endswith(("_ids", "tokens")) or name == "ids"


def check_tokenized(leaves: Sequence[Leaf], expects_tokens: bool) -> None:
    """Raises `DataError` if the data holds text but no lists of numbers to pad.

    A column with a usual name for text, such as `prompt`, always counts as text. Any other string
    column counts if `expects_tokens` is set, or if no column holds numbers.
    """
    if any(leaf.is_numeric and leaf.depth for leaf in leaves):
        return
    expects_tokens = expects_tokens or not any(leaf.is_numeric for leaf in leaves)
    for leaf in leaves:
        looks_like_text = not leaf.is_numeric and _USUAL_TEXT.fullmatch(leaf.name)
        if looks_like_text or (expects_tokens and leaf.kind == "text" and not leaf.depth):
            raise DataError(
                f"column {leaf.name!r} holds text, and no column holds token ids; tokenize it "
                f"first, with {_how_to_tokenize(leaf)}{option('', _OR_INSPECT)}"
            )


def _how_to_tokenize(leaf: Leaf) -> str:
    name = leaf.path[0]
    if name in (MESSAGES, CONVERSATIONS):
        return option("padwise.Dataset(...).tokenize_chat(tokenizer)", "padwise tokenize --chat")
    return option(
        f"padwise.Dataset(...).tokenize(tokenizer, {name!r})", f"padwise tokenize --column {name}"
    )


def check_dicts_hold_columns(leaves: Sequence[Leaf]) -> None:
    """Raises `DataError` if the columns seem to come from a list of rows.

    `Dataset` reads each dict in a list as a dict of columns. A row such as `{"input_ids": [5, 6]}`
    then turns into a column of single numbers.
    """
    flat = [leaf for leaf in leaves if leaf.path[-1].endswith(INPUT_IDS) and not leaf.depth]
    if flat or not any(leaf.depth for leaf in leaves):
        raise DataError(
            "Dataset reads a list of dicts as dicts of columns, and these look like rows; "
            "pass pyarrow.Table.from_pylist(rows)"
        )


def check_function_gave_batch(schema: pa.Schema) -> None:
    """Raises `DataError` if a stream's source function seems to have given a row, not a batch.

    Read as a dict of columns, a row would turn into one row for each of its tokens.
    """
    for field in schema:
        if field.name.endswith(INPUT_IDS) and pa.types.is_integer(field.type):
            raise DataError(
                f"column {field.name!r} holds numbers, not lists, so the source function seems to "
                "give rows; give batches, such as pyarrow.Table.from_pylist(rows)"
            )
