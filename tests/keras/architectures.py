"""Small models of each family, with a batch for each and its tensor-parallel layouts."""

import dataclasses
from collections.abc import Callable

import keras
import keras_hub
import numpy as np
from keras import layers

ROWS, LENGTH, VOCABULARY, CLASSES = 8, 6, 37, 5

_rng = np.random.default_rng(0)
TOKENS = _rng.integers(1, VOCABULARY, (ROWS, LENGTH)).astype("int32")
MASK = np.arange(LENGTH) < _rng.integers(3, LENGTH + 1, (ROWS, 1))
TEXT = {"token_ids": TOKENS, "padding_mask": MASK}
IMAGES = _rng.normal(size=(ROWS, 16, 16, 3)).astype("float32")
DECODER = {f"decoder_{name}": value for name, value in TEXT.items()}
LABELS = _rng.integers(0, CLASSES, ROWS)
SPEECH = _rng.normal(size=(ROWS, 2 * LENGTH, 4)).astype("float32")

ATTENTION = {
    "(query|key|value)/kernel": [None, "model", None],
    "attention_output/kernel": ["model", None, None],
}
TRANSFORMER = ATTENTION | {
    "token_embedding/embeddings": ["model", None],
    "(intermediate|gate)_dense/kernel": [None, "model"],
    "output_dense/kernel": ["model", None],
}
GEMMA = {
    "token_embedding/embeddings": ["model", None],
    "(query|key|value|attention_output)/kernel": ["model", None, None],
    "ffw_gating.*/kernel": [None, "model"],
    "ffw_linear/kernel": ["model", None],
}
T5 = {
    "token_embedding/embeddings": ["model", None],
    "(query|key|value|input|gate)_projector/kernel": [None, "model"],
    "output_projector/kernel": ["model", None],
}
UNTIED = {"reverse_embeddings": [None, "model"]}
EXPERTS = {"expert_feedforward.*": ["model", None, None], "/embeddings": ["model", None]}
CHANNELS = {"conv.*/kernel": [None, None, None, "model"]}
SIZES = {"vocabulary_size": VOCABULARY, "num_layers": 1, "hidden_dim": 16, "intermediate_dim": 24}
GROUPED = SIZES | {"num_query_heads": 4, "num_key_value_heads": 2, "dropout": 0.1}


@dataclasses.dataclass(frozen=True)
class Architecture:
    build: Callable[[], keras.Model]
    x: object
    y: np.ndarray
    layouts: dict


def gpt2():
    backbone = keras_hub.models.GPT2Backbone(**SIZES, num_heads=4, max_sequence_length=LENGTH)
    return keras_hub.models.GPT2CausalLM(backbone, preprocessor=None)


def llama():
    return keras_hub.models.LlamaCausalLM(keras_hub.models.LlamaBackbone(**GROUPED))


def mixtral():
    backbone = keras_hub.models.MixtralBackbone(**GROUPED, num_experts=4, sliding_window=4)
    return keras_hub.models.MixtralCausalLM(backbone)


def gemma():
    sizes = GROUPED | {"intermediate_dim": 48, "head_dim": 4}
    return keras_hub.models.GemmaCausalLM(keras_hub.models.GemmaBackbone(**sizes))


def _with_logits(backbone):
    hidden = backbone.output["decoder_sequence_output"]
    return keras.Model(backbone.input, backbone.token_embedding(hidden, reverse=True))


def t5():
    return _with_logits(keras_hub.models.T5Backbone(**SIZES, num_heads=4, key_value_dim=4))


def whisper():
    lengths = {"max_encoder_sequence_length": 2 * LENGTH, "max_decoder_sequence_length": LENGTH}
    return _with_logits(
        keras_hub.models.WhisperBackbone(**SIZES, **lengths, num_heads=4, num_mels=4)
    )


def bert():
    backbone = keras_hub.models.BertBackbone(**SIZES, num_heads=4, max_sequence_length=LENGTH)
    return keras_hub.models.BertTextClassifier(backbone, CLASSES, preprocessor=None)


