"""Attention that follows an `AttentionPlan`."""
