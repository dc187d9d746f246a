"""Update rules and their noise, in plain torch and as fused kernels. Private."""
