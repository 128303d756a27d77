import pytest

from .support.kernel import KERNELS, Kernel


@pytest.fixture(scope="module", params=KERNELS)
def shared_kernel(request):
    with Kernel(request.param) as kernel:
        yield kernel


@pytest.fixture(scope="module")
def shared_xdistributed():
    with Kernel() as kernel:
        yield kernel


def _lend(kernel):
    kernel.ok("%distributed config standby=off")
    yield kernel
    kernel.reset()
    assert kernel.leftovers() == []


@pytest.fixture
def kernel(shared_kernel):
    """Each kernel in turn, with no variables. Afterwards nothing may be left running."""
    yield from _lend(shared_kernel)


@pytest.fixture
def xkernel(shared_xdistributed):
    """Only xdistributed, for what is slow and does not depend on the kernel."""
    yield from _lend(shared_xdistributed)


@pytest.fixture(params=KERNELS)
def own_kernel(request):
    """For tests that change a kernel for good, or end it."""
    with Kernel(request.param) as kernel:
        yield kernel
