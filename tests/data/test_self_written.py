"""The rows that a model writes for itself, so that a rung keeps every kind of text."""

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
from tests.support.rows import ASSISTANT, END, TEMPLATE, USER, calibrate, chat_tokenizer, exchanges, run_rows
from tests.support.tiny import make_model, make_rows, make_texts, make_tokenizer, prune, same_bits, snapshot


def test_self_written_chats_are_whole_exchanges_in_the_template():
    chats = run_rows(tokenizer=chat_tokenizer(), num_samples=40).main["chat"]
    assert len(chats) == 16
    for ids, is_prompt in zip(chats.ids.tolist(), chats.is_prompt.tolist(), strict=True):
        question_end = ids.index(END)
        answer_end = ids.index(END, question_end + 1)
        assert [ids[0], ids[question_end + 1]] == [USER, ASSISTANT]
        assert all(is_prompt[: question_end + 2])
        assert not any(is_prompt[question_end + 2 : answer_end])


def test_rows_that_outgrow_a_gpu_go_on_in_halves_to_the_same_text():
    def hold_a_small_cache(module, inputs, options):
        rows = len(options["input_ids"])
        if rows * options["position_ids"].max() > 100:
            failures.append(rows)
            raise torch.OutOfMemoryError

    model, failures = make_model(), []
    author, form = Author(model, chat_tokenizer(), 0, "test"), find_chat_format(model, chat_tokenizer())
    wanted = author.chats(form, 13, 24)
    model.register_forward_pre_hook(hold_a_small_cache, with_kwargs=True)
    found = author.chats(form, 13, 24)
    assert failures[:2] == [13, 6]
    assert torch.equal(found.ids, wanted.ids)
    assert torch.equal(found.is_prompt, wanted.is_prompt)


def test_a_chat_models_plain_text_does_not_turn_into_chats():
    assert END not in run_rows(tokenizer=chat_tokenizer(), num_samples=40).main["plain text"].ids


def test_some_plain_text_opens_a_block_of_code():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["```"])
    model = make_model(vocab_size=len(tokenizer))
    rows = Author(model, tokenizer, 0, "test").text(12, 16).ids
    assert tokenizer.batch_decode(rows[1::3, :2]) == ["<s> ```"] * 4


@pytest.mark.parametrize("template", [None, "{{ raise_exception('no') }}", "w9 " * 30 + TEMPLATE, "w4"])
def test_a_model_without_a_usable_template_writes_plain_text(template):
    rows = run_rows(tokenizer=chat_tokenizer(template), num_samples=8)
    assert list(rows.main) == ["plain text"]
    assert rows.fitted.shape == (40, 32)


def test_with_no_tokenizer_the_rows_still_span_the_vocabulary():
    rows = run_rows(model=make_model(vocab_size=2048, bos_token_id=None, eos_token_id=None))
    seeds = rows.added["seeded"].ids[:, 0].tolist()
    assert len({seed.bit_length() for seed in seeds}) >= 8
    assert set(rows.held_out) == {"plain text", "seeded text"}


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
    rows = author.with_rare_tokens(text, rare, 80).ids
    assert 3000 in rows
    assert (rows == 9).float().mean() == pytest.approx(3 / 4, abs=0.08)


@pytest.mark.parametrize(("given", "added"), [(6, 24), (32, 128), (120, 40), (300, 100)])
def test_a_users_data_is_used_whole_and_stays_the_main_part(given, added):
    data = make_rows(given, 16)
    rows = run_rows(data, chat_tokenizer())
    assert torch.equal(rows.fitted[:given], data)
    assert len(rows.fitted) == given + added
    assert given + len(rows.added.get("continued", ())) > len(rows.fitted) / 2
    assert {"chat", "seeded", "rare tokens"} <= rows.added.keys()


@pytest.mark.parametrize(
    "settings", [{"seeded_rows": 0}, {"allocation": "uniform"}, {"search": "exact"}, {"criterion": "perplexity"}]
)
def test_seeded_rows_can_be_turned_off_and_baselines_get_none(settings):
    assert torch.equal(run_rows(make_rows(), chat_tokenizer(), **settings).fitted, make_rows())


