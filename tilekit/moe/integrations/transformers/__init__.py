"""`experts_implementation="tilekit"` for the models of transformers."""
