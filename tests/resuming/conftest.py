import pytest

from .sessions import Sessions


@pytest.fixture(scope="module")
def shared_sessions():
    with Sessions() as sessions:
        yield sessions


@pytest.fixture
def sessions(shared_sessions):
    shared_sessions.clear()
    shared_sessions.forget()
    return shared_sessions
