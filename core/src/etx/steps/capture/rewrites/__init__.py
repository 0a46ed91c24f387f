"""What is rewritten for every recipe, because it changes how a model is traced or what its programs are."""
