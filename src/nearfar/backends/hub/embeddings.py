"""Class name embeddings: from a file in GloVe's format, or from a sentence encoder."""

import os
import re
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from nearfar.backends.hub import download
from nearfar.core.boxes import FloatArray
from nearfar.core.errors import InputError, UsageError
from nearfar.formats.text import parse_numbers, read_json

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_MAX_LINE_LENGTH = 1_000_000


def load_embeddings(names: Sequence[str], source: str) -> FloatArray:
    """Return (len(names), D) vectors. A multi-word name that a file lacks gets its words' mean.

    `source` is a GloVe or word2vec text file, a JSON file of one vector per name, or a sentence
    encoder's hub id or directory.
    """
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises for an unknown user)
    if not path.is_file():
        if path.suffix.lower() not in (".txt", ".vec", ".json") and download.is_hub_model(source):
            return _encode_names(names, source)
        raise UsageError(
            f"semantic.vectors: no file {source}: get glove.6B.300d.txt from "
            "https://nlp.stanford.edu/projects/glove/, "
            f"or name a sentence encoder such as {ENCODER}"
        )
    words_by_name = {name: re.findall(r"[^\W_]+", name.lower()) or [name] for name in names}
    required_words = {
        word for name, words in words_by_name.items() for word in (name, name.lower(), *words)
    }
    vectors = (
        _read_json_vectors(path, required_words)
        if path.suffix.lower() == ".json"
        else _read_text_vectors(path, required_words)
    )
    lookup_keys = [
        next(([key] for key in (name, name.lower()) if key in vectors), words_by_name[name])
        for name in names
    ]
    missing = [
        name for name, words in zip(names, lookup_keys, strict=True) if set(words) - vectors.keys()
    ]
    if missing:
        raise UsageError(
            f"{path} has no word vector for {', '.join(map(repr, missing))}: give other words "
            f"under semantic.words, or set semantic.vectors to a sentence encoder such as {ENCODER}"
        )
    if len(set(map(len, vectors.values()))) > 1 or not all(vectors.values()):
        raise InputError(f"{path}: its vectors are not all of one length")
    return np.array([np.mean([vectors[word] for word in words], axis=0) for words in lookup_keys])


def _read_text_vectors(path: Path, required_words: Collection[str]) -> dict[str, list[float]]:
    """Stream the file, and parse only `required_words`: a GloVe file has a gigabyte."""
    vectors = {}
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(iter(partial(file.readline, _MAX_LINE_LENGTH), ""), 1):
            if "\0" in line or len(line) == _MAX_LINE_LENGTH:
                raise InputError(
                    f"{path}, line {line_number} is not a word and its numbers: "
                    "give an unpacked text file in UTF-8"
                )
            word, *rest = line.split(maxsplit=1) or [""]
            if rest and word in required_words and word not in vectors:
                vectors[word] = parse_numbers(rest[0].split(), f"{path}, line {line_number}")
    return vectors


def _read_json_vectors(path: Path, required_words: Collection[str]) -> dict[str, list[float]]:
    content = read_json(path)
    if not isinstance(content, dict) or not all(isinstance(row, list) for row in content.values()):
        raise InputError(f"{path} must hold a list of numbers for each name")
    return {
        word: parse_numbers(content[word], f"{path}, {word!r}")
        for word in required_words
        if word in content
    }


def _encode_names(names: Sequence[str], source: str) -> FloatArray:
    """Return the mean of each name's last hidden states."""
    download.prepare_hub_import(source)
    import torch
    import transformers

    from nearfar.backends.hub.pretrained import suppress_logs

    try:
        with suppress_logs():
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            encoder = transformers.AutoModel.from_pretrained(
                source, trust_remote_code=False, use_safetensors=True, dtype=torch.float32
            )
    except Exception as error:  # The errors of the hub's HTTP clients share no base class.
        cause = download.summarize_error(error)
        raise UsageError(f"semantic.vectors: {source} is no sentence encoder: {cause}") from None
    vectors = []
    for name in names:
        tokens = tokenizer(name.replace("_", " "), return_tensors="pt")
        if tokenizer.unk_token_id in tokens["input_ids"][0].tolist():
            raise UsageError(
                f"{source} cannot read {name!r}: give other words under semantic.words"
            )
        with torch.no_grad():
            vectors.append(encoder.eval()(**tokens).last_hidden_state[0].mean(0).double().numpy())
    return np.array(vectors)
