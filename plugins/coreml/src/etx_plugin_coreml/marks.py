"""The passes tell the lowering what they found through these marks, which survive retracing."""

# The operator must be computed in float32.
FLOAT32 = "coreml_float32"
# The reason why Core ML must not get the operator.
REFUSAL = "coreml_refusal"
# The buffer may become Core ML's state.
STATE = "coreml_state"
