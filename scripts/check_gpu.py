"""Exit with the cause and the remedy if torch cannot compute on the NVIDIA cards named in the first argument."""

import sys

import torch

REMEDY = """\
To use it, run the script again with another build of torch. For a V100 or older card, or a driver before 580:
    export INFLLM_PLUS_TORCH="torch==2.13.0 --index-url https://download.pytorch.org/whl/cu126"
For a newer card, update the driver and write cu130 for cu126. In an environment of your own, give
those arguments to `pip install --force-reinstall`. To silence this message, set CUDA_VISIBLE_DEVICES="".
Continuing on the CPU."""


def main(cards: str) -> None:
    try:
        torch.cuda.init()
        for index in range(torch.cuda.device_count()):
            # Only a kernel launch shows whether this build has code for the card.
            torch.ones(2, device=f"cuda:{index}").sum().item()
    except (AssertionError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0]
        sys.exit(f"warning: torch {torch.__version__} cannot use your NVIDIA card ({cards}): {cause}\n{REMEDY}")


if __name__ == "__main__":
    main(sys.argv[1])
