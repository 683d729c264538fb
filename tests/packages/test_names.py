import pytest

from gpubin.errors import UsageError
from gpubin.packages import pip


def test_a_label_takes_its_normal_form_and_keeps_the_rest_of_the_name():
    label = pip.parse_label("H100_v-02")
    assert (
        pip.labelled_wheel("My_Lib-1.0+cu1-7-py3-none-any.whl", label) == "My_Lib-1.0+cu1.h100.v.2-7-py3-none-any.whl"
    )


@pytest.mark.parametrize("written", ["", "a+b", "a..b", "../a"])
def test_what_is_no_label_is_refused(written):
    with pytest.raises(UsageError):
        pip.parse_label(written)


@pytest.mark.parametrize(
    "name", ["torch.whl", "a-one-py3-none-any.whl", "a-1-{0}-{0}-{0}.whl".format("t." * 9000 + "t")], ids=len
)
def test_a_name_that_no_installer_takes_has_no_fields(name):
    assert pip.wheel_fields(name) is None
