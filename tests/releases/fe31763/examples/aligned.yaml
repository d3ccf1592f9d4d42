# Flat rows that are padded to a multiple of 128 tokens, from a collator outside Spanloom.
collator:
  _target_: examples/aligned.py:Aligned
  multiple: 128
