"""`load_from_model` leaves out nothing that changes transformers' answer."""

import pytest
import torch

from tests.families.test_t5 import saved_model
from tests.families.test_t5_kin import assert_same_search, layers_of, weights_of


def test_stacks_with_embeddings_of_their_own(tmp_path):
    theirs, ids = saved_model(tmp_path), torch.tensor([[5, 9, 3, 1]])
    for shift, stack in enumerate([theirs.encoder, theirs.decoder], 1):
        stack.embed_tokens = torch.nn.Embedding.from_pretrained(theirs.shared.weight.roll(shift, 0))
    ours = layers_of(theirs.config, *weights_of(theirs))
    assert_same_search(ours, theirs, {"input_ids": ids, "attention_mask": ids.sign()}, 2, 8)


def test_another_epsilon_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"config\.layer_norm_epsilon is 0\.01"):
        weights_of(saved_model(tmp_path, layer_norm_epsilon=0.01))
