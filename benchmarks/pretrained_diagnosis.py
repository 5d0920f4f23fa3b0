"""usage: pretrained_diagnosis MODEL...

Prints what `cure` does to public models in mixed_float16, and the CPU time of `diagnose` and `cure`. MODEL is a name on
Hugging Face, such as google-t5/t5-small. Requires the keras-hub, huggingface_hub and safetensors packages.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import keras
import keras_hub
import numpy as np
import safetensors.numpy

import lossscale

SEQUENCE_LENGTH = 12
CLASS_COUNT = 10
# T5's largest activations arise at punctuation and at the end token, 1, which random ids lack.
T5_SENTENCE = [13959, 1566, 12, 2968, 10, 37, 629, 19, 182, 1627, 5, 1]


def load_t5(name: str) -> keras.Model:
    """Copies the weights into a `T5Backbone`, since KerasHub has no converter for T5."""
    config = json.loads(Path(huggingface_hub.hf_hub_download(name, "config.json")).read_text())
    weights = safetensors.numpy.load_file(huggingface_hub.hf_hub_download(name, "model.safetensors"))
    is_gated = "gated" in config.get("feed_forward_proj", "")
    sizes = [config[key] for key in ("vocab_size", "num_layers", "num_heads", "d_model", "d_ff", "d_kv")]
    backbone = keras_hub.models.T5Backbone(
        *sizes, activation="gelu" if is_gated else "relu", use_gated_activation=is_gated
    )
    backbone.token_embedding.embeddings.assign(weights["shared.weight"])

    def load_attention(attention: keras.Layer, norm: keras.Layer, prefix: str, kind: str) -> None:
        for projection in ("query", "key", "value", "output"):
            kernel = weights[f"{prefix}.{kind}.{projection[0]}.weight"].T
            getattr(attention, f"{projection}_projector").kernel.assign(kernel)
        if attention.use_relative_attention_bias:
            attention.relative_attention_bias.assign(weights[f"{prefix}.{kind}.relative_attention_bias.weight"])
        norm.weight.assign(weights[f"{prefix}.layer_norm.weight"])

    projectors = {"input": "wi_0", "gate": "wi_1", "output": "wo"} if is_gated else {"input": "wi", "output": "wo"}
    for stack in ("encoder", "decoder"):
        getattr(backbone, f"{stack}_layer_norm").weight.assign(weights[f"{stack}.final_layer_norm.weight"])
        for index, block in enumerate(getattr(backbone, f"{stack}_transformer_layers")):
            prefix = f"{stack}.block.{index}.layer"
            load_attention(block.self_attention, block.self_attention_layer_norm, f"{prefix}.0", "SelfAttention")
            if block.is_decoder:
                load_attention(
                    block.cross_attention, block.cross_attention_layer_norm, f"{prefix}.1", "EncDecAttention"
                )
            prefix += ".2" if block.is_decoder else ".1"
            block.layer_norm.weight.assign(weights[f"{prefix}.layer_norm.weight"])
            for projector, key in projectors.items():
                getattr(block, f"{projector}_projector").kernel.assign(
                    weights[f"{prefix}.DenseReluDense.{key}.weight"].T
                )
    return backbone


def build_task(name: str) -> tuple[keras.Model, Any, np.ndarray]:
    """Returns the pretrained backbone with a new linear head, and a seeded batch of two sequences or one image."""
    keras.utils.set_random_seed(0)
    generator = np.random.default_rng(0)
    backbone = load_t5(name) if "t5" in name else keras_hub.models.Backbone.from_preset(f"hf://{name}")

    def create_input(key: str, spec: keras.KerasTensor) -> np.ndarray:
        if len(spec.shape) == 4:
            shape = [size or 224 for size in spec.shape[1:]]
            return np.asarray(keras.ops.image.resize(generator.normal(size=(1, 14, 14, 3)), shape[:2]), np.float32)
        if "token" in key and "t5" in name:
            return np.array([T5_SENTENCE, T5_SENTENCE], np.int32)
        if "token" in key:
            return generator.integers(100, 5000, (2, SEQUENCE_LENGTH), np.int32)
        return np.full((2, SEQUENCE_LENGTH), "mask" in key, np.int32)

    inputs = backbone.input
    if isinstance(inputs, dict):
        x: Any = {key: create_input(key, spec) for key, spec in inputs.items()}
    else:
        x = create_input("images", inputs)
    features = backbone(inputs)
    if isinstance(features, dict):
        features = features.get("decoder_sequence_output", features.get("sequence_output"))
    model = keras.Model(inputs, keras.layers.Dense(CLASS_COUNT, name="head")(features))
    lossscale.set_policy(model, "mixed_float16")
    output_shape = model.compute_output_spec(keras.tree.map_structure(lambda a: keras.KerasTensor(a.shape, a.dtype), x))
    return model, x, generator.integers(0, CLASS_COUNT, output_shape.shape[:-1])


def measure_model(name: str) -> dict[str, Any]:
    model, x, y = build_task(name)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    start = time.process_time()
    diagnosis = lossscale.diagnose(model, x, y, loss=loss)
    middle = time.process_time()
    result = lossscale.cure(model, x, y, loss=loss)
    return {
        "model": name,
        "cause": diagnosis.cause,
        "layer": diagnosis.name,
        "keep_float32": result.keep_float32,
        "cause_after_cure": result.diagnosis.cause,
        "scales": result.diagnosis.scales,
        "float16_share": result.float16_share,
        "error": result.error,
        "diagnose_cpu_seconds": round(middle - start, 2),
        "cure_cpu_seconds": round(time.process_time() - middle, 2),
    }


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: pretrained_diagnosis MODEL...")
    for model_name in sys.argv[1:]:
        print(json.dumps(measure_model(model_name)), flush=True)
