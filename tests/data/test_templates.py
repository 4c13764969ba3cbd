"""Whatever a template accepts, every part of a chat shows in its sequences, and its answers are found."""

import json
from itertools import groupby
from pathlib import Path

import pytest
import trl

from hf_ladder import LadderError, evaluate_ladder
from hf_ladder.data.chats import Chat, encode_chat
from tests.support.sequences import ASSISTANT, END, TEMPLATE, USER, chat_tokenizer, exchanges, run_text, turn
from tests.support.spelling import PLAIN, read_back, refusal, spelling_tokenizer
from tests.support.tiny import make_model

CHAT = [turn("user", "Why?"), turn("assistant", "So.")]
#: Like most templates for tools, it skips a role that it does not know.
BY_ROLE = (
    "{% for m in messages %}{% if m.role == 'user' %}[user]{{ m.content }}</s>"
    "{% elif m.role == 'tool' %}[result]{{ m.content }}</s>"
    "{% elif m.role == 'assistant' %}[assistant]{{ m.content }}{% for call in m.tool_calls %}"
    "[call]{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}</s>{% endif %}{% endfor %}"
)
CALL = {"name": "clock", "arguments": {"zone": "UTC"}}
OPENAI_CALL = {"id": "call_1", "type": "function", "function": CALL | {"arguments": '{"zone": "UTC"}'}}
TOOL_CHAT = [CHAT[0], turn("assistant", None, tool_calls=[OPENAI_CALL]), turn("tool", "09:00"), CHAT[1]]
NEEDS_SYSTEM = "{{ raise_exception('Start with a system turn') if messages[0].role != 'system' }}"


