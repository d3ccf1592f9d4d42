# Direct Preference Optimization against the original weights, averaged over the pairs of a step.
name: dpo
