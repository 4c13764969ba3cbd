"""Each part of a record is used, or is plainly metadata, or the run stops and names it."""

import json
from pathlib import Path

import datasets
import pytest

from hf_ladder import LadderError, LadderPruningConfig, evaluate_ladder
from hf_ladder.data.sources import open_source
from tests.support.distilling import prepared
from tests.support.sequences import ASSISTANT, END, USER, chat_tokenizer, exchanges, run_text, turn
from tests.support.spelling import PLAIN, read_back, refusal
from tests.support.tasks import write_rows
from tests.support.tiny import make_model, run

NAN = float("nan")
CHAT = [turn("user", "Why so?"), turn("assistant", "It is so.")]
ASKED = {"prompt": "Why so?"}
CALL = {"name": "clock", "arguments": {}}


def said(question, answer):
    return f"[user]{question}</s>[assistant]{answer}</s>"


@pytest.mark.parametrize(
    ("fields", "question", "answer"),
    [
        ({"output": {"name": "Zoë", "age": NAN}}, "", '{"name": "Zoë", "age": null}'),
        ({"output": {"text": "a", "tone": "b"}}, "", '{"text": "a", "tone": "b"}'),
        ({"output": [{"from": "Oslo", "to": "Rome"}]}, "", '[{"from": "Oslo", "to": "Rome"}]'),
        ({"answer": ["red", "blue"]}, "", '["red", "blue"]'),
        ({"output": []}, "", "[]"),
        ({"answer": 0}, "", "0"),
        ({"answer": False}, "", "false"),
        ({"completion": NAN, "answer": "Yes"}, "", "Yes"),
        ({"completion": turn("assistant", "Yes")}, "", "Yes"),
        ({"solution": "Add them up.", "answer": 4}, "", "Add them up.\n\n4"),
        ({"solution": "It is 4.", "answer": 4}, "", "It is 4."),
        ({"reasoning": "Let me see.", "answer": "Yes"}, "", "Let me see.\n\nYes"),
        ({"context": ["One.", NAN, "Two."], "answer": "Yes"}, "\n\nOne.\n\nTwo.", "Yes"),
        ({"context": NAN, "system": NAN, "tools": NAN, "history": NAN, "answer": "Yes"}, "", "Yes"),
        ({"input": 0, "context": {"a": True}, "answer": "Yes"}, '\n\n0\n\n{"a": true}', "Yes"),
        ({"question": "And how?", "answer": "Yes"}, "\n\nAnd how?", "Yes"),
        ({"source": "Le ciel.", "target": "The sky."}, "\n\nLe ciel.", "The sky."),
        ({"output": {"role": "cook", "content": "Soup"}}, "", '{"role": "cook", "content": "Soup"}'),
        ({"answer": "NaN", "context": "NaN", "system": "nan", "tools": "NaN"}, "", "NaN"),
        *(({"answer": "Yes", name: flag}, "", "Yes") for name, flag in [("thinking", False), ("reasoning", "on")]),
        ({"completion": turn("assistant", "Yes", thinking=False)}, "", "Yes"),
        ({"choices": [{"index": 0, "text": "Yes", "finish_reason": "stop"}]}, "", "Yes"),
        ({"choices": [{"message": {"role": "assistant", "tool_calls": [CALL]}}]}, "", json.dumps(CALL)),
        ({"passage": "One.", "label": 1}, "\n\nOne.", "1"),
        ({"choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "B"}, "\n\nA. x\nB. y", "B"),
    ],
)
def test_any_value_is_an_answer_or_a_context(fields, question, answer):
    assert read_back(ASKED | fields).startswith(said("Why so?" + question, answer))


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Why so?", "context": "", "response": "It is so.", "category": "open qa"},
        {"id": "5", "title": "The sky", "question": "Why so?", "answers": {"text": ["It is so."], "answer_start": [3]}},
        {"id": "t0.1", "system_prompt": "", "question": "Why so?", "response": "It is so."},
        {"prompt": "why so", "prompt_id": "f0e3", "messages": CHAT},
        {"prompt": "Why so?", "chosen": "It is so.", "rejected": "No idea.", "score_chosen": 8.5},
        {"prompt": "Why so?", "chosen": CHAT, "rejected": [CHAT[0], turn("assistant", "No idea.")], "messages": CHAT},
        {"prompt": "Why so?", "chosen": CHAT, "rejected": [CHAT[0], turn("assistant", "No idea.")]},
        {"chosen": CHAT, "rejected": [CHAT[0], turn("assistant", "No idea.")]},
        {"messages": CHAT, "text": "Q: Why so? A: It is so.", "turns": 1, "checked_by": "b7"},
        {"messages": CHAT[:1], "response": "It is so."},
        {"conversations": [{"from": "human", "value": "Why so?"}, {"from": "gpt", "value": "It is so."}]},
        {"instruction": "Why so?", "input": "", "output": "It is so."},
        {"question": "Why so?", "answers": {"text": ["It is so.", "Just so."]}},
        {"messages": [{"role": "user", "parts": [{"text": "Why so?"}]}, {"role": "Model", "text": "It is so."}]},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in CHAT]},
        {"text": "Why so?", "output": "It is so."},
        {"messages": CHAT[:1], "choices": [{"index": 0, "message": CHAT[1], "finish_reason": "stop"}], "model": "m-1"},
        {"id": "a_0", "source": "LMSys Chatbot Arena", "topic": "Physics", "conversations": CHAT},
        {"question": "Why so?", "answer": "It is so.", "source": "cn_k12", "subject": "optics", "scores": {"tone": 3}},
        ASKED | {"completion": "It is so.", "label": True, "meta": "Written on a long day in May.", "Unnamed: 0": 4},
        {"messages": [turn("Prompter", "Why so?", country="New Zealand"), turn("AI", "It is so.", weight=1)]},
    ],
)
def test_common_data_sets_need_no_option(record):
    assert read_back(record).startswith(said("Why so?", "It is so.") * 2)


