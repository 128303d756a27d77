"""ipywidgets that live in a rank. test_lab.py moves a slider in a browser."""

from ..support.kernel import Kernel, wait_until

MAKE = """
    %%distributed nprocs=2 {}
    import ipywidgets, time
    picture = ipywidgets.Image(value=bytes([rank]), format=f"of rank {{rank}}")
    picture.observe(lambda change: setattr(picture, "width", str(sum(change.new) + rank)), "value")
    picture.on_msg(lambda _, content, buffers: picture.send(content, [bytes(buffers[0]) * 2]))
    display(picture)
"""


def model_of_rank_1(cell):
    (opened,) = [
        one
        for one in cell.messages
        if one["msg_type"] == "comm_open" and one["content"]["data"]["state"].get("format") == "of rank 1"
    ]
    assert bytes(opened["buffers"][0]) == b"\1"
    return opened["content"]["comm_id"]


def send(kernel, model, data, *buffers):
    """Returns a function that waits for the kernel's next word about that widget."""
    del kernel.comm_messages[:]
    message = kernel.client.session.msg("comm_msg", {"comm_id": model, "data": data})
    kernel.client.session.send(kernel.client.shell_channel.socket, message, buffers=buffers)
    return lambda: wait_until(
        lambda: kernel.pump() or next((one for one in kernel.comm_messages if one["content"]["comm_id"] == model), None)
    )


def set_value(kernel, model, value):
    return send(kernel, model, {"method": "update", "state": {}, "buffer_paths": [["value"]]}, value)


def test_events_reach_a_groups_rank_between_cells_and_its_state_outlives_it(kernel):
    cell = kernel.ok(MAKE.format("group=g"))
    model = model_of_rank_1(cell)
    kinds = [one["msg_type"] for one in cell.messages if model in str(one["content"])]
    assert kinds == ["comm_open", "display_data"]
    assert set_value(kernel, model, b"\2\3")()["content"]["data"]["state"] == {"width": "6"}
    echo = send(kernel, model, {"method": "custom", "content": "ping"}, b"ab")()
    assert (echo["content"]["data"]["content"], bytes(echo["buffers"][0])) == ("ping", b"abab")
    assert kernel.ok("%%distributed group=g\nprint(list(picture.value))").lines == ["[rank 0] [0]", "[rank 1] [2, 3]"]
    kernel.ok("%distributed stop")
    state = send(kernel, model, {"method": "request_state"})()
    assert (state["content"]["data"]["state"]["width"], bytes(state["buffers"][0])) == ("6", b"\2\3")
    assert (
        kernel.value(f"__import__('ipywidgets').Widget.get_manager_state()['state'][{model!r}]['model_name']")
        == "ImageModel"
    )


def test_events_reach_a_running_cell_and_queued_cells_keep_their_turn():
    with Kernel() as kernel:
        waiting = "    while rank and not picture.width:\n        time.sleep(0.01)\n    assert picture.width != '3'"
        for value, status in ((b"\4", "ok"), (b"\2", "aborted")):
            cell = kernel.start(MAKE.format("") + waiting, stop_on_error=True)
            cell.until(lambda cell: len(cell.of_type("display_data")) >= 2 and "of rank 1" in str(cell.messages))
            queued = kernel.start("print('after')")
            set_value(kernel, model_of_rank_1(cell), value)
            assert queued.finish().status == status and cell.finish().idle


def test_a_background_job_shows_a_widget_as_text(xkernel):
    xkernel.ok(MAKE.format("background=job"))
    cell = xkernel.ok("%distributed attach job")
    assert "[rank 1] Image(" in cell.saved_text and cell.of_type("comm_open") == []
