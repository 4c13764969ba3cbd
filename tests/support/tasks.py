"""Made-up lm-eval tasks in the tiny tokenizer's words."""

import json

from tests.support.tiny import make_texts


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_task(folder):
    folder.mkdir(exist_ok=True)
    rows = [
        {"question": make_texts(1, 4, n)[0], "options": make_texts(3, 2, 99 + n), "answer": n % 3} for n in range(40)
    ]
    write_rows(folder / "choice.jsonl", rows)
    task = {
        "task": "choice",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str((folder / "choice.jsonl").absolute())}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "options",
        "doc_to_target": "answer",
        "metric_list": [
            {"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")
        ],
    }
    (folder / "choice.yaml").write_text(json.dumps(task))
    return folder / "choice.yaml"


def write_paper_tasks(folder):
    def row(number):
        """The fields of all seven."""
        text, *options = make_texts(3, 3, number)
        return {
            **dict.fromkeys(("question", "question_stem", "goal", "passage", "activity_label", "ctx_a", "ctx_b"), text),
            **dict(zip(("sol1", "sol2", "option1", "option2"), options * 2, strict=True)),
            "choices": {"text": options, "label": ["A", "B"]},
            "endings": options,
            "sentence": f"{text} _ w9",
            "answerKey": "AB"[number % 2],
            "answer": "12"[number % 2],
            "label": number % 2,
        }

    for task in ("arc_easy", "arc_challenge", "boolq", "hellaswag", "openbookqa", "piqa", "winogrande"):
        write_rows(folder / f"{task}.jsonl", map(row, range(6)))