@pytest.mark.parametrize(
    "others",
    [
        {"url": "https://a.example/b c", "timestamp": "2019-04-25 12:57"},
        {"instruction": "Why so?", "input": "", "output": "It is so."},
        {"label": "very positive", "meta": {"set": "Wikipedia (en)"}, "dump": "CC-2013", "": "0"},
    ],
)
def test_text_may_have_metadata_and_copies_beside_it(others):
    assert read_back({"text": "Q: Why so? A: It is so."} | others).startswith("Q: Why so? A: It is so.\n\nQ:")


@pytest.mark.parametrize(
    ("record", "name", "part", "words"),
    [
        (ASKED | {"reply": "Lima."}, "reply", "answer", "[assistant]Lima.</s>"),
        (ASKED | {"Result": 0}, "Result", "answer", "[assistant]0</s>"),
        ({"prompt": "Is it red or blue?", "pick": "red"}, "pick", "answer", "[assistant]red</s>"),
        (ASKED | {"output": "Yes", "hint": "Look up."}, "hint", "context", "\n\nLook up.</s>"),
        ({"messages": CHAT, "hint": "Look up."}, "hint", "context", "\n\nLook up.</s>"),
        ({"messages": [*CHAT, CHAT[0]], "reply": "Yes"}, "reply", "answer", "[assistant]Yes</s>"),
        ({"messages": CHAT, "task": "Say why, in as few words as you can."}, "task", "context", "as you can."),
        ({"messages": [*CHAT, turn("user", "Yes or no?")], "reply": "no"}, "reply", "answer", "[assistant]no</s>"),
        ({"messages": CHAT, "task": {"rule": "Say why, in as few words as you can."}}, "task", "context", "you can."),
        (ASKED | {"answer": "Yes", "thinking": {"budget": 9}}, "thinking", "reasoning", '{"budget": 9}'),
        (ASKED | {"choices": [{"delta": "Yes"}]}, "choices", "answer", '[assistant][{"delta": "Yes"}]</s>'),
        ({"messages": [CHAT[0] | {"answer": "Paris"}]}, "answer", "answer", "so?</s>[assistant]Paris</s>"),
        ({"prompt": [CHAT[0] | {"label": 4}]}, "label", "answer", "so?</s>[assistant]4</s>"),
        ({"messages": [CHAT[0], turn("assistant", None, reply="Paris")]}, "reply", "answer", "[assistant]Paris</s>"),
        ({"text": "A long story.", "summary": "In short."}, "summary", "text", "story.\n\nIn short."),
        ({"text": "A long story.", "gist": "简而言之"}, "gist", "text", "简而言之"),
        ({"messages": [CHAT[0], turn("tutor", "Just so.")]}, "tutor", "answer", "[assistant]Just so.</s>"),
        ({"messages": [CHAT[0], CHAT[1] | {"aside": "Just so."}]}, "aside", "text", "It is so.\n\nJust so.</s>"),
        ({"messages": [turn("user", [{"type": "cell", "n": 7}, "Why?"]), CHAT[1]]}, "cell", "text", '"n": 7}Why?'),
    ],
)
def test_an_unknown_part_stops_the_run_until_it_is_used_or_ignored(record, name, part, words):
    message = refusal(record)
    assert f"--read-as {name}={part}" in message
    assert f"read_as={{{name!r}: 'ignore'}}" in message
    assert words in read_back(record, read_as={name.lower(): part})
    assert words not in read_back(record, read_as={name.lower(): "ignore"})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "It is so.") for name in ("generated_title", "keywords", "category", "label_name", "meta", "id")),
        ("category", "sport"),
        ("labels", ["sport", "news"]),
        ("source", {"answer": "Paris"}),
        ("choices", [{"message": "Hello"}, {"message": "Bye"}]),
        ("is_spam", False),
        ("score", 4),
        ("answer_idx", 2),
        ("Unnamed: 1", 7),
    ],
)
@pytest.mark.parametrize("record", [ASKED, {"messages": CHAT[:1]}, ASKED | {"completion": None}])
def test_a_field_that_could_be_the_missing_answer_stops_the_run(record, name, value):
    assert f"read_as={{{name!r}: 'answer'}}" in refusal(record | {name: value})


