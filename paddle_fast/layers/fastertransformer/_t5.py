"""FasterTransformer's T5 layers. docs/fastertransformer.md explains their arguments."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from ...base import _checks
from ...base._devices import Place, download
from ...base._tensors import constant, is_tensor, moved, without_gradient
from ...engine._calls import fusion_forward
from ...engine._description import serialise
from ...engine._requests import ForwardRequest, Sources
from ...formats._checkpoint import Profile
from .._fused_layer import fused_call
from ._search import Arguments
from ._stack import StackLayer

TensorLike = Tensor | np.ndarray | Sequence[Any]
# A search argument is one number for all rows, or one for each; None means its default.
ByRow = float | TensorLike | None


def _tensor(name: str, value: TensorLike, rank: int, like: Tensor) -> Tensor:
    """Returns a tensor on the device of `like`, also for the arrays and lists of a tokenizer."""
    if not is_tensor(value):
        array = _checks.array(name, value).copy()
        if array.dtype.kind not in "iufb":
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor or an array")
        value = constant(array, like)
    if len(value.shape) != rank:
        raise ValueError(f"{name} has the shape {list(value.shape)}; it must have {rank} axes")
    return moved([value], like)[0]


def _source(ids: TensorLike | None, embeddings: TensorLike | None, like: Tensor) -> Tensor:
    if embeddings is not None:
        return _tensor("inputs_embeds", embeddings, 3, like)
    if ids is None:
        raise ValueError("the input ids and inputs_embeds are both None; one is needed")
    return _tensor("the input ids", ids, 2, like)


def _length_mask(source: Tensor, lengths: Tensor) -> Tensor:
    """Returns a boolean mask [B, S] that is true at each row's first `lengths` positions."""
    if paddle.in_dynamic_mode():
        batch, width = source.shape[:2]
        if len(_checks.token_ids("seq_len", lengths, width + 1)) != batch:
            raise ValueError(f"seq_len has {len(lengths)} entries; the input has {batch} rows")
        positions = constant(np.arange(width), source)
    else:
        positions = paddle.arange(paddle.shape(source)[1], dtype="int64")
    return positions.unsqueeze(0) < lengths.astype("int64").unsqueeze(1)


class FTT5Encoder(StackLayer):
    """T5's encoder, over the tensors of `FTT5EncoderWeight.w`."""

    def __init__(
        self,
        encoder_weight_list: Sequence[Tensor | np.ndarray],
        lib_path: str | os.PathLike[str] | None,
        head_num: int,
        head_size: int,
        inter_size: int,
        d_model: int,
        is_remove_padding: bool,
        num_layer: int,
        num_bucket: int = 32,
        num_expert: int = 0,
        moe_layer_index: Sequence[int] = [],
        max_distance: int = 128,
        sparse: bool = False,
        q_scaling: float = 1.0,
        tensor_para_size: int = 1,
        pipeline_para_size: int = 1,
        t5_with_bias: bool = False,
        position_embedding_type: int = 0,
        moe_k: int = 0,
        activation_type: str = "relu",
        adapter_inter_size: int = 0,
        adapter_norm_position: str = "pre",
    ) -> None:
        super().__init__("encoder", "encoder_weight_list", locals())
        _checks.switch("sparse", sparse)  # Dense products give pruned weights the same result.
        self._zero_padding = _checks.switch("is_remove_padding", is_remove_padding)

    @fused_call
    def forward(
        self, input: TensorLike | None, seq_len: TensorLike, inputs_embeds: TensorLike | None = None
    ) -> Tensor:
        """Maps right-padded ids [B, S], or embeddings [B, S, D], to hidden states [B, S, D]."""
        description, weights = self._model()
        source = _source(input, inputs_embeds, weights[0])
        lengths = _tensor("seq_len", seq_len, 1, weights[0])
        real = _length_mask(source, lengths)
        if inputs_embeds is None:
            tokens = source * real.astype(source.dtype)  # Padding may hold any id.
            request = ForwardRequest(tokens=tokens, lengths=lengths)
        else:
            request = ForwardRequest(hidden=source.astype("float32"), lengths=lengths)
        hidden, _ = fusion_forward(description, weights, request)
        if self._zero_padding:
            hidden = paddle.where(real.unsqueeze(2), hidden, paddle.zeros_like(hidden))
        return without_gradient(hidden.astype(self._parameters["w_0"].dtype))


