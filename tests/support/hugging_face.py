"""transformers as the reference for `generate`."""

import numpy as np
import torch

torch.set_num_threads(1)  # On busy cores, its spinning threads make small models crawl.


def _generate(model, source, **options):
    ids = torch.tensor([source])
    outputs = {"return_dict_in_generate": True, "output_scores": True}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **outputs, **options)


def expected_outputs(model, source, **options):
    """Each hypothesis's new ids and, for beam search, its score."""
    result = _generate(model, source, **options)
    first = 1 if model.config.is_encoder_decoder else len(source)
    sequences = result.sequences[:, first:].tolist()
    if "sequences_scores" in result:
        lengths = (result.beam_indices >= 0).sum(1)
        sequences = [made[:length] for made, length in zip(sequences, lengths, strict=True)]
        return sequences, result.sequences_scores.tolist()
    # In float32, torch's log-softmax over a real vocabulary is off by 5e-5 a token.
    steps = torch.cat(result.scores).double().log_softmax(-1)
    return sequences, [steps[range(len(steps)), sequences[0]].sum().item()]


def teacher_forced(model, source, target, normalised=True):
    """The double-precision log-probabilities, or logits, [T, V] before each token of the target."""
    with torch.no_grad():
        if model.config.is_encoder_decoder:
            shifted = torch.tensor([[model.config.decoder_start_token_id, *target[:-1]]])
            logits = model(torch.tensor([source]), decoder_input_ids=shifted).logits[0]
        else:
            logits = model(torch.tensor([[*source, *target[:-1]]])).logits[0, len(source) - 1 :]
    logits = logits[: len(target)].double()
    return (logits.log_softmax(-1) if normalised else logits).numpy()


def target_scores(model, source, target):
    """Returns the log-probability of each token of the target."""
    return teacher_forced(model, source, target)[range(len(target)), target]


def filtered_distribution(model, source, **options):
    """Returns the distribution from which transformers samples the first token."""
    result = _generate(model, source, do_sample=True, max_new_tokens=1, **options)
    return result.scores[0][0].double().softmax(-1).numpy()


def assert_same_generation(ours, theirs, sources, tokenizer=None, **options):
    """Our model decodes the sources as one batch, and transformers decodes each alone."""
    result = ours.generate(sources, **options)
    for source, sequences, scores in zip(sources, result.sequences, result.scores, strict=True):
        expected, expected_scores = expected_outputs(theirs, source, tokenizer=tokenizer, **options)
        assert sequences == expected, f"{sequences} != {expected}"
        np.testing.assert_allclose(scores, expected_scores, rtol=2e-4, atol=2e-4)
    return result
