import random

import pytest

from ..soak import split
from ..soak.playing import play_all

pytestmark = pytest.mark.splitting


@pytest.mark.parametrize("fault", split.FAULTS)
def test_a_fault_leaves_the_plain_weights_and_no_process(fault):
    moments = random.Random(fault).sample(split.MOMENTS, 2 if fault in ("freeze", "kill agent") else len(split.MOMENTS))
    endings = {
        ending for _, ending in play_all("split", ((moment, fault, seed) for seed, moment in enumerate(moments)))
    }
    assert endings == {"KeyboardInterrupt" if fault == "stop" else "ok"}
