"""This package runs attention as an `AttentionPlan` lays it out."""