@pytest.mark.parametrize(
    "others",
    [
        {"prompt_id": "f0e3", "source": "web/faq", "created_at": "2019-04-25 12:57", "meta": {"split": "train"}},
        {"title": "Normans", "answers": {"text": [], "answer_start": []}},
        {"category": "open_qa", "response": ""},
    ],
)
def test_a_prompt_may_have_fields_that_cannot_be_its_answer(others):
    assert read_back(ASKED | others) == "[user]Why so?</s>[assistant]"


@pytest.mark.parametrize("template", [PLAIN, PLAIN.replace("messages", "messages if m.role != 'system'"), None])
def test_an_answer_inside_a_message_is_named_whatever_the_template(template):
    assert "'answer'" in refusal({"prompt": [turn("system", "Be brief."), CHAT[0] | {"answer": "Paris"}]}, template)


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("source", "Hello there my friend", "Hello there my friend"),
        ("source", ["Hello", "there"], "Hello\n\nthere"),
        ("topic", "Rome", "Rome"),
        ("title", "The fall of the Roman empire", "The fall of the Roman empire"),
        ("word", "amigo", "amigo"),
        ("numbers", [1, 2, 3], "[1, 2, 3]"),
        ("n", 7, "7"),
        ("person", {"name": "Bob"}, '{"name": "Bob"}'),
    ],
)
def test_a_field_that_could_be_the_tasks_input_stops_the_run(name, value, text):
    record = {"instruction": "Do it", name: value, "output": "Hola amigo"}
    assert f"--read-as {name}=context" in refusal(record)
    assert read_back(record, read_as={name: "context"}).startswith(said(f"Do it\n\n{text}", "Hola amigo"))


@pytest.mark.parametrize(
    "content",
    [
        ["apple", "pear", "plum"],
        [{"type": "PER", "text": "Bob"}, {"type": "LOC", "text": "Rome"}],
        [{"type": "invoice", "total": 42}],
    ],
)
def test_a_list_of_data_in_a_message_is_json(content):
    assert read_back({"messages": [CHAT[0], turn("assistant", content)]}).startswith(
        said("Why so?", json.dumps(content))
    )


def test_geminis_parts_may_be_bare_text():
    record = {"messages": [CHAT[0], {"role": "model", "parts": ["One.", "Two."]}]}
    assert read_back(record).startswith(said("Why so?", "One.\n\nTwo."))


def test_a_key_beside_a_tools_result_is_not_dropped():
    result = turn("user", [{"type": "tool_result", "content": "9"}], note="Some more words.")
    assert "'note'" in refusal({"messages": [result, CHAT[1]]})


@pytest.mark.parametrize("ids", ["input_ids", "Input_IDs"])
def test_padding_is_left_out_whatever_the_case_of_the_masks_name(ids):
    record = {ids: [5, 6, 0], "Attention_Mask": [1, 1, 0]}
    for data in ([record], {name: [value] for name, value in record.items()}):
        assert list(open_source(data, None, None)) == [[5, 6]]
    assert "attention_mask of 1" in refusal(record | {"Attention_Mask": [1]})


def test_ignoring_a_field_leaves_the_messages_whole():
    messages = [turn("system", "Be brief."), turn("user", [{"type": "text", "text": "Why so?"}]), CHAT[1]]
    record = {"messages": messages, "text": "Some notes.", "system": "An old one."}
    text = read_back(record, read_as={"text": "ignore", "system": "ignore"})
    assert text.startswith("[system]Be brief.</s>" + said("Why so?", "It is so."))


