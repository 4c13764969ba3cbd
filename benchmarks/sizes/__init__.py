"""Loss against size: quantized rungs, beside the quantizers that users would pick instead."""
