"""The sequences that a model writes for itself, so that a rung keeps every kind of text."""

import json
import random
from collections import Counter

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from hf_ladder import LadderError, LadderPruner, LadderPruningConfig
from hf_ladder.data.chat_format import find_chat_format
from hf_ladder.data.chats import encode_chat
from hf_ladder.data.messages import Chat
from hf_ladder.data.self_written.author import Author
from hf_ladder.data.vocabulary import draw_seeds, group_tokens
from tests.support.sequences import ASSISTANT, END, TEMPLATE, USER, calibrate, chat_tokenizer, exchanges, run_text
from tests.support.spelling import PLAIN, spelling_tokenizer
from tests.support.tiny import VOCABULARY, make_ids, make_model, make_texts, make_tokenizer, prune, same_bits, snapshot


def test_a_models_chats_are_whole_exchanges_and_its_plain_text_has_none():
    kinds = run_text(tokenizer=chat_tokenizer(), num_samples=40).main
    assert END not in kinds["plain text"].ids
    chats = kinds["chat"]
    assert len(chats) == 16
    for ids, is_prompt in zip(chats.ids.tolist(), chats.is_prompt.tolist(), strict=True):
        question_end = ids.index(END)
        answer_end = ids.index(END, question_end + 1)
        assert [ids[0], ids[question_end + 1]] == [USER, ASSISTANT]
        assert all(is_prompt[: question_end + 2])
        assert not any(is_prompt[question_end + 2 : answer_end])


def test_sequences_that_outgrow_a_gpu_go_on_in_halves_to_the_same_text():
    def hold_a_small_cache(module, inputs, options):
        if len(options["input_ids"]) * options["position_ids"].max() > 100:
            failures.append(len(options["input_ids"]))
            raise torch.OutOfMemoryError

    model, failures = make_model(), []
    author = Author(model, chat_tokenizer(), 0, "test")
    wanted = author.chats(13, 24)["chat"]
    model.register_forward_pre_hook(hold_a_small_cache, with_kwargs=True)
    found = author.chats(13, 24)["chat"]
    assert failures[:2] == [13, 6]
    assert torch.equal(found.ids, wanted.ids)
    assert torch.equal(found.is_prompt, wanted.is_prompt)


def test_some_plain_text_opens_a_block_of_code():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["```"])
    model = make_model(vocab_size=len(tokenizer))
    sequences = Author(model, tokenizer, 0, "test").text(12, 16).ids
    assert tokenizer.batch_decode(sequences[1::3, :2]) == ["<s> ```"] * 4


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no') }}", "w9 " * 30 + TEMPLATE, "w4"])
def test_a_model_without_a_usable_template_writes_plain_text(template):
    sequences = run_text(tokenizer=chat_tokenizer(template), num_samples=8)
    assert list(sequences.main) == ["plain text"]
    assert sequences.fitted.shape == (40, 32)


def test_with_no_tokenizer_the_sequences_still_span_the_vocabulary():
    sequences = run_text(model=make_model(vocab_size=2048, bos_token_id=None, eos_token_id=None))
    seeds = sequences.added["seeded"].ids[:, 0].tolist()
    assert len({seed.bit_length() for seed in seeds}) >= 8
    assert set(sequences.held_out) == {"plain text", "seeded text"}


