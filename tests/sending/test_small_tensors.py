"""Small tensors take a shorter way than other values, which must change nothing about them."""

import pytest

GROUP = "%%distributed nprocs=1 group=g gpus=none"


@pytest.fixture
def kernel(xkernel):
    xkernel.ok("import numpy, torch")
    return xkernel


def test_they_keep_their_layout_and_what_they_share_there_and_back(kernel):
    kernel.ok("""
        class Halver:
            def __setstate__(self, state):
                state["part"].data = state["part"].data.half()
        whole, first, array, halver = torch.arange(6.0), torch.arange(6.0), numpy.zeros(3), Halver()
        halver.part = torch.ones(4)
        value = {
            "whole": whole, "view": whole[2:4], "storage": whole.untyped_storage(), "early view": first[1:],
            "first": first, "on array": torch.from_numpy(array), "array": array,
            "halver": halver, "of halved": halver.part[1:],
            "kinds": [torch.tensor(3), torch.ones(2, 1).bool(), torch.eye(2, 3).t(), torch.ones(2).bfloat16(),
                      torch.tensor([1j]).conj(), torch.ones(1, 3).t(), torch.ones(1).expand(4), torch.ones(0)],
        }
        def check(copy, mark):
            for one, original in zip(copy["kinds"], value["kinds"], strict=True):
                assert torch.equal(one, original) and (one.dtype, one.stride()) == (original.dtype, original.stride())
            copy["whole"][2] = copy["first"][1] = copy["array"][0] = mark
            assert copy["view"][0] == copy["early view"][0] == copy["on array"][0] == mark
            assert copy["storage"] is copy["whole"].untyped_storage() and copy["of halved"].tolist() == [1, 1, 1]
    """)
    kernel.ok("""
        %%distributed nprocs=1 gpus=none pull=back
        check(value, -1)
        back = {**value, "halver": None}
    """)
    kernel.ok("check(back, -2); assert whole[2] == 2 and back['whole'].resize_(100).numel() == 100")


def test_a_group_is_sent_them_again_after_any_change_and_only_then(kernel):
    kernel.ok("value = [torch.zeros(2, 2) for _ in range(4)]")
    kernel.ok(f"{GROUP}\nvalue;")
    for change in (
        "value[1].data[0, 1] = 1",
        "value[2].t_()",
        "value[3].data = value[3].data.view(torch.int32)",
        "value[3].resize_(4)",
        "value[1].data = value[0].data",
        "value[0].requires_grad_()",
        "value[0].grad = torch.zeros(2, 2)",
        "value[0].grad += 1",
        "value[2].label = 'a'",
    ):
        kernel.ok(change)
        assert "`value` has changed" in kernel.ok(f"{GROUP}\nvalue;").err, change
        assert not kernel.ok(f"{GROUP}\nvalue;").err, change
    kernel.ok(f"{GROUP}\nvalue[2].trained = True")
    kernel.ok("value[1], value[2] = value[2], value[1]")
    assert not kernel.ok(f"{GROUP}\nassert value[1].trained").err


@pytest.mark.parametrize("made_in", ["", f"{GROUP} pull=value\n"], ids=["sent", "pulled"])
def test_a_later_cells_view_is_linked_to_the_right_one(kernel, made_in):
    tensors = "torch.zeros(2), torch.nn.Parameter(torch.zeros(2)), torch.zeros(2000), torch.zeros(2)"
    kernel.ok(f"{made_in}value = [{tensors}]")
    kernel.ok(f"{GROUP}\nvalue;")
    kernel.ok("views = [one.detach()[1:] for one in value]")
    kernel.ok(f"""
        {GROUP}
        for number, view in enumerate(views):
            view += number + 1
        assert [one[1] for one in value] == [1, 2, 3, 4]
    """)
