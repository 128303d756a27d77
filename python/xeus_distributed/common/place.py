"""This process's place among the ranks. A rank's children have the rank's, and the notebook is rank 0 of 1."""

from __future__ import annotations

import os

rank = int(os.environ.get("RANK", 0))
local_rank = int(os.environ.get("LOCAL_RANK", 0))
world_size = int(os.environ.get("WORLD_SIZE", 1))
local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
