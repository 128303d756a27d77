"""The script that a rank's Python is started on."""

import os
import sys

if __name__ == "__main__":
    # This entry finds the notebook's copy of the package. The notebook's own sys.path replaces the entry next.
    sys.path.append(os.path.dirname(os.path.dirname(os.path.dirname(__file__))))
    from xeus_distributed.rank.main import main

    main()
