"""From a model and its ranges to an encoding for each tensor."""
