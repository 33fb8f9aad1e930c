"""rtdw-trend, on generated series whose departures are known because they were planted."""

import math
import random
import subprocess
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from tests.toolkit import Toolkit, eventually, parse

START = datetime(2025, 5, 5, tzinfo=UTC)
HOURS = 5 * 168
SQL = "select city, sum(total) as total, avg(total) as mean, count(*) as n from sales group by 1"
ODD = 'O\'Brien "x"\n\x1b[31m'


def hour(number):
    return (START + timedelta(hours=number)).isoformat().replace("+00:00", "Z")


def number_of(time):
    return (datetime.fromisoformat(time) - START) // timedelta(hours=1)


def factor(city, number):
    """Of the usual total, or None for no row."""
    if city == "step" and 700 <= number < 730:
        return 0.6
    if city == "ramp" and number >= 720:
        return 1 + (number - 720) * 0.002
    if city in (ODD, None) and 750 <= number < 760:
        return None
    if city == "office":
        return None if not 8 <= number % 24 < 18 else 0.5 if 696 <= number < 768 else 1
    return 1


def usual(number):
    return (1000 + 600 * math.sin(number / 24 * math.tau)) * (0.7 if number // 24 % 7 > 4 else 1)


def define(rtdw, rows, *options, sql=SQL, grain="1h"):
    rtdw.load(rows, "--table", "sales")
    rtdw.run("agg", "add", "s", sql, "--time", "t", "--grain", grain, *options)


def trend(rtdw, *arguments):
    return parse(rtdw.run("trend", "s", *arguments).stdout)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    rtdw, dice = Toolkit(tmp_path_factory.mktemp("trend")), random.Random(5)
    rows = [
        {"t": hour(number), "city": city, "total": round(dice.gauss(mean, math.sqrt(mean)), 2)}
        for number in range(HOURS)
        for city in ("steady", "step", "ramp", ODD, None, "office")
        if (share := factor(city, number)) and (mean := usual(number) * share)
    ]
    rows += [{"t": hour(number), "city": "late", "total": 7.5} for number in range(650, HOURS)]
    define(rtdw, rows, grain="1h,1d,1w")
    return rtdw


@pytest.fixture(scope="module")
def reports(shop):
    return trend(shop, "--since", hour(600), "--at", hour(HOURS))


def of(reports, city):
    return [row for row in reports if row["city"] == city]


def test_a_steady_group_and_a_new_one_raise_nothing(reports):
    assert of(reports, "steady") == of(reports, "late") == []


def test_a_step_is_reported_as_it_begins_and_ends(reports):
    start, end = of(reports, "step")
    assert (start["event"], start["direction"], start["baseline"]) == ("start", "down", "week")
    assert number_of(start["bucket"]) in (700, 701) and start["momentum"] < 0
    assert (end["event"], end["ending"], end["departure"]) == ("end", "normal", start["departure"])
    assert 697 <= number_of(end["since"]) <= 700 and number_of(end["until"]) == 730
    assert number_of(end["bucket"]) <= 733 and -43 < end["percent"] < -34
    assert end["buckets"] == 730 - number_of(end["since"])


def test_the_value_is_the_average_of_its_buckets(shop, reports):
    end = of(reports, "step")[1]
    sql = (
        f"select avg(total) from sales where city = 'step' and t >= '{end['since']}' and t < '{end['until']}'"
    )
    assert float(end["value"]) == pytest.approx(float(shop.value(sql)), rel=1e-5)


def test_a_drift_is_found_before_it_passes_the_highest_value_yet(shop, reports):
    [start] = of(reports, "ramp")
    assert start["direction"] == "up" and start["momentum"] > 0 and 720 < number_of(start["bucket"]) < 765
    highest = "select max(total) from sales where city = 'ramp' and t"
    assert start["value"] < shop.value(f"{highest} < '{hour(720)}'") and start["percent"] < 10


@pytest.mark.parametrize("city", [ODD, None])
def test_silence_is_reported_until_the_first_row(reports, city):
    start, end = of(reports, city)
    assert (start["direction"], start["since"], start["value"]) == ("silent", hour(750), 0)
    assert number_of(start["bucket"]) <= 751
    assert (end["until"], end["buckets"]) == (hour(760), 10)


def test_closed_hours_are_not_silence_and_end_no_departure(reports):
    start, end = of(reports, "office")
    assert start["direction"] == "down" and number_of(start["bucket"]) in (704, 705)
    assert 762 <= number_of(end["until"]) <= 777


def test_a_silent_average_has_no_value(shop):
    start, _ = trend(
        shop, "--measure", "mean", "--where", "city is null", "--since", hour(740), "--at", hour(800)
    )
    assert (start["direction"], start["since"], start["value"]) == ("silent", hour(750), None)


def test_runs_from_a_cursor_add_up_to_one_run(shop, reports):
    options = ("--cursor", "pieces", "--since", hour(600))
    pieces = [trend(shop, *options, "--at", hour(at)) for at in (700.5, 701, 731, 751, 755, 755, 700, HOURS)]
    assert [row for piece in pieces for row in piece] == reports
    assert "follows total in s_1h" in shop.run("trend", "s", *options, "--measure", "n", status=2).stderr
    shop.run("trend", "--drop-cursor", "pieces")
    assert trend(shop, *options, "--at", hour(HOURS)) == reports


def test_overlapping_runs_report_once(shop, reports):
    line = f"rtdw-trend s --cursor both --since {hour(600)} --at {hour(HOURS)}"
    assert parse(shop.shell(f"{line} & {line}; wait $!").stdout) == reports


def test_a_cursor_stays_when_the_reports_cannot_be_written(shop, reports):
    line = f"rtdw-trend s --cursor full --since {hour(600)} --at {hour(HOURS)}"
    shop.shell(f"{line} > /dev/full", status=1)
    assert parse(shop.shell(line).stdout) == reports


def test_the_rows_load_as_a_table_of_departures(shop):
    shop.shell(f"rtdw-trend s --since {hour(600)} --at {hour(HOURS)} | rtdw-load -w log --key departure")
    assert shop.rows("select city, direction from departures where until is null", "-w", "log") == [
        ("ramp", "up")
    ]


def test_data_that_stopped_long_ago_ends_in_silence(shop):
    last = {row["city"]: (row["event"], row["direction"]) for row in trend(shop)}
    assert len(last) == 7 and set(last.values()) == {("start", "silent")}


def test_the_chart_has_the_lines_and_the_band(shop):
    shown = shop.run("trend", "s", "--since", hour(600), "--at", hour(HOURS), "--format", "chart").stdout
    assert "city=step: total down" in shown and "\x1b" not in shown
    assert shown.count("usual range") == 3 and "total in agg.s_1h, city=ramp" in shown


def test_an_open_bucket_is_not_judged_and_a_closed_one_waits_for_late_rows(rtdw):
    rows = [{"t": hour(number), "city": "a", "total": 1} for number in range(60) for _ in range(50)]
    define(rtdw, [*rows, {"t": hour(60), "city": "a", "total": 1}])
    assert trend(rtdw, "--at", hour(60.99)) == []
    assert trend(rtdw, "--at", hour(61.1), "--delay", "10m", "--cursor", "c") == []
    assert [row["direction"] for row in trend(rtdw, "--at", hour(61))] == ["down"]
    rtdw.load([{"t": hour(60.9), "city": "a", "total": 1}] * 49, "--table", "sales")  # and no rtdw-agg run
    assert trend(rtdw, "--at", hour(61.5), "--cursor", "c") == []


@pytest.mark.parametrize("first", [datetime(2025, 2, 9), datetime(2025, 10, 5)])
@pytest.mark.parametrize("has_zone", [True, False])
def test_a_change_of_the_clock_is_no_departure(rtdw, first, has_zone):
    zone = ZoneInfo("America/Chicago")
    start = first.replace(tzinfo=zone).astimezone(UTC)
    times = [(start + timedelta(minutes=30 * each)).astimezone(zone) for each in range(48 * 35)]
    rows = [
        {"t": (time if has_zone else time.replace(tzinfo=None)).isoformat(), "city": city, "total": total}
        for time in times
        for city, total in (("flat", 1000), ("nine", 9000 if time.hour == 9 else 0))
    ]
    define(rtdw, rows, "--tz", "America/Chicago", grain="30m,1d")
    end = times[-1].isoformat()
    assert trend(rtdw, "--at", end) == []
    assert trend(rtdw, "--at", end, "--grain", "1d", "--where", "city = 'flat'") == []


def test_a_short_month_is_no_departure_and_names_do_not_collide(rtdw):
    days = [START - timedelta(days=each) for each in range(1500)]
    rows = [
        {"t": day.date().isoformat(), "size": 2**60, "total": 50 if day.year == 2025 else 100} for day in days
    ]
    define(rtdw, rows, sql="select size, sum(total) as total from sales group by 1", grain="1mo")
    [start] = trend(rtdw, "--at", hour(0))
    assert (start["since"], start["size_2"], start["percent"]) == ("2025-01-01T00:00:00", 2**60, -50)


def test_following_notices_silence_with_no_commit_and_then_its_end(rtdw):
    def rows(first, last):
        now = datetime.now(UTC)
        return [{"t": (now + timedelta(seconds=each / 4)).isoformat()} for each in range(4 * first, 4 * last)]

    define(rtdw, rows(-120, 4), sql="select count(*) as n from sales", grain="1s")
    follower = rtdw.start("rtdw-trend s -f --cursor live > seen", stderr=subprocess.PIPE)
    seen = rtdw.folder / "seen"

    def silences():
        assert follower.poll() is None, follower.stderr.read()
        return [row["event"] for row in parse(seen.read_text()) if row["direction"] == "silent"]

    eventually(lambda: seen.exists() and silences() == ["start"])
    rtdw.load(rows(0, 100), "--table", "sales")
    eventually(lambda: silences() == ["start", "end"])


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["nothing"], 2, "The aggregates: s"),
        (["s", "--measure", "city"], 2, "total, mean, n"),
        (["s_1w", "--baseline", "day"], 2, "at most a day"),
        (["s", "--since", "soon"], 2, "not a time"),
        (["s", "--at", "2999-01-01"], 2, "still to come"),
        (["s", "--delay", "99999999w"], 2, "--delay"),
        (["s", "--threshold", "nan"], 2, "--threshold"),
        (["s", "--where", "total > 5"], 1, "total"),
        (["--drop-cursor", "nothing"], 1, "no cursor nothing"),
    ],
)
def test_mistakes_get_a_message(shop, arguments, status, words):
    refused = shop.run("trend", *arguments, status=status)
    assert words in refused.stderr and refused.stdout == ""
