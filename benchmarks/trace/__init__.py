"""An estimate of a step on an H100, from the kernels that it would launch. Needs no GPU."""
