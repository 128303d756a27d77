"""A script that prints, as a line of JSON, what `accelerate launch` would make of a configuration file."""

from __future__ import annotations

import importlib
import json
import os
import sys
from typing import Any

_OURS_TO_CHOOSE = ("MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES", "KMP_AFFINITY")


def read(path: str) -> dict[str, Any]:
    _check_shape(path)
    launch = importlib.import_module("accelerate.commands.launch")
    parser = launch.launch_command_parser()
    arguments = parser.parse_args(["--config_file", path, "cell.py"])
    load = launch.load_config_from_file
    vars(launch)["load_config_from_file"] = lambda file: _with_types_of_flags(load(file), parser)
    arguments, config, has_precision = launch._validate_launch_command(arguments)
    machines = arguments.num_machines or 1
    # With these, accelerate looks for no port, machine or MPI program of its own.
    arguments.num_machines, arguments.main_process_port, arguments.mpirun_hostfile = 1, 0, None
    if arguments.use_deepspeed:
        fields = list(config.deepspeed_config)
        if has_precision:
            fields.append("mixed_precision")
        arguments.deepspeed_fields_from_accelerate_config = ",".join(fields)
        _, variables = launch.prepare_deepspeed_cmd_env(arguments)
    elif arguments.multi_gpu or arguments.use_fsdp or arguments.use_megatron_lm:
        variables = launch.prepare_multi_gpu_env(arguments)
    else:
        _, variables = launch.prepare_simple_launcher_cmd_env(arguments)
    chosen = "" if arguments.gpu_ids == "all" else str(arguments.gpu_ids).replace(" ", "")
    return {
        "processes": arguments.num_processes or 0,
        "machines": machines,
        "gpus": "none" if arguments.use_cpu else chosen,
        "variables": {
            name: value
            for name, value in variables.items()
            if os.environ.get(name) != value and name not in _OURS_TO_CHOOSE
        },
    }


def _check_shape(path: str) -> None:
    with open(path, encoding="utf-8") as file:
        contents = json.load(file) if path.endswith(".json") else importlib.import_module("yaml").safe_load(file)
    if not isinstance(contents, dict):
        raise ValueError("it has no settings; `accelerate config` writes a file that has")


def _with_types_of_flags(config: Any, parser: Any) -> Any:
    """Reads `num_processes: '2'` and `gpu_ids: 0` as the same values on accelerate's command line would be read."""
    for flag in parser._actions:
        value = getattr(config, flag.dest, None)
        if flag.type is int and isinstance(value, str):
            try:
                setattr(config, flag.dest, int(value))
            except ValueError:
                raise ValueError(f"{flag.dest} has to be a whole number, and is {value!r}") from None
    if isinstance(getattr(config, "gpu_ids", None), int):
        config.gpu_ids = str(config.gpu_ids)
    return config


if __name__ == "__main__":
    try:
        print(json.dumps(read(sys.argv[1])))
    except Exception as error:
        print(f"accelerate cannot use the file ({type(error).__name__}: {error})")
        sys.exit(1)
