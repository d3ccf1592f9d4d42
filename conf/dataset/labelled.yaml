# Texts or conversations with a class, for objective=classify. Set dataset.path.
kind: labelled
