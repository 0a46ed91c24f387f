"""The user's metrics: match labels to outputs, score the model and the program, and find intervals."""
