"""The metadata is in pyproject.toml. This adds what it cannot say: a wheel carries configs/ inside the package."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["infllm_plus*"]), "infllm_plus.configs"],
    package_dir={"infllm_plus.configs": "configs"},
    package_data={
        "infllm_plus": ["py.typed"],
        "infllm_plus.configs": ["*.yaml"],
        "infllm_plus.whole": ["examples/*.txt"],
    },
)
