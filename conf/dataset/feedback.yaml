# Answers that are each labelled desirable or not, for objective=kto. Set dataset.path.
kind: feedback
