# Cross-entropy, with the prompt read in both directions.
name: prefix_lm
