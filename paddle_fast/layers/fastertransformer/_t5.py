"""FasterTransformer's T5 layers. docs/fastertransformer.md explains their arguments."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ...base import _checks
from ...base._devices import download
from ...base._tensors import constant, is_tensor, moved, without_gradient
from ...engine import _ranks
from ...engine._calls import Tensor, fusion_forward
from ...engine._description import serialise
from ...engine._requests import ForwardRequest, Sources
from ...formats._checkpoint import Profile
from ...formats._ft_layout import SLOTS
from .._fused_layer import fused_call
from ._search import Arguments
from ._stack import StackLayer, read_entries, read_stack


def _tensor(name: str, value: Any, rank: int, like: Tensor) -> Tensor:
    """On the device of `like`. Tokenizers give arrays and lists."""
    if not is_tensor(value):
        array = _checks.array(name, value).copy()
        if array.dtype.kind not in "iufb":
            raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor or an array")
        value = constant(array, like)
    if len(value.shape) != rank:
        raise ValueError(f"{name} has the shape {list(value.shape)}; it must have {rank} axes")
    return moved([value], like)[0]


def _source(ids: Any, embeddings: Any, like: Tensor) -> Tensor:
    if embeddings is not None:
        return _tensor("inputs_embeds", embeddings, 3, like)
    if ids is None:
        raise ValueError("the input ids and inputs_embeds are both None; one is needed")
    return _tensor("the input ids", ids, 2, like)


def _real_places(source: Tensor, lengths: Tensor) -> Tensor:
    """bool [B, S]"""
    if paddle.in_dynamic_mode():
        batch, width = source.shape[:2]
        if len(_checks.token_ids("seq_len", lengths, width + 1)) != batch:
            raise ValueError(f"seq_len has {len(lengths)} entries; the input has {batch} rows")
        places = constant(np.arange(width), source)
    else:
        places = paddle.arange(paddle.shape(source)[1], dtype="int64")
    return places.unsqueeze(0) < lengths.astype("int64").unsqueeze(1)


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
        split = _ranks.find_split(
            tensor_para_size=tensor_para_size, pipeline_para_size=pipeline_para_size
        )
        _checks.switch("sparse", sparse)  # Dense products give pruned weights the same result.
        entries = read_entries("encoder_weight_list", "encoder", encoder_weight_list)
        table = entries[SLOTS["encoder"].index("embedding")]
        stack = read_stack(
            "encoder",
            head_num=head_num,
            head_size=head_size,
            inter_size=inter_size,
            mem_d_model=d_model,
            d_model=d_model,
            num_layer=num_layer,
            vocab_size=int(np.prod(table.shape)) // _checks.integer("d_model", d_model, 1) or 1,
            q_scaling=q_scaling,
            num_bucket=num_bucket,
            num_expert=num_expert,
            moe_layer_index=moe_layer_index,
            max_distance=max_distance,
            t5_with_bias=t5_with_bias,
            position_embedding_type=position_embedding_type,
            moe_k=moe_k,
            activation_type=activation_type,
            tie_word_embeddings=False,
            adapter_inter_size=adapter_inter_size,
            adapter_norm_position=adapter_norm_position,
        )
        super().__init__("encoder_weight_list", entries, stack, split, lib_path)
        self._zero_padding = _checks.switch("is_remove_padding", is_remove_padding)

    @fused_call
    def forward(self, input: Any, seq_len: Any, inputs_embeds: Any = None) -> Tensor:
        """From right-padded ids [B, S], or embeddings [B, S, D], to [B, S, D]."""
        description, weights = self._model()
        source = _source(input, inputs_embeds, weights[0])
        lengths = _tensor("seq_len", seq_len, 1, weights[0])
        real = _real_places(source, lengths)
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
        split = _ranks.find_split(
            tensor_para_size=tensor_para_size, pipeline_para_size=pipeline_para_size
        )
        entries = read_entries("decoding_weight_list", "decoder", decoding_weight_list)
        stack = read_stack(
            "decoder",
            head_num=head_num,
            head_size=head_size,
            inter_size=inter_size,
            mem_d_model=mem_d_model,
            d_model=d_model,
            num_layer=num_layer,
            vocab_size=vocab_size,
            q_scaling=q_scaling,
            num_bucket=num_bucket,
            num_expert=num_expert,
            moe_layer_index=moe_layer_index,
            max_distance=max_distance,
            t5_with_bias=t5_with_bias,
            position_embedding_type=position_embedding_type,
            moe_k=moe_k,
            activation_type=activation_type,
            tie_word_embeddings=tie_word_embeddings,
            adapter_inter_size=adapter_inter_size,
            adapter_norm_position=adapter_norm_position,
        )
        super().__init__("decoding_weight_list", entries, stack, split, lib_path)
        self._profile = Profile(
            rule="hugging_face",
            source_vocabulary=stack.vocabulary,
            vocabulary=stack.vocabulary,
            start_id=_checks.integer("start_id", start_id, 0, vocab_size - 1),
            pad_id=None,
            max_positions=stack.buckets if stack.absolute else None,
            defaults={"eos_token_id": _checks.integer("end_id", end_id, 0, vocab_size - 1)},
            split=split.world > 1,
        )

    @fused_call
    def forward(
        self,
        beam_width: int | None,
        max_seq_len: Any,
        top_k: Any,
        top_p: Any,
        beam_search_diversity_rate: Any,
        temperature: Any,
        len_penalty: Any,
        repetition_penalty: Any,
        presence_penalty: Any,
        min_length: Any,
        random_seed: Any,
        mem_hidden_states: Any,
        mem_seq_len: Any,
        is_return_output_log_probs: bool | None,
        is_return_cum_log_probs: bool | None,
        is_return_cross_attentions: bool | None = False,
        bad_words_list: Any = None,
        stop_words_list: Any = None,
    ) -> list[Tensor]:
        """Ids [B, K, T] and lengths [B, K]; then, on request, each token's log-probability
        [B, K, T], their sum [B, K], and the cross attentions [layers, B, K, heads, T, S].
        """
        description, weights = self._model()
        sources = Sources(
            memory=_tensor("mem_hidden_states", mem_hidden_states, 3, weights[0]),
            memory_lengths=_tensor("mem_seq_len", mem_seq_len, 1, weights[0]),
        )
        return Arguments(
            beam_width,
            max_seq_len,
            top_k,
            top_p,
            beam_search_diversity_rate,
            temperature,
            len_penalty,
            repetition_penalty,
            presence_penalty,
            min_length,
            random_seed,
            is_return_output_log_probs,
            is_return_cum_log_probs,
            is_return_cross_attentions,
            bad_words_list,
            stop_words_list,
        ).run(description, weights, self._profile, sources)


class FTT5(nn.Layer):
    """Both in one call of the op, which skips the padding and keeps the memory in float32."""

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
        self._joined: tuple[tuple[str, str], str] | None = None

    def _place(self) -> Any:
        return self.decoding._place()

    def _model(self) -> tuple[str, list[Tensor]]:
        (first, encoder), (second, decoder) = self.encoder._model(), self.decoding._model()
        if self._joined is None or self._joined[0] != (first, second):
            # The sides share no weight, so the decoder's are numbered after the encoder's.
            records = self.encoder._records() + self.decoding._records()
            self._joined = (first, second), serialise(records)[0]
        return self._joined[1], encoder + decoder

    def refresh(self) -> None:
        """Calls that of both layers."""
        self.encoder.refresh()
        self.decoding.refresh()

    @fused_call
    def forward(
        self,
        input_token: Any,
        inputs_embeds: Any,
        beam_size: int | None,
        max_seq_len: Any,
        top_k: Any,
        top_p: Any,
        beam_search_diversity_rate: Any = 0.0,
        temperature: Any = 1.0,
        len_penalty: Any = 0.0,
        repetition_penalty: Any = None,
        presence_penalty: Any = None,
        min_length: Any = 0,
        random_seed: Any = 0,
        is_return_output_log_probs: bool | None = False,
        is_return_cum_log_probs: bool | None = False,
        is_return_cross_attentions: bool | None = False,
        bad_words_list: Any = None,
        stop_words_list: Any = None,
    ) -> tuple[Any, ...]:
        """The outputs of `FTT5Decoding`: as NumPy arrays or, in a static graph, as tensors.

        `input_token` has `input_ids`, and `attention_mask` or `seq_len`, as attributes or keys.
        """

        def field(name: str) -> Any:
            keyed = isinstance(input_token, Mapping)
            return input_token.get(name) if keyed else getattr(input_token, name, None)

        description, weights = self._model()
        source = _source(field("input_ids"), inputs_embeds, weights[0])
        if (mask := field("attention_mask")) is not None:
            mask = _tensor("attention_mask", mask, 2, weights[0])
        elif (lengths := field("seq_len")) is not None:
            mask = _real_places(source, _tensor("seq_len", lengths, 1, weights[0]))
        else:
            raise ValueError("input_token has neither attention_mask nor seq_len; it needs one")
        sources = Sources(source, mask.astype("int32"))
        outputs = Arguments(
            beam_size,
            max_seq_len,
            top_k,
            top_p,
            beam_search_diversity_rate,
            temperature,
            len_penalty,
            repetition_penalty,
            presence_penalty,
            min_length,
            random_seed,
            is_return_output_log_probs,
            is_return_cum_log_probs,
            is_return_cross_attentions,
            bad_words_list,
            stop_words_list,
            beam_name="beam_size",
        ).run(description, weights, self.decoding._profile, sources)
        return tuple(download(output) if paddle.in_dynamic_mode() else output for output in outputs)
