import datasets
import pytest
import torch

from hf_ladder import LadderError
from tests.support.sequences import TEXTS, calibrate
from tests.support.tiny import VOCABULARY, make_ids, make_model


@pytest.fixture
def hub_data(monkeypatch):
    """Stands in for the Hub's data sets, and records what was asked for."""
    calls = []

    def load_dataset(*args, **kwargs):
        calls.append((args, kwargs))
        texts = ["", "w5 w6", *TEXTS]
        return {"train": datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return calls


def test_token_ids_are_used_whole():
    assert torch.equal(calibrate(make_ids(7, 13)).sequences, make_ids(7, 13))


def test_sequences_are_runs_of_the_text_after_the_start_token(tokenizer):
    text = " ".join(TEXTS)
    sequences = calibrate([text], tokenizer).sequences
    assert sequences.shape == (4, 10)
    assert (sequences[:, 0] == tokenizer.bos_token_id).all()
    assert all(tokenizer.decode(sequence[1:]) in text for sequence in sequences)
    assert not torch.equal(sequences, calibrate([text], tokenizer, seed=1).sequences)


def test_a_text_file_is_one_document_whatever_its_line_endings(tmp_path):
    def characters(text, **options):
        return {"input_ids": [ord(character) % VOCABULARY for character in text]}

    characters.bos_token_id = None
    text = "\n\n ".join(TEXTS[:2])
    (tmp_path / "secret.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    calibration = calibrate(tmp_path / "secret.txt", characters, num_samples=None)
    assert torch.equal(calibration.sequences, calibrate([text], characters, num_samples=None).sequences)
    assert calibration.provenance["source"] == "secret.txt"


def test_an_endless_stream_is_read_only_in_part(tokenizer):
    def endless():
        while True:
            yield from ({"text": text} for text in TEXTS)

    assert calibrate(datasets.IterableDataset.from_generator(endless), tokenizer).sequences.shape == (4, 10)


def test_chat_messages_go_through_the_template(tokenizer):
    chats = [[{"role": "user", "content": "w7 w8 w9"}]] * 9
    table = datasets.Dataset.from_dict({"messages": chats, "input_ids": [None] * 9})
    assert calibrate(table, tokenizer, seq_len=6).sequences.tolist() == [[1, 7, 8, 9, 2, 1]] * 4


def test_padding_is_dropped(tokenizer):
    padded = tokenizer([*TEXTS, "w5", "w6 w7"], padding=True)
    assert tokenizer.pad_token_id in padded["input_ids"][-1]
    for data in (padded, datasets.Dataset.from_dict(dict(padded))):
        assert tokenizer.pad_token_id not in calibrate(data, num_samples=32).sequences


def test_self_samples_the_models_own_distribution():
    model = make_model()
    model.generation_config.update(repetition_penalty=5.0, top_k=1, do_sample=True)
    sequences = calibrate(None, model=model, num_samples=1500, seq_len=3).sequences
    assert (sequences[:, 0] == 1).all()
    assert (sequences[sequences[:, 1] == 2, 2] != 0).any()
    expected = model(sequences[:1, :1].to(model.device)).logits[0, 0].softmax(-1).cpu()
    assert (sequences[:, 1].bincount(minlength=VOCABULARY) / 1500 - expected).abs().max() < 0.03
    assert torch.equal(calibrate(None, model=model, num_samples=5, seq_len=3).sequences, sequences[:5])


@pytest.mark.parametrize(("context", "length"), [(32, 32), (100_000, 256)])
def test_default_sizes_do_not_follow_a_long_context(context, length):
    model = make_model(max_position_embeddings=context).cpu()
    assert calibrate(None, model=model, num_samples=None, seq_len=None).sequences.shape == (32, length)


def test_c4_windows_lie_within_the_recorded_documents(tokenizer, hub_data):
    calibration = calibrate(None, tokenizer, calibration="c4", num_samples=30)
    assert hub_data[0][0][0] == "allenai/c4"
    assert hub_data[0][1]["streaming"]
    documents = tokenizer(["w5 w6", *TEXTS], add_special_tokens=False)["input_ids"]
    places = zip(calibration.provenance["documents"], calibration.provenance["offsets"], strict=True)
    assert calibration.sequences.tolist() == [documents[index][offset : offset + 10] for index, offset in places]
    with pytest.raises(LadderError, match="lower seq_len"):
        calibrate(None, tokenizer, calibration="c4", seq_len=30)


@pytest.mark.parametrize(
    ("source", "repo"), [("wikitext2", "Salesforce/wikitext"), ("ptb", "text"), ("me/corpus", "me/corpus")]
)
def test_hub_sources_are_streamed(source, repo, tokenizer, hub_data):
    assert calibrate(None, tokenizer, calibration=source).sequences.shape == (4, 10)
    assert hub_data[0][0][0] == repo
    assert hub_data[0][1]["streaming"]


def test_scarce_text_shrinks_only_a_default_size(tokenizer, caplog):
    assert len(calibrate(TEXTS[:2], tokenizer, num_samples=None).sequences) == 3
    assert "only 3 of" in caplog.text
    with pytest.raises(LadderError, match="Too little text: 30 tokens"):
        calibrate(TEXTS[:2], tokenizer)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "Too little"),
        (["", "  ", None], "Too little"),
        (torch.tensor([[1, VOCABULARY]]), "outside the model's vocabulary"),
        (torch.tensor([[1, -100]]), "outside the model's vocabulary"),
        (torch.tensor([1, 2, 3]), "shape"),
        (torch.ones(2, 5), "integers"),
        (torch.tensor([[1]]), "two tokens"),
        (make_ids(1, 33), "context"),
        ([{"story": "w5"}], "text_column"),
        ([{"input_ids": "[4, 5]"}], "holds text"),
        ([1.5], "not text"),
        (7, "cannot be a int"),
        ("missing.txt", "does not exist"),
    ],
)
def test_bad_data(data, message, tokenizer):
    with pytest.raises(LadderError, match=message):
        calibrate(data, tokenizer)


def test_text_needs_a_tokenizer():
    with pytest.raises(LadderError, match="tokenizer="):
        calibrate(TEXTS)
