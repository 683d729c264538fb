import os
import sys
from contextlib import closing
from functools import partial

import pytest

from gpubin.errors import WorkerError
from gpubin.parallel.pool import Pool, StartError


def test_an_error_comes_back_and_the_child_goes_on():
    with closing(Pool(1)) as pool:
        pid = pool.call(os.getpid)
        with pytest.raises(ZeroDivisionError):
            pool.call(partial(divmod, 1, 0))
        with pytest.raises(RuntimeError, match="MissingExtraError"):
            pool.call(partial(exec, "from gpubin.errors import *; raise MissingExtraError('a', 'b')", {}))
        assert pool.call(os.getpid) == pid


def test_a_death_costs_one_call_and_gives_the_last_words():
    with closing(Pool(1)) as pool:
        pool.call(partial(os.write, 2, b"said in an earlier call"))
        with pytest.raises(WorkerError) as raised:
            pool.call(partial(exec, "import os; os.write(2, b'goodbye'); os._exit(7)", {}))
        assert raised.value.args == (7, "goodbye")
        assert pool.call(int) == 0


@pytest.mark.parametrize("setup", [sys.exit, partial(divmod, 1, 0)])
def test_a_child_whose_setup_fails_has_not_started(setup):
    with closing(Pool(1, setup)) as pool, pytest.raises(StartError):
        pool.call(int)
