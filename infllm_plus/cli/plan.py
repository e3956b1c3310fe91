"""`infllm-plus plan`: the memory that a context takes, before anything is loaded."""

import argparse
import json
from dataclasses import asdict

from infllm_plus.cli.options import add_setting_options, config_from, positive_integer
from infllm_plus.errors import InputError, MemoryBudgetError

SUMMARY = "Say how much memory a context takes, and whether it fits. Reads only the model's config."
JSON_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = parser.add_mutually_exclusive_group()
    model.add_argument("name", nargs="?", metavar="MODEL", help="a Hugging Face name or a folder")
    model.add_argument("--model", help="the same, as the other commands take it")
    parser.add_argument("--tokens", required=True, metavar="N", help="the length of the context, such as 128k or 1M")
    parser.add_argument("--device-memory", metavar="SIZE", help="of each card, such as 24GiB (default: what is free)")
    parser.add_argument("--host-memory", metavar="SIZE", help="for the stored blocks (default: what is free)")
    parser.add_argument("--devices", type=positive_integer, metavar="N", help="how many cards share the model")
    parser.add_argument("--question-tokens", metavar="N", help="the length of the question (default: one step)")
    add_setting_options(parser)
    parser.add_argument("--json", action="store_true", help="print the plan as one JSON object")


def run(arguments: argparse.Namespace) -> None:
    arguments.model = arguments.model or arguments.name
    if not arguments.model and not arguments.config:
        raise InputError("No model is named. Give its name or folder, or a --config that has a path.")
    config = config_from(arguments)
    from infllm_plus import plan_memory

    given = {name: getattr(arguments, name) for name in ("tokens", "question_tokens", "device_memory", "host_memory")}
    plan = plan_memory(None, config, n_devices=arguments.devices, **given)
    print(json.dumps({"version": JSON_VERSION, **asdict(plan)}) if arguments.json else plan, flush=True)
    if not plan.fits:
        raise MemoryBudgetError(" ".join(plan.problems))
