"""What a stage tells later stages about a model, in its ONNX metadata."""

FLAG_INPUTS = "htpforge.flag_inputs"
"""A JSON list of the inputs that a rewrite took to hold only 0 and 1."""

SIMPLIFIED = "htpforge.simplified_sha256"
"""On the source model: the hash of the model that was made of it."""

RECIPE = "htpforge.recipe"
"""On a quantized model: the recipe that made it."""

INFERENCE_YML = "paddle.inference_yml"
"""The text of the file that came with a Paddle model."""
MOST_CONFIG_BYTES = 2 << 20

PLACEMENT = "htpforge.placement"
"""On a model of which some nodes stay on the CPU: see `regions.Placement`."""

LANGUAGE = "htpforge.language"
"""On a language model: see `language.settings.Settings`."""
