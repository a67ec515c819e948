import pytest

from nearfar.backends.hub.embeddings import load_embeddings
from nearfar.core.errors import InputError, UsageError

GLOVE = "door 1 2\ncabinet 3 6\n. . . 7 7\ntür 0 1\n"


@pytest.mark.parametrize(
    "text",
    [GLOVE, "\ufeff" + GLOVE.replace("\n", "\r\n\r\n"), "4 2\n" + GLOVE.replace(" ", "\t")],
    ids=["glove", "windows", "word2vec with tabs"],
)
def test_load_embeddings_averages_the_words_of_a_name(tmp_path, text):
    (path := tmp_path / "words.txt").write_bytes(text.encode())
    actual = load_embeddings(["Door", "cabinet_door", "Tür"], str(path))
    assert actual.tolist() == [[1, 2], [2, 4], [0, 1]]


def test_load_embeddings_prefers_the_full_name_in_json(tmp_path):
    (path := tmp_path / "words.json").write_text('{"hair drier": [1, 2], "hair": [0, 0]}')
    assert load_embeddings(["hair drier"], str(path)).tolist() == [[1, 2]]


def test_load_embeddings_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "words.txt").write_text(GLOVE)
    assert load_embeddings(["door"], "~/words.txt").tolist() == [[1, 2]]


def test_load_embeddings_names_the_cause_of_an_error(tmp_path):
    (path := tmp_path / "words.txt").write_text(GLOVE + "stair 1\nramp 1 x\n")
    with pytest.raises(UsageError, match="no word vector for 'knob', 'door knob'"):
        load_embeddings(["door", "knob", "door knob"], str(path))
    with pytest.raises(InputError, match="not all of one length"):
        load_embeddings(["door", "stair"], str(path))
    with pytest.raises(InputError, match="line 6: 'x' is not a number"):
        load_embeddings(["ramp"], str(path))
    with pytest.raises(UsageError, match="no file vectors/missing"):
        load_embeddings(["door"], "vectors/missing.txt")


def test_load_embeddings_encodes_names_and_rejects_unknown_tokens(tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "door", "knob"]
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=7, intermediate_size=8, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    door, knob, again = load_embeddings(["door", "door knob", "door_knob"], str(tmp_path)).tolist()
    assert len(door) == 8
    assert door != knob == again
    with pytest.raises(UsageError, match="cannot read 'stair'"):
        load_embeddings(["stair"], str(tmp_path))


def test_load_embeddings_rejects_an_archive(tmp_path):
    (tmp_path / "glove.zip").write_bytes(b"PK\3\4\0\0door 1 2")
    with pytest.raises(ValueError, match="give an unpacked text file"):
        load_embeddings(["door"], str(tmp_path / "glove.zip"))
