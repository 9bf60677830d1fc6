"""Probation and the brake, by the numbers that docs/reference/moves.md gives."""

from coordinator.moves.failure_detector import FailoverSettings, FailureDetector, Throttle


def seconds_until_back(failure_detector, lost_at):
    """Lose the host, then hear it every 10 s."""
    failure_detector.note_loss("h", lost_at)
    for waited in range(0, 1_000, 10):
        failure_detector.hear("h", 30, lost_at + waited)
        if failure_detector.may_return("h", lost_at + waited):
            failure_detector.note_return("h", lost_at + waited)
            return waited
    return None


def test_probation_doubles_with_each_loss_and_is_forgotten_after_ten_steady_minutes():
    failure_detector, now, waits = FailureDetector(FailoverSettings()), 0, []
    failure_detector.hear("h", 30, now)
    for _ in range(8):
        waits.append(seconds_until_back(failure_detector, now := now + 40))
        now += waits[-1]
    assert waits == [0, 30, 60, 120, 240, 480, 600, 600]
    assert seconds_until_back(failure_detector, now + 600) == 0


def test_a_break_starts_the_probation_again():
    failure_detector = FailureDetector(FailoverSettings())
    failure_detector.hear("h", 30, 0)
    seconds_until_back(failure_detector, 40)
    failure_detector.note_loss("h", 80)
    for now in (100, 120, 160, 180):
        failure_detector.hear("h", 30, now)
        assert not failure_detector.may_return("h", now)


def moves_by_second(quiet, watched, seconds):
    throttle, moves = Throttle(FailoverSettings()), []
    for second in range(seconds):
        throttle.update(watched, quiet, second)
        while throttle.open:
            throttle.spend()
            moves.append(second)
    return moves


def test_a_few_losses_are_only_rate_limited():
    for quiet, watched in ((2, 2), (30, 100)):
        assert moves_by_second(quiet, watched, 3) == [0] * 10 + [1, 1, 2, 2]


def test_the_brake_stops_all_moves_for_five_minutes_and_then_lets_them_trickle():
    moves = moves_by_second(34, 100, 400)
    assert moves[0] >= 310 and len(moves) == 9
