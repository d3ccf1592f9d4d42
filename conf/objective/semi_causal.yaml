# Cross-entropy, with random spans read in both directions and not predicted.
name: semi_causal
