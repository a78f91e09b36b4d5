"""A random PaddleOCR-VL from transformers, and prompts of embeddings for it. Needs no Paddle."""

import numpy as np
import torch
import transformers

from tests.support import decoders

SECTIONS = {"rope_type": "default", "rope_theta": 20.0, "mrope_section": [1, 2, 2]}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "image_size": 28}


def save(folder):
    text = decoders.SIZES | {"rope_parameters": dict(SECTIONS)}
    config = transformers.PaddleOCRVLConfig(text_config=text, vision_config=_VISION)
    model = decoders.randomise(transformers.PaddleOCRVLForConditionalGeneration(config))
    model.save_pretrained(folder)
    return model


def prompts():
    """Returns embeddings [3, 9, width], their mask and their positions [3, 3, 9].

    Each row has an image of 2 x 3 tokens. The first goes on with text, and the second ends with
    the image and is padded on the left. The third's largest position is not its last token's.
    """
    image = np.stack([np.zeros(6, int), *np.indices((2, 3)).reshape(2, 6)])

    def text(*positions):
        return np.tile(positions, (3, 1))

    rows = [
        np.hstack([text(0), image + 1, text(4, 5)]),
        np.hstack([text(99, 99, 0), image + 1]),
        np.hstack([text(0, 1, 2), image[:, ::-1] + 3]),
    ]
    positions = np.stack(rows, axis=1)
    width = decoders.SIZES["hidden_size"]
    embeds = np.random.default_rng(0).normal(0, 0.5, (3, 9, width)).astype(np.float32)
    return embeds, (positions[0] != 99).astype(np.int64), positions


def log_probabilities(model, row, ids):
    """Returns the distribution [len(ids) + 1, vocabulary] after the row's prompt and each id."""
    embeds, mask, positions = prompts()
    embeds, positions = embeds[row, mask[row] == 1], positions[:, row, mask[row] == 1]
    later = np.tile(positions.max() + 1 + np.arange(len(ids)), (3, 1))
    with torch.no_grad():
        made = model.get_input_embeddings()(torch.tensor(ids, dtype=torch.long))
        logits = model(
            inputs_embeds=torch.cat([torch.tensor(embeds), made])[None],
            position_ids=torch.tensor(np.hstack([positions, later]))[:, None],
            attention_mask=torch.ones(1, len(embeds) + len(ids), dtype=torch.long),
        ).logits
    return logits[0, len(embeds) - 1 :].double().log_softmax(-1).numpy()


def assert_greedy(model, sequences):
    for row, (ids,) in enumerate(sequences):
        assert ids == log_probabilities(model, row, ids)[:-1].argmax(1).tolist()


def sums(model, sequences):
    return [
        [log_probabilities(model, row, ids)[range(len(ids)), ids].sum() for ids in hypotheses]
        for row, hypotheses in enumerate(sequences)
    ]
