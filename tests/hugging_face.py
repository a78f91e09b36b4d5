"""transformers as the reference for `generate`."""

import numpy as np
import torch


def expected_outputs(model, source, **options):
    """Each hypothesis's new ids and, for beam search, its score."""
    ids = torch.tensor([source])
    result = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    ends = options.get("eos_token_id", model.generation_config.eos_token_id)
    ends = ends if isinstance(ends, list) else [ends]
    sequences = []
    for made in result.sequences[:, 1:].tolist():
        length = next((i + 1 for i, token in enumerate(made) if token in ends), len(made))
        sequences.append(made[:length])
    if "sequences_scores" in result:
        return sequences, result.sequences_scores.tolist()
    # In float32, torch's log-softmax over a real vocabulary is off by 5e-5 a token.
    steps = torch.cat(result.scores).double().log_softmax(-1)
    return sequences, [steps[range(len(steps)), sequences[0]].sum().item()]


def assert_same_generation(ours, theirs, sources, **options):
    """Ours decodes the sources as one batch, and transformers each alone."""
    result = ours.generate(sources, **options)
    for source, sequences, scores in zip(sources, result.sequences, result.scores, strict=True):
        expected, expected_scores = expected_outputs(theirs, source, **options)
        assert sequences == expected, f"{sequences} != {expected}"
        np.testing.assert_allclose(scores, expected_scores, rtol=2e-4, atol=2e-4)
    return result
