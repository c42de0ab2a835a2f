import pytest

from coevolve.schema.errors import Invalid
from coevolve.schema.harness import check_files


@pytest.mark.parametrize("path", ["", "/etc/x", "../x", "a/../x", "a//b", "a\\b", "a\nb", ".git/config", "x" * 300])
def test_a_path_that_could_leave_its_folder_is_refused(path):
    with pytest.raises(Invalid):
        check_files({path: "text"})
