"""What the formats, the kernels and the plans share."""
