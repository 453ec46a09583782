"""SentencePiece's and BERT's tokenizers, against sentencepiece and transformers."""

import io
import random

import pytest
import sentencepiece

from launcher import InputError
from launcher.server.token_names import TokenNames
from launcher.tokenizer.chat_template import ChatTemplate
from launcher.tokenizer.detokenizer import Detokenizer, drops_first_space
from tests.model_settings import in_transformers, needs_transformers, with_files
from tests.opening import converted_here, opened
from tests.originals import write_json
from tests.tiny import byte_tokenizer, make_tiny

LINES = ["the keeper lit the lamp", "a boat came in at dawn", "今日は猫が川の近くで", "The mill, 8 oars."]
TEXTS = [*LINES, "ｔｈｅ  ｍｉｌｌ は８時", " two\nlines ", "鯨 café 🦊", ""]
KINDS = {
    "T5Tokenizer": {"model_type": "unigram", "vocab_size": 45},
    "GPTSw3Tokenizer": {
        "model_type": "bpe",
        "vocab_size": 320,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    },
}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"今天猫.,", "##.", "the", "The", "keep", "##er", "cafe", "café"]


def with_sentencepiece(folder, kind, **settings):
    tiny, model = make_tiny(folder, vocab=330, tokenizer=False, eos_token_id=50256), io.BytesIO()
    options = {"hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1, **KINDS[kind]}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(LINES), model_writer=model, **options)
    (folder / "spiece.model").write_bytes(model.getvalue())
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": kind, **settings})
    return tiny, sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def with_wordpiece(folder, **settings):
    tiny = make_tiny(folder, tokenizer=False, eos_token_id=50256, tokenizer_class="BertTokenizer")
    (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in WORDS), "utf-8")
    write_json(folder / "tokenizer_config.json", settings)
    return tiny


def streamed(tokenizer, tokens, stops=()):
    detokenizer, text = Detokenizer(tokenizer, stops), ""
    for token in tokens:
        if detokenizer.kept_tokens is None:
            detokenizer.add(token)
            text += detokenizer.release()
    detokenizer.close()
    return text + detokenizer.release()


@pytest.mark.parametrize("kind", KINDS)
def test_sentencepieces_own_ids_and_text(tmp_path, kind):
    tiny, theirs = with_sentencepiece(tmp_path / "source", kind)
    for model in (opened(tiny), opened(converted_here(tiny, tmp_path / "output"))):
        ours = model.vocabulary.tokenizer
        assert [ours.encode(text).ids for text in TEXTS] == theirs.encode(TEXTS)
        assert (model.vocabulary.end_tokens, model.vocabulary.real_size) == ((theirs.eos_id(),), len(theirs))
    converted_here(tiny, tmp_path / "output", overwrite=True)
    prompt, chance = theirs.encode("the"), random.Random(0)
    for _ in range(300):  # stray bytes included
        tokens = chance.choices(range(3, len(theirs)), k=chance.randrange(1, 9))
        assert "the" + streamed(ours, tokens) == theirs.decode(prompt + tokens)
    assert streamed(ours, theirs.encode("lit the lamp"), [" la"]) == " lit the"
    names = TokenNames(ours)
    assert len(set(map(names.name, range(330)))) == 330
    assert names.detokenize(tuple(theirs.encode("a boat")))[0] == "a boat"
    with pytest.raises(InputError, match="another kind"):
        converted_here(tiny, tmp_path / "a.gguf", "gguf")


def test_sentencepieces_settings(tmp_path):
    settings = {"add_bos_token": True, "do_lower_case": True, "extra_ids": 2}
    tiny, theirs = with_sentencepiece(tmp_path / "source", "T5Tokenizer", **settings)
    size = len(theirs)
    write_json(tiny.folder / "added_tokens.json", {"<User>": size + 2})
    for model in (opened(tiny), opened(converted_here(tiny, tmp_path / "output"))):
        ids = model.vocabulary.tokenizer.encode("The 灯<User>Mill</s><extra_id_0><unk>").ids
        assert ids == [1, *theirs.encode("the 灯"), size + 2, *theirs.encode("mill"), 2, size + 1, 0]
        assert model.vocabulary.start_tokens == (1,)


@pytest.mark.parametrize(
    ("settings", "pieces"),
    [
        ({}, "the keep ##er , cafe 今 天 [UNK] [SEP]"),
        ({"do_lower_case": False}, "The keep ##er , café 今 天 [UNK] [SEP]"),
    ],
)
def test_berts_vocabulary(tmp_path, settings, pieces):
    tiny = with_wordpiece(tmp_path / "source", **settings)
    for model in (opened(tiny), opened(converted_here(tiny, tmp_path / "output"))):
        ours = model.vocabulary.tokenizer
        assert ours.encode("The keeper, café今天鲸[SEP]").ids == list(map(WORDS.index, pieces.split()))
        assert (model.vocabulary.start_tokens, model.vocabulary.end_tokens) == ((), ())
    assert streamed(ours, map(WORDS.index, ["##er", "the", "今", "天", "."])) == "er the 今 天."
    assert streamed(ours, map(WORDS.index, ["the", "keep", "##er"]), ["per"]) == " the kee"
    assert len(set(map(TokenNames(ours).name, range(len(WORDS))))) == len(WORDS)


@needs_transformers
def test_berts_ids_are_transformers(tmp_path):
    variants = [{}, {"do_lower_case": False}, {"strip_accents": False}, {"tokenize_chinese_chars": False}]
    folders = [with_wordpiece(tmp_path / str(index), **each).folder for index, each in enumerate(variants)]
    script = f"""for folder in sys.argv[1:]:
    tokenizer = transformers.BertTokenizer.from_pretrained(folder)
    print(json.dumps(tokenizer({TEXTS!r}, add_special_tokens=False).input_ids))"""
    for folder, theirs in zip(folders, in_transformers(script, *folders), strict=True):
        assert [opened(folder).vocabulary.tokenizer.encode(text).ids for text in TEXTS] == theirs


def test_the_class_chooses_among_a_folders_files(tmp_path):
    tiny = with_files(tmp_path, slow=True, config={"eos_token_id": 50256})
    (tmp_path / "vocab.txt").write_text("\n".join(["the", *WORDS]), "utf-8")  # a repeated line keeps its number
    assert opened(tiny).vocabulary.tokenizer.token_to_id("[UNK]") is None
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "BertTokenizerFast"})
    found = opened(tiny).vocabulary
    assert (found.tokenizer.encode("the").ids, found.real_size) == ([WORDS.index("the") + 1], len(WORDS) + 1)


def test_chat_with_each_kind(tmp_path):
    template = "{{ messages[0].content }}{{ eos_token or sep_token }}"
    pieces, theirs = with_sentencepiece(tmp_path / "pieces", "GPTSw3Tokenizer", chat_template=template)
    words = with_wordpiece(tmp_path / "words", chat_template=template)
    for tiny, text, expected in [
        (pieces, "the </s> mill", [*theirs.encode("the </s> mill"), theirs.eos_id()]),
        (words, "猫[SEP]", [WORDS.index("猫"), *[WORDS.index("[UNK]")] * 3, WORDS.index("[SEP]")]),
    ]:
        preflight = opened(tiny)
        chat = ChatTemplate(preflight.saved_tokenizer, preflight.vocabulary)
        assert chat.encode([{"role": "user", "content": text}], 1000) == expected
        assert drops_first_space(preflight.vocabulary.tokenizer)
    assert not drops_first_space(byte_tokenizer())
