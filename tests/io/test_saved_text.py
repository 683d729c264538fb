import pytest

from gpubin.errors import InputError
from gpubin.inventory.inputs import from_list


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_list_of_paths_as_people_save_it(encoding, ending):
    text = "# wheels\n\n caf\xe9.whl \nb.whl".replace("\n", ending)
    assert from_list(text.encode(encoding), "list") == ["caf\xe9.whl", "b.whl"]


def test_a_path_that_is_not_utf_8_keeps_its_bytes():
    assert [path.encode(errors="surrogateescape") for path in from_list(b"caf\xe9.whl\n", "list")] == [b"caf\xe9.whl"]


@pytest.mark.parametrize(
    ("data", "cause"), [(b"a.whl\nb.whl\0c.whl", "line 2 holds a NUL"), ("a.whl".encode("utf-16")[:-1], "truncated")]
)
def test_what_is_no_list_is_refused_with_the_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        from_list(data, "list")
