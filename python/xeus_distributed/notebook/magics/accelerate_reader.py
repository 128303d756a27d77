"""A script that prints, as a line of JSON, what `accelerate launch` would make of a configuration file."""

from __future__ import annotations

import importlib
import json
import os
import sys
from typing import Any

_OURS_TO_CHOOSE = ("MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES", "KMP_AFFINITY")


def read(path: str) -> dict[str, Any]:
    launch = importlib.import_module("accelerate.commands.launch")
    arguments = launch.launch_command_parser().parse_args(["--config_file", path, "cell.py"])
    arguments, config, has_precision = launch._validate_launch_command(arguments)
    machines = arguments.num_machines or 1
    # With these, accelerate looks for no port, machine or MPI program of its own.
    arguments.num_machines, arguments.main_process_port, arguments.mpirun_hostfile = 1, 0, None
    if arguments.use_deepspeed:
        fields = [*config.deepspeed_config, *["mixed_precision"] * has_precision]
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


if __name__ == "__main__":
    try:
        print(json.dumps(read(sys.argv[1])))
    except Exception as error:
        print(f"accelerate cannot use the file ({type(error).__name__}: {error})")
        sys.exit(1)
