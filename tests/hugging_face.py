"""transformers as the reference for `generate`."""

import pytest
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
    steps = model.compute_transition_scores(result.sequences, result.scores, normalize_logits=True)
    return sequences, [steps.sum().item()]


def assert_same_generation(ours, theirs, sources, **options):
    """Ours decodes the sources as one batch, and transformers each alone."""
    result = ours.generate(sources, **options)
    for source, sequences, scores in zip(sources, result.sequences, result.scores, strict=True):
        expected, expected_scores = expected_outputs(theirs, source, **options)
        assert sequences == expected
        assert scores == pytest.approx(expected_scores, rel=2e-4, abs=2e-4)
