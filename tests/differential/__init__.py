import os

DEFAULTS = "%distributed config nprocs=1" + " standby=off" * bool(os.environ.get("XEUS_DISTRIBUTED_ALL_COLD"))
