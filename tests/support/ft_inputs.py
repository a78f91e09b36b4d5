"""Arguments in the forms that FasterTransformer's T5 takes."""

import numpy as np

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
