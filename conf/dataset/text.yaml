# Raw documents: a `text` column, or .txt files. Set dataset.path.
kind: text
overlong: split
