"""This package runs a mixture of experts (MoE) that has one tensor for each projection, with experts along axis 0."""
