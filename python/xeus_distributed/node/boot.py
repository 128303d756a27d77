"""The script that the core starts for a node's survey, and for Ray's driver."""

import os
import sys

if __name__ == "__main__":
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    if sys.argv[1] == "ray":
        from xeus_distributed.node.ray_driver import main
    else:
        from xeus_distributed.node.survey import main
    main()
