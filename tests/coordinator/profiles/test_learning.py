import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.profiles import learning
from coordinator.profiles.learning import Learned, RunUse, UsageSample, booking, summarise, with_run
from ring import codec
from scheduler.model.errors import TooLarge

ASKED = {"cpu": 4000, "memory": 8000}
NEW = Learned("default", "build")


def taught(*runs, profile=NEW):
    for used in runs:
        profile = with_run(profile, summarise(f"run-{profile.runs}", ASKED, [UsageSample(60, used)]))
    return profile


def test_samples_count_by_the_time_they_cover_in_whatever_order_they_come():
    samples = [UsageSample(100, {"cpu": 1000}), UsageSample(10, {"cpu": 100}), UsageSample(20, {"cpu": 100})]
    assert summarise("r", {}, samples).used == {"cpu": RunUse(100_000, mean=820, usual=1000, peak=1000)}


def test_a_short_burst_counts_by_its_mean():
    samples = [UsageSample(10, {"cpu": 8000}), UsageSample(100, {"cpu": 0})]
    assert summarise("r", {}, samples).used["cpu"].usual == 800


def test_with_too_little_history_the_profile_has_no_say():
    assert booking(taught(*[{"cpu": 500, "memory": 1000}] * 2), ASKED) == {}
    assert booking(taught(*[{"cpu": 500, "memory": 1000}] * 3), ASKED) == {"cpu": 525, "memory": 1050}


def test_history_is_counted_for_each_resource():
    assert booking(taught({"cpu": 500}, {"cpu": 500}, {"cpu": 500, "memory": 1000}), ASKED) == {"cpu": 525}
    assert booking(taught({"cpu": 500}, {"cpu": 500}, {"memory": 9000}), ASKED) == {"memory": 9000}


def test_only_an_observed_size_lifts_a_booking_above_what_was_asked():
    profile = taught(*[{"cpu": 9000, "memory": 9000, "iops": 9000}] * 3)
    assert booking(profile, ASKED | {"iops": 10}, margin=500) == {"cpu": 4000, "memory": 9000, "iops": 10}


def test_memory_is_booked_even_if_it_was_not_asked_for_but_devices_are_left_alone():
    profile = taught(*[{"memory": 1000, "gpu": 300, "disk": 5}] * 3)
    assert booking(profile, {"gpu": 2000}, margin=100) == {"memory": 1100}


def test_old_runs_leave_the_cores_but_not_the_peak():
    profile = taught({"cpu": 3000, "memory": 7000}, *[{"cpu": 100, "memory": 10}] * learning.RUNS_AVERAGED)
    assert booking(profile, ASKED, margin=0) == {"cpu": 100, "memory": 7000}


def test_runs_that_fail_at_once_count_for_little():
    profile = taught(*[{"cpu": 2000}] * 3)
    for number in range(10):
        profile = with_run(profile, summarise(f"crash-{number}", ASKED, [UsageSample(0.1, {"cpu": 0})]))
    assert booking(profile, ASKED, margin=0) == {"cpu": 1989}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 2**53), min_size=3, max_size=30), st.integers(1, 2**53), st.integers(0, 10_000))
def test_memory_is_never_booked_below_its_observed_peak(peaks, asked, margin):
    booked = booking(taught(*({"memory": peak} for peak in peaks)), {"memory": asked}, margin)["memory"]
    assert max(peaks) <= booked <= max(asked, *peaks)


def test_a_repeat_counts_once_even_after_its_run_has_left_the_average():
    profile = taught(*[{"cpu": 1}] * 100)
    assert with_run(profile, summarise("run-0", ASKED, [UsageSample(1, {"cpu": 999})])) is profile


def test_a_profile_stays_small_and_takes_no_further_resources():
    widest = {f"{number:0128}": 2**53 * 1000 - number for number in range(learning.RESOURCES)}
    profile = taught(*[widest] * (learning.RUNS_RECOGNISED + 50))
    assert len(codec.encode(profile, compress=False)) < 24 * 2**10
    with pytest.raises(TooLarge, match="17 resources"):
        taught({"cpu": 1}, profile=profile)