def test_every_script_gets_seeds_whatever_its_size():
    words = [
        "the quick brown fox jumps over a lazy dog",
        "съешь же ещё этих мягких французских булок",
        "{}[]=>;;",
        "ξεσκεπάζω",
    ]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    backend.train_from_iterator(words * 9, trainers.BpeTrainer(vocab_size=400, special_tokens=["<s>"]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    groups = group_tokens(tokenizer, len(tokenizer))
    assert {"ASCII words", "ASCII signs", "CYRILLIC", "partial bytes", "other letters"} <= groups.keys()
    assert sorted(token for tokens in groups.values() for token in tokens) == list(range(1, len(tokenizer)))
    assert all(set(tokenizer.decode([token])) & set(words[1]) for token in groups["CYRILLIC"])
    seeds = draw_seeds({"small": [1], "large": range(100, 10_100)}, 110, random.Random(0))
    assert Counter(seed[0] == 1 for _, seed in seeds) == {True: 10, False: 100}


def test_the_token_on_which_the_model_is_unusual_is_found_and_put_into_text():
    model = make_model(vocab_size=4096)
    # Every token but one pushes the head's input far in one direction.
    model.get_input_embeddings().weight.data[:, 0] = 40
    model.get_input_embeddings().weight.data[3000, 0] = -40
    text = torch.full((4, 32), 9)
    with torch.no_grad():
        author = Author(model, None, 0, "test")
        rare = author.rare_tokens(32, 4096)
    assert rare[0] == 3000
    sequences = author.with_rare_tokens(text, rare, 80).ids
    assert 3000 in sequences
    assert (sequences == 9).float().mean() == pytest.approx(3 / 4, abs=0.08)


@pytest.mark.parametrize(("given", "added"), [(6, 24), (32, 128), (120, 40), (300, 100)])
def test_a_users_data_is_used_whole_and_stays_the_main_part(given, added):
    data = make_ids(given, 16)
    sequences = run_text(data, chat_tokenizer())
    assert torch.equal(sequences.fitted[:given], data)
    assert len(sequences.fitted) == given + added
    assert given + len(sequences.added.get("continued", ())) > len(sequences.fitted) / 2
    assert {"chat", "seeded", "rare tokens"} <= sequences.added.keys()


@pytest.mark.parametrize(
    "settings", [{"seeded_rows": 0}, {"allocation": "uniform"}, {"search": "exact"}, {"criterion": "perplexity"}]
)
def test_seeded_rows_can_be_turned_off_and_baselines_get_none(settings):
    assert torch.equal(run_text(make_ids(), chat_tokenizer(), **settings).fitted, make_ids())


def test_a_model_that_cannot_write_is_pruned_on_the_data_with_a_warning(monkeypatch, caplog):
    model = make_model()
    monkeypatch.setattr(model, "generate", lambda *args, **kwargs: [][0])
    with pytest.raises(LadderError, match="Give it data"):
        LadderPruner().prune(model)
    assert same_bits(snapshot(prune(model)), snapshot(prune(seeded_rows=0)))
    assert "no seeded sequences" in caplog.text
    assert "No held-out KL is known" in str(model.ladder)


def test_saved_sequences_can_be_read_and_given_again(tmp_path):
    tokenizer, path = chat_tokenizer(), tmp_path / "sequences.jsonl"
    config = LadderPruningConfig(sparsities=[0.5], num_samples=6, seq_len=16)
    for _ in range(2):
        model = LadderPruner(config, rows_file=path).prune(make_model(), make_texts(), tokenizer)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert Counter(record["kind"] for record in records) == model.ladder.report["runs"][0]["calibration"]["kinds"]
    assert all(tokenizer.decode(record["input_ids"]) == record["text"] for record in records)
    again = calibrate(path, tokenizer, num_samples=30, seq_len=16).sequences
    assert sorted(again.tolist()) == sorted(record["input_ids"] for record in records)
    path.write_text('{"text": "my own data"}\n')
    with pytest.raises(LadderError, match="choose another name"):
        LadderPruner(config, rows_file=path).prune(make_model(), make_texts(), tokenizer)


def test_sequences_start_where_a_conversation_starts_and_lose_none():
    tokenizer, chats = chat_tokenizer(), exchanges()
    texts = [
        tokenizer.decode(sequence) for sequence in calibrate(chats, tokenizer, num_samples=None, seq_len=20).sequences
    ]
    whole = [tokenizer.apply_chat_template(chat, tokenize=False).strip() for chat in chats]
    assert all(text.startswith(tuple(whole)) for text in texts)
    # Only what would not fill a last sequence is left over.
    assert sum(any(chat in text for text in texts) for chat in whole) >= len(chats) - 2


@pytest.mark.parametrize(
    ("template", "between", "closing"),
    [
        (TEMPLATE.replace("{{ m.content }}", "{{ 'w60 w61 ' if m.role != 'user' }}{{ m.content }}"), [END, 5], [END]),
        (TEMPLATE.replace("</s>", "w62 </s>"), [END, 5], [END]),
        ("{% for m in messages %}{{ '<s>' if m.role == 'user' else '<pad>' }} {{ m.content }} {% endfor %}", [0], [1]),
    ],
    ids=["an empty thought", "a line break before the ending", "nothing after the answer"],
)
def test_a_template_is_read_as_users_prompt_it(template, between, closing):
    form = find_chat_format(make_model(), chat_tokenizer(template))
    assert [form.between, form.closing] == [between, closing]


def test_sequences_do_not_change_with_the_date():
    tokenizer = chat_tokenizer("w{{ strftime_now('%y') }} " + TEMPLATE)
    assert encode_chat(Chat(exchanges(1)[0]), tokenizer)[0][0] == 25


def test_fewer_sequences_are_written_at_once_when_memory_is_short(monkeypatch):
    model, batches = make_model(), []
    wanted = Author(model, None, 0, "test").from_start_token(7, 10)
    cache = model(wanted.ids[:1].to(model.device), use_cache=True)[1]
    cache_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    monkeypatch.setattr("hf_ladder.data.self_written.writer.free_bytes", lambda device: 2 * 3 * cache_bytes)
    model.lm_head.register_forward_pre_hook(lambda module, inputs: batches.append(len(inputs[0])))
    assert torch.equal(Author(model, None, 0, "test").from_start_token(7, 10).ids, wanted.ids)
    assert max(batches) == 3


OPEN, CLOSE = VOCABULARY, VOCABULARY + 1
SWITCH = "{{ '<think> </think>' if enable_thinking is false }}"
TEMPLATES = {
    "the template": TEMPLATE.replace("w5 {% endif", "w5 <think> {{ '</think>' if enable_thinking is false }}{% endif"),
    "the model": TEMPLATE.replace("w5 {% endif", f"w5 {SWITCH}{{% endif"),
}


def thinker(template, never_closes=False):
    """A model that opens a thought whenever its turn begins, and would gladly end the turn there."""

    def lean(module, inputs, options, output):
        output.logits[:, -1, OPEN] += torch.where(options["input_ids"][:, -1] == ASSISTANT, 50, -50)
        output.logits[:, -1, END] += 2
        output.logits[:, -1, CLOSE] -= 100 if never_closes else 2

    tokenizer, model = chat_tokenizer(template), make_model(vocab_size=VOCABULARY + 2)
    tokenizer.add_tokens(["<think>", "</think>"])
    model.register_forward_hook(lean, with_kwargs=True)
    return tokenizer, model


def finished_thoughts(tokenizer, sequences, opening="<think>", closing="</think>"):
    """For each finished turn that opened a thought, whether it closed it."""
    turns = [turn for text in tokenizer.batch_decode(sequences.ids) for turn in text.split("</s>")[:-1]]
    return [closing in turn.rpartition(opening)[2] for turn in turns if opening in turn]


@pytest.mark.parametrize("opener", TEMPLATES)
@pytest.mark.parametrize("data", [None, [{"prompt": f"w{10 + number}"} for number in range(8)]], ids=["own", "prompts"])
def test_a_thought_is_closed_before_the_turn_ends(opener, data):
    tokenizer, model = thinker(TEMPLATES[opener])
    sequences = run_text(data, tokenizer, model, num_samples=20, seeded_rows=0)
    closed = finished_thoughts(tokenizer, sequences.main["answered" if data else "chat"])
    assert len(closed) >= 6
    assert all(closed)


def test_a_thought_that_never_closes_is_cut_by_the_sequences_end():
    tokenizer, model = thinker(TEMPLATES["the template"], never_closes=True)
    sequences = run_text([{"prompt": "w9"}], tokenizer, model, seeded_rows=0).fitted
    assert (sequences[:, 4] == OPEN).all()
    assert END not in sequences[:, 4:]


def test_a_mark_in_the_users_words_opens_no_thought():
    tokenizer, model = thinker(TEMPLATES["the model"].replace("w5 {{", "w6 {{"), never_closes=True)
    sequences = run_text([{"prompt": "w9 <think>"}], tokenizer, model, seeded_rows=0).fitted
    assert (sequences[:, 5:] == END).any()


def test_marks_of_several_tokens_are_known_too():
    tokenizer = spelling_tokenizer(PLAIN.replace("[assistant]", "[assistant]<think>"))
    model = make_model(vocab_size=len(tokenizer), max_position_embeddings=64)
    sequences = run_text([{"prompt": "Why?"}], tokenizer, model, seeded_rows=0).main["answered"]
    assert all(text.count("</s>") == 1 for text in tokenizer.batch_decode(sequences.ids))


@pytest.mark.parametrize("opener", TEMPLATES)
def test_some_chats_have_thinking_off(opener):
    tokenizer, model = thinker(TEMPLATES[opener])
    chats = run_text(None, tokenizer, model, num_samples=20, seeded_rows=0).main["chat"]
    assert int((chats.is_prompt & (chats.ids == CLOSE) & (chats.ids.roll(1, 1) == OPEN)).any(1).sum()) == len(chats) / 2
