"""Tokenizers of each kind, texts that try them, and the ids that padwise gives."""

# ruff: noqa: RUF001

import functools
import random
import unicodedata

import pyarrow as pa
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

import padwise
from corpus import docstrings

PRETRAINED = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "bert-uncased": "google-bert/bert-base-uncased",
    "bert-cased": "google-bert/bert-base-cased",
    "roberta": "FacebookAI/roberta-base",
    "t5": "google-t5/t5-small",
    "xlm-r": "FacebookAI/xlm-roberta-base",
}
NAMES = [*PRETRAINED, "byte-fallback"]

# Article 1 of the Universal Declaration of Human Rights (United Nations), and some everyday text.
SCRIPTS = [
    "Alle Menschen sind frei und gleich an Würde und Rechten geboren.",
    "Tous les êtres humains naissent libres et égaux en dignité et en droits.",
    "Tất cả mọi người sinh ra đều được tự do và bình đẳng về nhân phẩm và quyền lợi.",
    "Bütün insanlar hür, haysiyet ve haklar bakımından eşit doğarlar.",
    "Все люди рождаются свободными и равными в своем достоинстве и правах.",
    "Όλοι οι άνθρωποι γεννιούνται ελεύθεροι και ίσοι στην αξιοπρέπεια και τα δικαιώματα.",
    "يولد جميع الناس أحرارًا متساوين في الكرامة والحقوق.",
    "כל בני אדם נולדו בני חורין ושווים בערכם ובזכויותיהם.",
    "सभी मनुष्यों को गौरव और अधिकारों के मामले में जन्मजात स्वतन्त्रता और समानता प्राप्त है।",
    "เราทุกคนเกิดมาอย่างอิสระ",
    "人人生而自由，在尊严和权利上一律平等。",
    "すべての人間は、生まれながらにして自由であり、かつ、尊厳と権利とについて平等である。",
    "모든 인간은 태어날 때부터 자유로우며 그 존엄과 권리에 있어 동등하다.",
    "ＡＢＣ ½ ™ ﬁ … “quoted” 👩‍👩‍👧 🇺🇳 x\u00a0y\u200bz\ufeff\x00\x7f\x85",
]
SCRIPTS += [unicodedata.normalize("NFD", text) for text in SCRIPTS]


def load(name):
    """A tokenizer of one's own, to change."""
    if name == "byte-fallback":
        backend = tokenizers.Tokenizer.from_str(byte_fallback_json())
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
        )
    return transformers.AutoTokenizer.from_pretrained(PRETRAINED[name])


shared = functools.cache(load)


@functools.cache
def byte_fallback_json():
    """As Llama 2 has it."""
    made = tokenizers.Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    made.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    made.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
    specials, byte_tokens = ["<unk>", "<s>", "</s>"], [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=specials + byte_tokens, show_progress=False
    )
    made.train_from_iterator(docstrings()[:1000], trainer)
    whole = tokenizers.Tokenizer(made.model)
    whole.normalizer, whole.decoder = made.normalizer, decoders.ByteFallback()
    whole.add_special_tokens(specials)
    whole.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s>:1 $B:1", special_tokens=[("<s>", 1)]
    )
    return whole.to_str()


def random_texts(seed, count, extra=()):
    rng = random.Random(seed)
    words = " ".join(SCRIPTS).split()
    spaces = [" ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\u3000", "\u2028", "▁"]
    plain = ["'s", "'LL", "the", "The", "a", "7", "2024", "-", "-----", ".", "_", "##", "\u0301"]
    kinds = [words, spaces, spaces, plain, plain, [*extra] or plain]
    return [
        "".join(rng.choice(rng.choice(kinds)) for _ in range(rng.randrange(14)))
        for _ in range(count)
    ]


def tokenize(tokenizer, texts, **options):
    """The columns that result, as lists."""
    columns = texts if isinstance(texts, dict | pa.Table) else {"text": texts}
    return (
        padwise.Dataset(columns)
        .tokenize(tokenizer, progress=False, **options)
        .to_arrow()
        .to_pydict()
    )


def own_ids(tokenizer, texts, **options):
    return tokenizer(list(texts), verbose=False, **options)["input_ids"]


def assert_exact(tokenizer, texts):
    got = tokenize(tokenizer, texts)["input_ids"]
    pairs = zip(texts, got, own_ids(tokenizer, texts), strict=True)
    assert [text for text, ours, theirs in pairs if ours != theirs][:5] == []