def published(name):
    return (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ({"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "9"}),
        ({"from": "tool_call", "value": json.dumps([CALL])}, {"from": "function_response", "value": 9}),
        (turn("assistant", None, tool_calls=[OPENAI_CALL]), turn("tool", "9", tool_call_id="call_1")),
        (turn("assistant", None, function_call=OPENAI_CALL["function"]), turn("function", "9", name="clock")),
        (turn("assistant", float("nan"), tool_calls=json.dumps([CALL])), turn("ipython", "9")),
        ({"role": "model", "parts": [{"functionCall": {"name": "clock", "args": {"zone": "UTC"}}}]}, turn("tool", 9)),
        (
            turn("assistant", [{"type": "tool_use", "name": "clock", "input": CALL["arguments"]}]),
            turn("user", [{"type": "tool_result", "content": "9"}]),
        ),
    ],
)
def test_every_layout_of_a_tool_call_is_the_assistants_call(call, result):
    text = read_back({"messages": [CHAT[0], call, result, CHAT[1]]}, BY_ROLE)
    assert text.startswith('[user]Why?</s>[assistant][call]clock{"zone": "UTC"}</s>[result]9</s>[assistant]So.</s>')


@pytest.mark.parametrize(
    "template",
    [
        PLAIN,
        BY_ROLE,
        BY_ROLE.replace(" | tojson", ""),
        BY_ROLE.replace("call.function", "call").replace("'tool'", "'other'"),
        None,
    ],
    ids=["no tools", "no system turn", "arguments as text", "flat calls and no results", "no template"],
)
def test_what_a_template_has_no_place_for_becomes_text(template):
    record = {"system": "Be brief.", "tools": [{"name": "almanac"}], "prompt": TOOL_CHAT[:-1]}
    text = read_back(record | {"completion": [CHAT[1] | {"thinking": "Let me see."}]}, template)
    assert all(words in text for words in ("Be brief.", "almanac", "clock", '{"zone": "UTC"}', "09:00", "Let me see."))


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3_1", "gemma3", "mistral_7b_v0_3", "gptoss", "idefics3"])
def test_published_templates_show_every_part(name):
    tokenizer = spelling_tokenizer(published(name))
    calls = [{"type": "function", "function": CALL | {"name": each}} for each in ("clock", "sundial")]
    results = [turn("tool", "09:00"), turn("tool", "09:05")]
    messages = [turn("system", "Be brief."), CHAT[0], turn("assistant", "One moment.", tool_calls=calls), *results]
    messages.append(CHAT[1] | {"reasoning_content": "Let me see."})
    text = tokenizer.decode(encode_chat(Chat(messages), tokenizer)[0])
    wanted = ("Be brief.", "Why?", "One moment.", "clock", "sundial", "UTC", "09:00", "09:05", "Let me see.", "So.")
    assert [words for words in wanted if words not in text] == []


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_a_thought_reaches_the_template_under_its_own_name(key):
    template = PLAIN.replace("{{ m.content }}", "{{ '(' + m.reasoning + ')' if m.reasoning }}{{ m.content }}")
    assert "[assistant](Hm.)So.</s>" in read_back({"messages": [CHAT[0], CHAT[1] | {key: "Hm."}]}, template)


def test_a_message_that_the_template_drops_is_named():
    record = {"messages": [turn("narrator", "Night."), *CHAT]}
    assert "drops a message with the role 'narrator'" in refusal(record, BY_ROLE)
    assert read_back(record, BY_ROLE, read_as={"narrator": "prompt"}).startswith("[user]Night.</s>[user]Why?")


@pytest.mark.parametrize(
    "fields",
    [
        {"chat_template_kwargs": {"enable_thinking": False, "unset": None}},
        {"chat_template_kwargs": '{"enable_thinking": false}'},
        {"chat_template_kwargs": {"enable_thinking": "off"}},
        {"enable_thinking": "False"},
        {"enable_thinking": "no"},
        {"enable_thinking": 0},
        {"thinking": False},
    ],
)
@pytest.mark.parametrize("record", [{"prompt": CHAT[:1]}, {"prompt": "Why?", "completion": "So."}, {"messages": CHAT}])
def test_the_template_gets_a_records_switches(record, fields):
    template = "{{ '[quick]' if enable_thinking is false and unset is undefined }}" + PLAIN
    assert read_back(record | fields, template).startswith("[quick][user]")
    assert read_back(record, template).startswith("[user]")


@pytest.mark.parametrize(
    ("switches", "cause"),
    [
        ("{oops", "not JSON"),
        ([1], "an object"),
        ({"tokenize": 1}, "tokenize"),
        ({"enable_thinking": "maybe"}, "true or false"),
    ],
)
def test_bad_switches(switches, cause):
    assert cause in refusal({"messages": CHAT, "chat_template_kwargs": switches})


@pytest.mark.parametrize(
    ("template", "lead"),
    [
        (NEEDS_SYSTEM + TEMPLATE, [ASSISTANT, END]),
        (TEMPLATE.replace("m.content", "m.content[0].text"), []),
        (TEMPLATE.replace("{{ m.content }}", "{% for part in m.content %}{{ part['text'] }}{% endfor %}"), []),
        (TEMPLATE.replace("m.content", "m.content[0].text + '' if m.role == 'user' else m.content"), []),
    ],
    ids=["a system turn", "the first part", "every part", "parts from the user"],
)
def test_a_template_that_needs_another_form_gets_it(template, lead):
    data = [[turn("user", "w7"), turn("assistant", "w8")]] * 20 + [{"prompt": "w9"}]
    sequences = run_text(data, chat_tokenizer(template), num_samples=4, seeded_rows=4)
    starts = {kind: each.ids[0, : len(lead) + 6].tolist() for kind, each in (sequences.main | sequences.added).items()}
    assert starts["given"] == [*lead, USER, 7, END, ASSISTANT, 8, END]
    assert starts["answered"][:-2] == [*lead, USER, 9, END, ASSISTANT]
    assert starts["chat"][:-5] == [*lead, USER]


def test_a_template_that_cannot_be_used_gives_its_own_reason(caplog):
    tokenizer = chat_tokenizer("{{ raise_exception('Pass a picture') }}")
    run_text(None, tokenizer, num_samples=2, seeded_rows=0)
    assert "writes no chats for itself" in caplog.text
    assert "Pass a picture" in caplog.text
    with pytest.raises(LadderError, match="Pass a picture"):
        run_text([{"prompt": "w9"}], tokenizer)


def test_the_work_on_a_chat_grows_with_its_length_alone(monkeypatch):
    def characters_handled(count):
        tokenizer, sizes = chat_tokenizer(), []
        render, encode = type(tokenizer).apply_chat_template, type(tokenizer).__call__

        def counted_render(*args, **options):
            sizes.append(len(text := render(*args, **options)))
            return text

        def counted_encode(self, text, **options):
            sizes.append(len(text))
            return encode(self, text, **options)

        with monkeypatch.context() as patch:
            patch.setattr(type(tokenizer), "apply_chat_template", counted_render)
            patch.setattr(type(tokenizer), "__call__", counted_encode)
            evaluate_ladder(make_model(), [[m for chat in exchanges(count) for m in chat]], tokenizer=tokenizer)
        return sum(sizes)

    assert characters_handled(80) < 5 * characters_handled(20)


@pytest.mark.parametrize(
    "template",
    [
        *map(published, ["smollm2", "qwen3", "llama3_1", "gemma3", "mistral_7b_v0_3"]),
        PLAIN.replace("{{ m.content }}", "{{ '(last) ' if loop.last }}{{ m.content }}"),
        PLAIN.replace("{{ m.content }}", "{{ m.content }}{{ '.' if m.role == 'user' and m.content[-1] != '?' }}"),
    ],
    ids=["smollm2", "qwen3", "llama3", "gemma3", "mistral", "marks the last", "goes by a message's end"],
)
def test_each_answer_of_a_long_chat_is_marked_with_its_ending(template):
    tokenizer = spelling_tokenizer(template)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_end|>", "<|eot_id|>", "<end_of_turn>"]})
    answers = ["Why?", "Zoë 日本", "Why? Why?", "a\n\nb", "7"]
    ids, is_prompt = encode_chat(Chat([m for text in answers for m in (CHAT[0], turn("assistant", text))]), tokenizer)
    runs = [
        [token for token, _ in run]
        for skipped, run in groupby(zip(ids, is_prompt, strict=True), lambda pair: pair[1])
        if not skipped
    ]
    assert [tokenizer.decode(run[:-1]) for run in runs] == answers
    assert {run[-1] for run in runs} <= set(tokenizer.all_special_ids)
