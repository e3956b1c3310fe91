"""Reading speed, decoding latency and peak memory, measured side by side."""
