"""The Jupyter protocol. Where a test takes both kernels, ipykernel shows what front ends expect."""

import json

import jupyter_kernel_test
import pytest


class TestProtocol(jupyter_kernel_test.KernelTests):
    kernel_name = "xdistributed"
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('oops', file=sys.stderr)"
    completion_samples = [{"text": "zi", "matches": {"zip"}}]
    complete_code_samples = ["1", "print('hi')"]
    incomplete_code_samples = ["def f(x):\n    x *= 2"]
    invalid_code_samples = ["import = 7q"]
    code_page_something = "%%distributed?"
    code_generate_error = "raise ValueError('no')"
    code_execute_result = [{"code": "6 * 7", "result": "42"}]
    code_display_data = [{"code": "from IPython.display import HTML; display(HTML('<b>x</b>'))", "mime": "text/html"}]
    code_history_pattern = "6 [*] 7"
    supported_history_operations = ("tail", "range", "search")
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"


def send(kernel, channel, kind, content, parent=None):
    message = kernel.client.session.msg(kind, content, parent)
    getattr(kernel.client, f"{channel}_channel").send(message)
    return kernel.watch(message["header"]["msg_id"])


def test_only_cells_that_store_history_are_counted(kernel):
    last = kernel.ok("1").reply["execution_count"]
    assert kernel.ok("2", store_history=False).reply["execution_count"] == last
    assert kernel.ok("3", silent=True).reply["execution_count"] == last
    cell = kernel.ok("'stored'")
    counts = [content["execution_count"] for content in (*cell.of_type("execute_input", "execute_result"), cell.reply)]
    assert counts == [last + 1] * 3 and kernel.value(f"Out[{last + 1}]") == "stored"


def test_an_error_stops_the_queue_unless_the_request_says_otherwise(kernel):
    failing = send(
        kernel,
        "shell",
        "execute_request",
        {"code": "input(); 1 / 0", "silent": False, "allow_stdin": True},
    )
    kernel.prompt()
    queued = [kernel.start("ran = True") for _ in range(2)]
    # A round trip on another channel gives the queued requests the time to arrive.
    send(kernel, "control", "kernel_info_request", {})
    assert kernel.client.get_control_msg(timeout=30)["content"]["status"] == "ok"
    kernel.client.input("")
    assert [cell.finish().status for cell in (failing, *queued)] == ["error", "aborted", "aborted"]


@pytest.mark.parametrize("channel", ["shell", "control"])
def test_an_unknown_message_leaves_no_trace_in_a_cell(xkernel, channel):
    before = xkernel.ok("pass")
    send(xkernel, channel, "usage_of_the_future_request", {})
    send(xkernel, "control", "kernel_info_request", {})
    xkernel.client.get_control_msg(timeout=30)
    assert xkernel.ok("pass").text + before.text == ""


@pytest.mark.parametrize(
    ("kind", "content"), [("execute_request", {"code": 1}), ("complete_request", {"code": "a", "cursor_pos": "end"})]
)
def test_a_request_that_cannot_be_handled_still_gets_its_reply_and_idle(xkernel, kind, content):
    assert send(xkernel, "shell", kind, content).finish(30).ename == "KernelError"


def test_a_late_answer_to_an_interrupted_prompt_is_not_given_to_the_next(xkernel):
    cell = xkernel.start("import getpass; getpass.getpass()", allow_stdin=True)
    first = xkernel.client.get_stdin_msg(timeout=30)
    xkernel.interrupt()
    assert cell.finish().ename == "KeyboardInterrupt"
    send(xkernel, "stdin", "input_reply", {"value": "secret"}, first["header"])
    cell = xkernel.start("print(input())", allow_stdin=True)
    send(xkernel, "stdin", "input_reply", {"value": "mine"}, xkernel.client.get_stdin_msg(timeout=30)["header"])
    assert cell.finish().out == "mine\n"


def test_a_second_client_is_welcomed_with_empty_dictionaries(xkernel):
    with xkernel.manager.connect_iopub() as socket:
        assert socket.poll(30_000)
        header, parent_header, metadata = map(json.loads, socket.recv_multipart()[-4:-1])
    assert (header["msg_type"], parent_header, metadata) == ("iopub_welcome", {}, {})
