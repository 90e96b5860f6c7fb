"""Rank sentences by how near they are in meaning to a question, with a published ONNX model.

    python examples/sentences.py [QUESTION SENTENCE...] [--engine NAME]

The model is all-MiniLM-L6-v2, of the Sentence Transformers project, under Apache-2.0.
"""

import argparse
import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import gpudnn as dnn
import gpudnn.onnx

MODEL = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 256  # that it was trained on
TEXTS = [
    "What should I feed my kitten?",
    "The train to Lyon leaves at noon.",
    "Young cats need food that is rich in protein.",
    "A dog is barking in the yard.",
]


def word_pieces(text: str, vocabulary: dict[str, int]) -> Iterator[str]:
    """As BERT cuts them: without case or accents, and each the longest known start of what is left of its word."""
    plain = "".join(c for c in unicodedata.normalize("NFD", text.lower()) if not unicodedata.combining(c))
    for word in re.findall(r"[^\W_]+|\S", plain):
        prefix = ""
        while word:
            length = next((n for n in range(len(word), 0, -1) if prefix + word[:n] in vocabulary), 0)
            yield prefix + word[:length] if length else "[UNK]"
            prefix, word = "##", word[length or len(word) :]


def tokenize(texts: list[str]) -> np.ndarray:
    """A row for each text, padded with zeros."""
    pieces = Path(hf_hub_download(MODEL, "vocab.txt")).read_text("utf-8").split("\n")
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    rows = [["[CLS]", *[*word_pieces(text, vocabulary)][: MOST_TOKENS - 2], "[SEP]"] for text in texts]
    length = max(map(len, rows))
    return np.array([[vocabulary[piece] for piece in row] + [0] * (length - len(row)) for row in rows], np.int64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="*", default=TEXTS, help="a question, and then the sentences")
    parser.add_argument("--engine", help="default: the best that works")
    args = parser.parse_args()
    try:
        engine, tokens = dnn.Engine(args.engine), tokenize(args.texts)
        model = gpudnn.onnx.load(hf_hub_download(MODEL, "onnx/model.onnx"))
    except (OSError, ValueError, dnn.DeviceError) as error:
        sys.exit(str(error))

    ids, mask = engine.array(tokens), engine.array(np.sign(tokens))
    (states,) = model(input_ids=ids, attention_mask=mask, token_type_ids=engine.array(0 * tokens))
    sums = dnn.to_numpy(dnn.matmul(mask[:, None], states, dtype=dnn.f32))[:, 0]  # over each text's own tokens
    question, *sentences = sums / np.linalg.norm(sums, axis=1, keepdims=True)

    print(args.texts[0])
    for cosine, text in sorted(zip((x @ question for x in sentences), args.texts[1:], strict=True), reverse=True):
        print(f"{cosine:6.2f}  {text}")


if __name__ == "__main__":
    main()