def test_a_second_answer_is_not_dropped():
    assert "'response'" in refusal(ASKED | {"completion": "Yes", "response": "No"})


def test_a_named_column_of_prompts_keeps_its_answers():
    record = {"ask": CHAT[:1], "completion": CHAT[1:]}
    assert read_back(record, column="ask").startswith(said("Why so?", "It is so."))


def test_every_command_and_function_takes_read_as(workspace, capsys):
    chat_tokenizer().save_pretrained("base")
    records = [{"ask": chat[0]["content"], "reply": "w66", "aside": "w7 w8"} for chat in exchanges(12)]
    write_rows(Path("data.jsonl"), records)
    few = "--num-samples 2 --seq-len 12"
    for command in (
        f"prune base --output family --sparsities 0.5 --seeded-rows 0 --save-rows sequences.jsonl {few}",
        f"quantize family --output small --seeded-rows 0 {few}",
        f"distill family --output trained --max-steps 1 {few}",
        "eval family --no-dense",
    ):
        assert run(f"{command} --data data.jsonl --read-as ask=prompt reply=answer") != 0
        assert "'aside'" in capsys.readouterr().err
        assert run(f"{command} --data data.jsonl --read-as ask=prompt reply=answer aside=ignore") == 0
    assert all("w5 w66 </s>" in json.loads(line)["text"] for line in Path("sequences.jsonl").read_text().splitlines())
    read_as = {"ask": "prompt", "Reply": "answer", "aside": "ignore"}
    assert LadderPruningConfig.from_pretrained("family").read_as == LadderPruningConfig(read_as=read_as).read_as
    scores = evaluate_ladder(make_model(), records, tokenizer=chat_tokenizer(), read_as=read_as)
    assert scores.losses[0]["tokens"] == 2 * len(records)
    with pytest.raises(LadderError, match="'aside'"):
        evaluate_ladder(make_model(), records, tokenizer=chat_tokenizer(), read_as=["ask=prompt", "reply=answer"])


def holds(sequences, tokens):
    return bool((sequences.unfold(1, len(tokens), 1) == sequences.new_tensor(tokens)).all(-1).any())


@pytest.mark.parametrize("purpose", ["pruning", "distillation"])
@pytest.mark.parametrize(
    ("words", "chats", "prompts"), [(9000, 0, 2), (9000, 1, 2), (6, 300, 2), (0, 1, 300), (9000, 2, 0)]
)
def test_text_chats_and_prompts_are_all_used(words, chats, prompts, purpose, tmp_path):
    (tmp_path / "text.txt").write_text("w60 w61 " * (words // 2))
    answered = [{"prompt": "w62", "completion": "w63 w64 w65"}] * chats
    write_rows(tmp_path / "chats.jsonl", answered + [{"prompt": f"w{10 + n % 2} w66"} for n in range(prompts)])
    if purpose == "pruning":
        sequences = run_text(tmp_path, chat_tokenizer(), seeded_rows=0, num_samples=8).fitted
    else:
        sequences = prepared(tmp_path, tmp_path, chat_tokenizer(), num_samples=8, keep_best=False)[0]
    assert len(sequences) == 8
    assert holds(sequences, [60, 61, 60, 61]) == bool(words)
    assert holds(sequences, [USER, 62, END, ASSISTANT, 63, 64, 65, END]) == bool(chats)
    assert [holds(sequences, [USER, first, 66, END, ASSISTANT]) for first in (10, 11)] == [bool(prompts)] * 2


@pytest.mark.parametrize("container", [list, datasets.Dataset.from_list])
def test_the_model_answers_only_the_records_that_have_no_answer(container):
    records = [{"prompt": f"w{10 + n}", "completion": "w63 w64" if n < 4 else None} for n in range(16)]
    sequences = run_text(container(records), chat_tokenizer(), seeded_rows=0).main
    assert all(holds(sequences["given"].ids, [USER, 10 + n, END, ASSISTANT, 63, 64, END]) for n in range(4))
    starts = set(map(tuple, sequences["answered"].ids[:, :4].tolist()))
    assert starts == {(USER, word, END, ASSISTANT) for word in range(14, 26)}


def test_a_few_prompts_do_not_crowd_out_the_users_answers():
    sequences = run_text(
        [*exchanges(600), *[{"prompt": "w66"}] * 20], chat_tokenizer(), seeded_rows=0, num_samples=96
    ).main
    assert [len(sequences["given"]), len(sequences["answered"])] == [92, 4]
