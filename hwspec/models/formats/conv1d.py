"""The models whose layers are transformers' Conv1D, which stores a matrix as [inputs, outputs]."""

CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt")  # by model_type; their lm_head is an ordinary layer