def test_a_model_that_cannot_write_is_pruned_on_the_data_with_a_warning(monkeypatch, caplog):
    model = make_model()
    monkeypatch.setattr(model, "generate", lambda *args, **kwargs: [][0])
    with pytest.raises(LadderError, match="Give it data"):
        LadderPruner().prune(model)
    assert same_bits(snapshot(prune(model)), snapshot(prune(seeded_rows=0)))
    assert "no seeded rows" in caplog.text
    assert "No held-out KL is known" in str(model.ladder)


def test_saved_rows_can_be_read_and_given_again(tmp_path):
    tokenizer, path = chat_tokenizer(), tmp_path / "rows.jsonl"
    config = LadderPruningConfig(sparsities=[0.5], num_samples=6, seq_len=16)
    for _ in range(2):
        model = LadderPruner(config, rows_file=path).prune(make_model(), make_texts(), tokenizer)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert Counter(record["kind"] for record in records) == model.ladder.report["runs"][0]["calibration"]["kinds"]
    assert all(tokenizer.decode(record["input_ids"]) == record["text"] for record in records)
    again = calibrate(path, tokenizer, num_samples=30, seq_len=16).rows
    assert sorted(again.tolist()) == sorted(record["input_ids"] for record in records)
    path.write_text('{"text": "my own data"}\n')
    with pytest.raises(LadderError, match="choose another name"):
        LadderPruner(config, rows_file=path).prune(make_model(), make_texts(), tokenizer)


def test_rows_start_where_a_conversation_starts_and_lose_none():
    tokenizer, chats = chat_tokenizer(), exchanges()
    texts = [tokenizer.decode(row) for row in calibrate(chats, tokenizer, num_samples=None, seq_len=20).rows]
    whole = [tokenizer.apply_chat_template(chat, tokenize=False).strip() for chat in chats]
    assert all(text.startswith(tuple(whole)) for text in texts)
    # Only what would not fill a last row is left over.
    assert sum(any(chat in text for text in texts) for chat in whole) >= len(chats) - 2


@pytest.mark.parametrize(
    "template",
    # The second, like Qwen3's, renders the last answer differently, so a prefix of the chat is no prefix of its text.
    [TEMPLATE, TEMPLATE.replace("{{ m.content }}", "{{ 'w60 ' if loop.last }}{{ m.content }}")],
)
def test_the_answers_and_their_endings_are_told_from_the_prompts(template):
    turns = [("user", "w7 w8"), ("assistant", "w7 w9"), ("user", "w9"), ("assistant", "w11")]
    chat = Chat([{"role": role, "content": content} for role, content in turns])
    ids, is_prompt = encode_chat(chat, chat_tokenizer(template))
    assert [token for token, skipped in zip(ids, is_prompt, strict=True) if not skipped] == [7, 9, END, 11, END]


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


def test_rows_do_not_change_with_the_date():
    tokenizer = chat_tokenizer("w{{ strftime_now('%y') }} " + TEMPLATE)
    assert encode_chat(Chat(exchanges(1)[0]), tokenizer)[0][0] == 25


def test_prompts_are_answered_for_calibration_too():
    rows = run_rows([{"prompt": f"w{10 + number}"} for number in range(8)], chat_tokenizer(), seeded_rows=0)
    assert list(rows.main) == ["answered"]
    assert {tuple(row[:4]) for row in rows.fitted.tolist()} == {(USER, n, END, ASSISTANT) for n in range(10, 18)}


def test_fewer_rows_are_written_at_once_when_memory_is_short(monkeypatch):
    model, batches = make_model(), []
    wanted = Author(model, None, 0, "test").from_start_token(7, 10)
    cache = model(wanted.ids[:1].to(model.device), use_cache=True)[1]
    row_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    monkeypatch.setattr("hf_ladder.data.self_written.writer.free_bytes", lambda device: 2 * 3 * row_bytes)
    model.lm_head.register_forward_pre_hook(lambda module, inputs: batches.append(len(inputs[0])))
    assert torch.equal(Author(model, None, 0, "test").from_start_token(7, 10).ids, wanted.ids)
    assert max(batches) == 3
