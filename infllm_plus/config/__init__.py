"""Settings and their validation. Nothing here imports torch."""

from infllm_plus.config.schema import Config
from infllm_plus.config.sizes import Sizes, derive_sizes
from infllm_plus.config.sources import ConfigSource, load_config, parse_overrides

__all__ = ["Config", "ConfigSource", "Sizes", "derive_sizes", "load_config", "parse_overrides"]
