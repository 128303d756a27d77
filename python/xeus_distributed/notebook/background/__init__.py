"""The notebook's half of background jobs: starting one, attaching, and cells that run inside one."""
