"""What is measured on held-out data. base.py says what an evaluator is."""
