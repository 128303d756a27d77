"""input() and breakpoint() in ranks."""

from ..support.kernel import wait_until

# A rank that had to be killed at its prompt prints nothing.
ASKS = "\ntry:\n    input()\nfinally:\n    print('came out')"


def test_ranks_ask_one_at_a_time_with_their_label(kernel):
    cell = kernel.start("%%distributed nprocs=2 gather=name\nname = input('name? ')", allow_stdin=True)
    for _ in range(2):
        kernel.client.input(kernel.prompt()["prompt"].upper())
    assert cell.finish().status == "ok"
    assert kernel.value("name") == ["[RANK 0] NAME? ", "[RANK 1] NAME? "]


def test_quitting_the_debugger_ends_the_cell_on_every_rank(kernel):
    cell = kernel.start(
        "%%distributed nprocs=2 grace=600\nimport time\nsecret = 6\nif rank == 0:\n    breakpoint()\ntime.sleep(600)",
        allow_stdin=True,
    )
    for command in ("p secret * 7", "q"):
        assert kernel.prompt()["prompt"] == "[rank 0] (Pdb) "
        kernel.client.input(command)
    assert cell.finish().ename == "RankError"
    assert "[rank 0] 42\n" in cell.out and "quit the debugger" in cell.text


def test_a_front_end_without_input_fails_at_once(kernel):
    kernel.fails("%%distributed nprocs=2\ninput()", "RankError", "takes no input")
    kernel.fails("%%distributed nprocs=1\nbreakpoint()\npass", "RankError", "takes no input")


def test_an_interrupt_ends_a_prompt(kernel):
    cell = kernel.start(f"%%distributed nprocs=2 grace=600{ASKS}", allow_stdin=True)
    kernel.prompt()
    kernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt" and "came out" in cell.out


def test_a_timeout_ends_a_prompt(kernel):
    cell = kernel.start(f"%%distributed nprocs=1 timeout=2 grace=600{ASKS}", allow_stdin=True)
    kernel.prompt()
    assert "timed out" in cell.finish().text and "came out" in cell.out


def test_the_end_of_input_is_an_eof_error(kernel):
    cell = kernel.start("%%distributed nprocs=1\ninput()", allow_stdin=True)
    kernel.prompt()
    kernel.client.input("\x04")
    assert "rank 0 failed: EOFError" in cell.finish().text


def test_other_ranks_go_on_printing_while_one_waits_for_an_answer(kernel):
    code = """
        %%distributed nprocs=2
        import os, time
        if rank == 0:
            print(input())
        else:
            while not os.path.exists("asked"): time.sleep(0.01)
            for _ in range(12_000): print("x" * 1000)
            os.remove("asked")
    """
    cell = kernel.start(code, allow_stdin=True)
    kernel.prompt()
    (kernel.folder / "asked").touch()
    wait_until(lambda: not (kernel.folder / "asked").exists(), 30)
    kernel.client.input("answer")
    assert "[rank 0] answer" in cell.finish().out
