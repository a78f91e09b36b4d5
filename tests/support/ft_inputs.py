"""Arguments in the forms that FasterTransformer's T5 takes."""

from types import SimpleNamespace

import numpy as np

from tests.support.ids import padded

SOURCES = [[5, 9, 3, 1], [1], [7, 7, 0, *range(2, 30)]]
EVERYTHING = {
    "is_return_output_log_probs": True,
    "is_return_cum_log_probs": True,
    "is_return_cross_attentions": True,
}
EXPERTS = {"experts": 5, "moe_k": 1, "moe_layers": (1,)}


def word_list(*rows):
    grid = np.zeros((len(rows), 2, max(sum(map(len, words)) for words in rows) + 1), np.int32)
    grid[:, 1] = -1
    for (ids, ends), words in zip(grid, rows, strict=True):
        ids[: sum(map(len, words))] = [token for word in words for token in word]
        ends[: len(words)] = np.cumsum([len(word) for word in words])
    return grid


def tokens(sources, pad_id=0):
    """Returns the sources as a tokenizer's batch."""
    mask = padded([[1] * len(row) for row in sources]).astype(int)
    return SimpleNamespace(input_ids=padded(sources, pad_id).astype(np.int32), attention_mask=mask)
