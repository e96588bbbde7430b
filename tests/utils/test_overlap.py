from threading import Event

import pytest

from mmgvt.utils.overlap import read_ahead, writing_behind


def test_the_next_item_is_made_while_one_is_used_and_an_error_comes_in_its_place():
    has_second = Event()

    def items():
        yield 1
        has_second.set()
        yield None
        raise OSError('third')

    found = read_ahead(items())
    assert next(found) == 1 and has_second.wait(10) and next(found) is None
    with pytest.raises(OSError, match='third'):
        next(found)


def test_a_job_runs_beside_the_caller_and_ends_before_the_block_does():
    may_end, done = Event(), []
    with writing_behind() as start:
        start(lambda: done.append(may_end.wait(10)))
        may_end.set()
        start(lambda: done.append('last'))
    assert done == [True, 'last']


@pytest.mark.parametrize('later_jobs', [0, 1])
def test_a_jobs_error_is_raised_and_stops_the_later_jobs(later_jobs):
    done = []
    with pytest.raises(ZeroDivisionError), writing_behind() as start:
        start(lambda: 1 / 0)
        for _ in range(later_jobs):
            start(lambda: done.append(1))
    assert not done