class FTT5Decoding(StackLayer):
    """T5's decoder and the whole search, over the tensors of `FTT5DecodingWeight.w`."""

    def __init__(
        self,
        decoding_weight_list: Sequence[Tensor | np.ndarray],
        lib_path: str | os.PathLike[str] | None,
        head_num: int,
        head_size: int,
        inter_size: int,
        mem_d_model: int,
        d_model: int,
        num_layer: int,
        start_id: int,
        end_id: int,
        vocab_size: int,
        q_scaling: float = 1.0,
        num_bucket: int = 32,
        num_expert: int = 0,
        moe_layer_index: Sequence[int] = [],
        max_distance: int = 128,
        tensor_para_size: int = 1,
        pipeline_para_size: int = 1,
        t5_with_bias: bool = False,
        position_embedding_type: int = 0,
        moe_k: int = 0,
        activation_type: str = "relu",
        tie_word_embeddings: bool = True,
        adapter_inter_size: int = 0,
        adapter_norm_position: str = "pre",
    ) -> None:
        super().__init__("decoder", "decoding_weight_list", locals())
        stack = self._stack
        self._profile = Profile(
            rule="hugging_face",
            source_vocabulary=stack.vocabulary,
            vocabulary=stack.vocabulary,
            start_id=_checks.integer("start_id", start_id, 0, vocab_size - 1),
            pad_id=None,
            max_positions=stack.buckets if stack.absolute else None,
            defaults={"eos_token_id": _checks.integer("end_id", end_id, 0, vocab_size - 1)},
            split=self._is_split,
        )

    @fused_call
    def forward(
        self,
        beam_width: int | None,
        max_seq_len: ByRow,
        top_k: ByRow,
        top_p: ByRow,
        beam_search_diversity_rate: ByRow,
        temperature: ByRow,
        len_penalty: ByRow,
        repetition_penalty: ByRow,
        presence_penalty: ByRow,
        min_length: ByRow,
        random_seed: ByRow,
        mem_hidden_states: TensorLike,
        mem_seq_len: TensorLike,
        is_return_output_log_probs: bool | None,
        is_return_cum_log_probs: bool | None,
        is_return_cross_attentions: bool | None = False,
        bad_words_list: TensorLike | None = None,
        stop_words_list: TensorLike | None = None,
    ) -> list[Tensor]:
        """Returns ids [B, K, T] and lengths [B, K]; then, on request, each token's log-probability
        [B, K, T], their sum [B, K], and the cross attentions [layers, B, K, heads, T, S].
        """
        description, weights = self._model()
        sources = Sources(
            memory=_tensor("mem_hidden_states", mem_hidden_states, 3, weights[0]),
            memory_lengths=_tensor("mem_seq_len", mem_seq_len, 1, weights[0]),
        )
        arguments = Arguments.of(locals(), "beam_width")
        return arguments.run(description, weights, self._profile, sources)


class FTT5(nn.Layer):
    """Runs the encoder and the search in one op, which skips padding and keeps a float32 memory."""

    def __init__(self, encoder: FTT5Encoder, decoding: FTT5Decoding) -> None:
        super().__init__()
        for name, given, kind in [
            ("encoder", encoder, FTT5Encoder),
            ("decoding", decoding, FTT5Decoding),
        ]:
            if not isinstance(given, kind):
                raise TypeError(
                    f"{name} is a {type(given).__name__}; it must be an {kind.__name__}"
                )
        if encoder._stack.width != decoding._stack.memory_width:
            raise ValueError(
                f"mem_d_model is {decoding._stack.memory_width}; it must be the encoder's d_model, "
                f"{encoder._stack.width}"
            )
        self.encoder, self.decoding = encoder, decoding
        # This caches the joined description, under the two descriptions that it was made from.
        self._joined: tuple[tuple[str, str], str] | None = None

    def _place(self) -> Place:
        return self.decoding._place()

    def _model(self) -> tuple[str, list[Tensor]]:
        (first, encoder), (second, decoder) = self.encoder._model(), self.decoding._model()
        if self._joined is None or self._joined[0] != (first, second):
            # The sides share no weight, so the decoder's are numbered after the encoder's.
            records = self.encoder._records() + self.decoding._records()
            self._joined = (first, second), serialise(records)[0]
        return self._joined[1], encoder + decoder

    def refresh(self) -> None:
        """Makes the op's copies of the encoder's and the decoder's weights again."""
        self.encoder.refresh()
        self.decoding.refresh()

    @fused_call
    def forward(
        self,
        input_token: object,
        inputs_embeds: TensorLike | None,
        beam_size: int | None,
        max_seq_len: ByRow,
        top_k: ByRow,
        top_p: ByRow,
        beam_search_diversity_rate: ByRow = 0.0,
        temperature: ByRow = 1.0,
        len_penalty: ByRow = 0.0,
        repetition_penalty: ByRow = None,
        presence_penalty: ByRow = None,
        min_length: ByRow = 0,
        random_seed: ByRow = 0,
        is_return_output_log_probs: bool | None = False,
        is_return_cum_log_probs: bool | None = False,
        is_return_cross_attentions: bool | None = False,
        bad_words_list: TensorLike | None = None,
        stop_words_list: TensorLike | None = None,
    ) -> tuple[Any, ...]:
        """Returns the outputs of `FTT5Decoding`, as NumPy arrays or, in a static graph, as tensors.

        `input_token` has `input_ids`, and `attention_mask` or `seq_len`, as attributes or keys.
        """

        def field(name: str) -> Any:
            if isinstance(input_token, Mapping):
                return input_token.get(name)
            return getattr(input_token, name, None)

        description, weights = self._model()
        source = _source(field("input_ids"), inputs_embeds, weights[0])
        if (mask := field("attention_mask")) is not None:
            mask = _tensor("attention_mask", mask, 2, weights[0])
        elif (lengths := field("seq_len")) is not None:
            mask = _length_mask(source, _tensor("seq_len", lengths, 1, weights[0]))
        else:
            raise ValueError("input_token has neither attention_mask nor seq_len; it needs one")
        sources = Sources(source, mask.astype("int32"))
        arguments = Arguments.of(locals(), "beam_size")
        outputs = arguments.run(description, weights, self.decoding._profile, sources)
        return tuple(download(output) if paddle.in_dynamic_mode() else output for output in outputs)
