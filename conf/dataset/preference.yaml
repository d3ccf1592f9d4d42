# Pairs of a chosen and a rejected answer, for objective=dpo, simpo, orpo, ipo or reward. Set dataset.path.
kind: preference
