# Token ids: Megatron's .bin and .idx, flat files, or rows with `input_ids`. Set dataset.path.
kind: indexed
overlong: split
