# Pairs of a chosen and a rejected answer, for objective=dpo. Set dataset.path.
kind: preference