def vit():
    backbone = keras_hub.models.ViTBackbone((16, 16, 3), 8, 1, 4, 16, 24, 0.1, 0.1)
    return keras_hub.models.ViTImageClassifier(backbone, CLASSES, dropout=0.1)


def resnet():
    backbone = keras_hub.models.ResNetBackbone(
        [64], [3], [64, 8], [1, 1], [1, 2], "basic_block", image_shape=(16, 16, 3)
    )
    return keras_hub.models.ResNetImageClassifier(backbone, CLASSES, dropout=0.1)


def mobilenet():
    """Inverted residual blocks with squeeze and excitation."""
    inputs = keras.Input((16, 16, 3))
    x = layers.Conv2D(8, 3, 2, "same", use_bias=False, name="conv_in")(inputs)
    x = layers.Activation("hard_silu")(layers.BatchNormalization()(x))
    wide = layers.ReLU(6)(layers.Conv2D(16, 1, name="conv_up")(x))
    wide = layers.DepthwiseConv2D(3, use_bias=False, name="depthwise")(layers.ZeroPadding2D()(wide))
    wide = layers.ReLU(6)(layers.BatchNormalization()(wide))
    pooled = layers.GlobalAveragePooling2D(keepdims=True)(wide)
    wide = wide * layers.Conv2D(16, 1, activation="hard_sigmoid", name="conv_gate")(pooled)
    x = layers.GlobalAveragePooling2D()(x + layers.Conv2D(8, 1, name="conv_down")(wide))
    return keras.Model(inputs, layers.Dense(CLASSES)(layers.Dropout(0.1)(x)))


def lstm():
    embedding = layers.Embedding(VOCABULARY, 8, mask_zero=True)
    cell = layers.LSTM(12, dropout=0.1, recurrent_dropout=0.1)
    return keras.Sequential(
        [keras.Input((LENGTH,), dtype="int32"), embedding, cell, layers.Dense(CLASSES)]
    )


def recommender():
    user, history = keras.Input((), dtype="int32"), keras.Input((LENGTH,), dtype="int32")
    seen = layers.GlobalAveragePooling1D()(layers.Embedding(VOCABULARY, 8)(history))
    taste = layers.Embedding(VOCABULARY, 8)(user)
    hidden = layers.Dense(12, "relu", name="up")(layers.Concatenate()([taste * seen, seen]))
    return keras.Model([user, history], layers.Dense(CLASSES)(layers.Dropout(0.1)(hidden)))


_NEXT = np.roll(TOKENS, -1, axis=1)
ARCHITECTURES = {
    "gpt2": Architecture(gpt2, TEXT, _NEXT, TRANSFORMER),
    "llama": Architecture(llama, TEXT, _NEXT, TRANSFORMER | UNTIED),
    "mixtral": Architecture(mixtral, TEXT, _NEXT, ATTENTION | EXPERTS | UNTIED),
    "gemma": Architecture(gemma, TEXT, _NEXT, GEMMA),
    "t5": Architecture(t5, DECODER | {f"encoder_{k}": v for k, v in TEXT.items()}, _NEXT, T5),
    "whisper": Architecture(whisper, DECODER | {"encoder_features": SPEECH}, _NEXT, TRANSFORMER),
    "bert": Architecture(bert, TEXT | {"segment_ids": TOKENS % 2}, LABELS, TRANSFORMER),
    "vit": Architecture(
        vit,
        IMAGES,
        LABELS,
        ATTENTION
        | {"(dense_1|predictions)/kernel": [None, "model"], "dense_2/kernel": ["model", None]},
    ),
    "resnet": Architecture(resnet, IMAGES, LABELS, CHANNELS),
    "mobilenet": Architecture(
        mobilenet, IMAGES, LABELS, CHANNELS | {"depthwise/kernel": [None, None, "model", None]}
    ),
    "lstm": Architecture(lstm, TOKENS * MASK, LABELS, {"lstm_cell/.*kernel": [None, "model"]}),
    "recommender": Architecture(
        recommender,
        [TOKENS[:, 0], TOKENS],
        LABELS,
        {"embeddings": ["model", None], "up/kernel": [None, "model"]},
    ),
}
