"""A mixture of experts (MoE) whose experts are fused: one tensor for each projection, with the experts along axis 0."""
